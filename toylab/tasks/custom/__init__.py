"""A task of one's own: say how to draw one problem, and the batches, the splits and the scoring follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Annotated

from pydantic import Field, NonNegativeInt

from toylab.settings import settings


@dataclass(frozen=True)
class Problem:
    """A prompt, and the one token that answers it. With `mode=thinking`, the `trace` is written first.

    `needles` are the indices of the prompt's tokens that the answer depends on: with a trace, the one that each of
    its tokens reads. `spans` names any other indices, and `labels` become columns of the tables.
    """

    prompt: Sequence[str]
    answer: str
    trace: Sequence[str] = ()
    needles: Sequence[int] = ()
    spans: Mapping[str, Sequence[int]] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)


@settings
class CustomTask:
    """Subclass it and register it. Each annotated attribute with a default becomes a setting, `task.NAME`."""

    name: str = ""
    seed: NonNegativeInt = 21_234
    examples: Annotated[int, Field(ge=10)] = 1000
    """In the evaluation split. The selection split has a fifth as many."""

    def tokens(self) -> Iterable[str]:
        """Every token that a problem may have."""
        raise NotImplementedError

    def sample(self, rng: Random) -> Problem:
        """Draw one problem, with no other randomness than `rng`."""
        raise NotImplementedError
