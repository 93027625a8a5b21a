"""The learning rate at each step, and the step at which a run ends."""

import math
from dataclasses import dataclass

from toylab.training.optimizers import OptimSettings


@dataclass(frozen=True)
class Schedule:
    """With a gate, `wsd` decays from `mastered_at`, the step at which the full task was mastered.

    Until then its rate stays constant, even up to the last step, so that such a run can be given more steps, unless
    it has `decay_at_cap`.
    """

    optim: OptimSettings
    steps: int
    gated: bool = False
    mastered_at: int | None = None

    @property
    def last_step(self) -> int:
        if self.optim.schedule == "wsd" and self.mastered_at is not None:
            return min(self.steps, self.mastered_at + self.optim.decay_steps)
        return self.steps

    def share(self, step: int) -> float:
        """The share of the peak rate at a one-based step."""
        warmup = self.optim.warmup_steps
        if step <= warmup:
            return step / warmup
        if self.optim.schedule == "cosine":
            return 0.5 * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup)))
        start = self._decay_start()
        if start is None or step <= start:
            return 1.0
        return (self.last_step - step + 1) / (self.last_step - start)

    def first_difference(self, other: "Schedule", through: int) -> int | None:
        """The first step, up to a given one, at which the other's rate is not this one's."""
        return next((step for step in range(1, through + 1) if self.share(step) != other.share(step)), None)

    def _decay_start(self) -> int | None:
        if self.optim.schedule == "constant":
            return None
        if self.gated and not self.optim.decay_at_cap:
            return self.mastered_at
        before_the_cap = max(self.steps - self.optim.decay_steps, self.optim.warmup_steps)
        return before_the_cap if self.mastered_at is None else min(self.mastered_at, before_the_cap)
