"""The heads study's figures."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.studies import charts
from toylab.studies.common.heads.scores import SCORES, rows_of
from toylab.studies.results import Results, matching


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


def head_maps(results: Results) -> Figure:
    scores, runs = results.table("heads.csv"), results.first_runs()
    names = [score for score in SCORES if score in scores["score"].unique()]
    figure, panels = charts.grid(len(runs), len(names), height=2.3)
    for run, row in zip(runs, panels, strict=True):
        for score, axes in zip(names, row, strict=True):
            if len(rows := matching(scores, {"run": run.name, "score": score})):
                _head_map(axes, rows, score, f"{score}, {run.name}", rows_of(scores, score)["chance"].mean())
            else:
                axes.set_axis_off()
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
    figure, panels = charts.grid(-(-len(runs) // 3), min(len(runs), 3), height=3)
    for axes in panels.flat[len(runs) :]:
        axes.set_axis_off()
    for run, axes in zip(runs, panels.flat, strict=False):
        rows = matching(table, {"run": run.name})
        if len(targeted := matching(rows, {"score": "T_h"})):
            cells, title, y = targeted.pivot_table("share", "query", "needle"), targeted["head"].iloc[0], "item"
        else:
            cells, title, y = rows.pivot_table("share", "head", "needle", sort=False), "at the answer query", "head"
        charts.heatmap(axes, cells, top=1, quantity="share of attention to needles", chance=1 / table["needle"].max())
        charts.label(axes, f"{run.name}, {title} (n = {rows['n'].max()})", "needle", y)
    return figure


def _head_map(axes: Axes, rows: pd.DataFrame, score: str, title: str, chance: float | None = None) -> None:
    cells = rows.pivot_table("value", "layer", "head", dropna=False)
    level = rows["chance"].mean() if chance is None else chance
    charts.heatmap(axes, cells, numbers=True, quantity=score, chance=0.0 if pd.isna(level) else level)
    charts.label(axes, title)
