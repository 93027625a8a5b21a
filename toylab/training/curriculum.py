"""The curriculum gated on mastery: the task grows harder each time that the model has learnt it."""

from random import Random
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from toylab.tasks.batch import Batch
from toylab.tasks.data import TrainingData
from toylab.training.hardware import Hardware
from toylab.training.objective import count_outputs
from toylab.training.settings import TrainSettings

MEMORY = 20
"""Mastery is a running mean over about this many batches."""
STEPS_BETWEEN_CHECKS = 10
"""Reading the mastery makes a GPU wait."""


class Gate:
    """Mastery is the share of wholly right outputs at the present level. With two modes, the weaker one counts."""

    def __init__(self, data: TrainingData, seed: int, train: TrainSettings, hardware: Hardware, modes: int) -> None:
        self.data, self.seed, self.train, self.hardware = data, seed, train, hardware
        assert data.levels
        self.levels = data.levels
        self.passed = 0
        self._mastery = torch.zeros(modes, device=hardware.device)

    @property
    def finished(self) -> bool:
        return self.passed == len(self.levels.values)

    @property
    def level(self) -> int:
        return self.levels.values[min(self.passed, len(self.levels.values) - 1)]

    def batch(self, step: int) -> Batch:
        level = self.level
        if self._is_mixed(step):
            level = Random(f"level {self.seed} {step}").randint(self.levels.values[0], level)
        size = max(self.train.batch_size, (self.train.batch_tokens or 0) // self.data.length_at(level))
        return self.data.batch_at(level, self.seed, step, size)

    def observe(self, step: int, own_rows: Batch, predicted: Int[Tensor, "batch target"]) -> bool:
        """Take in what this process's rows got right. Returns whether the level is passed at this step."""
        if not self._is_mixed(step):
            right, outputs = self.hardware.total(count_outputs(own_rows, predicted, len(self._mastery)))
            self._mastery.lerp_(right / outputs, 1 / MEMORY)
        if self.finished or step % STEPS_BETWEEN_CHECKS or self.mastery() <= self.train.mastery:
            return False
        self.passed += 1
        if not self.finished:
            self._mastery.zero_()
        return True

    def mastery(self) -> float:
        return self._mastery.min().item()

    def state(self) -> dict[str, Any]:
        return {"passed": self.passed, "mastery": self._mastery.tolist()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.passed = state["passed"]
        self._mastery.copy_(torch.tensor(state["mastery"]))

    def _is_mixed(self, step: int) -> bool:
        return self.train.mixed_every is not None and step % self.train.mixed_every == 0
