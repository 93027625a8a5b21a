"""The tokens of a model that is trained here."""

import re
from collections.abc import Iterable, Sequence

from toylab.errors import UserError
from toylab.tasks.text import Encoded

PAD, BOS, EOS = range(3)
COMMON_TAGS = ("<PAD>", "<BOS>", "<EOS>")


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
