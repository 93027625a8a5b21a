"""The few kinds of panel that the studies draw, and their tables. Each takes rows with `value`, `low` and `high`.

A figure from `grid` has one legend, outside its panels. A name keeps its colour throughout a report, heat maps of one
quantity share their scale, and an axis that is given no label is named after its column or its measure.
"""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from toylab.report.palette import GREY, Look
from toylab.report.panels import LETTER_INCHES, SMALL_TYPE, Panels, Scale

SHARE = (-0.03, 1.03)
MOST_MARKERS = 25
MOST_DODGED = 8
DODGE_INCHES = 0.03
BARS_WIDTH = 0.8
"""How much of a category's room its bars take together."""
MOST_NUMBERS = 64
PREFIXES = {"layer": "L", "head": "H"}
_MEANINGS: ContextVar[Mapping[str, object]] = ContextVar("meanings")


@contextmanager
def describing(measures: Mapping[str, object]) -> Iterator[None]:
    """Tables made inside give each of these measures in its words."""
    token = _MEANINGS.set(measures)
    try:
        yield
    finally:
        _MEANINGS.reset(token)


def literal(text: object) -> str:
    """Users' text, safe from matplotlib's mathematics."""
    return str(text).replace("$", r"\$")


def words(name: object) -> str:
    """A measure's name as a reader would write it. A subscript, as in T_h, stays."""
    return " ".join(part if part.endswith("_h") else part.replace("_", " ") for part in str(name).split(" "))


def value_name(key: str, value: Any) -> str:
    """One value of a key, in a legend or a title: `L2`, `count 3`, `next needle`."""
    if key in ("group", "run"):
        return str(value)
    if key not in PREFIXES and not isinstance(value, str | bool | np.bool_):
        return f"{words(key)} {_cell(key, value)}"
    return words(_tick_name(key, value))


def grid(rows: int, columns: int, height: float = 2.7, **options: Any) -> tuple[Panels, np.ndarray]:
    """A figure and its panels, `[row, column]`. `height` is that of one row, in inches."""
    figure = Panels(min(4.2 * max(columns, 1), 11), height * max(rows, 1))
    panels = figure.subplots(max(rows, 1), max(columns, 1), squeeze=False, **options)
    for axes in panels.flat:
        axes.tick_params(labelsize=SMALL_TYPE)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def wrapped_grid(count: int, height: float = 2.7) -> tuple[Panels, list[Axes]]:
    """A figure with so many panels, at most three to a row."""
    columns = 2 if count == 4 else min(max(count, 1), 3)
    figure, panels = grid(math.ceil(count / columns), columns, height)
    for axes in panels.flat[count:]:
        axes.remove()
    return figure, list(panels.flat[:count])


