"""How did training go? Learning curves, and the steps, tokens and compute that learning took, from the run's log.

Accuracies and losses are on the full task, wherever the curriculum stood. The cost to 90% is that of the first
evaluation to reach it, so it is only as fine as `train.evaluations`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.errors import UserError
from toylab.methods.intervals import NO_DATA, Estimate, wilson, without_interval
from toylab.study import (
    Block,
    Chart,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    measured,
    wording,
)

CURVES = "learning.csv"
LEVELS = "learning_levels.csv"
MASTERED = "learning_mastered.csv"
MASTERY_FILE = "mastery.csv"
SHARES = ("accuracy", "exact_trace")
COSTS = {"step": "steps", "tokens": "tokens", "flops": "flops"}
"""The keys under which training logs what it has spent, and their names in measures."""
FULL_LOSSES = {
    "teacher_forced/train_loss": "training region",
    "teacher_forced/validation_loss": "validation region",
}
TARGET = 0.9
MOST_GROUP_ROWS = 4


class Learning(Study):
    name = "learning"
    title = "Learning curves"
    measures: ClassVar = {
        "accuracy": Measure("free-running accuracy", by=["step"]),
        "exact_trace": Measure("share of exact traces", by=["step"]),
        "teacher_forced_loss": Measure("loss on the whole sequence", by=["step", "region"]),
        "output_accuracy": Measure("share of wholly right outputs", by=["step", "inputs"]),
        "output_loss": Measure("loss on the output", by=["step", "inputs"]),
        "level": Measure("the curriculum's level", by=["step"]),
        **{f"{cost}_to_90": f"{cost} to 90% accuracy" for cost in COSTS.values()},
        **{f"{cost}_to_master": Measure(f"{cost} to master a level", by=["level"]) for cost in COSTS.values()},
    }
    sometimes_derived = (MASTERY_FILE,)
    of_training = True
    run_columns = ("steps_to_90", "tokens_to_90", "flops_to_90")
    swept_columns = ("steps_to_90", "flops_to_90")

    def check(self, context: Context) -> None:
        rows = _history(context)
        if rows.filter(regex="(^|/)accuracy$").dropna(how="all").empty:
            raise NotMeasurable("There is no record of this model's training.")

    def measure(self, context: Context) -> Tables:
        rows = _history(context)
        # The history ends with a row for each level that was mastered.
        mastered = rows.dropna(subset="mastered") if "mastered" in rows else rows.iloc[:0]
        logged = rows.drop(mastered.index)
        logged.loc[logged["step"] == 0, logged.columns.intersection(list(COSTS))] = 0

        level_name = context.task.level_name
        levels = _level_changes(logged, level_name)
        outputs = [f"{inputs}/{of}" for inputs in _input_sets(logged) for of in ("accuracy", "loss")]
        scores = logged.filter([*SHARES, *FULL_LOSSES, *outputs]).dropna(axis="columns", how="all")
        evaluated = logged[scores.notna().any(axis="columns")]
        columns = ["step", "evaluated", *scores, "tokens", "flops", "mastery", level_name]
        tables = {CURVES: evaluated.filter(columns), LEVELS: levels}
        if "mastery" in logged:
            tables[MASTERED] = _mastery(mastered, levels, context)
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[CURVES]
        input_sets = _input_sets(rows)
        for row in rows.to_dict("records"):
            yield from _at_step({key: value for key, value in row.items() if pd.notna(value)}, input_sets)
        yield from _costs_to_target(rows)
        for row in tables.get(LEVELS, pd.DataFrame()).to_dict("records"):
            yield measured("level", _as_logged(row["level"]), step=row["step"], detail=row["name"])
        for row in tables.get(MASTERED, pd.DataFrame()).to_dict("records"):
            for key, cost in COSTS.items():
                yield measured(f"{cost}_to_master", _as_logged(row.get(key, math.nan)), level=row["level"])

    def derive(self, results: Results) -> Tables:
        if results.per_run("steps_to_master").empty:
            return {}
        return {MASTERY_FILE: _mastery_by_run(results)}

    def findings(self, results: Results, group: str) -> Iterator[str]:
        steps = results.per_run("steps_to_90", group=group)
        if not wording.has_value(steps):
            return
        first, last = steps["value"].min(), steps["value"].max()
        when = f"step {first:,.0f}" if first == last else f"steps {first:,.0f} to {last:,.0f}"
        whose = f", in {steps['value'].count()} of {len(steps)} seeds" if len(steps) > 1 else ""
        yield f"In training, accuracy was first seen at 90% or more at {when}{whose}."

    def show(self, results: Results) -> Iterator[Block]:
        yield _progress(results)
        if results.groups_with("output_loss"):
            yield _by_inputs(results)
        if len(results.per_run("steps_to_90")):
            yield _cost_table(results)
        if len(results.per_run("steps_to_master")):
            yield _mastery_chart(results)
            yield _mastery_table(results)


def _history(context: Context) -> pd.DataFrame:
    try:
        return pd.DataFrame(context.history())
    except UserError as error:
        raise NotMeasurable(str(error)) from None


def _input_sets(rows: pd.DataFrame) -> list[str]:
    """`train`, `validation` and the named test sets: each has an accuracy and a loss."""
    names = [column.removesuffix("/accuracy") for column in rows if column.endswith("/accuracy")]
    return [name for name in names if f"{name}/loss" in rows]


def _level_changes(logged: pd.DataFrame, name: str) -> pd.DataFrame:
    """The first and the last logged step of each stay at a level."""
    if name not in logged:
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


def _as_logged(value: float) -> Estimate:
    return NO_DATA if math.isnan(value) else without_interval(value)


def _share(share: float, inputs: int) -> Estimate:
    """A logged share, with Wilson's interval if the log says how many inputs were evaluated."""
    if not inputs:
        return _as_logged(share)
    return wilson(np.arange(inputs) < round(share * inputs))


