"""Can the running index and the final count be read from the residual stream, beyond what position gives away?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods import intervals, probes
from toylab.methods.geometry import principal_components, relative_noise
from toylab.methods.intervals import Estimate
from toylab.methods.patching import read_layers
from toylab.methods.probes import Probe, States
from toylab.report import Block
from toylab.studies.claims import Claim, Quantity
from toylab.studies.counting.geometry.figures import BASELINES, confounding, probe_verdicts, show_geometry
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, Study, identify, measured, stack
from toylab.subject import Subject
from toylab.tasks.example import Example

PROBES: tuple[Probe, ...] = ("ncc", "logistic", "ridge")


@dataclass(frozen=True)
class Sample:
    """The states of one target on one split: a row of `tokens` for each, and their features in each layer."""

    tokens: pd.DataFrame
    layers: dict[int, States]


def collect(
    subject: Subject, examples: Sequence[Example], counted: str, layers: Sequence[int] | None = None
) -> dict[str, Sample]:
    """States at the end of each `counted` span, labelled by its index, and at the answer query, by the count."""
    positions = [example.ends(counted) + example.ends("answer_query") for example in examples]
    sizes = [len(ends) for ends in positions]
    who = identify(examples)
    tokens = who.loc[who.index.repeat(sizes)].reset_index(drop=True).assign(position=np.concatenate(positions))
    slot = np.concatenate([np.arange(size) for size in sizes])
    final = slot == np.repeat(sizes, sizes) - 1
    tokens["label"] = np.where(final, tokens["count"], slot + 1)
    # A trace that repeats itself runs to indices that no correct one has.
    running = ~final & (slot < tokens["count"].max())
    present = np.arange(max(sizes)) < np.array(sizes)[:, None]
    by_layer = {
        layer: States(values.numpy()[present], tokens["label"].to_numpy(), tokens["block"].to_numpy())
        for layer, values in read_layers(subject, examples, "resid_post", positions, layers).items()
    }
    return {
        target: Sample(tokens[rows], {layer: states[rows] for layer, states in by_layer.items()})
        for target, rows in (("running index", running), ("final count", final))
    }


def _final_count(mode: str) -> Quantity:
    return Quantity(mode, "chosen_layer", target="final count", probe="ncc", readout="probe")


class Geometry(Study):
    name = "geometry"
    title = "Count representations"
    spans = ("needle", "answer_query")
    counts_needles = True
    teacher_forced = True
    claims = (
        Claim(
            "The final count is easier to decode with Thinking",
            "0.75 (99% against 24%)",
            _final_count("thinking"),
            minus=_final_count("nonthinking"),
            above=0,
            caveat=confounding,
        ),
        Claim(
            "Thinking separates the final count better than the running index",
            "0.68 (99% against 31%)",
            _final_count("thinking"),
            minus=Quantity("thinking", "chosen_layer", target="running index", probe="ncc", readout="probe"),
            above=0,
            caveat=confounding,
        ),
    )

    def measure(self, context: Context) -> Tables:
        if len({example.labels["count"] for example in context.examples("selection")}) < 2:
            raise NotMeasurable("The task has a single count, so there is nothing to decode.")
        counted = "item" if context.has("item") else "needle"

        def both_splits(subject: Subject) -> dict[str, tuple[Sample, Sample]]:
            fit, held_out = (collect(subject, context.examples(s), counted) for s in ("selection", "evaluation"))
            return {target: (fit[target], held_out[target]) for target in fit}

        untrained = {}
        if not context.brief:
            with context.attempt("The untrained-model baseline"):
                if context.untrained is None:
                    raise NotMeasurable("There is no untrained copy of this model.")
                untrained = both_splits(context.untrained())

        parts: dict[str, list[pd.DataFrame]] = {name: [] for name in ("", "_selection", "_pca", "_noise")}
        for target, (fit, held_out) in both_splits(context.subject).items():
            chosen = probes.choose_layer(fit.layers)
            for layer, states in fit.layers.items():
                keys = {"target": target, "layer": layer}
                score = probes.cross_validate(["ncc"], states)["ncc"]
                parts["_selection"].append(pd.DataFrame([keys | {"cross_validated": score, "chosen": layer == chosen}]))
                readouts = self._readouts(fit, held_out, layer, context.brief, untrained.get(target))
                parts[""] += [held_out.tokens.assign(**keys, probe=probe, **of) for probe, of in readouts.items()]
                if not context.brief:
                    coordinates, explained = principal_components(states.features, held_out.layers[layer].features)
                    components = dict(zip(("pc1", "pc2", "pc3"), coordinates.T, strict=True))
                    parts["_pca"].append(held_out.tokens.assign(**keys, **components, explained=explained))
                    noise = relative_noise(states, held_out.layers[layer])
                    parts["_noise"].append(
                        pd.DataFrame(keys | {"label": label} | asdict(e) for label, e in noise.items())
                    )
        return {f"geometry{name}.csv": stack(frames) for name, frames in parts.items()}

    def _readouts(
        self, fit: Sample, held_out: Sample, layer: int, brief: bool, untrained: tuple[Sample, Sample] | None
    ) -> dict[str, dict[str, np.ndarray]]:
        """For each probe, its predictions and those of its baselines, all fitted on the selection split."""
        states, features = fit.layers[layer], held_out.layers[layer].features
        if brief:
            return {"ncc": {"prediction": probes.predict(["ncc"], states, features)["ncc"]}}
        known, positions = fit.tokens["position"], held_out.tokens["position"]
        predictions: dict[str, dict[str, np.ndarray]] = {
            "prediction": probes.predict(PROBES, states, features),
            "shuffled": probes.predict(PROBES, probes.shuffled(states, seed=layer), features),
            "position_only": {
                probe: probes.position_baseline(probe, known, states.labels, positions) for probe in PROBES
            },
        }
        if untrained:
            predictions["untrained"] = probes.predict(
                PROBES, untrained[0].layers[layer], untrained[1].layers[layer].features
            )
        return {probe: {name: of[probe] for name, of in predictions.items()} for probe in PROBES}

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
        if "geometry_noise.csv" in tables:
            for target, layer in chosen.items():
                for row in matching(tables["geometry_noise.csv"], {"target": target, "layer": layer}).itertuples():
                    yield measured(
                        "relative_noise",
                        Estimate(row.value, row.low, row.high, row.n),
                        target=target,
                        label=row.label,
                    )

    def derive(self, results: Results) -> Tables:
        return {"geometry_probes.csv": probe_verdicts(results)}

    def show(self, results: Results) -> Iterator[Block]:
        return show_geometry(results)
