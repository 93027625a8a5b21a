"""Designed experiments: studies that make their own stories, and keep the trials that the model gets right.

A trial is a few stories that differ in one way, each in a role such as `original`. `task/designs.py` makes them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from toylab.papers.boxes.methods.answers import boxes_task, competence
from toylab.papers.boxes.methods.baselines import weakness
from toylab.papers.boxes.task.example import Trials
from toylab.study import Context, NotMeasurable, Study, Tables
from toylab.tasks import Split

FEWEST_TRIALS = 5


class DesignedStudy(Study):
    """A study that makes its own stories, so that a user's file has no part in it."""

    def run(self, context: Context) -> tuple[Tables, pd.DataFrame]:
        task = boxes_task(context)
        if task.settings.path:
            context.notes.append("This study runs on generated stories, and not on those of task.path.")
        return super().run(replace(context, task=task.generated))


def solved_trials(context: Context, design: str, split: Split, roles: Sequence[str], times: int = 1) -> Trials:
    """Up to `times` the usual number of trials, in which the first token is right in the stories of these roles."""
    task = boxes_task(context)
    wanted = times * task.settings.trials
    trials = task.trials(design, split, 2 * wanted)
    of_each_role = [competence(context, trials.examples[role]) for role in roles]
    if reason := weakness(of_each_role[0]):
        raise NotMeasurable(reason)
    solved = np.all([rows["first_token"] for rows in of_each_role], axis=0)
    return first_solved(trials, solved, wanted)


def first_solved(trials: Trials, solved: Bool[np.ndarray, " trial"], wanted: int) -> Trials:
    if solved.sum() < FEWEST_TRIALS:
        raise NotMeasurable(f"The model is too weak: it gets only {solved.sum()} of {len(solved)} trials right.")
    return trials.only(np.flatnonzero(solved)[:wanted].tolist())


def layer_ranges(layers: Sequence[int]) -> Iterator[tuple[dict[str, object], Sequence[int]]]:
    """The paper's three ways to sweep over layers: a condition's labels, and the layers that it edits."""
    for index, layer in enumerate(layers):
        yield {"method": "one layer", "layer": layer}, [layer]
        yield {"method": "up to it", "layer": layer}, layers[: index + 1]
        yield {"method": "from it on", "layer": layer}, layers[index:]
