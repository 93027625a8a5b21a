"""Is the count laid out alike when the needles are other things, or the cue is gone? Appendices D.2 and E.2.

1. On the selection split of the task as given, choose a layer for each target, and fit probes there.
2. Apply them, frozen, to the evaluation split of each of the task's variants.
3. Compare each variant's class means with the fitted ones, by linear CKA.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import ClassVar

import pandas as pd

from toylab.methods import probes
from toylab.methods.intervals import Estimate, balanced_accuracy, difference
from toylab.methods.probes import Probe
from toylab.papers.counting.methods.findings import nonthinking, stored_estimates, thinking
from toylab.papers.counting.methods.geometry import centroid_cka
from toylab.papers.counting.methods.states import (
    FINAL_COUNT,
    RUNNING_INDEX,
    Sample,
    counted_span,
    position_only,
    read_samples,
    sample_size,
)
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Rule,
    StatesKept,
    Study,
    Tables,
    estimates,
    facets,
    matching,
    measured,
    stack,
)
from toylab.tasks import Span

ROWS = "transfer.csv"
SIMILARITIES = "transfer_cka.csv"
CLASSIFIERS: tuple[Probe, ...] = ("ncc", "logistic")
AS_FITTED = "as fitted"
SAME_NEEDLES = (AS_FITTED, "cue", "no cue")
"""The variants that keep the needles."""

NCC_AS_FITTED = thinking("accuracy", target=FINAL_COUNT, variant=AS_FITTED, readout="ncc")
POSITION_AS_FITTED = thinking("accuracy", target=FINAL_COUNT, variant=AS_FITTED, readout="position only")
CLAIMS = (
    Claim(
        "Thinking's count readout carries over better to other needles",
        nonthinking("transfer_loss", target=FINAL_COUNT),
        minus=thinking("transfer_loss", target=FINAL_COUNT),
        above=0,
        beyond=[Rule("The probe beats position alone", NCC_AS_FITTED, minus=POSITION_AS_FITTED, above=0)],
        needs=[Rule("Thinking's probe reads the count", NCC_AS_FITTED, above=0.5)],
        id="readout_carries_over",
        phrase="how much more accuracy Non-thinking's probe loses on other needles than Thinking's",
        paper="0.15 and 0.15",
    ),
    Claim(
        "Needle states are laid out alike without the cue",
        nonthinking("cka", target=RUNNING_INDEX, variant="no cue"),
        above=0.9,
        needs=["needles_hold_index"],
        id="alike_without_cue",
        phrase="how alike the needles' states are laid out with and without the cue (CKA)",
        paper="0.9995 and 0.9996",
    ),
)


class Transfer(Study):
    name = "transfer"
    title = "Transfer between domains"
    tasks = ("needles",)
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True
    claims = CLAIMS
    measures: ClassVar = {
        "accuracy": Measure("balanced accuracy of a frozen probe", by=["target", "variant", "readout"]),
        "transfer_loss": Measure("balanced accuracy of NCC on the fitted needles minus on other needles", ["target"]),
        "cka": Measure("linear CKA of the class means", by=["target", "variant"]),
    }

    def states_kept(self, context: Context, layers: int) -> StatesKept:
        return StatesKept(in_memory=layers * sample_size(context, "selection"))

    def measure(self, context: Context) -> Tables:
        variants = context.task.variants()
        if not variants:
            raise NotMeasurable("It needs a task that can be put in other words.")
        counted = counted_span(context)
        fit = read_samples(context.subject, context.examples("selection"), counted)
        chosen = {target: probes.choose_layer(sample.layers) for target, sample in fit.items()}

        predictions = []
        similarities = []
        for variant, task in {AS_FITTED: context.task, **variants}.items():
            with context.attempt(f"The variant '{variant}'"):
                examples = replace(context, task=task).examples("evaluation")
                held_out = read_samples(context.subject, examples, counted, sorted(set(chosen.values())))
                for target, layer in chosen.items():
                    keys = {"target": target, "layer": layer, "variant": variant}
                    predictions.append(_predictions(fit[target], held_out[target], layer).assign(**keys))
                    similarity = centroid_cka(fit[target].layers[layer], held_out[target].layers[layer])
                    similarities.append(keys | asdict(similarity))
        return {ROWS: stack(predictions), SIMILARITIES: pd.DataFrame(similarities)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if ROWS not in tables:
            return
        rows = tables[ROWS].assign(detail=lambda rows: "L" + rows["layer"].astype(str))
        logistic = matching(rows, {"probe": "logistic"})
        by_position = logistic.assign(probe="position only", prediction=logistic["position_only"])
        yield from estimates(
            stack([rows, by_position]),
            {"accuracy": ("label", "prediction")},
            balanced_accuracy,
            by={"target": "target", "variant": "variant", "detail": "detail", "readout": "probe"},
        )
        for target, ncc in matching(rows, {"probe": "ncc"}).groupby("target", sort=False):
            as_fitted = _accuracy(ncc[ncc["variant"] == AS_FITTED])
            on_other_needles = _accuracy(ncc[~ncc["variant"].isin(SAME_NEEDLES)])
            yield measured("transfer_loss", difference(as_fitted, on_other_needles), target=target)
        yield from stored_estimates(tables[SIMILARITIES], "cka", by=["target", "variant"])

    def show(self, results: Results) -> Iterator[Block]:
        label = "balanced accuracy"
        yield Chart(
            "transfer",
            "Frozen probes on other needles (the paper's Tables 5 and 7)",
            "Probes come from the selection split of the task as given, and meet the evaluation split of each "
            "variant. The first bars of a panel are the ceiling: the same task on other seeds.",
            "transfer_summary.csv",
            facets(results, "accuracy", "variant", hue="readout", col="target", kind="bars", share=True, ylabel=label),
        )
        yield Chart(
            "transfer_cka",
            "The layout of the class means on other needles",
            "At 1, a variant's class means are laid out as the fitted ones are, but for a rotation and a scale.",
            "transfer_summary.csv",
            facets(results, "cka", "variant", hue="target", kind="bars", share=True, ylabel="linear CKA"),
        )


def _predictions(fit: Sample, held_out: Sample, layer: int) -> pd.DataFrame:
    """A row for each classifier and held-out token."""
    predictions = probes.predict(CLASSIFIERS, fit.layers[layer], held_out.features[layer])
    tables = []
    for probe in CLASSIFIERS:
        by_position = position_only(probe, fit.tokens, held_out.tokens)
        tables.append(held_out.tokens.assign(probe=probe, prediction=predictions[probe], position_only=by_position))
    return stack(tables)


def _accuracy(rows: pd.DataFrame) -> Estimate:
    return balanced_accuracy(rows["label"], rows["prediction"], rows["block"])
