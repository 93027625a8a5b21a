"""Runs the same examples under many conditions, into one tidy table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import pandas as pd

from toylab.study.outcomes import answers
from toylab.study.study import Context
from toylab.study.tables import stack
from toylab.subject import Condition

Examples = TypeVar("Examples", bound=Sequence[Any])
Conditions = list[tuple[dict[str, Any], Condition]]
"""Edits, each with the labels that its rows get."""


def sweep(
    context: Context,
    examples: Examples,
    conditions: Iterable[tuple[Mapping[str, Any], Condition]],
    outcome: Callable[[Context, Examples, Sequence[Condition]], Iterable[Any]] = answers,
    against_clean: Callable[[pd.DataFrame, pd.DataFrame], Mapping[str, Any]] | None = None,
) -> pd.DataFrame:
    """A row for each condition and example, with the condition's labels and what came of it.

    All conditions go to the model together, so it shares the work that comes before their edits.

    Args:
        context: The model and its task.
        examples: What the model is given.
        conditions: Pairs of labels and edits, such as `({"layer": 2}, zero_heads(...))`.
        outcome: Given the context, the examples and each condition's edits, a table for each condition, with a row for
            each example. By default the `answers` to examples that end at the answer query.
        against_clean: Given one condition's rows and those with no edits, further columns by name. If the first
            condition has edits, a clean one is run too, and gets no rows of its own.
    """
    conditions = list(conditions)
    if not conditions:
        return pd.DataFrame()
    edits = [own for _, own in conditions]
    adds_clean = against_clean is not None and bool(edits[0])
    frames = [pd.DataFrame(table) for table in outcome(context, examples, [[], *edits] if adds_clean else edits)]
    clean = frames.pop(0) if adds_clean else frames[0]

    labelled = []
    for (labels, _), rows in zip(conditions, frames, strict=True):
        rows = rows.assign(**labels)
        labelled.append(rows.assign(**against_clean(rows, clean)) if against_clean else rows)
    return stack(labelled)
