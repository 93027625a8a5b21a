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
from toylab.tasks.task import Decoding

AT_CHANCE = "the clean run is no better than chance"


def own_outputs(context: Context, examples: Sequence[Example]) -> list[Example]:
    """The examples with what the model generates in place of their gold outputs."""
    outputs = context.generator.generate([example.prompt() for example in examples], context.task.decoding)
    return [context.task.with_output(example, output) for example, output in zip(examples, outputs, strict=True)]


def through_answer_query(examples: Sequence[Example]) -> list[Example]:
    asked = [example.through(example.ends("answer_query")[0]) for example in examples if example.ends("answer_query")]
    if not asked:
        raise NotMeasurable("The model never reaches the place of the answer.")
    return asked


def last_tokens(examples: Sequence[Example]) -> list[list[int]]:
    return [[len(example.tokens) - 1] for example in examples]


def answers(context: Context, asked: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, the answer to examples that end at the answer query."""
    length = max(len(example.positions("answer")) for example in context.task.examples("selection"))
    decoding, who, frames = replace(context.task.decoding, max_tokens=length), identify(asked), []
    for outputs in context.subject.generate_each(asked, decoding, conditions):
        scores = [context.task.score(e, e.output + output) for e, output in zip(asked, outputs, strict=True)]
        given = pd.array([score.answer for score in scores], dtype="Int64")
        frames.append(who.assign(prediction=given, valid=~given.isna(), correct=[score.correct for score in scores]))
    return frames


def next_needles(context: Context, asked: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, the token after examples that end at an item's query. `due` and `prediction` are ids."""
    gold = {
        example.labels["input"]: example
        for split in ("selection", "evaluation")
        for example in context.task.examples(split)
    }
    due = []
    for example in asked:
        answer = gold[example.labels["input"]]
        due.append(answer.tokens[answer.spans["item_content"][len(example.spans["item_query"]) - 1].start])
    who, frames, is_content = identify(asked), [], context.haystack.is_content
    for outputs in context.subject.generate_each(asked, Decoding(max_tokens=1), conditions):
        tokens = pd.Series([token for (token,) in outputs])
        frames.append(who.assign(due=due, prediction=tokens, valid=tokens.map(is_content), correct=tokens == due))
    return frames


def rates(rows: pd.DataFrame, **keys: Any) -> Iterator[Row]:
    """The shares of correct, wrong and invalid outputs. An input's several controls count as one trial."""
    outcomes = rows.assign(accuracy=rows["correct"], wrong=rows["valid"] & ~rows["correct"], invalid=~rows["valid"])
    shares = outcomes.groupby(["block", "input"])[["accuracy", "wrong", "invalid"]].mean().reset_index()
    for measure in ("accuracy", "wrong", "invalid"):
        yield measured(measure, proportion(shares[measure], shares["block"]), **keys)


def beats_chance(clean: pd.DataFrame) -> bool:
    """Whether a clean run does better than any constant output. If not, no damage could show."""
    due = clean["due" if "due" in clean and clean["due"].notna().all() else "count"]
    return wilson(clean["correct"].astype(float)).low > due.value_counts(normalize=True).max()


def effect(
    measure: str,
    rows: pd.DataFrame,
    minus: pd.DataFrame,
    informative: bool,
    outcome: str = "correct",
    **keys: Any,
) -> Row:
    """The mean outcome in `rows` less that in `minus`, paired by input."""
    if not informative or rows.empty or minus.empty:
        return measured(measure, NO_DATA, detail="there is no control" if informative else AT_CHANCE, **keys)
    first, second = (
        side[outcome].astype(float).groupby([side["block"], side["input"]]).mean() for side in (rows, minus)
    )
    change = first - second
    return measured(measure, paired_change(change, change.index.get_level_values("block")), **keys)
