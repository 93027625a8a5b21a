"""The curves and the claims of Appendix G about when each mechanism of counting appears."""

import math
from collections.abc import Iterator

import pandas as pd

from toylab.methods.intervals import NO_DATA, Estimate, difference
from toylab.report import Block, Chart
from toylab.studies import charts
from toylab.studies.claims import Claim, Quantity
from toylab.studies.common.dynamics import Dynamics, other_studies
from toylab.studies.common.heads import SCORES
from toylab.studies.counting.geometry.figures import TARGETS
from toylab.studies.results import Results, Tables, as_estimate, matching
from toylab.studies.study import Row, measured


def _no_baselines(results: Results, group: str) -> str:
    return "NCC has no baselines here: see whether position alone gives the label, under Count representations"


class CountingDynamics(Dynamics):
    claims = (
        Claim(
            "Successor-like attention comes before targeted retrieval",
            "at step 400, U_h 0.267 and T_h 0.006",
            Quantity("thinking", "lag", of="T_h after U_h"),
            above=0,
        ),
        Claim(
            "The count is decodable before it can be generated",
            "at step 400, NCC 100% and accuracy 12%",
            Quantity("thinking", "lag", of="accuracy after NCC"),
            above=0,
            caveat=_no_baselines,
        ),
        Claim(
            "Running-index decoding falls late in training",
            "0.42 (73.7% to 31.4%)",
            Quantity("thinking", "fall_from_peak"),
            above=0,
            caveat=_no_baselines,
        ),
    )

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        if "dynamics.csv" not in tables:
            return
        rows = tables["dynamics.csv"]
        ncc = {target: _at_final_layer(rows, "by_layer", target) for target in TARGETS}
        for target, curve in ncc.items():
            for row in curve.itertuples():
                estimate = Estimate(row.value, row.low, row.high, row.n)
                yield measured("ncc_at_final_layer", estimate, target=target, step=row.step, detail=f"L{row.layer:g}")

        targeted, successor = (matching(rows, {"measure": "top_score", "score": score}) for score in ("T_h", "U_h"))
        if len(targeted):
            reached = [_first_step(curve, curve["value"].iloc[-1] / 2) for curve in (targeted, successor)]
            yield _lag("T_h after U_h", *reached)
        accuracy = matching(rows, {"study": "behavior", "measure": "accuracy"})
        if len(accuracy) and len(ncc["final count"]):
            yield _lag("accuracy after NCC", _first_step(accuracy, 0.5), _first_step(ncc["final count"], 0.5))
        earlier = _at_final_layer(rows, "cross_validated", "running index").iloc[1:-1].dropna(subset="value")
        if len(earlier):
            peak, curve = earlier.loc[earlier["value"].idxmax(), "step"], ncc["running index"]
            fall = difference(as_estimate(curve[curve["step"] == peak]), as_estimate(curve.iloc[-1:]))
            yield measured("fall_from_peak", fall, detail=f"from step {peak}")

    def show(self, results: Results) -> Iterator[Block]:
        curves = {f"top {score}": results.select("top_score", score=score) for score in SCORES}
        curves |= {f"NCC, {target}": results.select("ncc_at_final_layer", target=target) for target in TARGETS}
        curves["free-running accuracy"] = results.select("accuracy", study="behavior")
        figure, panels = charts.grid(2, 3, height=2.5)
        for (title, rows), axes in zip(curves.items(), panels.flat, strict=True):
            charts.lines(axes, rows, "step")
            charts.label(axes, title, "step")
        yield Chart(
            "dynamics",
            "Scores and decoding during training (the paper's Figures 41E and 41F)",
            "All but accuracy are teacher-forced. The top head is chosen anew at each step; NCC stays at the layer "
            "chosen for the last checkpoint.",
            "dynamics_summary.csv",
            figure,
        )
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


def _first_step(curve: pd.DataFrame, level: float) -> float:
    """NaN if the level is never reached, or if it is met from the start, when nothing has been learnt."""
    step = curve.loc[curve["value"] >= level, "step"].min()
    return step if step > curve["step"].min() else math.nan


def _lag(of: str, later: float, earlier: float) -> Row:
    """A number of steps. One run gives no interval for it."""
    if math.isnan(later - earlier):
        return measured("lag", NO_DATA, of=of, detail="a curve starts at its level, or never reaches it")
    return measured("lag", Estimate(float(later - earlier), math.nan, math.nan, 1), of=of)


def _every_head(results: Results) -> Chart:
    runs = results.first_runs()
    figure, panels = charts.grid(len(runs), len(SCORES))
    for run, row in zip(runs, panels, strict=True):
        for score, axes in zip(SCORES, row, strict=True):
            if len(rows := results.per_run("score", run=run.name, score=score)):
                cells = rows.astype({"step": int}).pivot_table("value", "head", "step", sort=False)
                charts.heatmap(axes, cells, top=results.per_run("score", score=score)["value"].max())
                charts.label(axes, f"{score}, {run.name}", "checkpoint (step)")
            else:
                axes.set_axis_off()
    return Chart(
        "dynamics_every_head",
        "Every head during training (the paper's Figures 41A to 41D)",
        "Each row follows one head of a group's first run through the checkpoints: a row that darkens "
        "is a head taking up that role. Checkpoints are drawn equally wide, and each score has one scale.",
        "dynamics_by_run.csv",
        figure,
    )
