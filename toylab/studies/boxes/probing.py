"""Fits a bank of probes in each layer and on each baseline, and scores them. Class 0 always means "not there"."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from matplotlib.axes import Axes
from torch import Tensor

from toylab.errors import NotMeasurable
from toylab.methods.intervals import Estimate, pooled_ratio, pooled_share
from toylab.methods.probe_bank import ProbeBank, majority
from toylab.methods.states import StoredStates, bags_of_tokens
from toylab.report import Table
from toylab.studies import charts
from toylab.studies.boxes.common import competence, stories_of, weakness
from toylab.studies.results import Results
from toylab.studies.study import Context, Row, measured, stack
from toylab.tasks.example import Example

BASELINES = ("majority", "bag of tokens")


@dataclass(frozen=True)
class Target:
    """Labels, and named masks over them within which accuracy is counted. The first mask is the main one."""

    labels: Int[Tensor, "row probe"]
    classes: int
    masks: Mapping[str, Bool[Tensor, "row probe"]]
    labelled: Bool[Tensor, " row"] | None = None

    def rows(self, among: Tensor) -> Tensor:
        return among if self.labelled is None else among & self.labelled


@dataclass(frozen=True)
class Sample:
    """Tokens to probe, with a row for each. `keys` has `block` and whatever else scores are wanted by."""

    examples: Sequence[Example]
    positions: Sequence[Sequence[int]]
    keys: pd.DataFrame
    targets: Mapping[str, Target]

    def fitted(self) -> Bool[Tensor, " row"]:
        """Nine of every eleven selection blocks; the rest validate."""
        if not len(self.keys):
            raise NotMeasurable("There are too few worlds to fit probes on.")
        return torch.tensor(self.keys["block"].to_numpy() // 2 % 11 < 9)

    def states(self, context: Context, layers: Sequence[int]) -> StoredStates:
        return StoredStates(context.subject, self.examples, self.positions, layers)


def check_worlds(context: Context) -> None:
    if len({example.group for example in context.examples("selection")}) < 10:
        raise NotMeasurable("There are too few worlds to fit, validate and test probes on.")


def tested_competence(context: Context) -> pd.DataFrame:
    rows = competence(context, stories_of(context, "evaluation"))
    if reason := weakness(rows):
        context.notes.append(reason)
    return rows


def probe(context: Context, selection: Sample, evaluation: Sample) -> pd.DataFrame:
    """Counts of right and wrong predictions for each target, readout, split and value of the samples' keys."""
    fitted, everything = selection.fitted(), torch.ones(len(evaluation.keys), dtype=torch.bool)
    if fitted.all() or not fitted.any() or not len(everything):
        raise NotMeasurable("There are too few worlds to fit, validate and test probes on.")
    frames = []

    def score(known: Tensor | None, unknown: Tensor | None, **keys: object) -> None:
        for name, target in selection.targets.items():
            if not (rows := target.rows(fitted)).any():
                continue
            bank = None if known is None else ProbeBank.fit(known[rows], target.labels[rows], target.classes)
            for split, sample, states, among in (
                ("validation", selection, known, ~fitted),
                ("evaluation", evaluation, unknown, everything),
            ):
                scored = sample.targets[name].rows(among)
                if bank is None or states is None:
                    predicted = majority(target.labels[rows], next(iter(target.masks.values()))[rows], target.classes)
                else:
                    predicted = bank.predict(states[scored])
                frames.append(_tally(sample, name, scored, predicted).assign(target=name, split=split, **keys))

    layers = context.swept_layers()
    known, unknown = selection.states(context, layers), evaluation.states(context, layers)
    for layer in layers:
        score(known[layer], unknown[layer], readout="probe", layer=layer)
    score(None, None, readout="majority")
    tokens = sorted({token for example in selection.examples for token in example.tokens})
    known_bags, bags = (bags_of_tokens(sample.examples, sample.positions, tokens) for sample in (selection, evaluation))
    score(known_bags.to(context.subject.backend.device), bags, readout="bag of tokens")
    return stack(frames)


def _tally(sample: Sample, name: str, rows: Tensor, predicted: Tensor) -> pd.DataFrame:
    target = sample.targets[name]
    labels = target.labels[rows]
    right, present = predicted == labels, labels != 0
    cells = {"hits": right & present, "claimed": (predicted != 0).expand_as(right), "present": present}
    for mask, counted in target.masks.items():
        cells |= {f"{mask}_right": right & counted[rows], f"{mask}_cells": counted[rows]}
    keys = sample.keys[rows.numpy()]
    counts = keys.assign(**{column: values.sum(dim=1).numpy() for column, values in cells.items()})
    return counts.groupby(list(keys), as_index=False).sum()


