"""Training batches of a task of one's own, and the held-out problems that a run stores."""

import hashlib
import math
from dataclasses import asdict, replace
from functools import cached_property
from random import Random
from typing import Any

import torch

from toylab.errors import UserError
from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, Batch
from toylab.tasks.custom import TAGS, Problem, parts_of
from toylab.tasks.custom.problems import Problems, choose
from toylab.tasks.data import Levels, TrainingData, Use
from toylab.tasks.task import SPLITS, Mode
from toylab.tasks.vocabulary import Vocabulary

MONITORED = 100
GROWTH = 1.15
"""Each level of the gate is about so many times the last."""


class CustomData(TrainingData):
    def __init__(self, problems: Problems, mode: Mode) -> None:
        task = problems.task
        self.task, self.mode, self._problems = task, mode, problems
        if taken := set(problems.tokens) & set(TAGS):
            raise UserError(f"The token {min(taken)} is toylab's own. Give {task.name} another.")
        self.vocabulary = Vocabulary([*TAGS, *problems.tokens])
        self._curriculum = getattr(task, "curriculum", 0) if task.grows else 0
        if self._curriculum and task.training_examples:
            raise UserError("task.training_examples fixes one set for the whole run. Add task.curriculum=0.")
        if task.grows:
            self.levels = Levels("level", _gated_levels(problems.levels))

        # Refuses splits that overlap, before anything is trained.
        held_out = problems.held_out("evaluation")
        usual = problems.training or problems.drawn(f"{task.seed} usual", 10 * MONITORED, "training")
        if mode == "thinking" and not any(problem.trace for problem in usual):
            raise UserError(f"The problems of {task.name} have no trace. Give them one, or use mode=nonthinking.")
        # Among many levels the hardest may not have been drawn, but it is always held out.
        measured = [*usual, *held_out] if task.grows else usual
        self.longest_sequence = max(sum(map(len, parts_of(problem, mode))) for problem in measured)

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        key = f"training {seed} {step}"
        if self._whole is not None:
            rows = torch.tensor(choose(len(self._whole.tokens), size, Random(key)))
            return replace(self._whole, tokens=self._whole.tokens[rows], roles=self._whole.roles[rows])
        if levels := self._problems.levels:
            grown = 1.0 if self._curriculum in ("mastery", 0) else min(1.0, progress / float(self._curriculum))
            return self.batch_at(levels[int(grown * (len(levels) - 1))], seed, step, size)
        return self._batch(self._problems.drawn(key, size, "training"))

    def batch_at(self, level: int, seed: int, step: int, size: int) -> Batch:
        """Rows of every level up to this one, so the gate watches them all: one that watched a single length would
        pass a model that fails at the next. Half of the rows are drawn from the hardest third alone."""
        so_far = range(self._problems.levels.start, level + 1)
        hardest = so_far[-math.ceil(len(so_far) / 3) :]
        levels = [*so_far, *hardest, *hardest, *hardest]
        return self._batch(self._problems.drawn(f"training {seed} {step}", size, "training", levels))

    def length_at(self, level: int) -> int:
        levels = self._problems.levels
        return math.ceil(self.longest_sequence * (levels.index(level) + 1) / len(levels))

    def monitored(self) -> dict[str, Batch]:
        uses: dict[str, Use] = {"train": "training", "validation": "selection"}
        return {
            name: self._batch(self._problems.drawn(f"{self.task.seed}", MONITORED, use)) for name, use in uses.items()
        }

    def fixtures(self) -> dict[str, Any]:
        first = [asdict(problem) for problem in self._problems.drawn(f"{self.task.seed}", 5, "training")]
        fixtures: dict[str, Any] = {"vocabulary": list(self.vocabulary.tokens), "sample": first}
        if self._problems.training:
            fixtures["training_set"] = hashlib.sha256(repr(self._problems.training).encode()).hexdigest()
        return fixtures

    def record(self) -> dict[str, Any]:
        return self.fixtures() | {split: list(map(asdict, self._problems.held_out(split))) for split in SPLITS}

    @cached_property
    def _whole(self) -> Batch | None:
        """A fixed training set, laid out once."""
        return self._batch(self._problems.training) if self._problems.training else None

    def _batch(self, problems: list[Problem]) -> Batch:
        roles = (PROMPT, FIRST_COMPONENT, FIRST_COMPONENT + 1)
        rows = [list(zip(map(self.vocabulary.encode, parts_of(p, self.mode)), roles, strict=True)) for p in problems]
        return Batch.of_rows(rows)


def _gated_levels(levels: range) -> tuple[int, ...]:
    """The levels at which the curriculum waits for mastery."""
    level, gated = levels.start, []
    while level < levels[-1]:
        gated.append(level)
        level = max(level + 1, int(GROWTH * level) + 1)
    return (*gated, levels[-1])
