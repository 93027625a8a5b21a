"""The tidy tables that studies make, and the estimates that are drawn from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from toylab.errors import unknown_name
from toylab.methods.intervals import Estimate
from toylab.tasks.example import Example

Row = dict[str, Any]
Tables = dict[str, pd.DataFrame]
"""By file name."""
Values = str | Sequence[str] | Callable[[pd.DataFrame], Any]
"""What an interval is taken of: a column, several for an interval that takes several, or a function of the rows."""


def identify(examples: Sequence[Example]) -> pd.DataFrame:
    """The columns that begin a table with a row for each example: its `block`, and its labels."""
    return pd.DataFrame([{"block": example.group, **example.labels} for example in examples])


def stack(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Tables one below the other. No tables give an empty one."""
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def matching(rows: pd.DataFrame, keys: Mapping[str, Any]) -> pd.DataFrame:
    """The rows that have all these values: none, if the table lacks one of the columns."""
    if any(key not in rows for key in keys):
        return rows.iloc[:0]
    fits = np.ones(len(rows), dtype=bool)
    for key, value in keys.items():
        fits &= (rows[key] == value).to_numpy(bool, na_value=False)
    return rows[fits]


def measured(measure: str, estimate: Estimate, **keys: Any) -> Row:
    """One estimate. Runs are pooled by `measure` and keys; but `detail` is a remark, and a `head` is never pooled."""
    return {"measure": measure, **keys, **vars(estimate)}


def estimates(
    rows: pd.DataFrame,
    measures: str | Mapping[str, Values],
    interval: Callable[..., Estimate],
    by: str | Sequence[str] | Mapping[str, str] = (),
    blocks: str | None = "block",
    sort: bool = False,
    **keys: Any,
) -> Iterator[Row]:
    """An estimate of each measure, for each combination of the keys that the rows have.

    Args:
        rows: A table with a row for each trial. An empty one gives no estimates.
        measures: A measure that is named after its column; or by each measure's name, its column, its columns if the
            interval takes several, or a function of the rows.
        interval: One of `intervals`, such as `proportion` or `bootstrap_mean`.
        by: The columns that are the measures' keys, or by each key its column. A row that lacks one is left out.
        blocks: The column whose rows are not independent, and so are resampled together. None for `wilson`.
        sort: Whether the keys' values come in sorted order, and not in that of the rows.
        **keys: Keys that all the estimates share.

    >>> rows = pd.DataFrame({"block": [1, 2, 1, 2], "layer": [1, 1, 2, 2], "right": [True, False, True, True]})
    >>> from toylab.study import intervals
    >>> [(row["layer"], row["value"]) for row in estimates(rows, "right", intervals.proportion, by="layer")]
    [(1, 0.5), (2, 1.0)]
    """
    if rows.empty:
        return
    if isinstance(measures, str):
        measures = {measures: measures}
    if isinstance(by, str):
        by = [by]
    columns = dict(by) if isinstance(by, Mapping) else {key: key for key in by}
    for column in columns.values():
        _column(rows, column)

    parts = rows.groupby(list(columns.values()), sort=sort) if columns else [((), rows)]
    for values, part in parts:
        own_keys = dict(zip(columns, values, strict=True))
        groups = [_column(part, blocks)] if blocks else []
        for measure, source in measures.items():
            yield measured(measure, interval(*_arguments(part, source), *groups), **keys, **own_keys)


def _arguments(rows: pd.DataFrame, source: Values) -> list[Any]:
    if callable(source):
        return [source(rows)]
    names = [source] if isinstance(source, str) else source
    return [_column(rows, name).astype(float) for name in names]


def _column(rows: pd.DataFrame, name: str) -> pd.Series:
    if name not in rows:
        raise unknown_name("column", name, map(str, rows))
    return rows[name]