def _at_step(row: Row, input_sets: Sequence[str]) -> Iterator[Row]:
    step = row["step"]
    for measure in SHARES:
        if measure in row:
            yield measured(measure, _share(row[measure], row.get("evaluated", 0)), step=step)
    for column, region in FULL_LOSSES.items():
        if column in row:
            yield measured("teacher_forced_loss", _as_logged(row[column]), step=step, region=region)
    for inputs in input_sets:
        for of in ("accuracy", "loss"):
            if (column := f"{inputs}/{of}") in row:
                yield measured(f"output_{of}", _as_logged(row[column]), step=step, inputs=inputs)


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
            yield measured(f"{cost}_to_90", _as_logged(reached[key].min()), detail=detail)


# The report.


def _level_name(results: Results) -> str:
    return next(iter(results.per_run("level").get("detail", ())), "level")


def _progress(results: Results) -> Chart:
    panels = {
        "accuracy": ("Free-running accuracy", "accuracy"),
        "exact_trace": ("Exact traces", "share of traces"),
        "level": ("The curriculum", _level_name(results)),
    }
    shown = [measure for measure in panels if len(results.per_run(measure))]
    # Runs that were trained before the output's loss was logged have only that of the whole sequence.
    older = results.per_run("teacher_forced_loss", region="validation region")
    older = older[~older["run"].isin(results.per_run("output_loss")["run"])]
    figure, row = charts.wrapped_grid(len(shown) + bool(len(older)))
    for measure, axes in zip(shown, row, strict=False):
        charts.seeds(axes, results.per_run(measure), "step", share=measure != "level")
        charts.label(axes, panels[measure][0], "step", panels[measure][1])
    reading = "Each line is one run, and ends where its training did. A lone run has its 95% interval."
    if "level" in shown:
        reading += f" Accuracy is on the full task, whatever {_level_name(results)} the curriculum has reached."
    if len(older):
        charts.seeds(row[-1], older, "step", share=False)
        charts.label(row[-1], "Validation loss on the whole sequence", "step", "nats a token")
        reading += " The loss covers the prompt too, so it may rise while only the output is trained."
    return Chart("learning", "Training", reading, "learning_by_run.csv", figure)


