"""The two things that a model which counts might hold: how far it has got, and the total."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from toylab.tasks import Example, Span, Variable

if TYPE_CHECKING:
    from toylab.papers.counting.counts import HaystackTask


def index_variable(task: "HaystackTask") -> Variable:
    """A counter, which goes up with each item of a trace. With no trace, it would go up at each needle."""

    def going_on_from(example: Example, step: int, index: int) -> Sequence[int] | None:
        """The trace as far as this item's query, and then all that follows the query of the item with that index."""
        queries = example.ends(Span.ITEM_QUERY)
        if index > len(queries):
            return None
        output = example.through(queries[step]).output + example.tokens[queries[index - 1] + 1 :]
        # In prose, a record that is named again is no new item, so there the index can only move forward.
        items = len(task.with_output(example, output).spans[Span.ITEM])
        return output if items == step + 1 + len(queries) - index else None

    def answering(example: Example, step: int, index: int) -> Sequence[int] | None:
        """Only at the last needle, where such a counter would be read and no later one could work it out anew."""
        is_last = step == len(example.spans[Span.NEEDLE]) - 1
        return _with_answer(task, example, index) if is_last else None

    def index(example: Example, step: int) -> int:
        return step + 1

    if _has_trace(task):
        text = "the index of the needle that is due"
        return Variable("index", text, at=Span.ITEM_QUERY, value=index, then=going_on_from, offsets=(0, -1))
    return Variable("index", "a running count at each needle", at=Span.NEEDLE, value=index, then=answering)


def count_variable(task: "HaystackTask") -> Variable:
    """The total, at the answer query; or after a trace, also at the token before it."""
    return Variable(
        "count",
        "the number of needles",
        at=Span.ANSWER_QUERY,
        value=lambda example, step: example.labels["count"],
        then=lambda example, step, count: _with_answer(task, example, count),
        offsets=(0, -1) if _has_trace(task) else (0,),
        is_output=True,
    )


def _has_trace(task: "HaystackTask") -> bool:
    return any(example.spans.get(Span.ITEM) for example in task.examples("selection"))


def _with_answer(task: "HaystackTask", example: Example, count: int) -> tuple[int, ...] | None:
    queries = example.ends(Span.ANSWER_QUERY)
    return example.through(queries[0]).output + task.answer_tokens(count) if queries else None
