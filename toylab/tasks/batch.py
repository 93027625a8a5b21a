"""What training needs of a task: batches of plain tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from toylab.tasks.vocabulary import PAD, Vocabulary

UNSUPERVISED = 0
"""The role of padding, and of tokens that a harness forces."""
PROMPT = 1
FIRST_COMPONENT = 2
"""Output tokens have the role `FIRST_COMPONENT + i`, for the i-th component of the task's loss."""


@dataclass(frozen=True)
class Batch:
    """Right-padded sequences and the role of each token in the loss. No output begins before `output_from`."""

    tokens: Int[Tensor, "batch token"]
    roles: Int[Tensor, "batch token"]
    output_from: int

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[tuple[Sequence[int], int]]], device: torch.device) -> "Batch":
        """Each row is runs of tokens, with the role of each run."""
        table = np.empty((2, len(rows), max(sum(len(run) for run, _ in row) for row in rows)), dtype=np.int64)
        table[0], table[1] = PAD, UNSUPERVISED
        for index, row in enumerate(rows):
            tokens = [token for run, _ in row for token in run]
            table[:, index, : len(tokens)] = tokens, [role for run, role in row for _ in run]
        output_from = int((table[1] >= FIRST_COMPONENT).any(axis=0).argmax())
        on_device = torch.from_numpy(table).to(device, non_blocking=True)
        return cls(on_device[0], on_device[1], output_from)


class TrainingData(Protocol):
    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def longest_sequence(self) -> int: ...

    @property
    def fixed_shapes(self) -> bool:
        """Whether all batches are equally long."""

    @property
    def components(self) -> tuple[str, ...]:
        """The names of the components of the task's loss."""

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        """The batch of a one-based step, `progress` of the way through training: a pure function of its arguments."""

    def monitored(self) -> dict[str, Batch]:
        """Fixed batches, by name, on which to follow the full-sequence loss."""

    def fixtures(self) -> dict[str, Any]:
        """The part of `record` on which training depends, and which a resumed run must therefore find unchanged."""

    def record(self) -> dict[str, Any]:
        """All that analysis needs, as plain data."""
