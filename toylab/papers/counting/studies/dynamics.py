"""When does each mechanism of counting appear? The curves of Appendix G, and the order of their onsets.

The common `dynamics` study runs `behavior`, `heads` and `geometry` at each checkpoint. This adds the lag between two
onsets, and how far decoding of the running index falls from its peak. That fall is measured anew, on more inputs and
on the same tokens at both steps.
"""

from collections.abc import Iterator
from typing import ClassVar

import pandas as pd

from toylab.methods import probes
from toylab.methods.intervals import NO_DATA, Estimate, balanced_accuracy_gain
from toylab.papers.counting.methods.findings import MARGIN, stored_estimates, thinking
from toylab.papers.counting.methods.states import (
    FINAL_COUNT,
    RUNNING_INDEX,
    TARGETS,
    counted_span,
    labelled_tokens,
    position_only,
    probed_examples,
    read_samples,
    with_more_blocks,
)
from toylab.studies.dynamics import Dynamics, other_studies
from toylab.studies.heads import SCORES, score_panels
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    Note,
    Results,
    Row,
    Rule,
    Tables,
    charts,
    matching,
    measured,
)
from toylab.tasks import SPLITS, Span

ROWS = "dynamics.csv"
BY_POSITION = "dynamics_position.csv"
TARGETED_AFTER_SUCCESSOR = "T_h after U_h"
ACCURACY_AFTER_DECODING = "accuracy after NCC"
FEWEST_STEPS = 3
TOO_FEW = "there is no checkpoint between the first and the last"

CLAIMS = (
    Claim(
        "Successor-like attention comes before targeted retrieval",
        thinking("lag", of=TARGETED_AFTER_SUCCESSOR),
        above=0,
        needs=["successor_attention", "targeted_retrieval"],
        id="successor_comes_first",
        phrase="training steps from successor-like attention to targeted retrieval",
        paper="at step 400, U_h 0.267 and T_h 0.006",
    ),
    Claim(
        "The count is decodable before it can be generated",
        thinking("lag", of=ACCURACY_AFTER_DECODING),
        above=0,
        needs=["answer_query_holds_count"],
        id="decodable_first",
        phrase="training steps from a probe's reading the count to the model's saying it",
        paper="at step 400, NCC 100% and accuracy 12%",
    ),
    Claim(
        "Running-index decoding falls late in training",
        thinking("fall_from_peak"),
        above=0,
        margin=MARGIN,
        beyond=[Rule("At its peak, the probe beats position alone", thinking("peak_over_position"), above=0)],
        id="index_decoding_falls",
        phrase="how far a probe's accuracy for the index falls from its peak",
        paper="0.42 (73.7% to 31.4%)",
    ),
)


class CountingDynamics(Dynamics):
    tasks = ("counting",)
    claims = CLAIMS
    measures: ClassVar = {
        "ncc_at_final_layer": Measure(
            "balanced accuracy of NCC, in the layer chosen at the last checkpoint", by=["step", "target"]
        ),
        "lag": Measure("steps from one onset to the other", by=["of"]),
        "fall_from_peak": "balanced accuracy of NCC for the running index, at its peak minus at the end",
        "peak_over_position": "balanced accuracy for the running index, NCC at its peak minus position alone",
    }

    def measure(self, context: Context) -> Tables:
        tables = super().measure(context)
        # The claim is about a trace.
        sized = with_more_blocks(context) if context.has(Span.ITEM) else self.with_fewer_blocks(context)
        return tables | {BY_POSITION: _index_readouts(sized, tables[ROWS])}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        if ROWS not in tables:
            return
        rows = tables[ROWS]
        for target in TARGETS:
            if len(curve := _at_final_layer(rows, "by_layer", target)):
                layer = f"L{curve['layer'].iloc[0]:g}"
                yield from stored_estimates(curve, "ncc_at_final_layer", by=["step"], target=target, detail=layer)

        if rows["step"].nunique() < FEWEST_STEPS:
            yield measured("lag", NO_DATA, of=TARGETED_AFTER_SUCCESSOR, detail=TOO_FEW)
            yield measured("lag", NO_DATA, of=ACCURACY_AFTER_DECODING, detail=TOO_FEW)
            yield measured("fall_from_peak", NO_DATA, detail=TOO_FEW)
        else:
            yield from _lags(rows)
            yield from _fall_from_peak(tables.get(BY_POSITION, pd.DataFrame()))

    def show(self, results: Results) -> Iterator[Block]:
        if len(sparse := results.per_run("fall_from_peak", detail=TOO_FEW)):
            text = f"{', '.join(sparse['run'])}: {TOO_FEW}, so the lines say nothing of when anything was learnt."
            yield Note(text, warning=True)
        yield from _curves_chart(results)
        if len(results.per_run("score")):
            yield _every_head_chart(results)
        yield from other_studies(results, drawn=("behavior", "heads", "geometry"))


def _at_final_layer(rows: pd.DataFrame, measure: str, target: str) -> pd.DataFrame:
    """One of geometry's measures over the steps, in the layer that the last checkpoint chose."""
    rows = matching(rows, {"study": "geometry", "target": target})
    if rows.empty:
        return rows
    chosen = matching(rows, {"measure": "is_chosen", "value": 1})
    return matching(rows, {"measure": measure, "layer": chosen["layer"].iloc[-1]})


