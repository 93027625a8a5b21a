"""What analysis needs of a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from toylab.tasks.example import Example

Split = Literal["selection", "evaluation"]


@dataclass(frozen=True)
class Decoding:
    """How to continue a prompt: greedily over the whole vocabulary, unless a temperature is given.

    `force` is a harness. Given an example and the tokens generated after it, it returns the token that
    must come next, or None to let the model choose.
    """

    max_tokens: int
    stop: frozenset[int] = frozenset()
    force: Callable[[Example, Sequence[int]], int | None] | None = None
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Score:
    """The verdict on one output. `answer` is None if there is none, and `exact_trace` if no trace is due."""

    correct: bool
    answer: int | None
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


@runtime_checkable
class HaystackTask(Task, Protocol):
    """A task that hides needles in a passage and asks how many there are.

    Its examples have the label `count`, and the spans `passage`, `needle`, `answer_query` and `answer`. A
    trace adds `trace` and, for each needle, `item`, `item_query` and `item_content`.
    """

    def is_content(self, token: int) -> bool:
        """Whether a token could name a needle, and is not part of the output's format."""

    def with_length(self, example: Example, length: int) -> Example:
        """The same needles in a passage of another length, with background dropped or repeated at random."""

    def shifted(self, example: Example, by: int) -> Example:
        """The example with all that follows the passage moved, by changing the end of its background."""
