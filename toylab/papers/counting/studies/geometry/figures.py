"""The geometry study's figures, and its verdict on whether a probe shows more than its baselines."""

from collections.abc import Callable, Iterator

import pandas as pd

from toylab.study import Block, Chart, Results, Table, charts, matching, wording
from toylab.study.measures import ESTIMATE

BASELINE_WORDS = {"shuffled": "shuffled labels", "position_only": "position alone", "untrained": "the untrained model"}
BASELINES = tuple(BASELINE_WORDS)
TARGETS = ("running index", "final count")
COMPONENTS = ("PC1 of the class means", "PC2 of the class means")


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
            row |= scores.loc["probe", ESTIMATE].to_dict() | scores["value"].reindex(BASELINES).to_dict()
            row["verdict"] = "confounded" if unbeaten else "beats its baselines"
            rows.append(row | {"unbeaten": " ".join(unbeaten)})
    return pd.DataFrame(rows)


def show_geometry(results: Results, cited: Callable[[str, str], str]) -> Iterator[Block]:
    verdicts = probe_verdicts(results)
    caption = (
        "The baselines are the same probe on shuffled labels, a readout "
        "of token position alone, and the same probe on the untrained model. A probe that does not beat each of "
        "them, with an interval above zero, is confounded."
    )
    chosen = verdicts["layer"] == "chosen"
    layers = [
        wording.detail(results, "chosen_layer", group=row.group, target=row.target, probe=row.probe, readout="probe")
        for row in verdicts[chosen].itertuples()
    ]
    yield Table(
        "Probes at the layer chosen by cross-validation",
        _readable(verdicts[chosen].assign(layer=layers)),
        "geometry_probes.csv",
        caption,
    )
    yield Table("Probes at every layer", _readable(verdicts[~chosen]), "geometry_probes.csv", folded=True)
    yield _decoding(results, cited("geometry_decoding", "Nearest-centroid decoding across layers"))
    yield _components(results, cited("geometry_pca", "Count geometry"))
    yield _noise(results, cited("geometry_noise", "Relative noise between adjacent counts"))
    if len(ratios := results.select("noise_ratio", target="final count")):
        yield Table(
            cited("geometry_noise_ratio", "How the noise grows with the count"),
            charts.readable(ratios, ["group", "part"], "the highest counts over the lowest"),
            "geometry_noise_ratio.csv",
            "Root mean squares over the two highest pairs of adjacent counts, over those of the two lowest. Noise "
            "grows if the separation shrinks or the spread grows; closing over spreading is above 1 if the first does "
            "more.",
        )


def _readable(verdicts: pd.DataFrame) -> pd.DataFrame:
    scores = verdicts.assign(measure=verdicts["probe"])
    words = {"ncc": "balanced accuracy", "logistic": "balanced accuracy", "ridge": "R squared"}
    shown = charts.readable(scores, ["group", "target", "probe", "layer"], words)
    for baseline in BASELINES:
        shown[charts.words(baseline)] = [None if pd.isna(value) else f"{value:.3f}" for value in verdicts[baseline]]
    return shown.assign(verdict=verdicts["verdict"].to_numpy())


def _decoding(results: Results, title: str) -> Chart:
    groups = results.groups_with("by_layer")
    figure, panels = charts.grid(len(groups), len(TARGETS), height=2.4)
    for group, row in zip(groups, panels, strict=True):
        for target, axes in zip(TARGETS, row, strict=True):
            charts.lines(axes, results.select("by_layer", group=group, target=target, probe="ncc"), "layer", "readout")
            charts.label(axes, f"{group}: {target}", "layer", "balanced accuracy")
    return Chart(
        "geometry_decoding",
        title,
        "Teacher-forced states, fitted on the selection split. The probe shows something of its own only where "
        "it lies above all three baselines. Where every item is equally long, position alone gives both labels.",
        "geometry_summary.csv",
        figure,
    )


def _components(results: Results, title: str) -> Chart:
    runs = [run for run in results.first_runs() if len(results.per_run("by_layer", run=run.name))]
    points, selection = results.table("geometry_pca.csv"), results.table("geometry_selection.csv")
    figure, panels = charts.grid(len(runs), len(TARGETS), height=3.3)
    for run, row in zip(runs, panels, strict=True):
        for target, axes in zip(TARGETS, row, strict=True):
            keys = {"run": run.name, "target": target}
            layer = matching(selection, keys | {"chosen": True})["layer"].item()
            states = matching(points, keys | {"layer": layer})
            charts.classes(axes, states, "means_pc1", "means_pc2")
            charts.label(axes, f"{run.group}: {target}, L{layer} (n = {len(states)})", *COMPONENTS)
    return Chart(
        "geometry_pca",
        title,
        "Evaluation states of each group's first run, on the first two principal components of the selection split's "
        "class means. Colour is the label, and the numbered means are joined in order. The table also has the "
        "components of the states themselves, which the tokens' identity can dominate.",
        "geometry_pca.csv",
        figure,
    )


def _noise(results: Results, title: str) -> Chart:
    figure, panels = charts.grid(2, 2, height=2.4)
    shown = [("relative_noise", target) for target in TARGETS] + [("separation", TARGETS[1]), ("spread", TARGETS[1])]
    for (measure, target), axes in zip(shown, panels.flat, strict=True):
        rows = results.select(measure, target=target)
        charts.lines(axes, rows, "label", share=False)
        charts.label(axes, target, "label n, against n + 1", charts.words(measure))
        if 0 < (typical := rows["value"].quantile(0.9)) < float("inf"):
            axes.set_ylim(0, 2 * typical)  # A ratio's interval is unbounded where two means nearly meet.
    return Chart(
        "geometry_noise",
        title,
        "Relative noise is the spread within two adjacent labels over the separation of their means, at the chosen "
        "layer: above 0.5 they overlap widely. The parts are in each model's own units. Axes cut long intervals.",
        "geometry_summary.csv",
        figure,
    )
