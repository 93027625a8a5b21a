"""Between a task that writes text and a model that reads tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol


@dataclass(frozen=True)
class Encoded:
    """Tokens, and the character at which each begins and ends."""

    tokens: tuple[int, ...]
    starts: Sequence[int]
    stops: Sequence[int]

    @classmethod
    def of_pieces(cls, tokens: Sequence[int], pieces: Sequence[str]) -> "Encoded":
        edges = [0, *accumulate(map(len, pieces))]
        # A token that holds only the first bytes of a character belongs to that character.
        stops = [max(stop, start + 1) for start, stop in pairwise(edges)]
        return cls(tuple(tokens), edges[:-1], stops)

    def covering(self, characters: range, offset: int = 0) -> range:
        """The tokens that hold any of these characters, counted from `offset`."""
        first, stop = bisect_right(self.stops, characters.start), bisect_left(self.starts, characters.stop)
        return range(offset + first, offset + stop)


class Tokenizer(Protocol):
    def encode(self, text: str) -> Encoded:
        """Adds no token."""

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds."""


class ChatTokenizer(Tokenizer, Protocol):
    """One model's way of writing: its tokenizer, and its chat template in one mode."""

    @property
    def stop(self) -> frozenset[int]: ...

    @property
    def end_of_turn(self) -> tuple[int, ...]:
        """The token that follows a finished answer."""

    @property
    def reasoning(self) -> tuple[str, str]:
        """What the model writes before its reasoning, and after it."""

    def frame(self, message: str) -> tuple[str, str]:
        """The text before and after a user's message, up to where the model speaks."""


def continuation(codec: Tokenizer, before: str, text: str) -> tuple[int, ...]:
    """Tokens for text that follows other text. Encoded alone, it might get a space in front."""
    context, whole = codec.encode(before).tokens, codec.encode(before + text).tokens
    return whole[len(context) :] if whole[: len(context)] == context else codec.encode(text).tokens
