"""The study's part of the report, drawn from its tables alone."""

import re
from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes

from toylab.circuits import trials
from toylab.circuits.circuit import curve_of
from toylab.circuits.diagram import draw
from toylab.studies.discovery.tables import CHECKPOINTS, CONTRASTS, EDGES, EXAMPLES, NODES, ROLES, TRIALS, roles
from toylab.study import Block, Chart, Note, Results, Table, charts, matching

SUMMARY = "discovery_summary.csv"
MOST_FOLLOWED = 10
SCORES = ("B_h", "T_h", "previous_token", "duplicate_token", "induction", "direct", "copies")


def blocks(results: Results) -> Iterator[Block]:
    figures = results.pooled[~results.pooled["measure"].isin(["by_size", "onset"])]
    yield Note(
        "A node is a head or an MLP at one span of tokens. A circuit's edges carry their senders' outputs, and every "
        "other edge carries its value on the corrupted input. The search saw only the selection split, and these "
        "figures are from the evaluation split. Only what differs within a pair can show in its circuit."
    )
    for contrast, about in results.table(CONTRASTS).groupby("contrast", sort=False):
        if (rows := matching(figures, {"contrast": contrast}).dropna(subset="value")).empty:
            continue
        descriptions = " ".join(about["description"].unique())
        yield Table(f"The circuit for '{contrast}'", charts.readable(rows, ["group"]), SUMMARY, descriptions)
        for run in results.first_runs():
            yield from _one_circuit(results, {"run": run.name, "contrast": contrast}, run.group)
    if len(recurring := roles(results)) and len(results.runs) > len(results.groups):
        counts = [f"{row.runs} of {row.runs_with_a_circuit}" for row in recurring.itertuples()]
        shown = recurring.assign(runs=counts, effect=recurring["effect"].map("{:z.2f}".format))
        caption = "A run counts if the effects of its heads with that role at that span add up to 0.05 or more."
        yield Table("Roles that recur across seeds", shown.drop(columns="runs_with_a_circuit"), ROLES, caption)


def _one_circuit(results: Results, keys: dict[str, str], group: str) -> Iterator[Block]:
    nodes, edges, example, rows, history = (
        matching(results.table(name), keys) for name in (NODES, EDGES, EXAMPLES, TRIALS, CHECKPOINTS)
    )
    if nodes.empty:
        return
    name, title = re.sub(r"\W+", "_", f"{keys['contrast']}_{group}"), f"'{keys['contrast']}' in {keys['run']}"
    faithfulness = results.per_run("faithfulness", **keys)["value"].item()
    possible = matching(results.table(CONTRASTS), keys)["possible_nodes"].item()
    yield Chart(
        f"discovery_{name}",
        f"The circuit for {title}",
        "Columns are spans, and layers rise from the tokens of one held-out pair, whose corrupted tokens are in red. "
        "A node shows its role and the faithfulness lost without it. An edge's width is its real effect, and its "
        "colour the input that it enters. Grey lanes carry outputs past the layers between. Heads differ "
        "between seeds, so each group's first run is drawn.",
        EDGES,
        draw(nodes, edges, example, faithfulness, possible),
    )
    yield Table(f"The nodes for {title}", _readable_nodes(nodes), NODES, folded=True)

    figure, (panels,) = charts.grid(1, 2 + bool(len(history)))
    _sizes(panels[0], rows)
    _agreement(panels[1], edges)
    if len(history):
        _history(panels[2], history, nodes)
    yield Chart(
        f"discovery_tests_{name}",
        f"Tests of the circuit for {title}",
        "Left: the strongest nodes and random ones, each with all edges between them, beside the pruned "
        "circuit and the ceiling. Next: each edge that real patching tried by itself."
        + " Right: the final circuit in earlier checkpoints, and what it loses there without each of its strongest "
        "nodes, as a share of the same at the last step." * bool(len(history)),
        TRIALS,
        figure,
    )


def _sizes(axes: Axes, rows: pd.DataFrame) -> None:
    curve = curve_of(rows).astype({"nodes": float})
    charts.lines(axes, curve[curve["trial"].isin([trials.STRONGEST, trials.RANDOM])], "nodes", "trial", share=False)
    for trial, name, marker in ((trials.FOUND, "the circuit", "*"), (trials.EVERYTHING, "ceiling", "s")):
        point = matching(curve, {"trial": trial})
        axes.plot(point["nodes"], point["value"], marker, color="black", ms=8 if marker == "*" else 4, label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    charts.legend(axes)
    charts.label(axes, "Faithfulness by size", "nodes", "faithfulness")


def _agreement(axes: Axes, edges: pd.DataFrame) -> None:
    for kept, name in ((False, "edge dropped"), (True, "edge kept")):
        rows = edges[edges["kept"].astype(bool) == kept]
        axes.plot(rows["estimate"], rows["effect"], ".", ms=4, color=charts.colour(axes, name), label=name)
    axes.axline((0, 0), slope=1, color=charts.colour(axes, "chance"), lw=0.6)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set_yscale("symlog", linthresh=0.01)
    charts.legend(axes)
    charts.label(axes, "Estimates and real effects", "estimated effect", "real effect")


def _history(axes: Axes, history: pd.DataFrame, nodes: pd.DataFrame) -> None:
    logits = history.pivot(index="part", columns="step", values="logits")
    logits = logits.loc[["model", "circuit", *nodes["node"].head(MOST_FOLLOWED)]]
    shares = logits.div(logits.iloc[:, -1], axis=0).rename_axis(index=None)
    charts.heatmap(axes, shares, top=1, quantity="share of the final effect")
    charts.label(axes, "When each part starts to matter", "step")


def _readable_nodes(nodes: pd.DataFrame) -> pd.DataFrame:
    shown = nodes[["node", "role", "attends_to", "promotes"]].astype(object).fillna("").reset_index(drop=True)
    ends = nodes[["effect", "low", "high"]].to_numpy(float)
    shown.insert(1, "effect [95% interval]", [charts.interval_text(*row) for row in ends])
    for score in ("importance", "attention", *SCORES):
        if nodes[score].notna().any():
            shown[score] = ["" if pd.isna(value) else f"{value:z.2f}" for value in nodes[score]]
    return shown.rename(columns=charts.words)
