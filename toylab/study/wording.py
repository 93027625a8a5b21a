"""Estimates as they stand in a sentence, for what a study says in the report's opening."""

import math
from collections.abc import Sequence

import pandas as pd

from toylab.study.results import Results

MOST_SEEDS = 3
"""A sentence names the heads of no more seeds than this."""


def has_value(rows: pd.DataFrame) -> bool:
    """Whether a selection holds a number. A sentence is made only from what was measured."""
    return bool(rows["value"].notna().any())


def percent(rows: pd.DataFrame) -> str:
    """The share in a selection of one pooled row, as `97% [94, 99]`."""
    value, low, high = _ends(rows)
    interval = "" if math.isnan(low) else f" [{_hundredths(max(low, 0))}, {_hundredths(min(high, 1))}]"
    return f"{_hundredths(value)}%{interval}"


def share(value: float) -> str:
    """One share with no interval, as `97%`."""
    return f"{_hundredths(value)}%"


def points(rows: pd.DataFrame) -> str:
    """The difference of two shares in a selection of one pooled row, as `42 points [35, 49]`."""
    value, low, high = _ends(rows)
    interval = "" if math.isnan(low) else f" [{_hundredths(low)}, {_hundredths(high)}]"
    return f"{_hundredths(value)} points{interval}"


def number(rows: pd.DataFrame, digits: int = 2) -> str:
    """The value in a selection of one pooled row, as `0.86 [0.84, 0.88]`."""
    value, low, high = _ends(rows)
    interval = "" if math.isnan(low) else f" [{low:z.{digits}f}, {high:z.{digits}f}]"
    return f"{value:z.{digits}f}{interval}"


def counted(count: int, noun: str) -> str:
    """`1 seed`, or `3 seeds`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], word: str = "and") -> str:
    """`a`, `a and b`, or `a, b and c`."""
    *others, last = names
    return f"{', '.join(others)} {word} {last}" if others else last


def seed_of(results: Results, run: str) -> str:
    """`seed 2`, or the run's name if another of its group has that seed."""
    label = next(label for label in results.runs if label.name == run)
    is_shared = sum((other.group, other.seed) == (label.group, label.seed) for other in results.runs) > 1
    return run if is_shared else f"seed {label.seed}"


def detail(results: Results, measure: str, **keys: object) -> str:
    """The head or layer that a figure's `detail` names: `L4H2`, or `L4H2 (seed 1), L3H1 (seed 2)` if runs differ."""
    rows = results.per_run(measure, **keys)
    rows = rows.dropna(subset="detail") if "detail" in rows else rows.iloc[:0].assign(detail="")
    if rows["detail"].nunique() == 1:
        return str(rows["detail"].iloc[0])
    return ", ".join(f"{row.detail} (seed {row.seed})" for row in rows.itertuples())


def _ends(rows: pd.DataFrame) -> tuple[float, float, float]:
    ((value, low, high),) = rows[["value", "low", "high"]].to_numpy(float)
    return value, low, high


def _hundredths(share: float) -> str:
    """Only a whole share reads 100, and only none reads 0."""
    rounds_to_an_end = round(100 * share) in (0, 100) and share not in (0, 1)
    return f"{100 * share:z.1f}" if rounds_to_an_end else f"{100 * share:z.0f}"
