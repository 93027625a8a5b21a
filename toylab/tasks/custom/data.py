"""Training batches of a task of one's own, and the held-out problems that a run stores."""

import hashlib
from dataclasses import asdict, replace
from functools import cached_property
from random import Random
from typing import Any

import torch

from toylab.errors import UserError
from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, Batch
from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.custom.problems import TAGS, Problems, choose, parts_of
from toylab.tasks.data import TrainingData, Use
from toylab.tasks.task import SPLITS, Mode
from toylab.tasks.vocabulary import Vocabulary

MONITORED = 100


class CustomData(TrainingData):
    def __init__(self, task: CustomTask, mode: Mode) -> None:
        self.task, self.mode, self._problems = task, mode, Problems(task)
        if taken := set(self._problems.tokens) & set(TAGS):
            raise UserError(f"The token {min(taken)} is toylab's own. Give {task.name} another.")
        self.vocabulary = Vocabulary([*TAGS, *self._problems.tokens])
        fixed = self._problems.training
        usual = fixed or self._problems.drawn(f"{task.seed} usual", 10 * MONITORED, "training")
        if mode == "thinking" and not any(problem.trace for problem in usual):
            raise UserError(f"The problems of {task.name} have no trace. Give them one, or use mode=nonthinking.")
        self.longest_sequence = max(sum(map(len, parts_of(problem, mode))) for problem in usual)

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        key = f"training {seed} {step}"
        if self._whole is None:
            return self._batch(self._problems.drawn(key, size, "training"))
        rows = torch.tensor(choose(len(self._whole.tokens), size, Random(key)))
        return replace(self._whole, tokens=self._whole.tokens[rows], roles=self._whole.roles[rows])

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
