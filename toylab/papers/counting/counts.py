"""What the paper's two tasks share: needles hidden in a passage, a count for an answer, and a trace that lists them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from toylab.papers.counting.variables import index_variable
from toylab.tasks import Example, NotMeasurable, Score, Span, Task, Variable

PATHWAY = ("restoration", "steering", "removal", "serial")


@dataclass(frozen=True)
class Budgets:
    """How many tokens to generate: for an answer, for the next item, and for the few items after a transplant."""

    answer: int
    next_item: int
    continuation: int


class HaystackTask(Task):
    """Its examples have the label `count`, which is the answer, and the spans
    `passage`, `needle`, `answer_query` and `answer`. Parts of the passage that only frame a needle are `label`.

    A trace adds `trace` and, for each item, `item`, `item_query`, `item_content`, and `item_source`: its needle.
    The task can read an answer or an item from its first few tokens, so the causal studies generate only those.
    """

    paper = "the paper “Targeted Retrieval, Compact Representations”"
    counts_needles = True
    answer_settled_at_query = True
    budgets: Budgets

    def names(self, example: Example, span: Literal["needle", "item"]) -> list[str]:
        """What each needle is, or each item."""
        raise NotImplementedError

    def following_items(self, prefix: Example, generated: Sequence[int]) -> list[str]:
        """The names that these tokens list, after an example that ends inside its trace."""
        raise NotImplementedError

    def following_answer(self, prefix: Example, generated: Sequence[int]) -> int | None:
        """The answer that these tokens give, after an example that ends at its answer query."""
        raise NotImplementedError

    def answer_tokens(self, count: int) -> tuple[int, ...]:
        """What follows the answer query to give this count, with no trace. None is a prefix of another."""
        raise NotImplementedError

    def shifted(self, example: Example, by: int) -> Example:
        """The example with all that follows the passage moved, by changing the end of its background."""
        raise NotImplementedError

    def causal_variables(self) -> list[Variable]:
        return [index_variable(self)] if self.counts_needles else []

    def answer_budget(self, prefixes: Sequence[Example]) -> int:
        return self.budgets.answer

    def answer_due(self, prefix: Example) -> int:
        return prefix.labels["count"]

    def answer_after(self, prefix: Example, generated: Sequence[int]) -> Score:
        answer = self.following_answer(prefix, generated)
        return Score(answer == self.answer_due(prefix), answer)

    def item_budget(self, prefixes: Sequence[Example]) -> int:
        return self.budgets.next_item

    def item_due(self, prefix: Example) -> str:
        needle = len(prefix.spans[Span.ITEM_QUERY]) - 1
        if not self.lists_every_needle:
            needle = prefix.spans[Span.NEEDLE].index(prefix.spans[Span.ITEM_SOURCE][needle])
        return self.names(prefix, "needle")[needle]

    def item_after(self, prefix: Example, generated: Sequence[int]) -> str | None:
        return next(iter(self.following_items(prefix, generated)), None)


def as_haystack(task: Task) -> HaystackTask:
    if not isinstance(task, HaystackTask):
        raise NotMeasurable("The study needs a task with needles in a passage.")
    return task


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