def label(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    """Name a panel and its axes. An axis that is not named keeps the label that its drawing gave it."""
    room = int(_inches_wide(axes) / (1.15 * LETTER_INCHES))
    wrapped = "\n".join(textwrap.fill(line, room) for line in str(title).split("\n"))
    # A fixed `y` spares matplotlib a search for what the title might overlap, at every drawing.
    axes.set_title(literal(wrapped), fontsize=SMALL_TYPE + 1, loc="left", y=1)
    _name_axes(axes, x, y)


def lines(
    axes: Axes,
    rows: pd.DataFrame,
    x: str,
    series: str = "group",
    share: bool = True,
    chance: float | None = None,
    log: bool = False,
) -> None:
    """A line with a band for each value of `series`, over a dotted line at `chance`. `log` is for the x axis.

    Where runs ended at different steps, the line joins only the steps that all reached. The others are hollow points,
    as is a point that has too few data for an interval, where the rest have one.
    """
    if _is_empty(axes, rows):
        return
    every = _series(axes, rows, series)
    for index, (name, look, line) in enumerate(every):
        if x == "step" and "runs" in line:
            reached_by_all = line["runs"] == line["runs"].max()
            some, line = line[~reached_by_all], line[reached_by_all]
            axes.plot(some[x], some["value"], look.marker, ms=3, color=look.colour, fillstyle="none")
        at, value, low, high = line.sort_values(x)[[x, "value", "low", "high"]].to_numpy(float).T
        marker = look.marker if len(at) <= MOST_MARKERS else ""
        (drawn,) = axes.plot(at, value, ls=look.dash, marker=marker, ms=3, color=look.colour, label=name)
        if len(every) <= MOST_DODGED and rows[x].nunique() <= MOST_DODGED:
            # A little to the side, so that no series hides another with the same values.
            inches = DODGE_INCHES * (index - (len(every) - 1) / 2)
            drawn.set_transform(axes.transData + ScaledTranslation(inches, 0, _figure(axes).dpi_scale_trans))
        if marker and 0 < (unsure := np.isnan(low) & ~np.isnan(value)).sum() < np.isfinite(value).sum():
            hollow: dict[str, Any] = {"ms": 4, "mfc": "white", "transform": drawn.get_transform()}
            axes.plot(at[unsure], value[unsure], marker, color=look.colour, **hollow)
        if len(at) > 1:
            axes.fill_between(at, low, high, color=look.colour, alpha=0.15, lw=0)
        else:
            axes.vlines(at, low, high, color=look.colour, alpha=0.5)
    _number_line(axes, rows[x], log)
    _finish(axes, rows, x, share, chance)


def seeds(
    axes: Axes, rows: pd.DataFrame, x: str, series: str = "group", share: bool = True, chance: float | None = None
) -> None:
    """A line for each run, in its series' colour, from rows that are not pooled. A lone run has its band."""
    if _is_empty(axes, rows):
        return
    for name, look, of_series in _series(axes, rows, series):
        runs = [run.sort_values(x) for _, run in of_series.groupby("run", sort=False)]
        for run in runs:
            at, value, low, high = run[[x, "value", "low", "high"]].to_numpy(float).T
            weight: dict[str, Any] = {"lw": 1.5} if len(runs) == 1 else {"lw": 1, "alpha": 0.8}
            marker = look.marker if len(at) <= MOST_MARKERS // 2 else ""
            axes.plot(at, value, ls=look.dash, marker=marker, ms=3, color=look.colour, label=name, **weight)
            if len(runs) == 1:
                axes.fill_between(at, low, high, color=look.colour, alpha=0.15, lw=0)
    _number_line(axes, rows[x], log=False)
    _finish(axes, rows, x, share, chance)


def bars(
    axes: Axes, rows: pd.DataFrame, x: str, series: str = "group", share: bool = True, chance: float | None = None
) -> None:
    """Bars with whiskers, side by side for each value of `series`, and a dotted line at `chance`."""
    if _is_empty(axes, rows):
        return
    categories = list(rows[x].unique())
    every = _series(axes, rows, series)
    width = BARS_WIDTH / len(every)
    for index, (name, look, bar) in enumerate(every):
        at = _bar_places(bar[x], categories, index, len(every))
        value, low, high = bar[["value", "low", "high"]].to_numpy(float).T
        axes.bar(at, value, width, color=look.colour, hatch=look.hatch, edgecolor="white", lw=0, label=name)
        axes.vlines(at, low, high, color="black", lw=1)
    name_categories(axes, [_tick_name(x, category) for category in categories])
    _finish(axes, rows, x, share, chance)


def points(axes: Axes, rows: pd.DataFrame, x: str, series: str = "group") -> None:
    """Each row as a small dot in its series' colour: the single runs, over the line that pools them."""
    for _, look, dots in _series(axes, rows, series):
        axes.plot(*dots[[x, "value"]].to_numpy(float).T, ".", ms=4, alpha=0.6, color=look.colour)


def points_on_bars(axes: Axes, rows: pd.DataFrame, pooled: pd.DataFrame, x: str, series: str = "group") -> None:
    """Each row as a small dot on the bar that pools it. `pooled` are the rows of the bars."""
    categories = list(pooled[x].unique())
    every = _series(axes, pooled, series)
    for index, (_, _, bar) in enumerate(every):
        dots = rows[rows[series] == bar[series].iloc[0]]
        axes.plot(_bar_places(dots[x], categories, index, len(every)), dots["value"], ".", ms=3, color="black")


def points_and_curves(axes: Axes, rows: pd.DataFrame, x: str, series: str) -> None:
    """`observed` shares as points and `predicted` ones as a line, for each value of `series`."""
    if _is_empty(axes, rows.assign(value=rows.get("observed"))):
        return
    for name, look, line in _series(axes, rows.sort_values([series, x]), series):
        axes.plot(line[x], line["observed"], look.marker, ms=3, color=look.colour)
        axes.plot(line[x], line["predicted"], ls=look.dash, color=look.colour, label=name)
    _number_line(axes, rows[x], log=False)
    _finish(axes, rows, x, share=True, chance=None)


def classes(axes: Axes, rows: pd.DataFrame, x: str, y: str, by: str = "label") -> None:
    """A cloud of states coloured by the number in `by`. The classes' means are numbered, and joined in order."""
    means = rows.groupby(by)[[x, y]].mean()
    colours: dict[str, Any] = {"cmap": "viridis", "vmin": means.index.min(), "vmax": means.index.max()}
    axes.scatter(rows[x], rows[y], c=rows[by], s=6, alpha=0.4, lw=0, rasterized=True, **colours)
    centres = means.to_numpy(float)
    numbers = _pushed_apart(centres, gap=0.085 * np.ptp(rows[[x, y]].to_numpy(float), axis=0).max())
    axes.plot(*centres.T, color="black", lw=0.8)
    axes.scatter(means[x], means[y], c=means.index, s=22, edgecolors="black", lw=0.6, zorder=3, **colours)
    axes.plot(*np.stack([centres, numbers]).transpose(2, 0, 1), color=GREY, lw=0.4)
    axes.scatter(numbers[:, 0], numbers[:, 1], s=110, c="white", edgecolors=GREY, lw=0.5, zorder=4)
    for name, (across, up) in zip(means.index, numbers, strict=True):
        axes.text(across, up, f"{name:g}", ha="center", va="center_baseline", fontsize=SMALL_TYPE - 1, zorder=5)
    axes.set_aspect("equal", adjustable="datalim")
    axes.locator_params(nbins=4)
    _name_axes(axes, x.upper(), y.upper())


def heatmap(
    axes: Axes,
    cells: pd.DataFrame,
    top: float | None = None,
    numbers: bool = False,
    quantity: str = "",
    chance: float = 0.0,
    signed: bool = False,
    every_name: bool = False,
) -> None:
    """A table as colours, with its first row on top. White is `chance`; if `signed`, red lies below it.

    The figure's heat maps of one `quantity` and `chance` share one scale. The scale reaches `top`, or else the
    largest value, and at least twice chance. The axes are named after the table's index and columns, and a long
    one names only some of its cells, unless `every_name`.
    """
    values = cells.to_numpy(float)
    scale = _widened_scale(axes, quantity, chance, signed, _reach(values, top, chance, signed))
    axes.imshow(values, norm=scale.norm, cmap=scale.colour_map, aspect="auto", interpolation="none")
    for axis, names, most in ((axes.xaxis, cells.columns, 8), (axes.yaxis, cells.index, 16)):
        every = 1 if every_name else math.ceil(len(names) / most)
        axis.set_ticks(range(0, len(names), every), [literal(_tick_name(names.name, name)) for name in names[::every]])
    _name_axes(axes, words(cells.columns.name or ""), words(cells.index.name or ""))
    if numbers and values.size <= MOST_NUMBERS:
        style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": SMALL_TYPE - 1, "in_layout": False}
        for (row, column), value in np.ndenumerate(values):
            if not math.isnan(value):
                scale.numbers[axes.text(column, row, f"{value:z.2f}", **style)] = value


def logarithmic(axes: Axes) -> None:
    """Give a panel a logarithmic y axis, if its lines span over a power of ten."""
    if axes.dataLim.y1 > 10 * axes.dataLim.minposy:
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda number, _: _short_number(number)))
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 3)))
        axes.yaxis.set_minor_locator(NullLocator())


