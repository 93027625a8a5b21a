"""The curves of Appendix G about when each mechanism of counting appears."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import NO_DATA, Estimate, balanced_accuracy, difference
from toylab.papers.counting.studies.claims.training import DYNAMICS
from toylab.papers.counting.studies.geometry import counted_span, labelled_tokens, position_only
from toylab.papers.counting.studies.geometry.figures import TARGETS
from toylab.studies.dynamics import Dynamics, other_studies
from toylab.studies.heads import SCORES, score_panels
from toylab.study import Block, Chart, Context, Note, Results, Row, Tables, as_estimate, charts, matching, measured
from toylab.study.results import estimate_in
from toylab.tasks.task import SPLITS

LAGS = ("T_h after U_h", "accuracy after NCC")
FEWEST_STEPS = 3
TOO_FEW = "there is no checkpoint between the first and the last"


class CountingDynamics(Dynamics):
    measures: ClassVar = {
        "ncc_at_final_layer": "balanced accuracy of NCC, in the layer chosen at the last checkpoint",
        "lag": "steps from one onset to the other",
        "fall_from_peak": "balanced accuracy of NCC for the running index, at its peak minus at the end",
        "peak_over_position": "balanced accuracy for the running index, NCC at its peak minus position alone",
    }
    tasks = ("counting",)
    claims = DYNAMICS

    def measure(self, context: Context) -> Tables:
        brief = replace(context, settings=replace(context.settings, blocks=context.settings.dynamics_blocks))
        fit, held_out = (labelled_tokens(brief.examples(s), counted_span(context))["running index"] for s in SPLITS)
        by_position = held_out.assign(position_only=position_only("ncc", fit, held_out))
        return super().measure(context) | {"dynamics_position.csv": by_position}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        if "dynamics.csv" not in tables:
            return
        rows = tables["dynamics.csv"]
        ncc = {target: _at_final_layer(rows, "by_layer", target) for target in TARGETS}
        for target, curve in ncc.items():
            for row in curve.itertuples():
                keys = {"target": target, "step": row.step, "detail": f"L{row.layer:g}"}
                yield measured("ncc_at_final_layer", estimate_in(row), **keys)

        if rows["step"].nunique() < FEWEST_STEPS:
            yield from (measured("lag", NO_DATA, of=of, detail=TOO_FEW) for of in LAGS)
            yield measured("fall_from_peak", NO_DATA, detail=TOO_FEW)
            return

        targeted, successor = (matching(rows, {"measure": "top_score", "score": score}) for score in ("T_h", "U_h"))
        if len(targeted):
            onsets = [_onset(curve, curve["value"].iloc[[0, -1]].mean()) for curve in (targeted, successor)]
            yield _lag(LAGS[0], *onsets)
        accuracy = matching(rows, {"study": "behavior", "measure": "accuracy"})
        if len(accuracy) and len(ncc["final count"]):
            yield _lag(LAGS[1], _onset(accuracy, 0.5), _onset(ncc["final count"], 0.5))

        earlier = _at_final_layer(rows, "cross_validated", "running index").iloc[1:-1].dropna(subset="value")
        if len(earlier):
            step, curve = earlier.loc[earlier["value"].idxmax(), "step"], ncc["running index"]
            peak, end = as_estimate(curve[curve["step"] == step]), as_estimate(curve.iloc[-1:])
            yield measured("fall_from_peak", difference(peak, end), detail=f"from step {step}")
            if (tokens := tables.get("dynamics_position.csv")) is not None:
                position = balanced_accuracy(tokens["label"], tokens["position_only"], tokens["block"])
                yield measured("peak_over_position", difference(peak, position))

    def show(self, results: Results) -> Iterator[Block]:
        if len(sparse := results.per_run("fall_from_peak", detail=TOO_FEW)):
            text = f"{', '.join(sparse['run'])}: {TOO_FEW}, so the lines say nothing of when anything was learnt."
            yield Note(text, warning=True)
        curves = {(f"top head by {s}", s): results.per_run("top_score", score=s) for s in SCORES}
        curves |= {
            (f"NCC, {target}", "balanced accuracy"): results.per_run("ncc_at_final_layer", target=target)
            for target in TARGETS
        }
        curves["free-running answers", "accuracy"] = results.per_run("accuracy", study="behavior")
        curves = {names: rows for names, rows in curves.items() if len(rows)}
        figure, panels = charts.wrapped_grid(len(curves), height=2.5)
        for ((title, quantity), rows), axes in zip(curves.items(), panels, strict=True):
            charts.seeds(axes, rows, "step")
            charts.label(axes, title, "step", quantity)
        chart = Chart(
            "dynamics",
            "Scores and decoding during training (the paper's Figures 41E and 41F)",
            "All but accuracy are teacher-forced. The top head is chosen anew at each step; NCC stays at the layer "
            "chosen for the last checkpoint.",
            "dynamics_summary.csv",
            figure,
        )
        if curves:
            yield chart
        if len(results.per_run("score")):
            yield _every_head(results)
        yield from other_studies(results, drawn=("behavior", "heads", "geometry"))


def _at_final_layer(rows: pd.DataFrame, measure: str, target: str) -> pd.DataFrame:
    """A geometry measure over the steps, in the layer that the last checkpoint chose."""
    rows = matching(rows, {"study": "geometry", "target": target})
    if rows.empty:
        return rows
    layer = int(matching(rows, {"measure": "chosen_layer"})["detail"].iloc[-1].removeprefix("L"))
    return matching(rows, {"measure": measure, "layer": layer})


def _onset(curve: pd.DataFrame, level: float) -> range | None:
    """The steps within which a level was first reached; None if it never is, or is met from the start."""
    step = curve.loc[curve["value"] >= level, "step"].min()
    before = curve.loc[curve["step"] < step, "step"]
    return range(int(before.max()) + 1, int(step) + 1) if len(before) else None


def _lag(of: str, later: range | None, earlier: range | None) -> Row:
    """A number of steps, with all the values that the spacing of the checkpoints allows."""
    if later is None or earlier is None:
        return measured("lag", NO_DATA, of=of, detail="a curve starts at its level, or never reaches it")
    return measured("lag", Estimate(later[-1] - earlier[-1], later[0] - earlier[-1], later[-1] - earlier[0], 1), of=of)


def _every_head(results: Results) -> Chart:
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
