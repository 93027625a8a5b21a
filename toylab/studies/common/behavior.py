"""Does the model count? Free-running accuracy, exact traces, kinds of error, and passages of other lengths."""

from collections.abc import Iterator, Sequence

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import Estimate, proportion, wilson
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.claims import Claim, Quantity
from toylab.studies.outcomes import through_answer_query
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, identify, measured, stack
from toylab.subject import Condition, Generator, Subject
from toylab.tasks.example import Example
from toylab.tasks.haystack import GridTask, ResizableTask
from toylab.tasks.task import Task

LENGTH_FACTORS = (0.25, 0.5, 0.75, 1, 1.5, 2)
ERROR = "error_"
TRACE_ERRORS = [f"{ERROR}{kind}" for kind in ("missed", "repeated", "invented")]
TEXT = ["gold", "output"]


def score_outputs(task: Task, examples: Sequence[Example], outputs: Sequence[Sequence[int]]) -> pd.DataFrame:
    scores = [task.score(example, output) for example, output in zip(examples, outputs, strict=True)]
    rows = identify(examples).assign(
        answer=pd.Series([score.answer for score in scores], dtype=object).convert_dtypes(),
        valid=[score.answer is not None for score in scores],
        correct=[score.correct for score in scores],
        exact_trace=pd.array([score.exact_trace for score in scores], dtype="boolean"),
    )
    return rows.join(pd.DataFrame([score.errors for score in scores]).add_prefix(ERROR))


def evaluate(subject: Subject, task: Task, examples: Sequence[Example], edits: Condition = ()) -> pd.DataFrame:
    """Generate from each example's prompt, and score it: a row with `correct`, `valid` and `exact_trace`."""
    return score_outputs(task, examples, subject.generate([e.prompt() for e in examples], task.decoding, edits))


def _generate(generator: Generator, task: Task, examples: Sequence[Example]) -> list[tuple[int, ...]]:
    return generator.generate([example.prompt() for example in examples], task.decoding)


def scored_with_text(task: Task, examples: Sequence[Example], outputs: Sequence[Sequence[int]]) -> pd.DataFrame:
    return score_outputs(task, examples, outputs).assign(
        gold=["".join(task.spell(example.output)) for example in examples],
        output=["".join(task.spell(output)) for output in outputs],
    )


def grid_outputs(context: Context, grid: GridTask) -> pd.DataFrame:
    """Every cell's outputs, scored. After a gold trace, only the answer is generated."""
    frames = []
    for examples in grid.cells():
        gold = context.trace == "gold"
        asked = through_answer_query(examples) if gold else [example.prompt() for example in examples]
        generated = context.generator.generate(asked, grid.grid_decoding)
        rows = scored_with_text(
            context.task, examples, [e.output + out for e, out in zip(asked, generated, strict=True)]
        )
        frames.append(rows.assign(exact_trace=pd.NA).drop(columns=TRACE_ERRORS, errors="ignore") if gold else rows)
        context.publish(frames[-1])
    return stack(frames)


