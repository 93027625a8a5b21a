"""The tokens of a model that is trained here."""

from collections.abc import Iterable, Sequence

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
