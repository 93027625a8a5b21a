"""What the studies of boxes share: their task, and the trials that a model gets right."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.errors import NotMeasurable
from toylab.methods.intervals import wilson
from toylab.methods.readout import read_out
from toylab.studies.claims import Quantity
from toylab.studies.study import Context
from toylab.subject import Condition
from toylab.tasks.boxes.task import BoxesTask, BoxExample, Trials
from toylab.tasks.boxes.world import Contents
from toylab.tasks.task import Split

FEWEST_TRIALS = 5
Said = frozenset[str] | None


def boxes_of(context: Context) -> BoxesTask:
    return cast(BoxesTask, context.task)


def stories_of(context: Context, split: Split) -> list[BoxExample]:
    return cast(list[BoxExample], context.examples(split))


def figure(measure: str, **keys: Any) -> Quantity:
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


def solved_trials(context: Context, design: str, split: Split, roles: Sequence[str], times: int = 1) -> Trials:
    """Up to `times` the usual number of trials in whose stories of these roles the first token is right."""
    task = boxes_of(context)
    wanted = times * task.settings.trials
    trials = task.trials(design, split, 2 * wanted)
    right = [first_token_right(context, trials.examples[role]) for role in roles]
    guess = np.mean([len(e.story.answer) / len(e.story.mentioned) for e in trials.examples[roles[0]]])
    if wilson(right[0]).low <= guess:
        raise NotMeasurable(
            f"The model is too weak: its first token is right in {right[0].sum()} of {len(right[0])} {split} trials, "
            f"and a guess among the story's objects would be in {guess:.0%}."
        )
    return enough(trials, np.all(right, axis=0), wanted)


def enough(trials: Trials, usable: Bool[np.ndarray, " trial"], wanted: int) -> Trials:
    if usable.sum() < FEWEST_TRIALS:
        raise NotMeasurable(f"The model is too weak: it gets only {usable.sum()} of {len(usable)} trials right.")
    return trials.only(np.flatnonzero(usable)[:wanted].tolist())
