"""What training needs of a task: batches of plain tensors."""

from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Int
from torch import Tensor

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


class TrainingData(Protocol):
    @property
    def components(self) -> tuple[str, ...]:
        """The names of the components of the task's loss."""

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        """The batch of a one-based step, `progress` of the way through training: a pure function of its arguments."""

    def monitored(self) -> dict[str, Batch]:
        """Fixed batches, by name, on which to follow the full-sequence loss."""
