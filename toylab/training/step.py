"""One optimizer step. Nothing in it waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toylab.model.decoder import Decoder
from toylab.tasks.batch import Batch
from toylab.training.hardware import Hardware
from toylab.training.objective import full_sequence_objective, task_objective, weighted_losses
from toylab.training.optimizers import Optimizers, OptimSettings
from toylab.training.settings import TrainSettings


class Stepper:
    def __init__(
        self,
        model: Decoder,
        components: Sequence[str],
        train: TrainSettings,
        optim: OptimSettings,
        hardware: Hardware,
    ) -> None:
        self.model, self.train, self.hardware = model, train, hardware
        self.optimizers = Optimizers(model, optim, train.steps)
        self._weights = [train.loss_weights[name] for name in components]
        self._module: nn.Module = DistributedDataParallel(model) if hardware.processes > 1 else model
        # A CUDA graph reuses its gradient buffers, so nothing may accumulate into them.
        alone = train.accumulation == hardware.processes == 1
        self._graphs = hardware.compile and hardware.fixed_shapes and hardware.device.type == "cuda" and alone
        self._losses: Callable[..., Tensor] = weighted_losses
        if hardware.compile:
            torch.compiler.reset()  # A sweep's earlier jobs would use up the limit on recompiling.
            mode = "reduce-overhead" if self._graphs else "default"
            self._losses = torch.compile(weighted_losses, mode=mode, dynamic=not hardware.fixed_shapes)

    def __call__(self, step: int, batch: Batch) -> tuple[Float[Tensor, " term"], Float[Tensor, ""]]:
        """Learn from a batch. Returns this process's share of the loss and its components, and the gradient's norm."""
        return self.backward(step, batch), self.optimizers.step(step)

    def backward(self, step: int, batch: Batch) -> Float[Tensor, " term"]:
        if step <= self.train.lm_steps:
            objective = full_sequence_objective(batch, len(self._weights))
        else:
            objective = task_objective(batch, self._weights)
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        processes = self.hardware.processes
        tokens, weights = (
            rows[self.hardware.rank :: processes].tensor_split(self.train.accumulation)
            for rows in (batch.tokens, objective.weights)
        )
        total = objective.weights.new_zeros(objective.weights.shape[2])
        for index, part in enumerate(zip(tokens, weights, strict=True), start=1):
            module, waits = self._module, index < len(tokens)
            with module.no_sync() if isinstance(module, DistributedDataParallel) and waits else nullcontext():
                with self.hardware.autocast():
                    losses = self._losses(module, *part, objective.first_target)
                total += losses.detach()
                # DistributedDataParallel averages over processes, and the weights call for a sum.
                (losses[0] * processes).backward()
        return total