def masks_of(rows: pd.DataFrame) -> list[str]:
    return [column.removesuffix("_cells") for column in rows.dropna(axis=1, how="all") if column.endswith("_cells")]


def accuracy(rows: pd.DataFrame, mask: str) -> Estimate:
    return pooled_share(rows[f"{mask}_right"], rows[f"{mask}_cells"], rows["block"])


def lead(rows: pd.DataFrame, other: pd.DataFrame, mask: str) -> Estimate:
    """One accuracy less another over the same cells."""
    ours, theirs = (side.groupby("block")[[f"{mask}_right", f"{mask}_cells"]].sum() for side in (rows, other))
    return pooled_ratio(ours.iloc[:, 0] - theirs.iloc[:, 0], ours.iloc[:, 1], ours.index)


def _metrics(rows: pd.DataFrame) -> dict[str, Estimate]:
    hits, claimed, present, blocks = (rows[column] for column in ("hits", "claimed", "present", "block"))
    return {mask: accuracy(rows, mask) for mask in masks_of(rows)} | {
        "precision": pooled_share(hits, claimed, blocks),
        "recall": pooled_share(hits, present, blocks),
        "F1": pooled_share(2 * hits, claimed + present, blocks),
    }


def chosen_layer(rows: pd.DataFrame) -> int:
    """Of one target's rows: the layer with the best F1 on the validation blocks, or the earliest of those."""
    sums = rows[rows["split"] == "validation"].groupby("layer")[["hits", "claimed", "present"]].sum()
    f1 = (2 * sums["hits"] / (sums["claimed"] + sums["present"])).fillna(0)
    return int(f1.idxmax() if len(f1) else rows["layer"].min())


def estimates(table: pd.DataFrame, main_masks: Mapping[str, str]) -> Iterator[Row]:
    """Each target in each layer; in its chosen layer beside the baselines; and its gain over the better of those."""
    for target, rows in table.groupby("target", sort=False):
        tested, layer, main = rows[rows["split"] == "evaluation"], chosen_layer(rows), main_masks[target]
        if tested.empty:
            continue
        for each, part in tested.groupby("layer"):
            for metric, estimate in _metrics(part).items():
                yield measured("by_layer", estimate, target=target, metric=metric, layer=each)
        readouts = {"probe": tested[tested["layer"] == layer]} | {b: tested[tested["readout"] == b] for b in BASELINES}
        best = max(BASELINES, key=lambda baseline: readouts[baseline][f"{main}_right"].sum())
        gain = lead(readouts["probe"], readouts[best], main)
        yield measured(
            "gain", gain, target=target, detail=f"L{layer} over {best}" + " (confounded)" * (not gain.low > 0)
        )
        for readout, part in readouts.items():
            for metric, estimate in _metrics(part).items():
                detail = f"L{layer}" if readout == "probe" else None
                yield measured("chosen", estimate, target=target, metric=metric, readout=readout, detail=detail)


def draw_by_layer(axes: Axes, results: Results, group: str, target: str, main: str, metrics: Sequence[str]) -> None:
    rows = results.select("by_layer", group=group, target=target)
    curves = [rows[rows["metric"] == metric].assign(curve=metric.replace("_", " ")) for metric in metrics]
    for baseline in BASELINES:
        level = results.select("chosen", group=group, target=target, metric=main, readout=baseline)
        curves += [level.assign(layer=layer, curve=baseline) for layer in np.unique(rows["layer"])]
    charts.lines(axes, pd.concat(curves), "layer", "curve")
    charts.label(axes, f"{target}: {group}", "layer")


def summary_tables(results: Results, file: str) -> Iterator[Table]:
    yield Table(
        "Gain over the better baseline",
        charts.readable(results.select("gain"), ["group", "target", "detail"]),
        file,
        "In the main accuracy, at the layer with the best F1 on validation data. A probe whose gain has no interval "
        "above zero is marked confounded.",
    )
    yield Table(
        "Every measure at the chosen layer, beside the baselines",
        charts.readable(results.select("chosen"), ["group", "target", "metric", "readout"]),
        file,
        folded=True,
    )
