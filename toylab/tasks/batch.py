"""A training batch: rows of tokens, and the role of each token in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from toylab.tasks.vocabulary import PAD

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
    lookahead: Int[Tensor, "batch token"] | None = None
    """How many of the following tokens would be as right here, in a list whose order is free."""
    modes: Int[Tensor, " batch"] | None = None
    """Which of the run's modes each row is in, if it has several."""

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[tuple[Sequence[int], int]]]) -> "Batch":
        """Each row is runs of tokens, with the role of each run."""
        table = np.empty((2, len(rows), max(sum(len(run) for run, _ in row) for row in rows)), dtype=np.int64)
        table[0], table[1] = PAD, UNSUPERVISED
        for index, row in enumerate(rows):
            tokens = [token for run, _ in row for token in run]
            table[:, index, : len(tokens)] = tokens, [role for run, role in row for _ in run]
        output_from = int((table[1] >= FIRST_COMPONENT).any(axis=0).argmax())
        tokens, roles = torch.from_numpy(table)
        return cls(tokens, roles, output_from)

    @classmethod
    def of_modes(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of one batch for each mode."""
        length = max(batch.tokens.shape[1] for batch in batches)

        def padded(table: Tensor, filler: int) -> Tensor:
            return F.pad(table, (0, length - table.shape[1]), value=filler)

        return cls(
            tokens=torch.cat([padded(batch.tokens, PAD) for batch in batches]),
            roles=torch.cat([padded(batch.roles, UNSUPERVISED) for batch in batches]),
            output_from=min(batch.output_from for batch in batches),
            modes=torch.cat([torch.full_like(batch.tokens[:, 0], mode) for mode, batch in enumerate(batches)]),
        )

    def rows(self, which: slice) -> "Batch":
        return replace(self, **{name: table[which] for name, table in self._tables().items()})

    def to(self, device: torch.device) -> "Batch":
        """From the CPU to a device. A copy from pinned memory does not wait for the GPU's earlier work."""
        if device.type == "cpu":
            return self
        tables = {name: table.pin_memory().to(device, non_blocking=True) for name, table in self._tables().items()}
        return replace(self, **tables)

    def _tables(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
