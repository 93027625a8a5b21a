"""Probes for many labels of one token at once, in each layer and on each baseline. Class 0 means "not there".

Scores are kept as counts for each block, so a table stays small however many probes there are.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from matplotlib.axes import Axes
from torch import Tensor

from toylab.methods.class_counts import Counts, balanced_share
from toylab.methods.intervals import Estimate, pooled_ratio, pooled_share
from toylab.methods.probe_bank import ProbeBank, majority
from toylab.methods.states import StoredStates, bags_of_tokens
from toylab.study import Context, NotMeasurable, Results, Row, Table, charts, measured, stack
from toylab.tasks.example import Example

BASELINES = ("majority", "bag of tokens")
FITTED, OF_EVERY = 9, 11
"""Of the selection split's blocks. The rest validate."""
TOO_FEW = "There are too few worlds to fit, validate and test probes on."
MEASURES = {
    "by_layer": "the probes' score in one layer",
    "chosen": "the score in the layer with the best F1 on validation data",
    "gain": "the probes' accuracy minus the better baseline's",
    "balanced": "balanced accuracy",
    "balanced_gain": "the probes' balanced accuracy minus the better baseline's",
}


@dataclass(frozen=True)
class Target:
    """Labels, and named masks over them within which accuracy is counted. The first mask is the main one.

    `balanced` names the mask within which each class is also counted apart. `labelled` are the rows that have labels.
    """

    labels: Int[Tensor, "row probe"]
    classes: int
    masks: Mapping[str, Bool[Tensor, "row probe"]]
    labelled: Bool[Tensor, " row"] | None = None
    balanced: str | None = None

    def rows(self, among: Tensor) -> Tensor:
        return among if self.labelled is None else among & self.labelled


@dataclass(frozen=True)
class Sample:
    """Tokens to probe, with a row for each. `keys` has `block` and whatever else scores are wanted by."""

    examples: Sequence[Example]
    positions: Sequence[Sequence[int]]
    keys: pd.DataFrame
    targets: Mapping[str, Target]
    read: Callable[[int], Tensor] | None = None
    """The rows' states after a layer, once `read_together` has them."""

    def fitted(self) -> Bool[Tensor, " row"]:
        if not len(self.keys):
            raise NotMeasurable(TOO_FEW)
        _, ranks = np.unique(self.keys["block"], return_inverse=True)
        return torch.tensor(ranks % OF_EVERY < FITTED)

    def states(self, context: Context, layers: Sequence[int]) -> StoredStates:
        return StoredStates(context.subject, self.examples, self.positions, layers)


def read_together(context: Context, samples: Sequence[Sample]) -> list[Sample]:
    """Samples of the same examples, with their states from one pass of the model."""
    by_example = list(zip(*(sample.positions for sample in samples), strict=True))
    owners = torch.tensor([index for each in by_example for index, own in enumerate(each) for _ in own])
    positions = [[position for own in each for position in own] for each in by_example]
    states = replace(samples[0], positions=positions).states(context, context.swept_layers())

    def rows_of(index: int) -> Callable[[int], Tensor]:
        return lambda layer: states[layer][owners == index]

    return [replace(sample, read=rows_of(index)) for index, sample in enumerate(samples)]


def check_blocks(context: Context) -> None:
    if len({example.group for example in context.task.examples("selection")}) <= FITTED:
        raise NotMeasurable(TOO_FEW)


