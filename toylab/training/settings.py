"""What to train for, and when to log, evaluate and save. The defaults are the paper's."""

from dataclasses import field
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from toylab.errors import UserError
from toylab.settings import settings


@settings
class TrainSettings:
    steps: PositiveInt = 10_000
    lm_steps: NonNegativeInt = 1_500
    loss_weights: dict[str, NonNegativeFloat] = field(
        default_factory=lambda: {"count": 8.0, "marker": 8.0, "structure": 16.0}
    )
    batch_size: PositiveInt = 128
    accumulation: PositiveInt = 1
    checkpoints: PositiveInt = 100
    checkpoint_spacing: Literal["linear", "log"] = "linear"
    evaluations: PositiveInt = 20
    eval_blocks: PositiveInt = 10
    track: tuple[str, ...] = ("heads", "geometry")
    log_every: PositiveInt = 10
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    threads: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.accumulation > self.batch_size:
            raise UserError(
                f"train.accumulation={self.accumulation} cuts a batch of {self.batch_size} into empty parts. "
                "Lower it, or raise train.batch_size."
            )

    def checkpoint_steps(self) -> set[int]:
        if self.checkpoint_spacing == "log":
            return {0, *np.geomspace(self.steps, 1, self.checkpoints).round().astype(int).tolist()}
        return self._evenly(self.checkpoints)

    def evaluation_steps(self) -> set[int]:
        return self._evenly(self.evaluations)

    def _evenly(self, intervals: int) -> set[int]:
        return {self.steps * index // intervals for index in range(intervals + 1)}