def _lags(rows: pd.DataFrame) -> Iterator[Row]:
    """A score's onset is where it is half way from its first value to its last, and an accuracy's where it is 50%."""
    targeted = matching(rows, {"measure": "top_score", "score": "T_h"})
    successor = matching(rows, {"measure": "top_score", "score": "U_h"})
    if len(targeted):
        later = _onset(targeted, _half_way(targeted))
        earlier = _onset(successor, _half_way(successor))
        yield _lag(TARGETED_AFTER_SUCCESSOR, later, earlier)

    accuracy = matching(rows, {"study": "behavior", "measure": "accuracy"})
    decoding = _at_final_layer(rows, "by_layer", FINAL_COUNT)
    if len(accuracy) and len(decoding):
        yield _lag(ACCURACY_AFTER_DECODING, later=_onset(accuracy, 0.5), earlier=_onset(decoding, 0.5))


def _half_way(curve: pd.DataFrame) -> float:
    return curve["value"].iloc[[0, -1]].mean()


def _onset(curve: pd.DataFrame, level: float) -> range | None:
    """The steps within which a level was first reached; None if it never is, or is met from the start."""
    reached = curve.loc[curve["value"] >= level, "step"].min()
    before = curve.loc[curve["step"] < reached, "step"]
    return range(int(before.max()) + 1, int(reached) + 1) if len(before) else None


def _lag(of: str, later: range | None, earlier: range | None) -> Row:
    """A number of steps. Its interval has all the values that the spacing of the checkpoints allows."""
    if later is None or earlier is None:
        return measured("lag", NO_DATA, of=of, detail="a curve starts at its level, or never reaches it")
    lag = Estimate(value=later[-1] - earlier[-1], low=later[0] - earlier[-1], high=later[-1] - earlier[0], n=1)
    return measured("lag", lag, of=of)


def _index_readouts(context: Context, rows: pd.DataFrame) -> pd.DataFrame:
    """Each held-out token's index, as read from its position alone, and by NCC at its peak and at the end.

    The peak is chosen on the selection split, between the first checkpoint and the last.
    """
    counted = counted_span(context)
    splits = [probed_examples(context, split) for split in SPLITS]
    to_fit, tokens = (labelled_tokens(examples, counted)[RUNNING_INDEX] for examples in splits)
    tokens = tokens.assign(position_only=position_only("ncc", to_fit, tokens))
    curve = _at_final_layer(rows, "cross_validated", RUNNING_INDEX)
    if len(curve) < FEWEST_STEPS or (between := curve.iloc[1:-1].dropna(subset="value")).empty:
        return tokens

    layer = int(curve["layer"].iloc[0])
    peak, end = int(between.loc[between["value"].idxmax(), "step"]), int(curve["step"].iloc[-1])
    for column, step in {"at_peak": peak, "at_end": end}.items():
        subject = context.checkpoints[step]()
        fit, held_out = (read_samples(subject, examples, counted, [layer])[RUNNING_INDEX] for examples in splits)
        tokens[column] = probes.predict(["ncc"], fit.layers[layer], held_out.features[layer])["ncc"]
    return tokens.assign(peak_step=peak)


def _fall_from_peak(tokens: pd.DataFrame) -> Iterator[Row]:
    if "at_peak" not in tokens:
        return
    for measure, rival in {"fall_from_peak": "at_end", "peak_over_position": "position_only"}.items():
        gain = balanced_accuracy_gain(tokens["label"], tokens["at_peak"], tokens[rival], tokens["block"])
        yield measured(measure, gain, detail=f"from step {tokens['peak_step'].iloc[0]}")


def _curves_chart(results: Results) -> Iterator[Chart]:
    curves = [(f"top head by {score}", score, results.per_run("top_score", score=score)) for score in SCORES]
    for target in TARGETS:
        curves.append((f"NCC, {target}", "balanced accuracy", results.per_run("ncc_at_final_layer", target=target)))
    curves.append(("free-running answers", "accuracy", results.per_run("accuracy", study="behavior")))
    curves = [(title, quantity, rows) for title, quantity, rows in curves if len(rows)]
    if not curves:
        return

    figure, panels = charts.wrapped_grid(len(curves), height=2.5)
    for (title, quantity, rows), axes in zip(curves, panels, strict=True):
        charts.seeds(axes, rows, "step")
        charts.label(axes, title, "step", quantity)
    yield Chart(
        "dynamics",
        "Scores and decoding during training (the paper's Figures 41E and 41F)",
        "All but accuracy are teacher-forced. The top head is chosen anew at each step; NCC stays at the layer "
        "chosen for the last checkpoint.",
        "dynamics_summary.csv",
        figure,
    )


def _every_head_chart(results: Results) -> Chart:
    figure, panels = score_panels(results, height=2.9)
    for score, run, axes in panels:
        rows = results.per_run("score", run=run.name, score=score)
        cells = rows.astype({"step": int}).pivot_table("value", "head", "step", sort=False)
        charts.heatmap(axes, cells, quantity=score, chance=results.per_run("chance", score=score)["value"].mean())
        charts.label(axes, f"{run.group}: {score}", "checkpoint (step)")
    return Chart(
        "dynamics_every_head",
        "Every head during training (the paper's Figures 41A to 41D)",
        "Each row follows one head of a group's first run through the checkpoints: a row that darkens "
        "is a head taking up that role. Checkpoints are drawn equally wide, and each score has one scale.",
        "dynamics_by_run.csv",
        figure,
    )