def probe(
    context: Context,
    selection: Sample,
    evaluation: Sample,
    on_fit: Callable[[str, int, ProbeBank], None] = lambda target, layer, bank: None,
) -> pd.DataFrame:
    """Counts of right and wrong predictions for each target, readout, split and value of the samples' keys."""
    fitted, everything = selection.fitted(), torch.ones(len(evaluation.keys), dtype=torch.bool)
    if fitted.all() or not len(everything):
        raise NotMeasurable(TOO_FEW)
    targets = {name: target for name, target in selection.targets.items() if target.rows(fitted).any()}
    frames = []

    def score(name: str, validated: Tensor, tested: Tensor, **keys: object) -> None:
        frames.append(_tally(selection, name, ~fitted, validated).assign(target=name, split="validation", **keys))
        frames.append(_tally(evaluation, name, everything, tested).assign(target=name, split="evaluation", **keys))

    def fit_and_score(name: str, known: Tensor, unknown: Tensor, **keys: object) -> ProbeBank:
        target, rows = targets[name], targets[name].rows(fitted)
        bank = ProbeBank.fit(known[rows], target.labels[rows], target.classes, context.subject.budget)
        tested = evaluation.targets[name].rows(everything)
        score(name, bank.predict(known[target.rows(~fitted)]), bank.predict(unknown[tested]), **keys)
        return bank

    layers = context.swept_layers()
    readers = [sample.read or sample.states(context, layers).__getitem__ for sample in (selection, evaluation)]
    for layer in layers:
        known, unknown = (read(layer) for read in readers)
        for name in targets:
            on_fit(name, layer, fit_and_score(name, known, unknown, readout="probe", layer=layer))

    tokens = sorted({token for example in selection.examples for token in example.tokens})
    known, unknown = (bags_of_tokens(sample.examples, sample.positions, tokens) for sample in (selection, evaluation))
    for name, target in targets.items():
        rows, main = target.rows(fitted), next(iter(target.masks.values()))
        commonest = majority(target.labels[rows], main[rows], target.classes)
        score(name, commonest, commonest, readout="majority")
        fit_and_score(name, known.to(context.subject.device), unknown, readout="bag of tokens")
    return stack(frames)


def _tally(sample: Sample, name: str, among: Tensor, predicted: Tensor) -> pd.DataFrame:
    target = sample.targets[name]
    rows = target.rows(among)
    labels = target.labels[rows]
    right, present = predicted == labels, labels != 0
    cells = {"hits": right & present, "claimed": (predicted != 0).expand_as(right), "present": present}
    for mask, counted in target.masks.items():
        cells |= {f"{mask}_right": right & counted[rows], f"{mask}_cells": counted[rows]}
    if target.balanced:
        for klass in range(target.classes):
            members = (labels == klass) & target.masks[target.balanced][rows]
            cells |= {f"right_in_class_{klass}": right & members, f"size_of_class_{klass}": members}
    keys = sample.keys[rows.numpy()]
    counts = keys.assign(**{column: values.sum(dim=1).numpy() for column, values in cells.items()})
    return counts.groupby(list(keys), as_index=False).sum()


def accuracy(rows: pd.DataFrame, mask: str) -> Estimate:
    return pooled_share(rows[f"{mask}_right"], rows[f"{mask}_cells"], rows["block"])


def lead(rows: pd.DataFrame, other: pd.DataFrame, mask: str) -> Estimate:
    """One accuracy less another over the same cells."""
    right, cells = f"{mask}_right", f"{mask}_cells"
    ours, theirs = (side.groupby("block")[[right, cells]].sum() for side in (rows, other))
    return pooled_ratio(ours[right] - theirs[right], ours[cells], ours.index)


def balanced(rows: pd.DataFrame, minus: pd.DataFrame | None = None, within: str | None = None) -> Estimate:
    """Recall averaged over classes, less that of other rows. `within` is a key whose values also weigh the same."""

    def by_class(side: pd.DataFrame) -> Counts:
        right, size = (side.filter(like=prefix).to_numpy(float) for prefix in ("right_in_class_", "size_of_class_"))
        strata = side[within].to_numpy(str) if within else np.full(len(side), "")
        classes = np.char.add(strata[:, None], np.arange(right.shape[1]).astype(str))
        return Counts(side["block"].to_numpy().repeat(right.shape[1]), classes.ravel(), right.ravel(), size.ravel())

    return balanced_share(by_class(rows), None if minus is None else by_class(minus))


def _metrics(rows: pd.DataFrame) -> dict[str, Estimate]:
    columns = rows.columns[rows.notna().any()]
    masks = [column.removesuffix("_cells") for column in columns if column.endswith("_cells")]
    hits, claimed, present, blocks = (rows[column] for column in ("hits", "claimed", "present", "block"))
    return {
        **{mask: accuracy(rows, mask) for mask in masks},
        "precision": pooled_share(hits, claimed, blocks),
        "recall": pooled_share(hits, present, blocks),
        "F1": pooled_share(2 * hits, claimed + present, blocks),
        **({"balanced": balanced(rows)} if "size_of_class_0" in columns else {}),
    }


