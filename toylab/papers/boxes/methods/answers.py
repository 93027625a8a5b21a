"""Asks a model what a box holds, in the paper's two ways: by the objects that it names, and by its first token."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.methods import rate_candidates, read_out
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.task import BoxesTask
from toylab.papers.boxes.task.world import Contents
from toylab.study import Context, NotMeasurable, outcomes
from toylab.subject import Condition
from toylab.tasks import Split

Named = frozenset[str] | None
"""The objects that an answer names. None if it is no list of objects."""
COPIES_OF_LOGITS = 4
"""Rating a row of logits takes about so many times its memory."""


def boxes_task(context: Context) -> BoxesTask:
    if not isinstance(context.task, BoxesTask):
        raise NotMeasurable("The study needs the boxes task.")
    return context.task


def stories_of(context: Context, split: Split) -> list[BoxExample]:
    return [example for example in context.examples(split) if isinstance(example, BoxExample)]


def named_objects(
    context: Context, examples: Sequence[BoxExample], conditions: Sequence[Condition] = ((),)
) -> list[list[Named]]:
    """For each condition and example, the objects that the model names when it runs freely from the word "the"."""
    task = boxes_task(context)
    cued = [task.cued(example) for example in examples]
    return [
        [task.reply(example.output + output).answer.objects for example, output in zip(cued, outputs, strict=True)]
        for outputs in context.subject.generate_each(cued, task.decoding, conditions)
    ]


def count_objects(examples: Sequence[BoxExample], answers: Sequence[Named]) -> pd.DataFrame:
    """What precision and recall are made of: how many objects are in the box, are named, and are both."""
    rows = []
    for example, answer in zip(examples, answers, strict=True):
        present = set(example.story.answer)
        claimed = answer or frozenset()
        rows.append({"present": len(present), "claimed": len(claimed), "hits": len(present & claimed)})
    return pd.DataFrame(rows)


def object_tokens(task: BoxesTask, names: Sequence[Contents]) -> Int[Tensor, "example object"]:
    """The first token of each object. A short row is padded with its first object."""
    width = max(map(len, names))
    padded = [row + row[:1] * (width - len(row)) for row in names]
    return torch.tensor([[task.first_token[name] for name in row] for row in padded])


def competence(context: Context, examples: Sequence[BoxExample]) -> pd.DataFrame:
    """The paper's logit argmax accuracy: whether the likeliest first token is one of the answer's objects.

    It is read after the gold trace, if there is one, and only where one token can give the answer away.
    """
    task = boxes_task(context)
    usable = [example for example in examples if task.has_first_token(example)]
    if not usable:
        return beside_guessing([], np.zeros(0, bool))
    tokens = object_tokens(task, [example.story.answer for example in usable])
    ranks = read_out(context.subject, outcomes.through_answer_query(usable), tokens).rank[0]
    return beside_guessing(usable, (ranks == 1).any(dim=1).numpy())


def beside_guessing(examples: Sequence[BoxExample], right: Bool[np.ndarray, " example"]) -> pd.DataFrame:
    """Whether the first token is right, and how often a guess among the story's objects would be."""
    guess = [len(example.story.answer) / len(example.story.mentioned) for example in examples]
    return pd.DataFrame({"block": [example.group for example in examples], "first_token": right, "guess": guess})


def generate_and_rate(context: Context, examples: Sequence[BoxExample]) -> tuple[list[tuple[int, ...]], pd.DataFrame]:
    """What the model writes, and from the same pass over each prompt, how it rates the right objects as first token.

    The table has the rows of `competence`, with the `input`, and the right objects' `top_k`, `logit` and `rank`.
    """
    task, subject = boxes_task(context), context.subject
    prompts = [example.prompt() for example in examples]
    up_to_the_answer = [example.output for example in outcomes.through_answer_query(examples)]
    outputs, states = subject.generate_and_follow(prompts, task.decoding, up_to_the_answer)

    usable = [index for index, example in enumerate(examples) if task.has_first_token(example)]
    rows = []
    for chunk in subject.chunks(len(usable), COPIES_OF_LOGITS * subject.vocabulary_size):
        some = [examples[index] for index in usable[chunk]]
        tokens = object_tokens(task, [example.story.answer for example in some])
        rated = rate_candidates(subject.unembed(states[usable[chunk]])[None], tokens)
        for index, example in enumerate(some):
            size = len(example.story.answer)
            logits = rated.logit[0, index, :size].double().numpy()
            ranks = rated.rank[0, index, :size].numpy()
            rows.append((example.labels["input"], (ranks <= size).mean(), logits.mean(), ranks.mean(), ranks.min()))
    ratings = pd.DataFrame(rows, columns=["input", "top_k", "logit", "rank", "best_rank"])
    right = (ratings.pop("best_rank") == 1).to_numpy()
    return outputs, beside_guessing([examples[index] for index in usable], right).join(ratings)
