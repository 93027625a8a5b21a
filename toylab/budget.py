"""The one limit on working memory. Every loop over batches asks it how much to take at a time."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Budget:
    """How many float32 `numbers` a piece of work may hold at once.

    >>> Budget(10).chunks(5, numbers=4)
    [slice(0, 2, None), slice(2, 4, None), slice(4, 5, None)]
    """

    numbers: int

    @classmethod
    def on(cls, device: torch.device, memory_mb: float | None = None) -> "Budget":
        memory_mb = memory_mb or (256 if device.type == "cpu" else 4096)
        return cls(int(memory_mb * 2**20) // 4)

    def chunks(self, count: int, numbers: int) -> list[slice]:
        """Slices over `count` things that need so many `numbers` each. A slice has at least one thing."""
        size = max(1, self.numbers // max(1, numbers))
        return [slice(first, min(first + size, count)) for first in range(0, count, size)]
