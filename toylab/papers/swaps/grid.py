"""The longest chain against depth and compute: `python -m toylab.papers.swaps.grid SWEEP TABLE FIGURE`.

SWEEP is the folder of a sweep over `mode`, `model.layers` and `model.mixer`, and TABLE the `runs.csv` of its analysis.
"""

import json
import sys
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MODES = {"thinking": "Thinking", "nonthinking": "Non-thinking"}
COLOURS = {"attention": "#0072b2", "gru": "#e69f00", "delta": "#882255"}
DASHES = (":", "--", "-", "-.")


def draw(sweep: Path, table: Path) -> Figure:
    """A row for each mode. Each dot, and each line against compute, is one run."""
    runs = pd.read_csv(table)
    gates = pd.concat(levels_passed(sweep / run) for run in runs["run"]).merge(runs, on="run")
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(len(MODES), 2, sharex="col", sharey="col")
    for (mode, name), (by_depth, by_compute) in zip(MODES.items(), panels, strict=True):
        against_depth(by_depth, runs[runs["mode"] == mode], trained=gates["level"].max())
        by_depth.set(title=f"{name}, on held-out inputs", ylabel="longest chain with 95% right")
        against_compute(by_compute, gates[gates["mode"] == mode])
        by_compute.set(title=f"{name}, in training", ylabel="longest chain past the gate")
    panels[-1, 0].set_xlabel("layers")
    panels[-1, 1].set_xlabel("operations so far")

    named = [line for axes in panels[0] for line in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=named, loc="outside right center", frameon=False)
    return figure


def levels_passed(run: Path) -> pd.DataFrame:
    """Each `level` of the curriculum, with the `flops` spent by the time it was passed."""
    summary = json.loads((run / "summary.json").read_text("utf-8"))
    return pd.DataFrame(summary["mastered"], columns=["level", "flops"]).assign(run=run.name)


def against_depth(axes: Axes, runs: pd.DataFrame, trained: int) -> None:
    for index, (mixer, colour) in enumerate(COLOURS.items()):
        own = runs[runs["model.mixer"] == mixer]
        means = own.groupby("model.layers")["longest_mastered"].mean()
        apart = 1.04 ** (index - 1)  # So that equal results do not hide each other.
        axes.plot(means.index * apart, means, color=colour, label=mixer)
        axes.scatter(own["model.layers"] * apart, own["longest_mastered"], color=colour, s=18, alpha=0.6)
    axes.axhspan(0, trained, color="grey", alpha=0.12, lw=0, label="trained")
    axes.set_xscale("log", base=2)
    depths = sorted(set(runs["model.layers"]))
    axes.set_xticks(depths, map(str, depths))


def against_compute(axes: Axes, gates: pd.DataFrame) -> None:
    for layers, dash in zip(sorted(set(gates["model.layers"])), DASHES, strict=False):
        axes.plot([], [], dash, color="black", lw=1, label=f"{layers} layers")
        for _, run in gates[gates["model.layers"] == layers].groupby("run"):
            colour = COLOURS[run["model.mixer"].iloc[0]]
            axes.plot(run["flops"], run["level"], dash, color=colour, lw=1, alpha=0.8)
    axes.set_xscale("log")


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2])).savefig(sys.argv[3], dpi=110)
