"""Is the count laid out alike when the needles are other things, or the cue is gone? Appendices D.2 and E.2."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import ClassVar

import pandas as pd

from toylab.methods import probes
from toylab.methods.geometry import centroid_cka
from toylab.methods.intervals import balanced_accuracy, difference
from toylab.methods.probes import Probe
from toylab.papers.counting.studies.geometry import collect, counted_span, position_only
from toylab.papers.counting.studies.geometry.figures import TARGETS
from toylab.study import (
    Block,
    Chart,
    Context,
    NotMeasurable,
    Results,
    Row,
    Study,
    Tables,
    charts,
    matching,
    measured,
    stack,
)
from toylab.study.results import estimate_in
from toylab.tasks.spans import Span

CLASSIFIERS: tuple[Probe, ...] = ("ncc", "logistic")
FITTED_ON = "as fitted"
CUES = ("cue", "no cue")
"""The variants that keep the needles."""


class Transfer(Study):
    name = "transfer"
    title = "Transfer between domains"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    tasks = ("needles",)
    counts_needles = True
    measures: ClassVar = {
        "accuracy": "balanced accuracy of a frozen probe",
        "transfer_loss": "balanced accuracy of NCC on the fitted needles minus on other needles",
        "cka": "linear CKA of the class means",
    }

    def measure(self, context: Context) -> Tables:
        if not (variants := context.task.variants()):
            raise NotMeasurable("It needs a task that can be put in other words.")
        subject, counted = context.subject, counted_span(context)
        fit = collect(subject, context.examples("selection"), counted)
        chosen = {target: probes.choose_layer(sample.layers) for target, sample in fit.items()}
        held_out = {}
        for name, task in {FITTED_ON: context.task, **variants}.items():
            with context.attempt(f"The variant '{name}'"):
                examples = replace(context, task=task).examples("evaluation")
                held_out[name] = collect(subject, examples, counted, sorted(set(chosen.values())))

        predictions, similarities = [], []
        for name, samples in held_out.items():
            for target, layer in chosen.items():
                known, sample, keys = fit[target], samples[target], {"target": target, "layer": layer, "variant": name}
                states = sample.layers[layer]
                by_probe = probes.predict(CLASSIFIERS, known.layers[layer], states.features)
                for probe in CLASSIFIERS:
                    by_position = position_only(probe, known.tokens, sample.tokens)
                    predictions.append(
                        sample.tokens.assign(**keys, probe=probe, prediction=by_probe[probe], position_only=by_position)
                    )
                similarities.append(keys | asdict(centroid_cka(known.layers[layer], states)))
        return {"transfer.csv": stack(predictions), "transfer_cka.csv": pd.DataFrame(similarities)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if "transfer.csv" not in tables:
            return
        for (target, variant, probe), rows in tables["transfer.csv"].groupby(
            ["target", "variant", "probe"], sort=False
        ):
            keys = {"target": target, "variant": variant, "detail": f"L{rows['layer'].iloc[0]}"}
            readouts = {probe: "prediction"} | ({"position only": "position_only"} if probe == "logistic" else {})
            for readout, column in readouts.items():
                score = balanced_accuracy(rows["label"], rows[column], rows["block"])
                yield measured("accuracy", score, **keys, readout=readout)
        for target, rows in matching(tables["transfer.csv"], {"probe": "ncc"}).groupby("target", sort=False):
            fitted, others = rows[rows["variant"] == FITTED_ON], rows[~rows["variant"].isin([FITTED_ON, *CUES])]
            scores = (balanced_accuracy(part["label"], part["prediction"], part["block"]) for part in (fitted, others))
            yield measured("transfer_loss", difference(*scores), target=target)
        for row in tables["transfer_cka.csv"].itertuples():
            yield measured("cka", estimate_in(row), target=row.target, variant=row.variant)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("cka")
        figure, panels = charts.grid(len(groups), len(TARGETS) + 1)
        for group, (*readouts, similarity) in zip(groups, panels, strict=True):
            for target, axes in zip(TARGETS, readouts, strict=True):
                charts.bars(axes, results.select("accuracy", group=group, target=target), "variant", "readout")
                charts.label(axes, f"{group}: {target}", "variant", "balanced accuracy")
            charts.bars(similarity, results.select("cka", group=group), "variant", "target")
            charts.label(similarity, group, "variant", "linear CKA of the class means")
        yield Chart(
            "transfer",
            "Frozen probes on other needles (the paper's Tables 5 and 7)",
            "Probes and class means come from the selection split of the task as given, and meet the evaluation "
            "split of each variant. The first bars of a panel are the ceiling: the same task on other seeds.",
            "transfer_summary.csv",
            figure,
        )