def colour(axes: Axes, name: str) -> str:
    """The colour of a thing, for a drawing of one's own."""
    return _figure(axes).looks([name])[0].colour


def legend(axes: Axes) -> None:
    """Put whatever has a label in this panel into the figure's legend. Use it in place of `axes.legend`."""
    artists, names = axes.get_legend_handles_labels()
    _figure(axes).add_to_legend(dict(zip(names, artists, strict=True)))


def interval_text(value: float, low: float, high: float) -> str | None:
    if math.isnan(value):
        return None
    digits = 3 if abs(value) < 100 else 0
    if any(1e-5 <= abs(end) < 5e-4 for end in (low, high)):  # A verdict may turn on which side of zero an end lies.
        digits = 5
    ends = "no interval" if math.isnan(low) else f"{low:.{digits}f}, {high:.{digits}f}"
    return f"{value:.{digits}f} [{ends}]"


def sizes(rows: pd.DataFrame) -> str:
    """How many observations lie behind each of these estimates, as `n = 30 to 100`."""
    fewest, most = rows["n"].min(), rows["n"].max()
    return f"n = {fewest:,.0f} to {most:,.0f}" if most > fewest else f"n = {fewest:,.0f}"


def readable(rows: pd.DataFrame, columns: Sequence[str], quantity: str | Mapping[str, object] = "") -> pd.DataFrame:
    """Some columns of pooled rows as text; then each number's quantity, its estimate, and its runs and n.

    `quantity` says in words what the numbers are: for all rows, or by measure. The default is what the study declares.
    """
    named = [column for column in columns if column in rows and column not in ("measure", "runs", "n")]
    shown = pd.DataFrame({column: [_cell(column, value) for value in rows[column]] for column in named})
    if quantity and isinstance(quantity, str):
        shown["quantity"] = [quantity] * len(rows)
    elif "measure" in rows:
        meanings = quantity if isinstance(quantity, Mapping) else _MEANINGS.get({})
        shown["quantity"] = [str(meanings.get(measure, words(measure))) for measure in rows["measure"]]
    pooled = "runs" in rows and (rows["runs"] > 1).any()
    heading = "mean [range of the seeds' intervals]" if pooled else "estimate [95% interval]"
    shown[heading] = [interval_text(*row) for row in rows[["value", "low", "high"]].to_numpy(float)]
    if pooled:
        shown["runs"] = [_cell("runs", count) for count in rows["runs"]]
    if "n" in rows:
        shown["n"] = ["" if pd.isna(count) else f"{count:,.0f}" for count in rows["n"]]
    return shown