def _f1(rows: pd.DataFrame) -> float:
    return 2 * rows["hits"].sum() / max(rows["claimed"].sum() + rows["present"].sum(), 1)


def chosen_layer(rows: pd.DataFrame, score: Callable[[pd.DataFrame], float] = _f1) -> int:
    """The layer whose validation rows have the best score, or the earliest of those."""
    layers = rows[rows["split"] == "validation"].groupby("layer")
    scores = pd.Series({layer: score(part) for layer, part in layers}, dtype=float).dropna()
    return int(scores.idxmax() if len(scores) else rows["layer"].min())


def best_balanced_layer(rows: pd.DataFrame) -> int:
    return chosen_layer(rows, lambda part: balanced(part).value)


def estimates(table: pd.DataFrame, main_masks: Mapping[str, str]) -> Iterator[Row]:
    """Each target in each layer; in its chosen layer beside the baselines; and its gain over the better of those."""
    for target, rows in table.groupby("target", sort=False):
        tested = rows[rows["split"] == "evaluation"]
        if tested.empty:
            continue
        for layer, part in tested.groupby("layer"):
            for metric, estimate in _metrics(part).items():
                yield measured("by_layer", estimate, target=target, metric=metric, layer=layer)
        yield from _in_the_chosen_layer(tested, chosen_layer(rows), main_masks[target], target)
        if tested.filter(like="size_of_class_").notna().any(axis=None):
            yield from _balanced_in_layer(tested, best_balanced_layer(rows), target)


def _readouts(tested: pd.DataFrame, layer: int) -> dict[str, pd.DataFrame]:
    return {"probe": tested[tested["layer"] == layer]} | {name: tested[tested["readout"] == name] for name in BASELINES}


def _in_the_chosen_layer(tested: pd.DataFrame, layer: int, main: str, target: str) -> Iterator[Row]:
    readouts = _readouts(tested, layer)
    best = max(BASELINES, key=lambda baseline: readouts[baseline][f"{main}_right"].sum())
    gain = lead(readouts["probe"], readouts[best], main)
    remark = "" if gain.low > 0 else " (confounded)"
    yield measured("gain", gain, target=target, detail=f"L{layer} over {best}{remark}")
    for readout, part in readouts.items():
        detail = f"L{layer}" if readout == "probe" else None
        for metric, estimate in _metrics(part).items():
            yield measured("chosen", estimate, target=target, metric=metric, readout=readout, detail=detail)


def _balanced_in_layer(tested: pd.DataFrame, layer: int, target: str) -> Iterator[Row]:
    readouts = _readouts(tested, layer)
    scores = {readout: balanced(part) for readout, part in readouts.items()}
    for readout, score in scores.items():
        yield measured("balanced", score, target=target, readout=readout, detail=f"L{layer}" * (readout == "probe"))
    best = max(BASELINES, key=lambda baseline: scores[baseline].value)
    gain = balanced(readouts["probe"], readouts[best])
    yield measured("balanced_gain", gain, target=target, detail=f"L{layer} over {best}")


def draw_by_layer(axes: Axes, results: Results, group: str, target: str, metrics: Mapping[str, str]) -> None:
    """Metrics under the names given, with the first one's baselines."""
    rows = results.select("by_layer", group=group, target=target)
    curves = [rows[rows["metric"] == metric].assign(curve=name) for metric, name in metrics.items()]
    for baseline in BASELINES:
        level = results.select("chosen", group=group, target=target, metric=next(iter(metrics)), readout=baseline)
        curves += [level.assign(layer=layer, curve=baseline) for layer in np.unique(rows["layer"])]
    charts.lines(axes, pd.concat(curves), "layer", "curve")


def summary_tables(results: Results, file: str) -> Iterator[Table]:
    yield Table(
        "Gain over the better baseline",
        charts.readable(
            pd.concat([results.select("gain"), results.select("balanced_gain")]), ["group", "target", "detail"]
        ),
        file,
        "The layer is chosen on validation data: by F1 for accuracy, and by itself for balanced accuracy. Each label "
        "of each token counts in n.",
    )
    chosen = results.select("chosen")
    yield Table(
        "Every score at the chosen layer, beside the baselines",
        charts.readable(chosen, ["group", "target", "metric", "readout"]),
        file,
        folded=True,
    )
