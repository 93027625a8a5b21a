"""What the causal studies share: the two things that they ask a model for, and how an effect is estimated."""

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
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Score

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
Output = tuple[int, ...]


def through_answer_query(examples: Sequence[Example]) -> list[Example]:
    asked = [example.through(ends[0]) for example in examples if (ends := example.ends(Span.ANSWER_QUERY))]
    if not asked:
        raise NotMeasurable("The model never reaches the place of the answer.")
    return asked


def answers(context: Context, asked: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, the answer to examples that end at the answer query."""
    task, who = context.task, identify(asked)
    decoding = replace(task.decoding, max_tokens=task.answer_budget(asked))
    generated = context.subject.generate_each(asked, decoding, conditions)
    due = [task.answer_due(prefix) for prefix in asked]
    are_numbers = all(isinstance(answer, int) for answer in due)

    def frame(scores: Sequence[Score]) -> pd.DataFrame:
        given = [score.answer for score in scores]
        columns = (pd.array(given, dtype="Int64"), due) if are_numbers else (_quoted(given), _quoted(due))
        return _frame(who, *columns).assign(correct=[score.correct for score in scores])

    return [frame(scores) for scores in read_each(task.answer_after, asked, generated)]


def next_needles(
    context: Context, asked: Sequence[Example], conditions: Sequence[Condition], to_the_end: bool = False
) -> list[pd.DataFrame]:
    """For each condition, the item written after examples that end at an item's query.

    `to_the_end` adds `final_correct` and `final_valid`, if the task has a budget for that.
    """
    task, who = context.task, identify(asked)
    ending = task.ending_budget if to_the_end else None
    decoding = replace(task.decoding, max_tokens=ending or task.item_budget(asked), force=None)
    generated = context.subject.generate_each(asked, decoding, conditions)
    due = _quoted([task.item_due(prefix) for prefix in asked])
    frames = [_frame(who, _quoted(items), due) for items in read_each(task.item_after, asked, generated)]
    if not ending:
        return frames
    finals = read_each(lambda prefix, tokens: task.score(prefix, prefix.output + tokens), asked, generated)
    return [
        frame.assign(final_correct=[s.correct for s in scores], final_valid=[s.answer is not None for s in scores])
        for frame, scores in zip(frames, finals, strict=True)
    ]


def read_each(
    read: Callable[[Example, Output], T], asked: Sequence[Example], generated: list[list[Output]]
) -> list[list[T]]:
    """Most conditions leave most outputs as they were, so each is read once."""
    once = cache(lambda index, tokens: read(asked[index], tokens))
    return [[once(index, tokens) for index, tokens in enumerate(outputs)] for outputs in generated]


def _frame(who: pd.DataFrame, prediction: Any, due: Any) -> pd.DataFrame:
    correct = pd.array(prediction == due).to_numpy(bool, na_value=False)
    return who.assign(due=due, prediction=prediction, valid=~prediction.isna(), correct=correct)


def _quoted(values: Sequence[object]) -> Any:
    """In quotes, users' text cannot pass for a number or a formula in a CSV."""
    return pd.array([None if value is None else repr(value) for value in values], dtype="string")


def rates(rows: pd.DataFrame, **keys: Any) -> Iterator[Row]:
    """The shares of correct, wrong and invalid outputs. An input's several controls count as one trial."""
    outcomes = {"accuracy": rows["correct"], "wrong": rows["valid"] & ~rows["correct"], "invalid": ~rows["valid"]}
    if "final_correct" in rows:
        outcomes["final_accuracy"] = rows["final_correct"]
    shares = pd.DataFrame(outcomes).groupby([rows["block"], rows["input"]]).mean().reset_index()
    for measure in outcomes:
        yield measured(measure, proportion(shares[measure], shares["block"]), **keys)


def beats_chance(clean: pd.DataFrame) -> bool:
    """Whether a clean run does better than any constant output. If not, no damage could show."""
    return wilson(clean["correct"].astype(float)).low > clean["due"].value_counts(normalize=True).max()


def effect(
    measure: str,
    rows: pd.DataFrame,
    minus: pd.DataFrame,
    informative: bool,
    outcome: str = "correct",
    trial: Sequence[str] = ("block", "input"),
    **keys: Any,
) -> Row:
    """The mean outcome in `rows` less that in `minus`, paired by the columns that name a trial."""
    if not informative or rows.empty or minus.empty:
        return measured(measure, NO_DATA, detail="there is no control" if informative else AT_CHANCE, **keys)
    first, second = (side[outcome].astype(float).groupby([side[key] for key in trial]).mean() for side in (rows, minus))
    change = first - second
    return measured(measure, paired_change(change, change.index.get_level_values("block")), **keys)


def damage(
    rows: pd.DataFrame, control: pd.DataFrame, informative: bool, prefix: str = "", **keys: Any
) -> Iterator[Row]:
    """The accuracy that an intervention costs beyond its control, and the part of that in well-formed outputs."""
    yield effect(f"{prefix}effect", control, rows, informative, **keys)
    rows, control = (side.assign(wrong=side["valid"] & ~side["correct"]) for side in (rows, control))
    yield effect(f"{prefix}wrong_effect", rows, control, informative, "wrong", **keys)
