"""What the causal studies share: the two things that they ask a model for, and how an effect is estimated.

Any task can be asked, since it judges whole outputs. A `HaystackTask` is asked for fewer tokens, as it can read them.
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
from toylab.tasks.example import Example
from toylab.tasks.haystack import HaystackTask
from toylab.tasks.spans import Span
from toylab.tasks.task import SPLITS, ReadsItems, Task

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
Tokens = tuple[int, ...]


def through_answer_query(examples: Sequence[Example]) -> list[Example]:
    asked = [example.through(ends[0]) for example in examples if (ends := example.ends(Span.ANSWER_QUERY))]
    if not asked:
        raise NotMeasurable("The model never reaches the place of the answer.")
    return asked


def golds(task: Task, examples: Sequence[Example]) -> list[Example]:
    """For examples with any output, or part of one, the task's own with the right output."""
    by_prompt = {e.tokens[: e.prompt_length]: e for split in SPLITS for e in task.examples(split)}
    return [by_prompt[example.tokens[: example.prompt_length]] for example in examples]


def answers(context: Context, asked: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, the answer to examples that end at the answer query."""
    task, who = context.task, identify(asked)
    if isinstance(task, HaystackTask):
        decoding = replace(task.decoding, max_tokens=task.budgets.answer)
        given = read_each(task.following_answer, asked, context.subject.generate_each(asked, decoding, conditions))
        return [_frame(who, pd.array(own, dtype="Int64"), who["count"]) for own in given]

    right = golds(task, asked)
    longest = max(len(gold.tokens) - gold.ends(Span.ANSWER_QUERY)[0] for gold in right)
    decoding = replace(task.decoding, max_tokens=min(task.decoding.max_tokens, 2 * longest))
    generated = context.subject.generate_each(asked, decoding, conditions)
    due = _quoted([task.score(gold, gold.output).answer for gold in right])
    return [
        _frame(who, _quoted([score.answer for score in scores]), due).assign(correct=[s.correct for s in scores])
        for scores in read_each(lambda prefix, tokens: task.score(prefix, prefix.output + tokens), asked, generated)
    ]


def next_needles(
    context: Context, asked: Sequence[Example], conditions: Sequence[Condition], to_the_end: bool = False
) -> list[pd.DataFrame]:
    """For each condition, the item written after examples that end at an item's query.

    `to_the_end` adds `final_correct` and `final_valid`, if the task has a budget for that.
    """
    task, ending = context.task, None
    if isinstance(task, HaystackTask):
        ending = task.budgets.ending if to_the_end else None
        due, budget = [_needle_due(task, prefix) for prefix in asked], ending or task.budgets.next_item
    else:
        right = golds(task, asked)
        due = [_content(task, gold, _item_asked(prefix)) for prefix, gold in zip(asked, right, strict=True)]
        budget = 1 + max(len(item) for gold in right for item in gold.spans[Span.ITEM])

    def written(prefix: Example, tokens: Tokens) -> str | None:
        if isinstance(task, HaystackTask):
            return next(iter(task.following_items(prefix, tokens)), None)
        return _content(task, task.with_output(prefix, prefix.output + tokens), _item_asked(prefix))

    generated = context.subject.generate_each(asked, replace(task.decoding, max_tokens=budget, force=None), conditions)
    who = identify(asked)
    frames = [_frame(who, _quoted(own), _quoted(due)) for own in read_each(written, asked, generated)]
    if not ending:
        return frames
    finals = read_each(lambda prefix, tokens: task.score(prefix, prefix.output + tokens), asked, generated)
    return [
        frame.assign(final_correct=[s.correct for s in scores], final_valid=[s.answer is not None for s in scores])
        for frame, scores in zip(frames, finals, strict=True)
    ]


def read_each(
    read: Callable[[Example, Tokens], T], asked: Sequence[Example], generated: list[list[Tokens]]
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


def _item_asked(prefix: Example) -> int:
    return len(prefix.spans[Span.ITEM_QUERY]) - 1


def _needle_due(task: HaystackTask, prefix: Example) -> str | None:
    item = _item_asked(prefix)
    needle = item if task.lists_every_needle else prefix.spans[Span.NEEDLE].index(prefix.spans[Span.ITEM_SOURCE][item])
    return task.names(prefix, "needle")[needle]


def _content(task: Task, example: Example, item: int) -> str | None:
    if isinstance(task, ReadsItems):
        return task.item(example, item)
    contents = example.spans.get(Span.ITEM_CONTENT, ())
    return "".join(task.spell([example.tokens[p] for p in contents[item]])) if item < len(contents) else None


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
