"""What the studies of boxes share: their task, and the trials that a model gets right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.errors import NotMeasurable
from toylab.methods.intervals import NO_DATA, Estimate, difference, proportion
from toylab.methods.readout import read_out
from toylab.studies.claims import Quantity
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, measured
from toylab.subject import Condition
from toylab.tasks.boxes.example import BoxExample, Trials
from toylab.tasks.boxes.task import BoxesTask
from toylab.tasks.boxes.world import Contents
from toylab.tasks.task import Split

FEWEST_TRIALS = 5
Said = frozenset[str] | None


def boxes_of(context: Context) -> BoxesTask:
    return cast(BoxesTask, context.task)


def stories_of(context: Context, split: Split) -> list[BoxExample]:
    return cast(list[BoxExample], context.examples(split))


def nonthinking(measure: str, **keys: Any) -> Quantity:
    """The paper's models answer at once."""
    return Quantity("nonthinking", measure, **keys)


def asked(examples: Sequence[BoxExample]) -> list[BoxExample]:
    """Up to where the first object of the answer is due: after the gold trace, if there is one."""
    return [example.through(example.ends("answer_query")[0]) for example in examples]


def object_tokens(task: BoxesTask, names: Sequence[Contents]) -> Int[Tensor, "example object"]:
    """Short rows repeat their first object."""
    width = max(map(len, names))
    return torch.tensor([[task.first_token[name] for name in row + row[:1] * (width - len(row))] for row in names])


def first_token_right(context: Context, examples: Sequence[BoxExample]) -> Bool[np.ndarray, " example"]:
    """The paper's logit argmax accuracy: whether the likeliest token is one of the answer's objects."""
    due = object_tokens(boxes_of(context), [example.story.answer for example in examples])
    return (read_out(context.subject, asked(examples), due).rank[0] == 1).any(dim=1).numpy()


def answers(
    context: Context, examples: Sequence[BoxExample], conditions: Sequence[Condition] = ((),)
) -> list[list[Said]]:
    """For each condition, the objects that the model names when it runs freely from the word "the"."""
    task = boxes_of(context)
    cued = list(map(task.cued, examples))
    return [
        [task.reply(example.output + output).answer.objects for example, output in zip(cued, outputs, strict=True)]
        for outputs in context.subject.generate_each(cued, task.decoding, conditions)
    ]


def tally(examples: Sequence[BoxExample], said: Sequence[Said]) -> pd.DataFrame:
    """How many objects are due, are named, and are both."""
    pairs = [
        (set(example.story.answer), names or frozenset[str]()) for example, names in zip(examples, said, strict=True)
    ]
    return pd.DataFrame({"present": len(due), "claimed": len(names), "hits": len(due & names)} for due, names in pairs)


def competence(context: Context, examples: Sequence[BoxExample]) -> pd.DataFrame:
    """Whether the first token is right, and how often a guess among the story's objects would be."""
    usable = [example for example in examples if boxes_of(context).has_first_token(example)]
    right = first_token_right(context, usable) if usable else np.zeros(0, bool)
    guess = [len(example.story.answer) / len(example.story.mentioned) for example in usable]
    return pd.DataFrame({"block": [example.group for example in usable], "first_token": right, "guess": guess})


def over_guessing(rows: pd.DataFrame | None) -> Row:
    if rows is None or rows.empty:
        return measured("over_guessing", NO_DATA)
    right, guess = proportion(rows["first_token"], rows["block"]), rows["guess"].mean()
    return measured("over_guessing", difference(right, Estimate(guess, guess, guess, right.n)))


def weakness(rows: pd.DataFrame) -> str:
    if over_guessing(rows)["low"] > 0:
        return ""
    return (
        f"The model is too weak: its first token is right in {rows['first_token'].sum():g} of {len(rows)} stories, "
        f"which does not clearly beat a guess among their objects ({rows['guess'].sum():.0f})."
    )


def too_weak(results: Results, group: str) -> str:
    """What a model that cannot track does not represent says nothing about tracking."""
    return "" if (results.per_run("over_guessing", group=group)["low"] > 0).all() else "a model is too weak"


class DesignedStudy(Study):
    """It makes its own stories, so a user's file has no part in it."""

    def run(self, context: Context) -> tuple[Tables, pd.DataFrame]:
        if boxes_of(context).settings.path:
            context.notes.append("This study runs on generated stories, and not on those of task.path.")
        return super().run(replace(context, task=boxes_of(context).generated))


def solved_trials(context: Context, design: str, split: Split, roles: Sequence[str], times: int = 1) -> Trials:
    """Up to `times` the usual number of trials in whose stories of these roles the first token is right."""
    task = boxes_of(context)
    wanted = times * task.settings.trials
    trials = task.trials(design, split, 2 * wanted)
    tested = [competence(context, trials.examples[role]) for role in roles]
    if reason := weakness(tested[0]):
        raise NotMeasurable(reason)
    right = [rows["first_token"] for rows in tested]
    return enough(trials, np.all(right, axis=0), wanted)


def enough(trials: Trials, usable: Bool[np.ndarray, " trial"], wanted: int) -> Trials:
    if usable.sum() < FEWEST_TRIALS:
        raise NotMeasurable(f"The model is too weak: it gets only {usable.sum()} of {len(usable)} trials right.")
    return trials.only(np.flatnonzero(usable)[:wanted].tolist())
