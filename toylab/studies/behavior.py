"""Can the model do the task? Free-running accuracy, by every label; exact traces, kinds of error, and other lengths.

Another length keeps an input's needles, and drops or repeats background at random.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import Estimate, proportion, wilson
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
    estimates,
    identify,
    measured,
    outcomes,
    stack,
    wording,
)
from toylab.subject import Condition, Generator, Subject
from toylab.subject.arguments import example_list, require_subject
from toylab.subject.checks import edits_for_prompts
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Task, opened

__all__ = ["Behavior", "evaluate", "grid_outputs", "score_outputs", "scored_with_text"]

ROWS = "behavior.csv"
OUTPUTS = "behavior_outputs.jsonl"
WINDOWS = "behavior_windows.csv"
SUMMARY = "behavior_summary.csv"
TOKENS_AT_A_TIME = 1_000_000
LENGTH_FACTORS = (0.25, 0.5, 0.75, 1, 1.5, 2)
"""The lengths of passage that are tested by default, as multiples of the trained one."""
ERROR = "error_"
TRACE_ERRORS = [f"{ERROR}{kind}" for kind in ("missed", "repeated", "reordered", "invented")]
TEXT = ["prompt", "gold", "output"]
NOT_BY_LABEL = ("block", "input", "solution", "count")
"""Labels that only name an input or its answer, or that have a measure of their own."""
MOST_LEVELS = 100
"""Accuracy is not broken down by a label with more values than this, unless that is a length."""


def score_outputs(task: Task, examples: Sequence[Example], outputs: Sequence[Sequence[int]]) -> pd.DataFrame:
    """A row for each example: its labels, and how the task scores the output."""
    scores = [task.score(example, output) for example, output in zip(examples, outputs, strict=True)]
    rows = identify(examples).assign(
        answer=pd.Series([score.answer for score in scores], dtype=object).convert_dtypes(),
        valid=[score.answer is not None for score in scores],
        correct=[score.correct for score in scores],
        exact_trace=pd.array([score.exact_trace for score in scores], dtype="boolean"),
    )
    return rows.join(pd.DataFrame([score.errors for score in scores]).add_prefix(ERROR))


def evaluate(subject: Subject, task: Task, examples: Sequence[Example], edits: Condition = ()) -> pd.DataFrame:
    """Generate from each example's prompt, and let the task judge the output.

    Args:
        subject: The model.
        task: The task that the examples are of.
        examples: The task's own, or typed ones. Only their prompts are shown to the model.
        edits: Edits to make while it reads and writes.

    Returns:
        A row for each example: its labels, the `answer` given, whether that is `valid` and `correct`, `exact_trace`,
        an `error_` column for each kind of error, and as text the `prompt`, the `gold` output and the model's
        `output`. A typed example whose answer the task does not know has its text, and no verdict.

    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> rows = toylab.evaluate(run.subject, run.task, run.task.examples("evaluation")[:3])
    >>> rows[["count", "gold"]]
       count      gold
    0      1  <1><EOS>
    1      2  <2><EOS>
    2      3  <3><EOS>
    """
    require_subject(subject)
    examples = [opened(task, example) for example in example_list(examples)]
    edits = edits_for_prompts(edits, examples, subject.backend)
    outputs = subject.generate([example.prompt() for example in examples], task.decoding, edits, task=task)
    judged = [index for index, example in enumerate(examples) if "input" in example.labels]
    rows = scored_with_text(task, [examples[index] for index in judged], [outputs[index] for index in judged])
    if len(judged) == len(examples):
        return rows
    rows = rows.astype({"valid": "boolean", "correct": "boolean"}).convert_dtypes()
    prompts = _texts(task, [example.prompt().tokens for example in examples])
    return rows.set_axis(judged).reindex(range(len(examples))).assign(prompt=prompts, output=_texts(task, outputs))


def _generate(generator: Generator, task: Task, examples: Sequence[Example]) -> list[tuple[int, ...]]:
    return generator.generate([example.prompt() for example in examples], task.decoding)


def scored_with_text(task: Task, examples: Sequence[Example], outputs: Sequence[Sequence[int]]) -> pd.DataFrame:
    """`score_outputs`, with the prompt, the right output and the model's as text.

    A task's label that has the name of a column of text keeps that column, and the text gets `NAME_text`.
    """
    rows = score_outputs(task, examples, outputs)
    tokens = {
        "prompt": [example.prompt().tokens for example in examples],
        "gold": [example.output for example in examples],
        "output": outputs,
    }
    texts = {f"{name}_text" if name in rows else name: _texts(task, own) for name, own in tokens.items()}
    return rows.assign(**texts)


def _texts(task: Task, outputs: Sequence[Sequence[int]]) -> list[str]:
    return [task.text(output) for output in outputs]


def grid_outputs(context: Context) -> pd.DataFrame:
    """Every cell's outputs, scored. After a gold trace, only the answer is generated."""
    task = context.task
    after_gold = context.trace == "gold"
    frames = []
    has_pool = isinstance(context.generator, Subject)
    for examples in _joined(task.cells()) if has_pool else task.cells():
        prefixes = outcomes.through_answer_query(examples) if after_gold else [example.prompt() for example in examples]
        generated = context.generator.generate(prefixes, task.grid_decoding or task.decoding)
        outputs = [prefix.output + rest for prefix, rest in zip(prefixes, generated, strict=True)]
        rows = scored_with_text(task, examples, outputs)
        if after_gold:  # The trace is not the model's, so it is not scored.
            rows = rows.assign(exact_trace=pd.NA).drop(columns=TRACE_ERRORS, errors="ignore")
        context.publish(rows)
        frames.append(rows)
    return stack(frames)


