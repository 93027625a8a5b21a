"""The learning study's figures and tables."""

import pandas as pd

from toylab.study import Chart, Results, Table, charts

COSTS = {"step": "steps", "tokens": "tokens", "flops": "flops"}
"""The keys under which training logs what it has spent, and their names in measures."""
MASTERY_FILE = "mastery.csv"
MOST_GROUP_ROWS = 4


def _level_name(results: Results) -> str:
    return next(iter(results.per_run("level").get("detail", ())), "level")


def progress(results: Results) -> Chart:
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


def by_inputs(results: Results) -> Chart:
    """A row for each group, with a line for each set of inputs; or, for many groups, the other way round."""
    rows, series = ("group", "inputs") if len(results.groups) <= MOST_GROUP_ROWS else ("inputs", "group")
    names = results.per_run("output_loss")[rows].unique()
    figure, panels = charts.grid(len(names), 2, height=2.3)
    for name, (accuracy, loss) in zip(names, panels, strict=True):
        charts.seeds(accuracy, results.per_run("output_accuracy", **{rows: name}), "step", series)
        charts.label(accuracy, f"Wholly right outputs: {name}", "step", "share of outputs")
        charts.seeds(loss, results.per_run("output_loss", **{rows: name}), "step", series, share=False)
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


def cost_table(results: Results) -> Table:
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


def mastery_by_run(results: Results) -> pd.DataFrame:
    """A row for each run and level that it reached: what it had spent on mastering it, if it did."""
    keys = ["run", "group", "seed", "level"]
    spent = {cost: results.per_run(f"{cost}_to_master").set_index(keys)["value"] for cost in COSTS.values()}
    rows = pd.DataFrame(spent).round().astype({"steps": "Int64", "tokens": "Int64"}).reset_index()
    rows.insert(2, "mode", rows["run"].map({run.name: run.mode for run in results.runs}))
    return rows.astype({"level": int}).rename(columns={"level": _level_name(results)})


def mastery_chart(results: Results) -> Chart:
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


def mastery_table(results: Results) -> Table:
    name, rows = _level_name(results), []
    for group, of_group in mastery_by_run(results).groupby("group", sort=False):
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
    return _amount(values.mean()) + (
        f" [{_amount(values.min())} to {_amount(values.max())}]" * (int(values.count()) > 1)
    )
