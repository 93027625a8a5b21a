"""Can the running index and the final count be read from the residual stream, beyond what position gives away?"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods import intervals, probes
from toylab.methods.geometry import adjacent_noise, along_class_means, noise_ratios, principal_components
from toylab.methods.intervals import Estimate
from toylab.methods.patching import read_layers
from toylab.methods.probes import Probe, States
from toylab.papers.counting.studies.geometry.figures import BASELINE_WORDS, BASELINES, probe_verdicts, show_geometry
from toylab.study import (
    Block,
    Context,
    NotMeasurable,
    Results,
    Row,
    Study,
    Tables,
    identify,
    matching,
    measured,
    stack,
    wording,
)
from toylab.study.results import estimate_in
from toylab.subject import Subject
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

PROBES: tuple[Probe, ...] = ("ncc", "logistic", "ridge")


@dataclass(frozen=True)
class Sample:
    """The states of one target on one split: a row of `tokens` for each, and their features in each layer."""

    tokens: pd.DataFrame
    layers: dict[int, States]


def labelled_tokens(examples: Sequence[Example], counted: str) -> dict[str, pd.DataFrame]:
    """The end of each `counted` span, labelled by its index, and the answer query, labelled by the count.

    The rows' index numbers these tokens through all examples.
    """
    positions = _positions(examples, counted)
    sizes, who = list(map(len, positions)), identify(examples)
    tokens = who.loc[who.index.repeat(sizes)].reset_index(drop=True).assign(position=np.concatenate(positions))
    slot = np.concatenate([np.arange(size) for size in sizes])
    final = slot == np.repeat(sizes, sizes) - 1
    tokens["label"] = np.where(final, tokens["count"], slot + 1)
    # A trace that repeats itself runs to indices that no correct one has.
    running = ~final & (slot < tokens["count"].max())
    return {"running index": tokens[running], "final count": tokens[final]}


def collect(
    subject: Subject, examples: Sequence[Example], counted: str, layers: Sequence[int] | None = None
) -> dict[str, Sample]:
    """The states at those tokens."""
    positions = _positions(examples, counted)
    sizes = np.array(list(map(len, positions)))
    present = np.arange(sizes.max()) < sizes[:, None]
    read = read_layers(subject, examples, "resid_post", positions, layers)
    features = {layer: values.numpy()[present] for layer, values in read.items()}

    def sample(tokens: pd.DataFrame) -> Sample:
        labels, groups = tokens["label"].to_numpy(), tokens["block"].to_numpy()
        return Sample(tokens, {layer: States(own[tokens.index], labels, groups) for layer, own in features.items()})

    return {target: sample(tokens) for target, tokens in labelled_tokens(examples, counted).items()}


def counted_span(context: Context) -> Span:
    return Span.ITEM if context.has(Span.ITEM) else Span.NEEDLE


def position_only(probe: Probe, fit: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """The labels of some tokens, guessed from their positions alone."""
    return probes.position_baseline(probe, fit["position"], fit["label"], held_out["position"])


def _readouts(
    fit: Sample, held_out: Sample, by_position: dict, untrained: tuple[Sample, Sample] | None
) -> dict[int, dict[str, dict[str, np.ndarray]]]:
    """For each layer and probe, its predictions and those of its baselines. With no `by_position`, NCC alone."""
    used = PROBES if by_position else PROBES[:1]
    features = {layer: states.features for layer, states in held_out.layers.items()}
    found = {"prediction": probes.predict_by_layer(used, fit.layers, features)}
    if by_position:
        shuffled = {layer: probes.shuffled(states, seed=layer) for layer, states in fit.layers.items()}
        found["shuffled"] = probes.predict_by_layer(used, shuffled, features)
        found["position_only"] = dict.fromkeys(fit.layers, by_position)
    if untrained:
        features = {layer: states.features for layer, states in untrained[1].layers.items()}
        found["untrained"] = probes.predict_by_layer(used, untrained[0].layers, features)
    return {n: {probe: {name: of[n][probe] for name, of in found.items()} for probe in used} for n in fit.layers}


def _layout(fit: Sample, held_out: Sample, layer: int) -> Tables:
    """One layer's principal components, and the noise between its adjacent labels."""
    coordinates, explained = principal_components(fit.layers[layer].features, held_out.layers[layer].features)
    components = dict(zip(("pc1", "pc2", "pc3"), coordinates.T, strict=True))
    plane = along_class_means(fit.layers[layer], held_out.layers[layer].features)
    components |= {"means_pc1": plane[:, 0], "means_pc2": plane[:, 1]}
    pairs = adjacent_noise(fit.layers[layer], held_out.layers[layer])
    ratios = noise_ratios(list(pairs.values()))
    return {
        "_pca": held_out.tokens.assign(**components, explained=explained),
        "_noise": pd.DataFrame({"label": label} | asdict(pair.estimate()) for label, pair in pairs.items()),
        "_noise_parts": pd.DataFrame(
            {"label": label, "part": part} | asdict(pair.estimate(part))
            for label, pair in pairs.items()
            for part in ("spread", "separation")
        ),
        "_noise_ratio": pd.DataFrame({"part": part} | asdict(ratio) for part, ratio in ratios.items()),
    }


def _positions(examples: Sequence[Example], counted: str) -> list[list[int]]:
    return [example.ends(counted) + example.ends(Span.ANSWER_QUERY) for example in examples]


