"""Turns the counts of `probing.py` into estimates: in each layer, and in a chosen layer beside the baselines."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd

from toylab.methods.intervals import Estimate, pooled_ratio, pooled_share
from toylab.papers.boxes.methods.class_counts import Counts, balanced_share
from toylab.study import Measure, Results, Row, Table, charts, matching, measured

BASELINES = ("majority", "bag of tokens")
MEASURES = {
    "by_layer": Measure("the probes' score in one layer", by=["target", "metric", "layer"]),
    "chosen": Measure("the score in the layer with the best F1 on validation data", by=["target", "metric", "readout"]),
    "gain": Measure("the probes' accuracy minus the better baseline's", by=["target"]),
    "balanced": Measure("balanced accuracy", by=["target", "readout"]),
    "balanced_gain": Measure("the probes' balanced accuracy minus the better baseline's", by=["target"]),
}


def accuracy(rows: pd.DataFrame, mask: str) -> Estimate:
    return pooled_share(rows[f"{mask}_right"], rows[f"{mask}_cells"], rows["block"])


def balanced_accuracy(rows: pd.DataFrame, minus: pd.DataFrame | None = None, within: str | None = None) -> Estimate:
    """Recall averaged over classes, less that of other rows. `within` is a key whose values also weigh the same."""

    def by_class(side: pd.DataFrame) -> Counts:
        right = side.filter(like="right_in_class_").to_numpy(float)
        size = side.filter(like="size_of_class_").to_numpy(float)
        classes = right.shape[1]
        # Each class with each value of `within` counts as a class of its own.
        strata = side[within].to_numpy(str) if within else np.full(len(side), "")
        names = np.char.add(strata[:, None], np.arange(classes).astype(str))
        return Counts(side["block"].to_numpy().repeat(classes), names.ravel(), right.ravel(), size.ravel())

    return balanced_share(by_class(rows), None if minus is None else by_class(minus))


def _f1(rows: pd.DataFrame) -> float:
    return 2 * rows["hits"].sum() / max(rows["claimed"].sum() + rows["present"].sum(), 1)


def chosen_layer(rows: pd.DataFrame, score: Callable[[pd.DataFrame], float] = _f1) -> int:
    """The layer whose validation rows have the best score, or the earliest of those."""
    layers = matching(rows, {"split": "validation"}).groupby("layer")
    scores = pd.Series({layer: score(part) for layer, part in layers}, dtype=float).dropna()
    return int(scores.idxmax() if len(scores) else rows["layer"].min())


def best_balanced_layer(rows: pd.DataFrame) -> int:
    return chosen_layer(rows, lambda part: balanced_accuracy(part).value)


def estimate(table: pd.DataFrame, main_masks: Mapping[str, str]) -> Iterator[Row]:
    """The `MEASURES` of each target. A target's gain is in accuracy within its main mask."""
    for target, rows in table.groupby("target", sort=False):
        tested = matching(rows, {"split": "evaluation"})
        if tested.empty:
            continue
        for layer, part in tested.groupby("layer"):
            for metric, score in _metrics(part).items():
                yield measured("by_layer", score, target=target, metric=metric, layer=layer)
        yield from _beside_baselines(tested, target, chosen_layer(rows), main_masks[target])
        if tested.filter(like="size_of_class_").notna().any(axis=None):
            yield from _balanced_beside_baselines(tested, target, best_balanced_layer(rows))


def _metrics(rows: pd.DataFrame) -> dict[str, Estimate]:
    """Accuracy within each of a target's masks, under the mask's name, and then the metrics that need no mask."""
    columns = rows.columns[rows.notna().any()]
    masks = [column.removesuffix("_cells") for column in columns if column.endswith("_cells")]
    metrics = {mask: accuracy(rows, mask) for mask in masks}
    metrics["precision"] = pooled_share(rows["hits"], rows["claimed"], rows["block"])
    metrics["recall"] = pooled_share(rows["hits"], rows["present"], rows["block"])
    metrics["F1"] = pooled_share(2 * rows["hits"], rows["claimed"] + rows["present"], rows["block"])
    if "size_of_class_0" in columns:
        metrics["balanced"] = balanced_accuracy(rows)
    return metrics


def _readouts(tested: pd.DataFrame, layer: int) -> dict[str, pd.DataFrame]:
    """The rows of one layer's probes, and of each baseline."""
    baselines = {name: matching(tested, {"readout": name}) for name in BASELINES}
    return {"probe": matching(tested, {"layer": layer}), **baselines}


def _beside_baselines(tested: pd.DataFrame, target: str, layer: int, mask: str) -> Iterator[Row]:
    readouts = _readouts(tested, layer)
    right, cells = f"{mask}_right", f"{mask}_cells"
    better = max(BASELINES, key=lambda baseline: readouts[baseline][right].sum())
    of_probes = readouts["probe"].groupby("block")[[right, cells]].sum()
    of_baseline = readouts[better].groupby("block")[right].sum()
    gain = pooled_ratio(of_probes[right] - of_baseline, of_probes[cells], of_probes.index)
    remark = "" if gain.low > 0 else " (confounded)"
    yield measured("gain", gain, target=target, detail=f"L{layer} over {better}{remark}")
    for readout, rows in readouts.items():
        detail = f"L{layer}" if readout == "probe" else None
        for metric, score in _metrics(rows).items():
            yield measured("chosen", score, target=target, metric=metric, readout=readout, detail=detail)


def _balanced_beside_baselines(tested: pd.DataFrame, target: str, layer: int) -> Iterator[Row]:
    readouts = _readouts(tested, layer)
    scores = {readout: balanced_accuracy(rows) for readout, rows in readouts.items()}
    for readout, score in scores.items():
        detail = f"L{layer}" if readout == "probe" else ""
        yield measured("balanced", score, target=target, readout=readout, detail=detail)
    better = max(BASELINES, key=lambda baseline: scores[baseline].value)
    gain = balanced_accuracy(readouts["probe"], minus=readouts[better])
    yield measured("balanced_gain", gain, target=target, detail=f"L{layer} over {better}")


def curves_by_layer(results: Results, target: str, metrics: Mapping[str, str]) -> pd.DataFrame:
    """Rows of `by_layer` to draw: a `curve` for each metric, by the name given, and the first one's baselines."""
    rows = results.select("by_layer", target=target)
    curves = [matching(rows, {"metric": metric}).assign(curve=name) for metric, name in metrics.items()]
    layers = rows[["group", "layer"]].drop_duplicates()
    for baseline in BASELINES:
        level = results.select("chosen", target=target, metric=next(iter(metrics)), readout=baseline)
        in_each_layer = level.drop(columns="layer").merge(layers, on="group")
        curves.append(in_each_layer.assign(measure="by_layer", curve=baseline))
    return pd.concat(curves)


def summary_tables(results: Results, file: str) -> Iterator[Table]:
    gains = pd.concat([results.select("gain"), results.select("balanced_gain")])
    yield Table(
        "Gain over the better baseline",
        charts.readable(gains, ["group", "target", "detail"]),
        file,
        "The layer is chosen on validation data: by F1 for accuracy, and by itself for balanced accuracy. Each label "
        "of each token counts in n.",
    )
    yield Table(
        "Every score at the chosen layer, beside the baselines",
        charts.readable(results.select("chosen"), ["group", "target", "metric", "readout"]),
        file,
        folded=True,
    )
