"""The few kinds of panel that the studies draw. Each takes rows with `value`, `low` and `high`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette. The modes keep the paper's colours.
PALETTE = ("#0072b2", "#e69f00", "#cc79a7", "#56b4e9", "#000000", "#d55e00", "#009e73", "#999999")
FIXED_COLOURS = {"thinking": "#d55e00", "nonthinking": "#009e73", "clean": "#777777", "chance": "#777777"}
FIXED_COLOURS |= {"majority": "#777777", "bag of tokens": "#000000"}
REFERENCES = ("clean", "chance", "majority", "bag of tokens")
SHARE = (-0.03, 1.03)


def literal(text: object) -> str:
    """Users' text, safe from matplotlib's mathematics."""
    return str(text).replace("$", r"\$")


def grid(rows: int, columns: int, height: float = 2.7, **options: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(min(4.2 * columns, 11), height * max(rows, 1)), layout="constrained")
    return figure, figure.subplots(max(rows, 1), columns, squeeze=False, **options)


def label(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    axes.set_title(literal(title), fontsize=9, loc="left", wrap=True)
    axes.set_xlabel(x, fontsize=8)
    axes.set_ylabel(y, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def lines(axes: Axes, rows: pd.DataFrame, x: str, series: str = "group", share: bool = True) -> None:
    """A line with a band for each value of `series`."""
    if _is_empty(axes, rows):
        return
    for index, (name, line) in enumerate(rows.groupby(series, sort=False)):
        line, colour = line.sort_values(x), _colour(name, index)
        at, value, low, high = line[[x, "value", "low", "high"]].to_numpy(float).T
        style = "--" if index >= len(PALETTE) or name in REFERENCES else "-"
        axes.plot(at, value, style, marker="o" if len(at) <= 25 else "", ms=3, color=colour, label=literal(name))
        if len(at) > 1:
            axes.fill_between(at, low, high, color=colour, alpha=0.15, lw=0)
        else:
            axes.vlines(at, low, high, color=colour, alpha=0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    _finish(axes, share)


def bars(axes: Axes, rows: pd.DataFrame, x: str, series: str = "group", share: bool = True) -> None:
    """Bars with whiskers, side by side for each value of `series`."""
    if _is_empty(axes, rows):
        return
    categories, groups = list(rows[x].unique()), rows.groupby(series, sort=False)
    width = 0.8 / len(groups)
    for index, (name, bar) in enumerate(groups):
        at = np.array([categories.index(category) for category in bar[x]]) + (index + 0.5) * width - 0.4
        value, low, high = bar[["value", "low", "high"]].to_numpy(float).T
        axes.bar(at, value, width, color=_colour(name, index), label=literal(name))
        axes.vlines(at, low, high, color="black", lw=1)
    axes.set_xticks(range(len(categories)), [literal(category).replace(" ", "\n", 1) for category in categories])
    _finish(axes, share)


def points_and_curves(axes: Axes, rows: pd.DataFrame, x: str, series: str) -> None:
    """`observed` shares as points and `predicted` ones as a line, for each value of `series`."""
    if _is_empty(axes, rows.assign(value=rows.get("observed"))):
        return
    for index, (name, line) in enumerate(rows.sort_values(x).groupby(series)):
        axes.plot(line[x], line["observed"], "o", ms=3, color=_colour(name, index))
        axes.plot(line[x], line["predicted"], color=_colour(name, index), label=literal(name))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    _finish(axes, share=True)


def heatmap(axes: Axes, cells: pd.DataFrame, top: float | None = None, numbers: bool = False) -> None:
    """A table as colours from zero up, with its first row on top."""
    values = cells.to_numpy(float)
    image = axes.imshow(values, vmin=0, vmax=top, aspect="auto", cmap="Blues", interpolation="nearest")
    axes.figure.colorbar(image, ax=axes).ax.tick_params(labelsize=7)
    for axis, names, most in ((axes.xaxis, cells.columns, 8), (axes.yaxis, cells.index, 12)):
        every = math.ceil(len(names) / most)
        axis.set_ticks(range(0, len(names), every), [str(name) for name in names[::every]])
    if numbers and values.size <= 64:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > 0.6 * image.get_clim()[1] else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=7, color=colour)


def interval_text(value: float, low: float, high: float) -> str | None:
    if math.isnan(value):
        return None
    digits = 3 if abs(value) < 100 else 0
    ends = "no interval" if math.isnan(low) else f"{low:.{digits}f}, {high:.{digits}f}"
    return f"{value:.{digits}f} [{ends}]"


def readable(rows: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Some columns of pooled rows as text, and then their estimates."""
    shown = pd.DataFrame({column: [_cell(value) for value in rows[column]] for column in columns if column in rows})
    shown["estimate [95% interval]"] = [interval_text(*row) for row in rows[["value", "low", "high"]].to_numpy(float)]
    return shown


def _cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:g}" if isinstance(value, float) else str(value)


def _colour(name: object, index: int) -> str:
    return FIXED_COLOURS.get(str(name), PALETTE[index % len(PALETTE)])


def _is_empty(axes: Axes, rows: pd.DataFrame) -> bool:
    if rows["value"].notna().any():
        return False
    axes.text(0.5, 0.5, "no data", ha="center", va="center", color="#777777", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])
    return True


def _finish(axes: Axes, share: bool) -> None:
    if share:
        axes.set_ylim(SHARE)
    axes.legend(fontsize=7, framealpha=0.6, edgecolor="none")
