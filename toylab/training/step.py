"""One optimizer step. Nothing in it waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toylab.model.decoder import Decoder
from toylab.tasks.batch import Batch
from toylab.training.hardware import Hardware
from toylab.training.objective import full_sequence_objective, task_objective, teacher_force
from toylab.training.optimizers import Optimizers, OptimSettings
from toylab.training.settings import TrainSettings


class Outcome(NamedTuple):
    """Of this process's rows: their share of the loss and its components, and the model's choice for each target."""

    losses: Float[Tensor, " term"]
    predicted: Int[Tensor, "batch target"]


class Stepper:
    def __init__(
        self,
        model: Decoder,
        components: Sequence[str],
        train: TrainSettings,
        optim: OptimSettings,
        hardware: Hardware,
    ) -> None:
        self.model, self.train, self.optim, self.hardware = model, train, optim, hardware
        self.optimizers = Optimizers(model, optim)
        self._weights = [train.loss_weights[name] for name in components]
        self._module: nn.Module = DistributedDataParallel(model) if hardware.processes > 1 else model
        # A CUDA graph reuses its gradient buffers, so nothing may accumulate into them.
        alone = train.accumulation == hardware.processes == 1
        self._graphs = hardware.compile and hardware.fixed_shapes and hardware.device.type == "cuda" and alone
        self._losses: Callable[..., tuple[Tensor, Tensor]] = teacher_force
        if hardware.compile:
            torch.compiler.reset()  # A sweep's earlier jobs would use up the limit on recompiling.
            mode = "reduce-overhead" if self._graphs else "default"
            self._losses = torch.compile(teacher_force, mode=mode, dynamic=not hardware.fixed_shapes)

    def __call__(self, step: int, batch: Batch, share: float = 1.0) -> tuple[Outcome, Float[Tensor, ""]]:
        """Learn from a batch, at a share of the peak rate. Also returns the gradient's norm."""
        return self.backward(step, batch), self.optimizers.step(share)

    def backward(self, step: int, batch: Batch) -> Outcome:
        if step <= self.train.lm_steps:
            objective = full_sequence_objective(batch, len(self._weights))
        else:
            objective = task_objective(batch, self._weights)
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        tokens = batch.tokens[self.hardware.own_rows].tensor_split(self.train.accumulation)
        weights = objective.weights[self.hardware.own_rows].tensor_split(self.train.accumulation)
        total = objective.weights.new_zeros(objective.weights.shape[2])
        predicted = []
        for index, part in enumerate(zip(tokens, weights, strict=True), start=1):
            module, waits = self._module, index < len(tokens)
            with module.no_sync() if isinstance(module, DistributedDataParallel) and waits else nullcontext():
                with self.hardware.autocast():
                    losses, logits = self._losses(module, *part, objective.first_target)
                total += losses.detach()
                predicted.append(logits.argmax(dim=2))
                # DistributedDataParallel averages over processes, and the weights call for a sum.
                (losses[0] * self.hardware.processes).backward()
        return Outcome(total, torch.cat(predicted))
