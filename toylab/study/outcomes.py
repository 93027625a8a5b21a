"""What the causal studies share: the two things that they ask a model for, and how an effect is estimated.

`answers` and `next_needles` are outcomes for `sweep`. Each gives a row for each example: its labels, what was `due`,
the model's `prediction`, and whether that is `valid` and `correct`. The rest estimates from such rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import NO_DATA, paired_change, proportion, wilson
from toylab.study.study import Context
from toylab.study.tables import Row, identify, measured
from toylab.subject import Condition
from toylab.tasks import AnyExample, Example, Score, Span, Task

AT_CHANCE = "the clean run is no better than chance"
MOST_INVALID = 0.1
"""Beyond this share of invalid outputs, an intervention has broken the format, and says little about the mechanism."""
RATES = {
    "accuracy": "the share of right outputs",
    "wrong": "the share of well-formed but wrong outputs",
    "invalid": "the share of invalid outputs",
    "final_accuracy": "the share of right final answers",
}
"""The measures that `rates` gives."""
T = TypeVar("T")


def through_answer_query(examples: Sequence[AnyExample]) -> list[AnyExample]:
    """Each example that has an answer query, cut off after it."""
    prefixes = [example.through(ends[0]) for example in examples if (ends := example.ends(Span.ANSWER_QUERY))]
    if not prefixes:
        raise NotMeasurable("The model never reaches the place of the answer.")
    return prefixes


def answers(context: Context, prefixes: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, the answer to examples that end at the answer query."""
    task = context.task
    decoding = replace(task.decoding, max_tokens=task.answer_budget(prefixes))
    return judge_answers(task, prefixes, context.subject.generate_each(prefixes, decoding, conditions))


def judge_answers(
    task: Task, prefixes: Sequence[Example], generated: Sequence[Sequence[tuple[int, ...]]]
) -> list[pd.DataFrame]:
    """`answers`, from each condition's outputs."""
    labels = identify(prefixes)
    due = [task.answer_due(prefix) for prefix in prefixes]
    are_numbers = all(isinstance(answer, int) for answer in due)

    def table(scores: Sequence[Score]) -> pd.DataFrame:
        given = [score.answer for score in scores]
        if are_numbers:
            rows = _judged(labels, pd.array(given, dtype="Int64"), due)
        else:
            rows = _judged(labels, _quoted(given), _quoted(due))
        return rows.assign(correct=[score.correct for score in scores])

    return [table(scores) for scores in read_each(task.answer_after, prefixes, generated)]


def next_needles(
    context: Context, prefixes: Sequence[Example], conditions: Sequence[Condition], to_the_end: bool = False
) -> list[pd.DataFrame]:
    """For each condition, the item written after examples that end at an item's query.

    `to_the_end` adds `final_correct` and `final_valid`, if the task has a budget for that. The item must come as soon
    either way.
    """
    task = context.task
    ending_budget = task.ending_budget if to_the_end else None
    item_budget = task.item_budget(prefixes)
    decoding = replace(task.decoding, max_tokens=ending_budget or item_budget, force=None)
    generated = context.subject.generate_each(prefixes, decoding, conditions)
    labels = identify(prefixes)
    due = _quoted([task.item_due(prefix) for prefix in prefixes])
    written = read_each(lambda prefix, tokens: task.item_after(prefix, tokens[:item_budget]), prefixes, generated)
    tables = [_judged(labels, _quoted(items), due) for items in written]
    if not ending_budget:
        return tables

    finals = read_each(lambda prefix, tokens: task.score(prefix, prefix.output + tokens), prefixes, generated)
    for rows, scores in zip(tables, finals, strict=True):
        rows["final_correct"] = [score.correct for score in scores]
        rows["final_valid"] = [score.answer is not None for score in scores]
    return tables


def read_each(
    read: Callable[[Example, tuple[int, ...]], T],
    prefixes: Sequence[Example],
    generated: Sequence[Sequence[tuple[int, ...]]],
) -> list[list[T]]:
    """`read` of each condition's output for each prefix. Most conditions change few outputs, so each is read once."""
    read_once = cache(lambda index, tokens: read(prefixes[index], tokens))
    return [[read_once(index, tokens) for index, tokens in enumerate(outputs)] for outputs in generated]


def _judged(labels: pd.DataFrame, prediction: Any, due: Any) -> pd.DataFrame:
    correct = pd.array(prediction == due).to_numpy(bool, na_value=False)
    return labels.assign(due=due, prediction=prediction, valid=~prediction.isna(), correct=correct)


def _quoted(values: Sequence[object]) -> Any:
    """In quotes, users' text cannot pass for a number or a formula in a CSV."""
    return pd.array([None if value is None else repr(value) for value in values], dtype="string")


def rates(rows: pd.DataFrame, **keys: Any) -> Iterator[Row]:
    """The shares of correct, wrong and invalid outputs. An input's several controls count as one trial."""
    outcomes = {"accuracy": rows["correct"], "wrong": _is_wrong(rows), "invalid": ~rows["valid"]}
    if "final_correct" in rows and rows["final_correct"].notna().all():
        outcomes["final_accuracy"] = rows["final_correct"].astype(bool)
    shares = pd.DataFrame(outcomes).groupby([rows["block"], rows["input"]]).mean().reset_index()
    for measure in outcomes:
        yield measured(measure, proportion(shares[measure], shares["block"]), **keys)


def beats_chance(clean: pd.DataFrame) -> bool:
    """Whether a clean run does better than any constant output. If not, no damage could show."""
    best_constant = clean["due"].value_counts(normalize=True).max()
    return wilson(clean["correct"].astype(float)).low > best_constant


def effect(
    measure: str,
    rows: pd.DataFrame,
    minus: pd.DataFrame,
    informative: bool,
    outcome: str = "correct",
    trial: Sequence[str] = ("block", "input"),
    **keys: Any,
) -> Row:
    """The mean outcome in `rows` less that in `minus`, paired by the columns that name a trial.

    `informative` is whether the clean run `beats_chance`. If not, there is no estimate.
    """
    if not informative:
        return measured(measure, NO_DATA, detail=AT_CHANCE, **keys)
    if rows.empty or minus.empty:
        return measured(measure, NO_DATA, detail="there is no control", **keys)

    def by_trial(side: pd.DataFrame) -> pd.Series:
        return side[outcome].astype(float).groupby([side[column] for column in trial]).mean()

    change = by_trial(rows) - by_trial(minus)
    return measured(measure, paired_change(change, change.index.get_level_values("block")), **keys)


def damage(
    rows: pd.DataFrame, control: pd.DataFrame, informative: bool, prefix: str = "", **keys: Any
) -> Iterator[Row]:
    """The accuracy that an intervention costs beyond its control, and the part of that in well-formed outputs."""
    yield effect(f"{prefix}effect", control, rows, informative, **keys)
    rows = rows.assign(wrong=_is_wrong)
    control = control.assign(wrong=_is_wrong)
    yield effect(f"{prefix}wrong_effect", rows, control, informative, "wrong", **keys)


def _is_wrong(rows: pd.DataFrame) -> pd.Series:
    return rows["valid"] & ~rows["correct"]
