"""The geometry study's figures, and its verdict on whether a probe shows more than its baselines."""

from collections.abc import Iterator

import pandas as pd

from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.results import Results, matching

BASELINES = ("shuffled", "position_only", "untrained")
TARGETS = ("running index", "final count")


def probe_verdicts(results: Results) -> pd.DataFrame:
    """Each probe beside its baselines. It is confounded unless its gain over each has an interval above zero."""
    rows = []
    for score, gain, layer in (("chosen_layer", "gain", []), ("by_layer", "gain_by_layer", ["layer"])):
        keys = ["group", "target", "probe", *layer]
        gains = dict(list(results.select(gain).groupby(keys)))
        for key, readouts in results.select(score).groupby(keys, sort=False):
            scores, margins = readouts.set_index("readout"), gains[key].set_index("readout")
            unbeaten = [name for name in margins.index if not margins.loc[name, "low"] > 0]
            row = dict(zip(keys, key, strict=True))
            row["layer"] = f"L{row['layer']:g}" if layer else "chosen"
            row |= (
                scores.loc["probe", ["value", "low", "high"]].to_dict() | scores["value"].reindex(BASELINES).to_dict()
            )
            rows.append(
                row
                | {
                    "verdict": "confounded" if unbeaten else "beats its baselines",
                    "unbeaten": " ".join(unbeaten),
                }
            )
    return pd.DataFrame(rows)


def confounding(results: Results, group: str) -> str:
    gains = results.select("gain", group=group, target="final count", probe="ncc")
    unbeaten = gains.loc[~(gains["low"] > 0), "readout"]
    return f"confounded: the final count's probe does not beat {', '.join(unbeaten)}" if len(unbeaten) else ""


def show_geometry(results: Results) -> Iterator[Block]:
    verdicts = probe_verdicts(results)
    caption = (
        "Balanced accuracy, or R squared for ridge. The baselines are the same probe on shuffled labels, a readout "
        "of token position alone, and the same probe on the untrained model. A probe that does not beat each of "
        "them, with an interval above zero, is confounded."
    )
    chosen = verdicts["layer"] == "chosen"
    yield Table(
        "Probes at the layer chosen by cross-validation",
        _readable(verdicts[chosen]),
        "geometry_probes.csv",
        caption,
    )
    yield Table("Probes at every layer", _readable(verdicts[~chosen]), "geometry_probes.csv", folded=True)
    yield _decoding(results)
    yield _components(results)
    yield _noise(results)


def _readable(verdicts: pd.DataFrame) -> pd.DataFrame:
    shown = charts.readable(verdicts, ["group", "target", "probe", "layer"])
    for baseline in BASELINES:
        shown[baseline] = [None if pd.isna(value) else f"{value:.3f}" for value in verdicts[baseline]]
    return shown.assign(verdict=verdicts["verdict"].to_numpy())


def _decoding(results: Results) -> Chart:
    figure, panels = charts.grid(len(results.groups), len(TARGETS), height=2.4)
    for group, row in zip(results.groups, panels, strict=True):
        for target, axes in zip(TARGETS, row, strict=True):
            charts.lines(axes, results.select("by_layer", group=group, target=target, probe="ncc"), "layer", "readout")
            charts.label(axes, f"{target}: {group}", "layer", "balanced accuracy")
    return Chart(
        "geometry_decoding",
        "Nearest-centroid decoding across layers (the paper's Figure 38)",
        "Teacher-forced states, fitted on the selection split. The probe shows something of its own only where "
        "it lies above all three baselines; in the paper's trace, position alone gives both labels.",
        "geometry_summary.csv",
        figure,
    )


def _components(results: Results) -> Chart:
    runs, points, selection = (
        [run for run in results.first_runs() if len(results.per_run("by_layer", run=run.name))],
        results.table("geometry_pca.csv"),
        results.table("geometry_selection.csv"),
    )
    figure, panels = charts.grid(len(runs), len(TARGETS), height=3.3, subplot_kw={"projection": "3d"})
    for run, row in zip(runs, panels, strict=True):
        for target, axes in zip(TARGETS, row, strict=True):
            keys = {"run": run.name, "target": target}
            layer = matching(selection, keys | {"chosen": True})["layer"].item()
            states = matching(points, keys | {"layer": layer})
            cloud, means = (
                states[["pc1", "pc2", "pc3"]],
                states.groupby("label")[["pc1", "pc2", "pc3"]].mean(),
            )
            axes.scatter(*cloud.to_numpy().T, c=states["label"], s=4, alpha=0.35, lw=0, rasterized=True)
            axes.plot(*means.to_numpy().T, color="black", lw=0.8)
            marks = axes.scatter(*means.to_numpy().T, c=means.index, s=35, edgecolors="black", depthshade=False)
            figure.colorbar(marks, ax=axes, shrink=0.6).ax.tick_params(labelsize=7)
            axes.set(xticklabels=[], yticklabels=[], zticklabels=[], aspect="equal")
            title = f"{target}: {run.name}\nL{layer}, {states['explained'].iloc[0]:.0%} of the variance"
            axes.set_title(charts.literal(title), fontsize=9)
    return Chart(
        "geometry_pca",
        "Count geometry (the paper's Figure 37)",
        "Evaluation states of each group's first run, on the first three principal components of the selection "
        "states. Colour is the label, and the outlined class means are joined in order.",
        "geometry_pca.csv",
        figure,
    )


def _noise(results: Results) -> Chart:
    figure, (panels,) = charts.grid(1, len(TARGETS))
    for target, axes in zip(TARGETS, panels, strict=True):
        rows = results.select("relative_noise", target=target)
        charts.lines(axes, rows, "label", share=False)
        charts.label(axes, target, "label n, against n + 1", "relative noise")
        if (typical := rows["value"].quantile(0.9)) > 0 and typical < float("inf"):
            axes.set_ylim(0, 2 * typical)  # A ratio's interval is unbounded where two means nearly meet.
    return Chart(
        "geometry_noise",
        "Relative noise between adjacent labels (the paper's Eq. 1)",
        "The spread within two adjacent labels over the distance between them, at the chosen layer: above 0.5 "
        "they overlap widely. The axis is cut where intervals run off it.",
        "geometry_summary.csv",
        figure,
    )
