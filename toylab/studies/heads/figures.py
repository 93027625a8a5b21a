"""The heads study's figures."""

import math
from itertools import product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.studies.heads.scores import SCORES, rows_of
from toylab.study import Results, charts, matching
from toylab.study.results import RunLabel

SHARE = "share of attention to needles"


def plot_heads(scores: pd.DataFrame, score: str) -> Figure:
    """Draw a heat map of each head's mean score, white at chance. It shows itself in Jupyter.

    Args:
        scores: What `head_scores` returns.
        score: "B_h", "T_h" or "U_h".

    Returns:
        A matplotlib figure.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> scores = toylab.head_scores(run.subject, run.task.examples("selection")[:5])
    >>> toylab.plot_heads(scores, "T_h").axes[0].get_ylabel()
    'layer'
    """
    figure, ((axes,),) = charts.grid(1, 1)
    _head_map(axes, rows_of(scores, score), score, score)
    return figure


def score_panels(results: Results, height: float) -> tuple[Figure, list[tuple[str, RunLabel, Axes]]]:
    """A panel for each score of each group's first run, laid out so that one score's panels can share a colour bar."""
    runs = results.first_runs()
    scores = [score for score in SCORES if len(results.per_run("score", score=score))]
    places = list(product(scores, runs))
    drawn = [(score, run) for score, run in places if len(results.per_run("score", score=score, run=run.name))]
    if len(drawn) <= 4:
        figure, panels = charts.wrapped_grid(len(drawn), height)
        return figure, [(*place, axes) for place, axes in zip(drawn, panels, strict=True)]
    figure, grid = charts.grid(len(runs), len(scores), height)
    at = dict(zip(places, grid.T.flat, strict=True))
    for place in at.keys() - drawn:
        at[place].set_axis_off()
    return figure, [(*place, at[place]) for place in drawn]


def head_maps(results: Results) -> Figure:
    scores = results.table("heads.csv")
    figure, panels = score_panels(results, height=2.3)
    for score, run, axes in panels:
        rows = matching(scores, {"run": run.name, "score": score})
        title = f"{run.group}: {score} (n = {results.per_run('score', run=run.name, score=score)['n'].max():.0f})"
        _head_map(axes, rows, score, title, rows_of(scores, score)["chance"].mean())
    return figure


def by_count(results: Results) -> Figure:
    """The top head of each retrieval score, as the needles grow in number."""
    titles = {
        "coverage_by_count": ("Top head by B_h", "share of the needles covered"),
        "picks_by_count": ("Top head by T_h", "favourite needle is right"),
    }
    shown = {measure: rows for measure in titles if len(rows := results.select(measure))}
    figure, (panels,) = charts.grid(1, len(shown))
    for (measure, rows), axes in zip(shown.items(), panels, strict=True):
        counts = rows["count"].drop_duplicates()
        reference = "one needle only" if measure == "coverage_by_count" else "chance"
        one_in_n = pd.DataFrame({"count": counts, "group": reference, "value": 1 / counts, "low": None, "high": None})
        charts.lines(axes, pd.concat([rows, one_in_n.astype({"low": float, "high": float})]), "count")
        charts.label(axes, titles[measure][0], "needles in the input", titles[measure][1])
    return figure


def attention_profiles(results: Results) -> Figure:
    """For each group's first run, its top head by T_h at each query if it has a trace, or else its top heads by B_h."""
    table = results.table("heads_profile.csv")
    runs = [run for run in results.first_runs() if run.name in table["run"].unique()]
    figure, panels = charts.wrapped_grid(len(runs), height=3)
    for run, axes in zip(runs, panels, strict=True):
        rows = matching(table, {"run": run.name})
        even, n = 1 / rows["needle"].max(), f"(n = {rows['n'].max()})"
        if len(targeted := matching(rows, {"score": "T_h"})):
            charts.heatmap(axes, targeted.pivot_table("share", "query", "needle"), top=1, quantity=SHARE, chance=even)
            charts.label(axes, f"{run.group}: {targeted['head'].iloc[0]} in the trace {n}", "needle", "item")
        else:
            shares = rows.assign(value=rows["share"], low=math.nan, high=math.nan)
            charts.lines(axes, shares, "needle", "head", share=False, chance=even)
            axes.set_ylim(0, max(3 * even, 1.1 * rows["share"].max()))
            charts.label(axes, f"{run.group}: at the answer query {n}", "needle", SHARE)
    return figure


def _head_map(axes: Axes, rows: pd.DataFrame, score: str, title: str, chance: float | None = None) -> None:
    cells = rows.pivot_table("value", "layer", "head", dropna=False)
    level = rows["chance"].mean() if chance is None else chance
    charts.heatmap(axes, cells, numbers=True, quantity=score, chance=0.0 if pd.isna(level) else level)
    charts.label(axes, title)
