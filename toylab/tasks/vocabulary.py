"""The tokens of a model that is trained here, and the tags that mark the parts of its output.

nonthinking   <Ans> answer <EOS>
thinking      <Think> <Sep> item <Sep> item ... </Think> <Ans> answer <EOS>
"""

import re
from collections.abc import Iterable, Sequence

from toylab.errors import UserError
from toylab.tasks.spans import Span
from toylab.tasks.text import Encoded

PAD, BOS, EOS = range(3)
COMMON_TAGS = ("<PAD>", "<BOS>", "<EOS>")
LETTERS = {"<Think>": "[", "</Think>": "]", "<Sep>": "s", "<Ans>": "a", "<EOS>": "e"}
"""An output is parsed as a string with one letter for each token. Any token that can be an answer is n."""


class Vocabulary:
    """It begins with `COMMON_TAGS`. Tokens in `untied` get output vectors apart from their embeddings."""

    untied: Sequence[int] = ()
    spaced = True
    """Whether its tokens are words, which text separates by spaces."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tuple(tokens)
        self.ids = {token: index for index, token in enumerate(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self.ids[token] for token in tokens]

    def spell(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens[index] for index in ids]


class VocabularyTokenizer:
    """Reads text in a vocabulary's own tokens, taking the longest that fits. Spaces between words are optional."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        longest_first = sorted(filter(None, vocabulary.tokens), key=len, reverse=True)
        known = "|".join(re.escape(token) for token in longest_first if not (vocabulary.spaced and token.isspace()))
        self._token = re.compile(known + (r"|\S+" if vocabulary.spaced else r"|[\s\S]"))

    def encode(self, text: str) -> Encoded:
        found = list(self._token.finditer(text))
        for match in found:
            if match[0] not in self._vocabulary.ids:
                raise UserError(f"The model has no token {match[0]!r}. run.task.vocabulary.tokens lists its tokens.")
        tokens = tuple(self._vocabulary.ids[match[0]] for match in found)
        return Encoded(tokens, [match.start() for match in found], [match.end() for match in found])

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [f" {token}" if self._vocabulary.spaced else token for token in self._vocabulary.spell(tokens)]


def tagged_spans(letters: str, start: int, item: str | None = "s[^s]", answer: str = "n") -> dict[str, list[range]]:
    """The spans of an output that begins at position `start`.

    `answer` is the answer's pattern, and `item` an item's, if there is a trace. An item's content follows its `<Sep>`.
    """

    def span(first: int, stop: int) -> range:
        return range(start + first, start + stop)

    spans: dict[str, list[range]] = {Span.ANSWER_QUERY: [], Span.ANSWER: []}
    if (query := letters.find("a")) >= 0:
        spans[Span.ANSWER_QUERY] = [span(query, query + 1)]
        if found := re.compile(answer).match(letters, query + 1):
            spans[Span.ANSWER] = [span(*found.span())]
    if item:
        trace = re.split("[]ae]", letters)[0]
        items = [(found.start(), trace.index("s", found.start()), found.end()) for found in re.finditer(item, trace)]
        spans[Span.TRACE] = [span(1, len(trace))] if len(trace) > 1 else []
        spans[Span.ITEM] = [span(first, stop) for first, _, stop in items]
        spans[Span.ITEM_QUERY] = [span(separator, separator + 1) for _, separator, _ in items]
        spans[Span.ITEM_CONTENT] = [span(separator + 1, stop) for _, separator, stop in items]
    return spans
