"""Figures of the tables that patching and the lenses give."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.errors import UserError
from toylab.report import charts
from toylab.report.panels import SMALL_TYPE

MOST_NAMES = 40


def plot_patching(table: pd.DataFrame) -> Figure:
    """A heat map of the mean over pairs: layer by place, or layer by head.

    Args:
        table: From `patch_layers`, `patch_heads` or `patch_paths`.

    Returns:
        A matplotlib figure. Blue cells carry the difference between the inputs, and red ones work against it.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> pairs = run.task.contrasts("selection", 2)[0]
    >>> figure = toylab.plot_patching(toylab.patch_heads(run.subject, *pairs.columns, where="last"))
    """
    _require(table, "patch_layers, patch_heads or patch_paths", "layer", "change")
    share = "lost" if "lost" in table else "restored"
    across = "head" if "head" in table else "place"
    cells = table.pivot_table(share, "layer", across, sort=False)
    if "token" in table:
        tokens = table.groupby("place")["token"].first()
        cells = cells.rename(columns=lambda place: f"{place}: {visible(tokens[place])}").rename_axis(columns="position")
    figure, ((axes,),) = charts.grid(1, 1, height=max(2.9, 0.2 * len(cells) + 1))
    figure.set_figwidth(min(max(4.2, 0.3 * cells.shape[1] + 2), 11))
    _signed(axes, cells, f"share {share}", slanted=across == "place")
    # Each share is a change divided by the gap, which the table does not hold itself.
    gap = abs(table["change"].abs().sum() / table[share].abs().sum()) if table[share].any() else float("nan")
    charts.label(axes, f"Clean and corrupted are {gap:.3g} logits apart (n = {table['pair'].nunique()})")
    return figure


def plot_attribution(table: pd.DataFrame) -> Figure:
    """A heat map of what each head and MLP adds to the logits directly, on average.

    Args:
        table: From `attribute_logits`.

    Returns:
        A matplotlib figure. Its title has the rest of the sum: the embedding and the biases.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> clean, _, right, wrong = run.task.contrasts("selection", 2)[0].columns
    >>> figure = toylab.plot_attribution(toylab.attribute_logits(run.subject, clean, right, wrong))
    """
    _require(table, "attribute_logits", "part", "logit")
    in_blocks = table[table["layer"] > 0]
    names = ["MLP" if pd.isna(head) else f"H{head}" for head in in_blocks["head"]]
    cells = in_blocks.assign(part=names).pivot_table("logit", "layer", "part", sort=False)
    others = table[table["layer"] == 0].groupby("part")["logit"].mean()
    figure, ((axes,),) = charts.grid(1, 1, height=max(2.7, 0.2 * len(cells) + 1))
    figure.set_figwidth(min(max(4.2, 0.35 * cells.shape[1] + 2), 11))
    _signed(axes, cells, "logits added", slanted=False)
    charts.label(axes, ", ".join(f"{name} {value:+.2f}" for name, value in others.items()))
    return figure


def plot_logit_lens(table: pd.DataFrame) -> Figure:
    """The target's probability and rank after each layer: a faint line for each example, and their mean or median.

    Args:
        table: From `logit_lens`.

    Returns:
        A matplotlib figure.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> clean, _, right, _ = run.task.contrasts("selection", 2)[0].columns
    >>> figure = toylab.plot_logit_lens(toylab.logit_lens(run.subject, clean, right))
    """
    _require(table, "logit_lens", "probability", "rank")
    figure, (panels,) = charts.grid(1, 2)
    for axes, column, centre in zip(panels, ("probability", "rank"), ("mean", "median"), strict=True):
        lines, colour = table.pivot(index="layer", columns="example", values=column), charts.colour(axes, "target")
        axes.plot(lines, color=colour, alpha=0.15, lw=0.8)
        axes.plot(lines.agg(centre, axis=1), color=colour, marker="o", ms=3)
        axes.locator_params(axis="x", integer=True)
        charts.label(axes, f"The target's {column} ({centre})", "after layer (0 is the embedding)", column)
    panels[0].set_ylim(charts.SHARE)
    panels[1].set_yscale("log")
    panels[1].invert_yaxis()
    return figure


def plot_head_tables(tables: tuple[pd.DataFrame, pd.DataFrame]) -> Figure:
    """Heat maps of a head's QK and OV tables. Each row is centred, since a softmax ignores a common shift.

    Args:
        tables: From `head_tables`.

    Returns:
        A matplotlib figure.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> figure = toylab.plot_head_tables(toylab.head_tables(run.subject, toylab.Head(1, 1), range(8), run.task.spell))
    """
    if isinstance(tables, pd.DataFrame):
        raise UserError("This plot takes both of the tables that head_tables returns.")
    figure, (panels,) = charts.grid(1, 2, height=4.8)
    figure.set_figwidth(11)
    titles = {"attention logit": "QK: what each token looks for", "output logit": "OV: what attending to it promotes"}
    for axes, cells, (quantity, title) in zip(panels, tables, titles.items(), strict=True):
        centred = cells.sub(cells.mean(axis=1), axis=0).rename(index=visible, columns=visible)
        charts.heatmap(axes, centred, quantity=quantity, signed=True, every_name=len(cells) <= 100)
        axes.tick_params(labelsize=min(SMALL_TYPE, max(260 / len(cells), 3)), length=1)
        axes.tick_params(axis="x", labelrotation=90)
        charts.label(axes, title)
    return figure


def visible(token: str) -> str:
    """A token with its white space shown."""
    return token.replace("\n", "\\n").replace("\t", "\\t").strip() or "␣"


def _signed(axes: Axes, cells: pd.DataFrame, quantity: str, slanted: bool) -> None:
    """A heat map of numbers of either sign. `slanted` is for long names under the columns."""
    charts.heatmap(axes, cells, numbers=True, quantity=quantity, signed=True, every_name=cells.shape[1] <= MOST_NAMES)
    for name in axes.get_xticklabels() if slanted else ():
        name.set(rotation=45, ha="right", rotation_mode="anchor")


def _require(table: pd.DataFrame, source: str, *columns: str) -> None:
    if not isinstance(table, pd.DataFrame) or not set(columns) <= set(table):
        raise UserError(f"This plot takes the table that {source} returns.")
