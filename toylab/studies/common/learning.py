"""Learning curves and the cost of learning, from what training logged."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from toylab.errors import NotMeasurable, UserError
from toylab.methods.intervals import NO_DATA, Estimate, wilson
from toylab.report import Block, Chart, Table
from toylab.studies import charts, wording
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, measured

SHARES = ("accuracy", "exact_trace")
FULL_LOSSES = {
    "teacher_forced/train_loss": "training region",
    "teacher_forced/validation_loss": "validation region",
}
COSTS = {"step": "steps", "tokens": "tokens", "flops": "flops"}
"""The keys under which training logs what it has spent, and their names in measures."""
LEVELS = ("window", "level")
TARGET = 0.9
MOST_GROUP_ROWS = 4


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

    def check(self, context: Context) -> None:
        rows = _history(context)
        if rows.filter(regex="(^|/)accuracy$").dropna(how="all").empty:
            raise NotMeasurable("There is no record of this model's training.")

    def measure(self, context: Context) -> Tables:
        rows = _history(context)
        mastered = rows.dropna(subset="mastered") if "mastered" in rows else rows.iloc[:0]
        logged = rows.drop(mastered.index)
        outputs = [f"{inputs}/{of}" for inputs in _input_sets(logged) for of in ("accuracy", "loss")]
        scores = logged.filter([*SHARES, *FULL_LOSSES, *outputs]).dropna(axis="columns", how="all")
        evaluated = logged[scores.notna().any(axis="columns")]
        columns = ["step", "evaluated", *scores, "tokens", "flops", "mastery", *LEVELS]
        return {
            "learning.csv": evaluated.filter(columns),
            "learning_levels.csv": _level_changes(logged),
            "learning_mastered.csv": mastered.filter(["mastered", *COSTS]).rename(columns={"mastered": "level"}),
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


def _level_changes(logged: pd.DataFrame) -> pd.DataFrame:
    """The first and the last logged step of each stay at a level."""
    if not (name := next((key for key in LEVELS if key in logged), None)):
        return pd.DataFrame()
    levels = logged[name].dropna()
    ends = levels[(levels != levels.shift()) | (levels != levels.shift(-1))]
    return pd.DataFrame({"step": logged["step"][ends.index], "name": name, "level": ends})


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
    if len(older):
        charts.seeds(row[-1], older, "step", share=False)
        charts.label(row[-1], "Validation loss on the whole sequence", "step", "nats a token")
        reading += " The loss covers the prompt too, so it may rise while only the output is trained."
    return Chart("learning", "Training", reading, "learning_by_run.csv", figure)


def _by_inputs(results: Results) -> Chart:
    """A row for each group, with a line for each set of inputs; or, for many groups, the other way round."""
    rows, series = ("group", "inputs") if len(results.groups) <= MOST_GROUP_ROWS else ("inputs", "group")
    names = results.per_run("output_loss")[rows].unique()
    figure, panels = charts.grid(len(names), 2, height=2.3)
    for name, (accuracy, loss) in zip(names, panels, strict=True):
        charts.seeds(accuracy, results.per_run("output_accuracy", **{rows: name}), "step", series)
        charts.label(accuracy, f"Wholly right outputs: {name}", "step", "share of outputs")
        charts.seeds(loss, results.per_run("output_loss", **{rows: name}), "step", series, share=False)
        charts.label(loss, f"Loss on the output: {name}", "step", "nats a token")
    return Chart(
        "learning_outputs",
        "Training, validation and test inputs",
        "Teacher-forced, on fixed inputs, with a line for each run. Training inputs that do better than validation "
        "inputs mean overfitting.",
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


def _mastery_table(results: Results) -> Table:
    levels = results.per_run("steps_to_master")[["group", "level"]].drop_duplicates()
    seeds = results.by_run.groupby("group")["run"].nunique()
    spent = {cost: results.per_run(f"{cost}_to_master").groupby(["group", "level"])["value"] for cost in COSTS.values()}
    rows = []
    for group, level in levels.itertuples(index=False):
        values = {cost: by_level.get_group((group, level)) for cost, by_level in spent.items()}
        rows.append(
            {"group": group, _level_name(results): f"{level:g}"}
            | {f"{cost} to master it": _mean_and_range(of_seeds) for cost, of_seeds in values.items()}
            | {"n": f"{len(values['steps'])} of {seeds[group]} runs"}
        )
    return Table(
        f"The compute needed to master each {_level_name(results)}",
        pd.DataFrame(rows),
        "learning_mastered.csv",
        "All that was spent from the start of training: the mean and range of the n runs that got there. If some "
        "did not, the mean is too low.",
        folded=len(rows) > 40,
    )


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.2e}"


def _mean_and_range(values: pd.Series) -> str | None:
    if values.isna().all():
        return None
    return _amount(values.mean()) + (f" [{_amount(values.min())} to {_amount(values.max())}]" * (len(values) > 1))
