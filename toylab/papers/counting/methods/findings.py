"""Helps the studies to state and draw what they find: each mode's quantities, stored estimates, and doubled lines."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from toylab.methods.intervals import Estimate
from toylab.study import Quantity, Row, measured

Mode = partial[Quantity]
nonthinking: Mode = partial(Quantity, mode="nonthinking")
thinking: Mode = partial(Quantity, mode=("thinking", "bullet"))
"""Appendix F finds the same in an instructed list, which stands in for Thinking where there is no such run."""
MARGIN = 0.05
"""A difference between two shares that is shown to be under five points counts as none."""
RATIO_MARGIN = 0.25
"""Nor does a ratio that is shown to be under 1.25, the usual limit in tests of equivalence."""


def stored_estimates(rows: pd.DataFrame, measure: str, by: Sequence[str], **keys: Any) -> Iterator[Row]:
    """The estimates of a table that has their `value`, `low`, `high` and `n` already."""
    for _, row in rows.iterrows():
        estimate = Estimate(row["value"], row["low"], row["high"], row["n"])
        yield measured(measure, estimate, **keys, **{key: row[key] for key in by})


def without_copy(rows: pd.DataFrame, hue: str, copy: str, of: str) -> pd.DataFrame:
    """Leaves out the line `copy` in each group where it has the very values of the line `of`, and would hide it."""
    for group in rows["group"].unique():
        in_group = rows["group"] == group
        is_copy, is_original = in_group & (rows[hue] == copy), in_group & (rows[hue] == of)
        if rows.loc[is_copy, "value"].round(6).tolist() == rows.loc[is_original, "value"].round(6).tolist():
            rows = rows[~is_copy]
    return rows