class Behavior(Study):
    name = "behavior"
    title = "Behaviour"
    claims = (
        Claim(
            "Thinking counts better than Non-thinking",
            "0.74 (95% against 21%)",
            Quantity("thinking", "accuracy"),
            minus=Quantity("nonthinking", "accuracy"),
            above=0,
        ),
        Claim("Thinking counts reliably", "0.95", Quantity("thinking", "accuracy"), above=0.9),
    )

    def measure(self, context: Context) -> Tables:
        task = context.task
        if isinstance(task, GridTask):
            rows = grid_outputs(context, task)
        else:
            examples = context.examples("evaluation") if context.brief else task.examples("evaluation")
            rows = scored_with_text(task, examples, _generate(context.generator, task, examples))
        tables = {"behavior.csv": rows.drop(columns=TEXT), "behavior_outputs.jsonl": rows}
        if isinstance(task, ResizableTask) and not context.brief:
            tables["behavior_windows.csv"] = stack(list(self._other_lengths(context, task)))
        return tables

    def _other_lengths(self, context: Context, resizable: ResizableTask) -> Iterator[pd.DataFrame]:
        task, examples = context.task, context.examples("evaluation")
        trained = len(examples[0].positions("passage"))
        shortest = max(len(example.positions("needle")) for example in examples)
        longest = context.generator.max_positions - max(len(example.tokens) for example in examples) + trained
        usual = {round(trained * factor) for factor in LENGTH_FACTORS}
        for length in sorted(set(context.settings.windows or (n for n in usual if shortest <= n <= longest))):
            with context.attempt(f"A window of {length}"):
                if not shortest <= length <= longest:
                    raise NotMeasurable(f"The needles and the model's positions allow {shortest} to {longest}.")
                resized = [resizable.with_length(example, length) for example in examples]
                yield score_outputs(task, resized, _generate(context.generator, task, resized)).assign(window=length)

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["behavior.csv"]
        yield measured("accuracy", _share(rows, "correct"))
        if rows["exact_trace"].notna().any():
            yield measured("exact_trace", _share(rows, "exact_trace"))
        if "count" in rows:
            for count, part in rows.groupby("count"):
                yield measured("accuracy_by_count", _share(part, "correct"), count=count)
        if "length" in rows:
            for length, part in rows.groupby("length"):
                yield measured("accuracy_by_window", _share(part, "correct"), window=length)
            for (length, count), part in rows.groupby(["length", "count"]):
                yield measured("accuracy_by_cell", wilson(part["correct"]), window=length, count=count)
        for column in rows.filter(like=ERROR):
            yield measured("error", _share(rows, column), kind=column.removeprefix(ERROR))
        if "behavior_windows.csv" in tables:
            for window, part in tables["behavior_windows.csv"].groupby("window"):
                yield measured("accuracy_by_window", wilson(part["correct"]), window=window)

    def show(self, results: Results) -> Iterator[Block]:
        overall = pd.concat([results.select("accuracy"), results.select("exact_trace")])
        yield Table(
            "Accuracy",
            charts.readable(overall, ["group", "measure", "runs", "n"]),
            "behavior.csv",
        )
        figure, ((by_count, errors, by_window),) = charts.grid(1, 3)
        charts.lines(by_count, results.select("accuracy_by_count"), "count")
        charts.label(by_count, "Accuracy for each count", "count", "accuracy")
        charts.bars(errors, results.select("error"), "kind")
        charts.label(errors, "Kinds of error", y="share of outputs")
        errors.tick_params(axis="x", labelsize=7)
        charts.lines(by_window, results.select("accuracy_by_window"), "window")
        charts.label(by_window, "Accuracy for each length", "length", "accuracy")
        yield Chart(
            "behavior",
            "Counting behaviour (the paper's Figure 34C)",
            "Outputs run freely, unless the group's name says trace=gold. A missing answer is incorrect, and one "
            "output can have several kinds of error. On the right, the same needles lie in more or less background.",
            "behavior_summary.csv",
            figure,
        )
        if groups := results.groups_with("accuracy_by_cell"):
            yield _grid_chart(results, groups)


def _share(rows: pd.DataFrame, column: str) -> Estimate:
    """Over a grid, the inputs of one seed share their text, and so are not independent trials."""
    values = rows[column].astype(float)
    return proportion(values, rows["block"]) if "length" in rows else wilson(values)


def _grid_chart(results: Results, groups: Sequence[str]) -> Chart:
    figure, panels = charts.grid(len(groups), 2)
    for group, (curves, cells) in zip(groups, panels, strict=True):
        rows = results.select("accuracy_by_cell", group=group).astype({"window": int, "count": int})
        charts.lines(curves, rows, "count", "window")
        charts.label(curves, group, "count", "accuracy")
        charts.heatmap(cells, rows.pivot(index="window", columns="count", values="value"), top=1, numbers=True)
        charts.label(cells, group, "count", "length")
    return Chart(
        "behavior_grid",
        "Accuracy over count and length (the paper's Figures 1 and 10)",
        "Each line is one passage length, and its band is Wilson's interval over the seeds of each cell.",
        "behavior_summary.csv",
        figure,
    )
