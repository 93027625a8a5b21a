"""What to train for, and when to log, evaluate and save. The defaults are the paper's."""

from dataclasses import field
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from toylab.errors import UserError
from toylab.settings import Share, settings

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
MONITORED = ("train", "validation")


@settings
class TrainSettings:
    steps: Annotated[int, Field(ge=1, le=100_000_000)] = 10_000
    """Optimizer steps. With `task.curriculum=mastery` and `optim.schedule=wsd` this is only the cap."""
    lm_steps: NonNegativeInt = 1_500
    """The first steps train on every token, the prompt's too. The rest use the task's loss."""
    loss_weights: dict[str, NonNegativeFloat] = field(
        default_factory=lambda: {"count": 8.0, "marker": 8.0, "structure": 16.0}
    )
    """The weight of each component of the task's loss."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 128
    """Sequences in a step, over all processes."""
    batch_tokens: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """With `task.curriculum=mastery`, a batch of short sequences gets more of them, up to about this many tokens."""
    accumulation: PositiveInt = 1
    """Cuts a batch into parts that run one after another, to save memory. The gradient is the same."""
    mastery: Annotated[float, Field(gt=0, lt=1)] = 0.6
    """With `task.curriculum=mastery`, a level is passed when this share of outputs is wholly right."""
    mixed_every: Annotated[int, Field(ge=2)] | None = 2
    """With `task.curriculum=mastery`, one batch in this many has a random level up to the present one."""
    stop_at: Share | None = None
    """End the run at the first evaluation whose `validation/accuracy` is at least this."""
    tests: dict[str, dict[str, Any]] | None = None
    """Named test sets to log at each evaluation, as changes to the task: `'train.tests={long:{window:128}}'`."""
    checkpoints: Annotated[int, Field(ge=1, le=10_000)] = 100
    """Checkpoints over `train.steps`, beside that of step 0."""
    checkpoint_spacing: Literal["linear", "log"] = "linear"
    """Evenly spaced, or denser at the start."""
    evaluations: Annotated[int, Field(ge=1, le=10_000)] = 20
    """Evaluations over `train.steps`, beside that of step 0."""
    eval_blocks: Annotated[int, Field(ge=1, le=100_000)] = 10
    """Blocks of evaluation inputs for each evaluation but the last, which uses all."""
    track: Names = ("heads", "geometry")
    """Studies to run at each evaluation, beside `behavior`."""
    log_every: PositiveInt = 10
    """Steps between rows of metrics."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, and float32 elsewhere."""
    compile: Literal["auto"] | bool = "auto"
    """`auto` compiles a long run of fixed shapes on a GPU that the compiler supports."""
    cuda_graphs: Literal["auto"] | bool = "auto"
    """Record a GPU's step once and replay it, which is several times faster for a small model. `auto` does so for
    the built-in model with attention. Set `true` for other parts if their Python does the same at every step: a
    counter or `random.random()` would stay as it was when recorded. Batches are then padded, which a BatchNorm
    would see."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads. With null, all cores, or in a parallel sweep the job's share."""

    def __post_init__(self) -> None:
        if self.accumulation > self.batch_size:
            raise UserError(
                f"train.accumulation={self.accumulation} cuts a batch of {self.batch_size} into empty parts. "
                "Lower it, or raise train.batch_size."
            )
        for name in self.tests or ():
            if not name.isidentifier() or name in (*MONITORED, "loss", "error", "teacher_forced"):
                raise UserError(f"A test set cannot be called '{name}'. Choose a new name of letters and digits.")

    def checkpoint_steps(self) -> set[int]:
        if self.checkpoint_spacing == "log":
            return {0, *np.geomspace(self.steps, 1, self.checkpoints).round().astype(int).tolist()}
        return self._evenly(self.checkpoints)

    def evaluation_steps(self) -> set[int]:
        return self._evenly(self.evaluations)

    def _evenly(self, intervals: int) -> set[int]:
        return {self.steps * index // intervals for index in range(intervals + 1)}
