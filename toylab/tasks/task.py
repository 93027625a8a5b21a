"""What analysis needs of a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from toylab.tasks.example import Example
from toylab.tasks.vocabulary import Vocabulary

Mode = Literal["thinking", "nonthinking"]
Split = Literal["selection", "evaluation"]
SPLITS: tuple[Split, ...] = ("selection", "evaluation")


@dataclass(frozen=True)
class Sampling:
    """Greedy over the whole vocabulary, unless there is a temperature."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


@dataclass(frozen=True)
class Decoding:
    """How to continue a prompt.

    `force` is a harness. Given an example and the tokens generated after it, it returns the token that
    must come next, or None to let the model choose.
    """

    max_tokens: int
    stop: frozenset[int] = frozenset()
    force: Callable[[Example, Sequence[int]], int | None] | None = None
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Score:
    """The verdict on one output. `answer` is None if there is none, and `exact_trace` if no trace is due."""

    correct: bool
    answer: int | str | None
    exact_trace: bool | None = None
    errors: Mapping[str, bool] = field(default_factory=dict)


class Task(Protocol):
    @property
    def decoding(self) -> Decoding: ...

    def examples(self, split: Split) -> Sequence[Example]:
        """Examples with their gold outputs, group by group."""

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        """The example's prompt followed by any output, with the spans that can be found in it."""

    def score(self, example: Example, output: Sequence[int]) -> Score: ...

    def spell(self, tokens: Sequence[int]) -> list[str]: ...


class ToyTask(Task, Protocol):
    """The task of a model that was trained here."""

    @property
    def vocabulary(self) -> Vocabulary: ...