def _joined(cells: Iterable[Sequence[Example]]) -> Iterator[Sequence[Example]]:
    """Several cells at a time, so that an output that ends early leaves its place to another."""
    examples: list[Example] = []
    for cell in cells:
        examples += cell
        if sum(len(example.tokens) for example in examples) >= TOKENS_AT_A_TIME:
            yield examples
            examples = []
    if examples:
        yield examples


class Behavior(Study):
    name = "behavior"
    title = "Behaviour"
    measures: ClassVar[Mapping[str, Measure | str]] = {
        "accuracy": "free-running accuracy",
        "exact_trace": "share of traces that are exactly right",
        "accuracy_by_count": Measure("accuracy at one number of needles", by=["count"]),
        "accuracy_by_label": Measure("accuracy at one value of a label", by=["label", "level"]),
        "accuracy_by_window": Measure("accuracy at one length", by=["window"]),
        "accuracy_by_cell": Measure("accuracy at one length and number of needles", by=["count", "window"]),
        "error": Measure("share of outputs with one kind of error", by=["kind"]),
    }
    run_columns: ClassVar[Sequence[str]] = ("accuracy", "exact_trace")
    swept_columns: ClassVar[Sequence[str]] = ("accuracy",)
    outputs_file = OUTPUTS
    metric_prefix = ""

    def measure(self, context: Context) -> Tables:
        rows = self.outputs(context)
        texts = [f"{name}_text" if f"{name}_text" in rows else name for name in TEXT]
        tables = {ROWS: rows.drop(columns=texts), OUTPUTS: rows}
        if context.task.resizable and not context.brief:
            tables[WINDOWS] = stack(list(self._other_lengths(context, tables[ROWS])))
        return tables

    def outputs(self, context: Context) -> pd.DataFrame:
        """A row for each input, as `scored_with_text` makes it."""
        task = context.task
        if task.grid_decoding:
            return grid_outputs(context)
        examples = context.examples("evaluation") if context.brief else [*chain(*task.cells())]
        return scored_with_text(task, examples, _generate(context.generator, task, examples))

    def share(self, rows: pd.DataFrame, column: str) -> Estimate:
        """Over a grid, the inputs of one seed share their text, and so are not independent trials."""
        values = rows[column].astype(float)
        return proportion(values, rows["block"]) if _is_grid(rows) else wilson(values)

    def _other_lengths(self, context: Context, scored: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """The same needles in shorter and longer passages. At their own length, they are `scored` already."""
        task = context.task
        examples = context.examples("evaluation")
        trained = len(examples[0].positions(Span.PASSAGE))
        shortest = max(len(example.positions(Span.NEEDLE)) for example in examples)
        spare_positions = context.generator.max_positions - max(len(example.tokens) for example in examples)
        longest = trained + spare_positions
        usual = [round(trained * factor) for factor in LENGTH_FACTORS]
        lengths = context.settings.windows or [length for length in usual if shortest <= length <= longest]
        for length in sorted(set(lengths)):
            with context.attempt(f"A window of {length}"):
                if not shortest <= length <= longest:
                    raise NotMeasurable(f"The needles and the model's positions allow {shortest} to {longest}.")
                resized = [task.with_length(example, length) for example in examples]
                if all(own.tokens == example.tokens for own, example in zip(resized, examples, strict=True)):
                    rows = scored[scored["input"].isin(identify(examples)["input"])]
                else:
                    rows = score_outputs(task, resized, _generate(context.generator, task, resized))
                yield rows.assign(window=length)

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[ROWS]
        yield measured("accuracy", self.share(rows, "correct"))
        if "exact_trace" in rows and rows["exact_trace"].notna().any():
            yield measured("exact_trace", self.share(rows, "exact_trace"))
        if "count" in rows:
            for count, part in rows.groupby("count"):
                yield measured("accuracy_by_count", self.share(part, "correct"), count=count)
        for label in _varied_labels(rows):
            for level, part in rows.groupby(label):
                yield measured("accuracy_by_label", self.share(part, "correct"), label=label, level=level)
        if _is_grid(rows):
            for length, part in rows.groupby("length"):
                yield measured("accuracy_by_window", self.share(part, "correct"), window=length)
            cell = {"window": "length", "count": "count"}
            yield from estimates(rows, {"accuracy_by_cell": "correct"}, wilson, by=cell, blocks=None, sort=True)
        for column in rows.filter(regex=f"^{ERROR}"):
            yield measured("error", self.share(rows, column), kind=column.removeprefix(ERROR))
        if WINDOWS in tables:
            yield from estimates(tables[WINDOWS], {"accuracy_by_window": "correct"}, wilson, by="window", blocks=None)

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        accuracy = results.select("accuracy", group=group)
        exact = results.select("exact_trace", group=group)
        if wording.has_value(accuracy):
            traces = f", and the whole trace in {wording.percent(exact)}" if wording.has_value(exact) else ""
            yield f"The answer is right in {wording.percent(accuracy)} of held-out inputs{traces}."

    def show(self, results: Results) -> Iterator[Block]:
        overall = pd.concat([results.select("accuracy"), results.select("exact_trace")])
        yield Table("Accuracy", charts.readable(overall, ["group", "measure", "runs", "n"]), ROWS)
        yield self.breakdown(results)
        if groups := results.groups_with("accuracy_by_cell"):
            yield _grid_chart(results, groups, self.cited("behavior_grid", "Accuracy over count and length"))

    def breakdown(self, results: Results, name: str = "behavior") -> Chart:
        """Accuracy against each thing that varies, and the kinds of error."""
        curves = []  # What varies, the key that holds it, and the rows.
        by_count = results.select("accuracy_by_count")
        if by_count["group"].duplicated().any():  # A count that is the same for all the inputs of a run says nothing.
            curves.append(("count", "count", by_count))
        if len(by_window := results.select("accuracy_by_window")):
            curves.append(("length", "window", by_window))
        if len(by_label := results.select("accuracy_by_label")):
            curves += [(label, "level", rows) for label, rows in by_label.groupby("label", sort=False)]
        errors = results.select("error")
        figure, panels = charts.wrapped_grid(len(curves) + 1)
        for (what, x, rows), axes in zip(curves, panels, strict=False):
            charts.lines(axes, rows, x)
            words = charts.words(what)
            charts.label(axes, f"By {words} ({charts.sizes(rows)} a point)", words, "accuracy")
        charts.bars(panels[-1], errors, "kind", share=False)
        panels[-1].set_ylim(bottom=0)
        charts.label(panels[-1], "Kinds of error", y="share of outputs")
        gold = ", but for groups with trace=gold" if any("trace=gold" in group for group in results.groups) else ""
        reading = f"Outputs run freely{gold}. A missing answer is incorrect, and one output can have several errors."
        if len(results.table(WINDOWS)):
            reading += " At other lengths, the same needles lie in more or less background."
        return Chart(name, self.cited(name, "Accuracy and errors"), reading, SUMMARY, figure)


def _is_grid(rows: pd.DataFrame) -> bool:
    """A task of one's own may have a label called length too. Its examples also have their solution."""
    return "length" in rows and "solution" not in rows


def _varied_labels(rows: pd.DataFrame) -> list[str]:
    """An example's labels are the columns before the answer."""
    labels = rows.columns[: rows.columns.get_loc("answer")]
    if _is_grid(rows):
        labels = labels.drop("length")
    varied = [label for label in labels if label not in NOT_BY_LABEL and rows[label].nunique() > 1]
    return [label for label in varied if label == "length" or rows[label].nunique() <= MOST_LEVELS]


def _grid_chart(results: Results, groups: Sequence[str], title: str) -> Chart:
    figure, panels = charts.grid(len(groups), 2)
    for group, (curves, cells) in zip(groups, panels, strict=True):
        rows = results.select("accuracy_by_cell", group=group).astype({"window": int, "count": int})
        charts.lines(curves, rows, "count", "window")
        charts.label(curves, f"{group} ({charts.sizes(rows)} a cell)", "count", "accuracy")
        charts.heatmap(
            cells, rows.pivot(index="window", columns="count", values="value"), top=1, numbers=True, quantity="accuracy"
        )
        charts.label(cells, group, "count", "length")
    return Chart(
        "behavior_grid",
        title,
        "Each line is one length, and its band is Wilson's interval over the inputs of each cell.",
        SUMMARY,
        figure,
    )
