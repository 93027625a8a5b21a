"""Does the model count? Free-running accuracy, exact traces, kinds of error, and other passage lengths."""

from collections.abc import Iterator, Sequence

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import wilson
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.claims import Claim, Quantity
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, identify, measured, stack
from toylab.subject import Condition, Generator, Subject
from toylab.tasks.example import Example
from toylab.tasks.task import Task

LENGTH_FACTORS = (0.25, 0.5, 0.75, 1, 1.5, 2)
ERROR = "error_"


def score_outputs(task: Task, examples: Sequence[Example], outputs: Sequence[Sequence[int]]) -> pd.DataFrame:
    scores = [task.score(example, output) for example, output in zip(examples, outputs, strict=True)]
    rows = identify(examples).assign(
        answer=pd.array([score.answer for score in scores], dtype="Int64"),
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
        examples = context.examples("evaluation") if context.brief else task.examples("evaluation")
        outputs = _generate(context.generator, task, examples)
        tables = {"behavior.csv": score_outputs(task, examples, outputs)}
        if not context.brief:
            tables["behavior_outputs.jsonl"] = identify(examples).assign(
                gold=["".join(task.spell(example.output)) for example in examples],
                output=["".join(task.spell(output)) for output in outputs],
            )
            with context.attempt("Accuracy at other window lengths"):
                tables["behavior_windows.csv"] = stack(list(self._other_lengths(context)))
        return tables

    def _other_lengths(self, context: Context) -> Iterator[pd.DataFrame]:
        task, examples = context.haystack, context.examples("evaluation")
        trained = len(examples[0].positions("passage"))
        shortest = max(len(example.positions("needle")) for example in examples)
        longest = context.generator.max_positions - max(len(example.tokens) for example in examples) + trained
        usual = {round(trained * factor) for factor in LENGTH_FACTORS}
        for length in sorted(set(context.settings.windows or (n for n in usual if shortest <= n <= longest))):
            with context.attempt(f"A window of {length}"):
                if not shortest <= length <= longest:
                    raise NotMeasurable(f"The needles and the model's positions allow {shortest} to {longest}.")
                resized = [task.with_length(example, length) for example in examples]
                yield score_outputs(task, resized, _generate(context.generator, task, resized)).assign(window=length)

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["behavior.csv"]
        yield measured("accuracy", wilson(rows["correct"]))
        if rows["exact_trace"].notna().any():
            yield measured("exact_trace", wilson(rows["exact_trace"].astype(float)))
        if "count" in rows:
            for count, part in rows.groupby("count"):
                yield measured("accuracy_by_count", wilson(part["correct"]), count=count)
        for column in rows.filter(like=ERROR):
            yield measured("error", wilson(rows[column]), kind=column.removeprefix(ERROR))
        if "behavior_windows.csv" in tables:
            for window, part in tables["behavior_windows.csv"].groupby("window"):
                yield measured("accuracy_by_window", wilson(part["correct"]), window=window)

    def show(self, results: Results) -> Iterator[Block]:
        overall = pd.concat([results.select("accuracy"), results.select("exact_trace")])
        yield Table(
            "Free-running accuracy",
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
        charts.label(by_window, "Other window lengths", "window", "accuracy")
        yield Chart(
            "behavior",
            "Counting behaviour (the paper's Figure 34C)",
            "Outputs are greedy, and a missing answer is wrong. One output can have several kinds of error. "
            "On the right, the same needles lie among more or fewer background characters than in training.",
            "behavior_summary.csv",
            figure,
        )
