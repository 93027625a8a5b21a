"""Figures that are declared: a measure, what goes along the axis, and what tells lines and panels apart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import pandas as pd
from matplotlib.axes import Axes

from toylab.errors import UserError
from toylab.report import Block, Chart, Table, charts
from toylab.report.panels import Panels
from toylab.study.measures import NOT_KEYS, Measures, keys_of
from toylab.study.results import Results
from toylab.study.tables import matching

MOST_PANELS = 12
Keys = str | Sequence[str]


def facets(
    results: Results | pd.DataFrame,
    measure: str | Mapping[str, str],
    x: str,
    hue: str = "group",
    row: Keys = (),
    col: Keys = (),
    where: Mapping[str, Any] | None = None,
    kind: Literal["lines", "bars", "seeds"] = "lines",
    share: bool = False,
    chance: float | None = None,
    xlabel: str = "",
    ylabel: str = "",
    height: float = 2.7,
) -> Panels:
    """A figure of one measure, with a panel for each value of some keys. It has one legend, outside the panels.

    Groups of runs get panels of their own, unless `group` is named as the hue, the axis or the columns.

    Args:
        results: A study's results, or rows from their `select` or `per_run`.
        measure: What to draw. Or several, each with its name in the figure: then `measure` is a key like any other.
        x: The key along the axis.
        hue: The key that tells a panel's lines or bars apart.
        row: The keys that tell rows of panels apart.
        col: The keys that tell columns apart. With no `row`, the panels wrap at three.
        where: The value of each key that is held fixed.
        kind: `lines` or `bars` of the pooled runs with their intervals, or a line for each of the `seeds`.
        share: Whether the axis goes from 0 to 1.
        chance: Where to draw a dotted line.
        xlabel: By default, the key.
        ylabel: By default, the measure.
        height: That of one row of panels, in inches.
    """
    if isinstance(results, Results):
        results = results.by_run if kind == "seeds" else results.pooled
    names = {measure: measure} if isinstance(measure, str) else measure
    rows = matching(results, where or {})
    rows = pd.concat([rows[rows["measure"] == name].assign(measure=shown) for name, shown in names.items()])

    down, across = _as_list(row), _as_list(col)
    if "group" in rows and "group" not in (x, hue, *down, *across):
        (down if down or across else across).insert(0, "group")
    _check_all_keys_shown(rows, [x, hue, *down, *across])

    figure, panels = _panels(rows, down, across, height)
    for keys, axes in panels:
        own = matching(rows, keys)
        if kind == "seeds":
            charts.seeds(axes, own, x, hue, share, chance)
        elif kind == "bars":
            charts.bars(axes, own, x, hue, share, chance)
        else:
            charts.lines(axes, own, x, hue, share, chance)
        charts.label(axes, ", ".join(charts.value_name(*key) for key in keys.items()), xlabel, ylabel)
    return figure


def overview(name: str, title: str, measures: Measures, results: Results) -> Iterator[Block]:
    """A study's part of the report from its declarations alone: its measures against their last key."""
    file, tabled = f"{name}_summary.csv", []
    for measure, declared in measures.items():
        rows, keys = results.select(measure), keys_of(declared)
        if "head" in keys:
            if len(rows := results.per_run(measure)):
                shown = charts.readable(rows, ["run", *keys], measures)
                yield Table(str(declared), shown, f"{name}_by_run.csv", folded=True)
        elif len(rows) and (figure := _against_last_key(rows, measure, keys)):
            yield Chart(f"{name}_{measure}", str(declared), "Bands and whiskers are intervals.", file, figure)
        elif len(rows):
            tabled.append(rows)
    if tabled:
        rows = pd.concat(tabled).dropna(axis="columns", how="all")
        keys = [column for column in rows if column not in (*NOT_KEYS, "runs")]
        yield Table(title, charts.readable(pd.concat(tabled), keys, measures), file)


def _against_last_key(rows: pd.DataFrame, measure: str, keys: Sequence[str]) -> Panels | None:
    """None for a measure that has no keys, or that would take too many panels."""
    keys = [key for key in keys if key in rows and rows[key].notna().any()]
    if not keys:
        return None
    *others, x = keys
    hue = others.pop() if others else "group"
    panel_keys = others if hue == "group" else ["group", *others]
    if rows[keys].isna().any(axis=None) or (panel_keys and rows.groupby(panel_keys).ngroups > MOST_PANELS):
        return None
    is_number = pd.api.types.is_numeric_dtype(rows[x].infer_objects())
    return facets(rows, measure, x, hue, col=panel_keys, kind="lines" if is_number else "bars")


def _as_list(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def _check_all_keys_shown(rows: pd.DataFrame, shown: Sequence[str]) -> None:
    """A key that varies and is not shown would put several estimates on one point."""
    if rows.empty:
        return
    if missing := [key for key in shown if key not in rows]:
        raise UserError(f"The estimates have no key {missing[0]}.")
    point = list(dict.fromkeys([*shown, *(["run"] if "run" in rows else [])]))
    if len(repeated := rows[rows.duplicated(point, keep=False)]):
        others = [key for key in rows if key not in (*point, *NOT_KEYS - {"measure"}, "runs", "seed")]
        varying = ", ".join(key for key in others if repeated[key].nunique(dropna=False) > 1)
        raise UserError(f"These estimates also differ in {varying}. Name that as hue, or fix its value with where.")


def _panels(
    rows: pd.DataFrame, down: Sequence[str], across: Sequence[str], height: float
) -> tuple[Panels, list[tuple[dict[str, Any], Axes]]]:
    """The figure, and each panel with the keys of its rows."""
    lines, columns = _combinations(rows, down), _combinations(rows, across)
    if not down:
        figure, wrapped = charts.wrapped_grid(len(columns), height)
        return figure, list(zip(columns, wrapped, strict=True))
    figure, grid = charts.grid(len(lines), len(columns), height)
    places = [line | column for line in lines for column in columns]
    return figure, list(zip(places, grid.flat, strict=True))


def _combinations(rows: pd.DataFrame, keys: Sequence[str]) -> list[dict[str, Any]]:
    return rows[list(keys)].drop_duplicates().to_dict("records") if keys and len(rows) else [{}]