def _bar_places(values: pd.Series, categories: list[Any], series: int, of: int) -> np.ndarray:
    """Where the bars of one series stand, among those `of` all."""
    offset = BARS_WIDTH * ((series + 0.5) / of - 0.5)
    return np.array([categories.index(value) for value in values]) + offset


def _pushed_apart(points: np.ndarray, gap: float) -> np.ndarray:
    """For each point, the nearest place for its label that is `gap` from the other labels and clear of all points."""
    turns = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    offsets = np.concatenate([ring * gap * np.c_[np.cos(turns), np.sin(turns)] for ring in np.arange(0.9, 9, 0.5)])
    taken = list(points)
    for point in points:
        places = point + offsets
        room = np.linalg.norm(places[:, None] - np.array(taken), axis=2)
        room[:, : len(points)] *= 1.25  # A point is smaller than a label.
        taken.append(places[np.argmax(room.min(axis=1) >= gap)])
    return np.array(taken[len(points) :])


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, str):
        return value
    return PREFIXES.get(column, "") + (f"{value:g}" if isinstance(value, float) else str(value))


def _tick_name(column: object, value: Any) -> str:
    return "embedding" if column == "layer" and value == 0 else _cell(str(column), value)


def _figure(axes: Axes) -> Panels:
    if not isinstance(axes.figure, Panels):
        raise TypeError("These panels are drawn in a figure from charts.grid.")
    return axes.figure


def _inches_wide(axes: Axes) -> float:
    """About how wide a panel will be, once it is laid out."""
    place = axes.get_subplotspec()
    assert place is not None
    widths = np.asarray(place.get_gridspec().get_width_ratios())
    return _figure(axes).get_figwidth() * sum(widths[column] for column in place.colspan) / sum(widths) - 0.6