class Geometry(Study):
    name = "geometry"
    title = "Count representations"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True
    teacher_forced = True
    measures: ClassVar = {
        "cross_validated": "balanced accuracy of NCC, cross-validated on the selection split",
        "by_layer": "balanced accuracy, or R squared for ridge",
        "chosen_layer": "balanced accuracy, or R squared for ridge, at the chosen layer",
        "gain_by_layer": "the probe's score minus a baseline's",
        "gain": "the probe's score minus a baseline's, at the chosen layer",
        "relative_noise": "the spread within two adjacent labels over the separation of their means",
        "spread": "the standard deviation within two adjacent labels",
        "separation": "the distance between the means of two adjacent labels",
        "noise_ratio": "the highest labels over the lowest",
    }

    def measure(self, context: Context) -> Tables:
        if len({example.labels["count"] for example in context.examples("selection")}) < 2:
            raise NotMeasurable("The task has a single count, so there is nothing to decode.")
        counted = counted_span(context)

        def both_splits(subject: Subject) -> dict[str, tuple[Sample, Sample]]:
            fit, held_out = (collect(subject, context.examples(s), counted) for s in ("selection", "evaluation"))
            return {target: (fit[target], held_out[target]) for target in fit}

        untrained = {}
        if not context.brief:
            with context.attempt("The untrained-model baseline"):
                if context.untrained is None:
                    raise NotMeasurable("There is no untrained copy of this model.")
                untrained = both_splits(context.untrained())

        parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
        for target, (fit, held_out) in both_splits(context.subject).items():
            scores = {layer: own["ncc"] for layer, own in probes.cross_validate_by_layer(["ncc"], fit.layers).items()}
            chosen = probes.choose_layer(fit.layers, scores)
            by_position = {p: position_only(p, fit.tokens, held_out.tokens) for p in PROBES if not context.brief}
            readouts = _readouts(fit, held_out, by_position, untrained.get(target))
            for layer, score in scores.items():
                keys = {"target": target, "layer": layer}
                parts["_selection"].append(pd.DataFrame([keys | {"cross_validated": score, "chosen": layer == chosen}]))
                parts[""] += [
                    held_out.tokens.assign(**keys, probe=probe, **of) for probe, of in readouts[layer].items()
                ]
                if not context.brief:
                    for name, rows in _layout(fit, held_out, layer).items():
                        parts[name].append(rows.assign(**keys))
        return {f"geometry{name}.csv": stack(frames) for name, frames in parts.items()}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        selection = tables["geometry_selection.csv"]
        chosen = selection[selection["chosen"]].set_index("target")["layer"]
        for row in selection.itertuples():
            score = Estimate(row.cross_validated, math.nan, math.nan, 1)
            yield measured("cross_validated", score, target=row.target, layer=row.layer)
        for (target, probe, layer), rows in tables["geometry.csv"].groupby(["target", "probe", "layer"], sort=False):
            ridge, keys = probe == "ridge", {"target": target, "probe": probe}
            score_of = intervals.r_squared if ridge else intervals.balanced_accuracy
            gain_of = intervals.r_squared_gain if ridge else intervals.balanced_accuracy_gain
            for column in ("prediction", *(baseline for baseline in BASELINES if baseline in rows)):
                readout = "probe" if column == "prediction" else column
                score = score_of(rows["label"], rows[column], rows["block"])
                yield measured("by_layer", score, **keys, layer=layer, readout=readout)
                if layer == chosen[target]:
                    yield measured("chosen_layer", score, **keys, readout=readout, detail=f"L{layer}")
                if column != "prediction":
                    gain = gain_of(rows["label"], rows["prediction"], rows[column], rows["block"])
                    yield measured("gain_by_layer", gain, **keys, layer=layer, readout=readout)
                    if layer == chosen[target]:
                        yield measured("gain", gain, **keys, readout=readout)
        for target, layer in chosen.items():
            noise, parts, ratios = (
                matching(tables.get(f"geometry_{name}.csv", pd.DataFrame()), {"target": target, "layer": layer})
                for name in ("noise", "noise_parts", "noise_ratio")
            )
            for row in noise.itertuples():
                yield measured("relative_noise", estimate_in(row), target=target, label=row.label)
            for row in parts.itertuples():
                yield measured(row.part, estimate_in(row), target=target, label=row.label)
            for row in ratios.itertuples():
                yield measured("noise_ratio", estimate_in(row), target=target, part=row.part)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        keys = {"group": group, "target": "final count", "probe": "ncc"}
        if not wording.has_value(probe := results.select("chosen_layer", **keys, readout="probe")):
            return
        layer = wording.detail(results, "chosen_layer", **keys, readout="probe")
        gains = results.select("gain", **keys)
        rivals = [BASELINE_WORDS[name] for name in gains.loc[~(gains["low"] > 0), "readout"]]
        verdict = f"which is no better than {' or '.join(rivals)}" if rivals else "which beats every baseline"
        yield f"A probe at the answer query in {layer} reads the count in {wording.percent(probe)} of cases, {verdict}."

    def derive(self, results: Results) -> Tables:
        return {"geometry_probes.csv": probe_verdicts(results)}

    def show(self, results: Results) -> Iterator[Block]:
        return show_geometry(results, self.cited)
