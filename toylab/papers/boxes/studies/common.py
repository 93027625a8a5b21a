"""What the studies of boxes share: their task, and the trials that a model gets right."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.methods.intervals import NO_DATA, Estimate, difference, exactly, proportion
from toylab.methods.readout import rate_candidates, read_out
from toylab.papers.boxes.task.example import BoxExample, Trials
from toylab.papers.boxes.task.task import BoxesTask
from toylab.papers.boxes.task.world import Contents
from toylab.study import Context, NotMeasurable, Quantity, Row, Rule, Study, Tables, measured
from toylab.subject import Condition
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Split, Task

FEWEST_TRIALS = 5
LEAST_EFFECT = 0.05
"""On a share of trials. Where a control never fails, enough trials would otherwise let a few slips prove a claim."""
Said = frozenset[str] | None


def boxes_of(context: Context) -> BoxesTask:
    if not isinstance(context.task, BoxesTask):
        raise NotMeasurable("The study needs the boxes task.")
    return context.task


def stories_of(context: Context, split: Split) -> list[BoxExample]:
    return [example for example in context.examples(split) if isinstance(example, BoxExample)]


def nonthinking(measure: str, **keys: Any) -> Quantity:
    """The paper's models answer at once."""
    return Quantity(measure, "nonthinking", **keys)


OVER_GUESSING = {"over_guessing": "first-token accuracy minus that of a guess among the story's objects"}
COMPETENT = Rule("The first token beats a guess among the story's objects", nonthinking("over_guessing"), above=0)
"""What a model that cannot track does, or does not represent, says nothing about tracking."""


def asked(examples: Sequence[BoxExample]) -> list[BoxExample]:
    """Up to where the first object of the answer is due: after the gold trace, if there is one."""
    return [example.through(example.ends(Span.ANSWER_QUERY)[0]) for example in examples]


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
    usable = [example for example in examples if boxes_of(context).has_first_token(example)]
    return beside_guessing(usable, first_token_right(context, usable) if usable else np.zeros(0, bool))


def beside_guessing(examples: Sequence[BoxExample], right: Bool[np.ndarray, " example"]) -> pd.DataFrame:
    """Whether the first token is right, and how often a guess among the story's objects would be."""
    guess = [len(example.story.answer) / len(example.story.mentioned) for example in examples]
    return pd.DataFrame({"block": [example.group for example in examples], "first_token": right, "guess": guess})


def answered(context: Context, examples: Sequence[BoxExample]) -> tuple[list[tuple[int, ...]], pd.DataFrame]:
    """What the model writes, and from the same pass over each prompt, how it rates the right objects where due.

    The table has a row for each example whose first token could give the answer away.
    """
    task, subject = boxes_of(context), context.subject
    prompts, leading_up = [e.prompt() for e in examples], [e.output for e in asked(examples)]
    outputs, states = subject.generate_and_follow(prompts, task.decoding, leading_up)
    kept = [index for index, example in enumerate(examples) if task.has_first_token(example)]
    rows = []
    for chunk in subject.chunks(len(kept), 4 * subject.vocabulary_size):
        some = [examples[index] for index in kept[chunk]]
        due = object_tokens(task, [example.story.answer for example in some])
        rated = rate_candidates(subject.unembed(states[kept[chunk]])[None], due)
        for example, logits, ranks in zip(some, rated.logit[0].numpy(), rated.rank[0].numpy(), strict=True):
            size = len(example.story.answer)
            logits, ranks = logits[:size].astype(float), ranks[:size]
            rows.append((example.labels["input"], (ranks <= size).mean(), logits.mean(), ranks.mean(), ranks.min()))
    table = pd.DataFrame(rows, columns=["input", "top_k", "logit", "rank", "best"])
    guessed = beside_guessing([examples[index] for index in kept], (table["best"] == 1).to_numpy())
    return outputs, guessed.join(table.drop(columns="best"))


def noted_competence(context: Context, rows: pd.DataFrame) -> pd.DataFrame:
    """For a study that measures a weak model all the same."""
    if reason := weakness(rows):
        context.notes.append(reason)
    return rows


def over_guessing(rows: pd.DataFrame | None) -> Row:
    if rows is None or rows.empty:
        return measured("over_guessing", NO_DATA)
    right, guess = proportion(rows["first_token"], rows["block"]), rows["guess"].mean()
    return measured("over_guessing", difference(right, exactly(guess)))


def weakness(rows: pd.DataFrame) -> str:
    if over_guessing(rows)["low"] > 0:
        return ""
    return (
        f"The model is too weak: its first token is right in {rows['first_token'].sum():g} of {len(rows)} stories, "
        f"which does not clearly beat a guess among their objects ({rows['guess'].sum():.0f})."
    )


def fact(value: float, n: int = 1) -> Estimate:
    """A number that describes a run, such as a circuit's size, and so has no interval."""
    return Estimate(float(value), math.nan, math.nan, n)


def rescaled(estimate: Estimate, zero: float, one: float) -> Estimate:
    """On a scale with these two points."""
    if not one > zero:
        return NO_DATA
    value, low, high = ((end - zero) / (one - zero) for end in (estimate.value, estimate.low, estimate.high))
    return Estimate(value, low, high, estimate.n)


def layer_ranges(layers: Sequence[int]) -> list[tuple[str, int, Sequence[int]]]:
    """The paper's three ways to sweep: each with its name, the layer that varies, and the layers that are edited."""
    return [
        (method, layer, among)
        for index, layer in enumerate(layers)
        for method, among in (("one layer", [layer]), ("up to it", layers[: index + 1]), ("from it on", layers[index:]))
    ]


class DesignedStudy(Study):
    """It makes its own stories, so a user's file has no part in it."""

    draws: ClassVar[Mapping[str, int]]
    """About how many times `task.trials` it takes of each design."""
    fits_tags: ClassVar[bool] = False

    def own_inputs(self, task: Task) -> Sequence[Example]:
        assert isinstance(task, BoxesTask)
        inputs = list(task.generated.examples("selection")) if self.fits_tags else []
        for design, times in self.draws.items():
            with suppress(NotMeasurable):  # The study itself will say why.
                for stories in task.generated.trials(design, "selection", 1).examples.values():
                    inputs += stories * times * task.settings.trials
        return inputs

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