def _series(axes: Axes, rows: pd.DataFrame, series: str) -> list[tuple[str, Look, pd.DataFrame]]:
    """Each series' name in the legend, its look and its rows."""
    numbered = pd.api.types.is_numeric_dtype(rows[series]) and not pd.api.types.is_bool_dtype(rows[series])
    parts = list(rows.groupby(series, sort=numbered))
    names = [value_name(series, name) for name, _ in parts]
    looks = _figure(axes).looks(names, ordered=numbered)
    return [(literal(name), look, part) for name, look, (_, part) in zip(names, looks, parts, strict=True)]


def _number_line(axes: Axes, values: pd.Series, log: bool) -> None:
    places = np.unique(values.dropna().to_numpy(float))
    if log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        if len(places) <= 6:
            axes.set_xticks(places, [_short_number(place) for place in places])
        return
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=bool((places % 1 == 0).all()), min_n_ticks=1))
    if values.name == "layer":
        axes.xaxis.set_major_formatter(FuncFormatter(lambda layer, _: f"L{layer:g}" if layer else "emb."))
    else:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda number, _: _short_number(number)))


def _short_number(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e6 else f"{number:.3g}"


def name_categories(axes: Axes, names: Sequence[str]) -> None:
    """Names wrap under their bars, or lean if a word is too long for that."""
    room = max(int(_inches_wide(axes) / len(names) / LETTER_INCHES), 1)
    names = [words(name) for name in names]
    if all(len(word) <= room for name in names for word in name.split()):
        axes.set_xticks(range(len(names)), [literal(textwrap.fill(name, room)) for name in names])
    else:
        leaning = [literal(textwrap.fill(name, 24)) for name in names]
        axes.set_xticks(range(len(names)), leaning, rotation=35, ha="right", rotation_mode="anchor")


def _name_axes(axes: Axes, x: str, y: str) -> None:
    if x:
        axes.set_xlabel(literal(x), fontsize=SMALL_TYPE)
    if y:
        axes.set_ylabel(literal(textwrap.fill(y, 30)), fontsize=SMALL_TYPE)


def _reach(values: np.ndarray, top: float | None, chance: float, signed: bool) -> float:
    """How far from chance the scale must go. Noise about chance must not fill it."""
    if top is not None:
        return top - chance
    offsets = values[np.isfinite(values)] - chance
    return max(float((np.abs(offsets) if signed else offsets).max(initial=0)), abs(chance))


def _widened_scale(axes: Axes, quantity: str, chance: float, signed: bool, reach: float) -> Scale:
    reach = max(reach, 1e-3)
    low = chance - reach if signed else chance
    high = chance + reach
    text = literal(textwrap.fill(f"{quantity} (white is chance)" if quantity and chance else quantity, 30))
    new = Scale(text, "RdBu" if signed else "Blues", Normalize(low, high))
    scale = _figure(axes).scales.setdefault((quantity or axes, chance), new)
    scale.norm.vmin, scale.norm.vmax = min(scale.norm.vmin or 0, low), max(scale.norm.vmax or 0, high)
    scale.panels.append(axes)
    return scale


def _is_empty(axes: Axes, rows: pd.DataFrame) -> bool:
    if rows["value"].notna().any():
        return False
    axes.text(0.5, 0.5, "no data", ha="center", va="center", color=GREY, transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])
    return True


def _finish(axes: Axes, rows: pd.DataFrame, x: str, share: bool, chance: float | None) -> None:
    if chance is not None:
        (look,) = _figure(axes).looks(["chance"])
        axes.axhline(chance, color=look.colour, ls=look.dash, lw=1, label="chance")
    if share:
        axes.set_ylim(SHARE)
        axes.set_yticks([0, 0.5, 1])
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=bool((rows["value"].dropna() % 1 == 0).all())))
        if axes.dataLim.y1 >= 1000:  # Matplotlib would write a power of ten where the title is.
            axes.yaxis.set_major_formatter(FuncFormatter(lambda number, _: _short_number(number)))
    measures = list(rows["measure"].unique()) if "measure" in rows else []
    _name_axes(axes, words(x), words(measures[0]) if len(measures) == 1 else "share" if share else "")
    legend(axes)