def _by_inputs(results: Results) -> Chart:
    """A row for each group, with a line for each set of inputs; or, for many groups, the other way round."""
    by, series = ("group", "inputs") if len(results.groups) <= MOST_GROUP_ROWS else ("inputs", "group")
    names = results.per_run("output_loss")[by].unique()
    figure, panels = charts.grid(len(names), 2, height=2.3)
    for name, (accuracy, loss) in zip(names, panels, strict=True):
        charts.seeds(accuracy, results.per_run("output_accuracy", **{by: name}), "step", series)
        charts.label(accuracy, f"Wholly right outputs: {name}", "step", "share of outputs")
        charts.seeds(loss, results.per_run("output_loss", **{by: name}), "step", series, share=False)
        charts.logarithmic(loss)
        charts.label(loss, f"Loss on the output: {name}", "step", "nats a token")
    return Chart(
        "learning_outputs",
        "Training, validation and test inputs",
        "Teacher-forced, on fixed inputs of the full task, with a line for each run. Training inputs that do much "
        "better than validation inputs mean overfitting.",
        "learning_by_run.csv",
        figure,
    )


def _cost_table(results: Results) -> Table:
    steps = results.per_run("steps_to_90").set_index("run")
    shown = pd.DataFrame({"group": steps["group"]})
    for cost in COSTS.values():
        if len(rows := results.per_run(f"{cost}_to_90")):
            values = rows.set_index("run")["value"]
            shown[f"{cost} to 90%"] = values.map(lambda value: "not reached" if pd.isna(value) else _amount(value))
    shown["last evaluation before"] = steps["detail"]
    trials = results.per_run("accuracy").groupby("run")["n"].min()
    return Table(
        "Steps and compute to 90% accuracy",
        shown.assign(n=trials.map("{:,.0f}".format)),
        "runs.csv",
        "What each run had spent at its first evaluation with a free-running accuracy of 90% or more, on at least n "
        "inputs. It crossed that line at some step since the evaluation before.",
        folded=len(shown) > 12,
    )


def _mastery_by_run(results: Results) -> pd.DataFrame:
    """A row for each run and level that it reached: what it had spent on mastering it, if it did."""
    keys = ["run", "group", "seed", "level"]
    spent = {cost: results.per_run(f"{cost}_to_master").set_index(keys)["value"] for cost in COSTS.values()}
    rows = pd.DataFrame(spent).round().astype({"steps": "Int64", "tokens": "Int64"}).reset_index()
    rows.insert(2, "mode", rows["run"].map({run.name: run.mode for run in results.runs}))
    return rows.astype({"level": int}).rename(columns={"level": _level_name(results)})


def _mastery_chart(results: Results) -> Chart:
    name = _level_name(results)
    figure, (panels,) = charts.grid(1, 2)
    for cost, axes in zip(("steps", "flops"), panels, strict=True):
        charts.seeds(axes, results.per_run(f"{cost}_to_master"), "level", share=False)
        axes.set_ylim(bottom=0)
        charts.label(axes, f"{'Steps' if cost == 'steps' else 'Compute'} to master a {name}", name, f"{cost} in all")
    return Chart(
        "learning_mastery",
        f"The cost of each {name}",
        f"All that a run had spent, from the start of training, when it passed the gate at that {name}. Each line is "
        "one run, and ends at the last that it mastered. A run of mode=both has one gate and one bill for both modes.",
        MASTERY_FILE,
        figure,
    )


def _mastery_table(results: Results) -> Table:
    name = _level_name(results)
    rows = []
    for group, of_group in _mastery_by_run(results).groupby("group", sort=False):
        for level, runs in of_group.groupby(name):
            spent = {f"{cost} to master it": _mean_and_range(runs[cost]) for cost in COSTS.values()}
            n = f"{runs['steps'].count()} of {of_group['run'].nunique()} runs"
            rows.append({"group": group, name: str(level), **spent, "n": n})
    return Table(
        f"The compute needed to master each {name}",
        pd.DataFrame(rows),
        MASTERY_FILE,
        "The mean and range of the n runs that got there. If some did not, the mean is too low.",
        folded=True,
    )


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.2e}"


def _mean_and_range(values: pd.Series) -> str:
    if values.isna().all():
        return "not mastered"
    if values.count() == 1:
        return _amount(values.mean())
    return f"{_amount(values.mean())} [{_amount(values.min())} to {_amount(values.max())}]"
