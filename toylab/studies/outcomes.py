"""What the causal studies share: the two things that they ask a model for, and how an effect is estimated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import NO_DATA, paired_change, proportion, wilson
from toylab.studies.study import Context, Row, identify, measured
from toylab.subject import Condition
from toylab.tasks.example import Example

AT_CHANCE = "the clean run is no better than chance"


def through_answer_query(examples: Sequence[Example]) -> list[Example]:
    asked = [example.through(example.ends("answer_query")[0]) for example in examples if example.ends("answer_query")]
    if not asked:
        raise NotMeasurable("The model never reaches the place of the answer.")
    return asked


def answers(context: Context, asked: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, the answer to examples that end at the answer query."""
    task, who, frames = context.haystack, identify(asked), []
    for outputs in context.subject.generate_each(
        asked, replace(task.decoding, max_tokens=task.budgets.answer), conditions
    ):
        given = pd.Series(map(task.following_answer, asked, outputs), dtype="Int64")
        correct = (given == who.get("solution", who["count"])).fillna(False).astype(bool)
        frames.append(who.assign(prediction=given, valid=given.notna(), correct=correct))
    return frames


def next_needles(
    context: Context, asked: Sequence[Example], conditions: Sequence[Condition], to_the_end: bool = False
) -> list[pd.DataFrame]:
    """For each condition, the needle named after examples that end at an item's query.

    `to_the_end` adds `final_correct`, if the task has a budget for that.
    """
    task, frames = context.haystack, []
    ending = task.budgets.ending if to_the_end else None

    def due(prefix: Example) -> str:
        item = len(prefix.spans["item_query"]) - 1
        needle = item if task.lists_every_needle else prefix.spans["needle"].index(prefix.spans["item_source"][item])
        return task.names(prefix, "needle")[needle]

    who = identify(asked).assign(due=list(map(due, asked)))
    decoding = replace(task.decoding, max_tokens=ending or task.budgets.next_item, force=None)
    for outputs in context.subject.generate_each(asked, decoding, conditions):
        named = [next(iter(items), None) for items in map(task.following_items, asked, outputs)]
        rows = who.assign(prediction=pd.array(named, dtype="string"), valid=[name is not None for name in named])
        rows["correct"] = (rows["prediction"] == rows["due"]).fillna(False).astype(bool)
        if ending:
            rows["final_correct"] = [
                task.score(e, e.output + out).correct for e, out in zip(asked, outputs, strict=True)
            ]
        # Users' text stays out of the cells of a CSV.
        frames.append(
            rows.assign(due=rows["due"].map(repr), prediction=rows["prediction"].map(repr, na_action="ignore"))
        )
    return frames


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
    due = clean["due"] if "due" in clean and clean["due"].notna().all() else clean.get("solution", clean["count"])
    return wilson(clean["correct"].astype(float)).low > due.value_counts(normalize=True).max()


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
