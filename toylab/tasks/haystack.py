"""What the counting studies need of a task that hides needles in a passage."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Decoding, Task


@dataclass(frozen=True)
class Budgets:
    """How many tokens to generate: for an answer, for the next item, and for the few items after a transplant.

    `ending` is for all that follows the last item, where a task wants its final count checked after an ablation.
    """

    answer: int
    next_item: int
    continuation: int
    ending: int | None = None


@runtime_checkable
class HaystackTask(Task, Protocol):
    """Its examples have the label `count`, which is the answer, and the spans
    `passage`, `needle`, `answer_query` and `answer`. Parts of the passage that only frame a needle are `label`.

    A trace adds `trace` and, for each item, `item`, `item_query`, `item_content`, and `item_source`: its needle.
    """

    budgets: Budgets
    counts_needles: bool
    """False if the question is another one about the needles."""
    lists_every_needle: bool
    """Whether a right trace must. If not, the item that is due next is the one that the trace has next."""

    def names(self, example: Example, span: Literal["needle", "item"]) -> list[str]:
        """What each needle is, or each item."""

    def following_items(self, prefix: Example, generated: Sequence[int]) -> list[str]:
        """The names that these tokens list, after an example that ends inside its trace."""

    def following_answer(self, prefix: Example, generated: Sequence[int]) -> int | None:
        """The answer that these tokens give, after an example that ends at its answer query."""

    def answer_tokens(self, count: int) -> tuple[int, ...]:
        """What follows the answer query to give this count, with no trace. None is a prefix of another."""

    def shifted(self, example: Example, by: int) -> Example:
        """The example with all that follows the passage moved, by changing the end of its background."""


@runtime_checkable
class ResizableTask(Protocol):
    def with_length(self, example: Example, length: int) -> Example:
        """The same needles in a passage of another length, with background dropped or repeated at random."""


@runtime_checkable
class GridTask(Protocol):
    """A task whose behaviour is measured over counts and lengths, on inputs of its own and maybe with sampling."""

    @property
    def grid_decoding(self) -> Decoding: ...

    def cells(self) -> Iterator[list[Example]]:
        """The examples of each count and length, made one cell at a time. They have the label `length`."""


@runtime_checkable
class VariedTask(Protocol):
    def variants(self) -> Mapping[str, Task]:
        """The same inputs in other words, by name."""


def background(example: Example) -> list[int]:
    """The passage's ordinary tokens. With no span `passage`, the prompt without its two ends stands for it."""
    passage = example.positions(Span.PASSAGE) or range(1, example.prompt_length - 1)
    return sorted(set(passage).difference(example.positions(Span.NEEDLE), example.positions("label")))


def trace_errors(due: Sequence[object], listed: Sequence[object]) -> dict[str, bool]:
    """A needle is missed or repeated if it is listed too seldom or too often, and an invented item names none.

    The trace is reordered if the needles that it does list cannot all be matched in their order.
    """
    wanted, given = Counter(due), Counter(listed)
    return {
        "missed": bool(wanted - given),
        "repeated": any(item in wanted for item in given - wanted),
        "invented": any(item not in wanted for item in given),
        "reordered": due != listed and _common_length(due, listed) < (wanted & given).total(),
    }


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest common subsequence. difflib's matches are not always the longest."""
    best = [0] * (len(b) + 1)
    for x in a:
        previous = best.copy()
        for j, y in enumerate(b):
            best[j + 1] = previous[j] + 1 if x == y else max(previous[j + 1], best[j])
    return best[-1]
