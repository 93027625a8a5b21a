"""How a model that is trained here reads the stories: one token a word, without the words that say nothing.

text    The pen and the cup are in Box 0, the map is in Box 1. Move the pen in Box 0 to Box 1. Box 1 contains
tokens  <BOS> pen cup 0 , map 1 . move pen 0 1 . 1 contains
"""

import re
from collections.abc import Sequence

from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.wording import NOUNS
from toylab.papers.boxes.task.world import Phrase, Story
from toylab.tasks import COMMON_TAGS, Encoded, UserError, Vocabulary

ANSWER_TAG = "<Ans>"
KEYWORDS = (ANSWER_TAG, ".", ",", "put", "remove", "move", "contains", "nothing")
_WORD = re.compile(r"<\w+>|[.,]|\b(?!(?:the|and|is|are|in|into|from|to|box)\b)\w+", re.IGNORECASE)
_NOUN = r"(?!(?:put|remove|move|contains|nothing) )[a-z]+"
_PHRASE = re.compile(rf"(?:(put|remove|move) )?((?:{_NOUN} )+)(\d)(?: (\d))? [.,] ")
_STORY = re.compile(rf"<BOS> (?P<phrases>(?:{_PHRASE.pattern})+)(?P<query>\d) contains")


class Words(Vocabulary):
    def __init__(self, tokens: Sequence[str]) -> None:
        super().__init__(tokens)
        self.nouns = [token for token in tokens[len(COMMON_TAGS) + len(KEYWORDS) :] if not token.isdigit()]
        self._any_case = {token.lower(): index for token, index in self.ids.items()}

    @classmethod
    def build(cls, task: BoxesSettings) -> "Words":
        return cls([*COMMON_TAGS, *KEYWORDS, *map(str, range(task.boxes)), *NOUNS[: task.objects]])

    def of(self, text: str) -> list[int]:
        return [self._any_case[word] for word in _WORD.findall(text.lower())]


class WordTokenizer:
    def __init__(self, words: Words) -> None:
        self._words = words

    def encode(self, text: str) -> Encoded:
        found = list(_WORD.finditer(text))
        try:
            tokens = tuple(self._words.of(text))
        except KeyError as word:
            known = ", ".join(self._words.tokens[len(COMMON_TAGS) :])
            raise UserError(f"The model has no token for {word}. It knows: {known}") from None
        return Encoded(tokens, [word.start() for word in found], [word.end() for word in found])

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [f" {word}" for word in self._words.spell(tokens)]


def story_in(words: Sequence[str]) -> Story | None:
    """The story that these words begin with, if they reach a query."""
    if not (whole := _STORY.match(" ".join(words))):
        return None
    phrases = []
    for verb, names, first, second in _PHRASE.findall(whole["phrases"]):
        objects = tuple(names.split())
        if (verb == "move") != bool(second):
            return None
        if verb in ("move", "remove"):
            phrases.append(Phrase(verb, objects, int(first), int(second) if second else None))
        else:
            phrases.append(Phrase("put" if verb else "description", objects, target=int(first)))
    describes = [phrase.kind == "description" for phrase in phrases]
    descriptions_come_first = describes[0] and describes == sorted(describes, reverse=True)
    return Story(tuple(phrases), int(whole["query"])) if descriptions_come_first else None
