"""Learning curves and the cost of learning, from what training logged."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from toylab.errors import UserError
from toylab.methods.intervals import NO_DATA, Estimate, wilson
from toylab.studies.learning import figures
from toylab.studies.learning.figures import COSTS
from toylab.study import Block, Context, NotMeasurable, Results, Row, Study, Tables, measured, wording

SHARES = ("accuracy", "exact_trace")
FULL_LOSSES = {
    "teacher_forced/train_loss": "training region",
    "teacher_forced/validation_loss": "validation region",
}
LEVELS = ("window", "level")
TARGET = 0.9


class Learning(Study):
    name = "learning"
    title = "Learning curves"
    measures = {  # noqa: RUF012
        "accuracy": "free-running accuracy",
        "exact_trace": "share of exact traces",
        "teacher_forced_loss": "loss on the whole sequence",
        "output_accuracy": "share of wholly right outputs",
        "output_loss": "loss on the output",
        "level": "the curriculum's level",
        **{f"{cost}_to_90": f"{cost} to 90% accuracy" for cost in COSTS.values()},
        **{f"{cost}_to_master": f"{cost} to master a level" for cost in COSTS.values()},
    }
    of_training = True
    run_columns = ("steps_to_90", "tokens_to_90", "flops_to_90")
    swept_columns = ("steps_to_90", "flops_to_90")

    def check(self, context: Context) -> None:
        rows = _history(context)
        if rows.filter(regex="(^|/)accuracy$").dropna(how="all").empty:
            raise NotMeasurable("There is no record of this model's training.")

    def measure(self, context: Context) -> Tables:
        rows = _history(context)
        mastered = rows.dropna(subset="mastered") if "mastered" in rows else rows.iloc[:0]
        logged = rows.drop(mastered.index)
        logged.loc[logged["step"] == 0, logged.columns.intersection(list(COSTS))] = 0
        levels = _level_changes(logged)
        outputs = [f"{inputs}/{of}" for inputs in _input_sets(logged) for of in ("accuracy", "loss")]
        scores = logged.filter([*SHARES, *FULL_LOSSES, *outputs]).dropna(axis="columns", how="all")
        evaluated = logged[scores.notna().any(axis="columns")]
        columns = ["step", "evaluated", *scores, "tokens", "flops", "mastery", *LEVELS]
        return {
            "learning.csv": evaluated.filter(columns),
            "learning_levels.csv": levels,
            "learning_mastered.csv": _mastery(mastered, levels, context) if "mastery" in logged else pd.DataFrame(),
        }

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["learning.csv"]
        for row in rows.to_dict("records"):
            yield from _at_step({key: value for key, value in row.items() if pd.notna(value)}, _input_sets(rows))
        yield from _costs_to_target(rows)
        for row in tables.get("learning_levels.csv", pd.DataFrame()).to_dict("records"):
            yield measured("level", _exact(row["level"]), step=row["step"], detail=row["name"])
        for row in tables.get("learning_mastered.csv", pd.DataFrame()).to_dict("records"):
            for key, cost in COSTS.items():
                yield measured(f"{cost}_to_master", _exact(row.get(key, math.nan)), level=row["level"])

    def derive(self, results: Results) -> Tables:
        return (
            {figures.MASTERY_FILE: figures.mastery_by_run(results)} if len(results.per_run("steps_to_master")) else {}
        )

    def findings(self, results: Results, group: str) -> Iterator[str]:
        steps = results.per_run("steps_to_90", group=group)
        if not wording.has_value(steps):
            return
        first, last = steps["value"].min(), steps["value"].max()
        when = f"step {first:,.0f}" if first == last else f"steps {first:,.0f} to {last:,.0f}"
        whose = f", in {steps['value'].count()} of {len(steps)} seeds" if len(steps) > 1 else ""
        yield f"In training, accuracy was first seen at 90% or more at {when}{whose}."

    def show(self, results: Results) -> Iterator[Block]:
        yield figures.progress(results)
        if results.groups_with("output_loss"):
            yield figures.by_inputs(results)
        if len(results.per_run("steps_to_90")):
            yield figures.cost_table(results)
        if len(results.per_run("steps_to_master")):
            yield figures.mastery_chart(results)
            yield figures.mastery_table(results)


def _history(context: Context) -> pd.DataFrame:
    try:
        return pd.DataFrame(context.history())
    except UserError as error:
        raise NotMeasurable(str(error)) from None


def _input_sets(rows: pd.DataFrame) -> list[str]:
    """`train`, `validation` and the named test sets: each has an accuracy and a loss."""
    names = [column.removesuffix("/accuracy") for column in rows if column.endswith("/accuracy")]
    return [name for name in names if f"{name}/loss" in rows]


def _level_changes(logged: pd.DataFrame) -> pd.DataFrame:
    """The first and the last logged step of each stay at a level."""
    if not (name := next((key for key in LEVELS if key in logged), None)):
        return pd.DataFrame()
    levels = logged[name].dropna()
    ends = levels[(levels != levels.shift()) | (levels != levels.shift(-1))]
    return pd.DataFrame({"step": logged["step"][ends.index], "name": name, "level": ends})


def _mastery(mastered: pd.DataFrame, levels: pd.DataFrame, context: Context) -> pd.DataFrame:
    """Each level that a gated run reached, with its cost if it was mastered. An unknown cost is not a failure."""
    if mastered.empty and levels["level"].nunique() > 1:
        context.notes.append(
            "The cost of each level is in summary.json, which this run lacks. It is left out of those."
        )
        return pd.DataFrame()
    costs = mastered.reindex(columns=["mastered", *COSTS]).set_index("mastered")
    return costs.reindex(sorted({*costs.index, *levels["level"]})).rename_axis("level").reset_index()


def _exact(value: float) -> Estimate:
    return NO_DATA if math.isnan(value) else Estimate(float(value), math.nan, math.nan, 1)


def _at_step(row: Row, input_sets: Sequence[str]) -> Iterator[Row]:
    step, trials = row["step"], np.arange(row.get("evaluated", 0))
    for measure in SHARES:
        if measure in row:
            share = wilson(trials < round(row[measure] * len(trials))) if len(trials) else _exact(row[measure])
            yield measured(measure, share, step=step)
    for column, region in FULL_LOSSES.items():
        if column in row:
            yield measured("teacher_forced_loss", _exact(row[column]), step=step, region=region)
    for inputs in input_sets:
        for of in ("accuracy", "loss"):
            if (column := f"{inputs}/{of}") in row:
                yield measured(f"output_{of}", _exact(row[column]), step=step, inputs=inputs)


def _costs_to_target(rows: pd.DataFrame) -> Iterator[Row]:
    """What was spent by the first evaluation at the target. A run that never gets there has no number."""
    if "accuracy" not in rows:
        return
    rows = rows.dropna(subset="accuracy")
    reached = rows[rows["accuracy"] >= TARGET]
    earlier = rows[rows["step"] < reached["step"].min()] if len(reached) else rows
    detail = f"below it at step {earlier['step'].max():,.0f}" if len(earlier) else "there from the start"
    for key, cost in COSTS.items():
        if key in rows:
            yield measured(f"{cost}_to_90", _exact(reached[key].min()), detail=detail)
