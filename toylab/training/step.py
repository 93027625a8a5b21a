"""One optimizer step. Nothing in it waits for the device, so that a GPU can run it as one CUDA graph."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toylab.model.decoder import Decoder
from toylab.tasks.batch import UNSUPERVISED, Batch
from toylab.tasks.vocabulary import PAD
from toylab.training.cuda_graphs import Graphed
from toylab.training.hardware import STEPS_THAT_REPAY_COMPILING, Hardware
from toylab.training.objective import full_sequence_objective, task_objective, teacher_force
from toylab.training.optimizers import Optimizers, OptimSettings
from toylab.training.randomness import repeatable
from toylab.training.settings import TrainSettings

BUCKET = 16
"""Lengths that vary are padded to multiples of this, so that a few CUDA graphs serve all batches."""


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
        self.model, self.train, self.optim, self.hardware = model.train(), train, optim, hardware
        self.optimizers = Optimizers(model, optim)
        self.graphed = Graphed() if hardware.cuda_graphs else None
        self._weights = [train.loss_weights[name] for name in components]
        # A user's operations may have no repeatable kernel, and the compiler's are its own.
        self._repeats = hardware.device.type == "cuda" and model.config.is_standard and not hardware.compile
        self._module: nn.Module = model
        if hardware.processes > 1:
            self._module = DistributedDataParallel(model, find_unused_parameters=not model.config.is_standard)
        self._compiled: Callable[..., tuple[Tensor, Tensor]] | None = None
        if hardware.compile:
            torch.compiler.reset()  # A sweep's earlier jobs would use up the limit on recompiling.
            self._compiled = torch.compile(teacher_force, dynamic=not hardware.fixed_shapes)

    def __call__(self, step: int, batch: Batch, share: float = 1.0) -> tuple[Outcome, Float[Tensor, ""]]:
        """Learn from a batch, at a share of the peak rate. Also returns the gradient's norm."""
        first_phase = step <= self.train.lm_steps
        if self.graphed is None:
            return self.backward(batch, first_phase), self.optimizers.step(share)
        padded = batch if self.hardware.fixed_shapes else bucketed(batch, self.model.config.max_positions)
        tensors = padded.tokens, padded.roles, torch.full((), share, device=self.hardware.device)
        constants = {"output_from": padded.output_from, "first_phase": first_phase}
        losses, predicted, norm = self.graphed(self._learn, *tensors, **constants)
        padding = padded.tokens.shape[1] - batch.tokens.shape[1]
        return Outcome(losses, predicted[:, : predicted.shape[1] - padding]), norm

    def _learn(self, tokens: Tensor, roles: Tensor, share: Tensor, output_from: int, first_phase: bool) -> list[Tensor]:
        losses, predicted = self.backward(Batch(tokens, roles, output_from), first_phase)
        return [losses, predicted, self.optimizers.step(share)]

    def backward(self, batch: Batch, first_phase: bool) -> Outcome:
        """Leave the batch's gradient in the weights' `grad`."""
        if first_phase:
            objective = full_sequence_objective(batch, len(self._weights))
        else:
            objective = task_objective(batch, self._weights)
        tokens = batch.tokens[self.hardware.own_rows].tensor_split(self.train.accumulation)
        weights = objective.weights[self.hardware.own_rows].tensor_split(self.train.accumulation)
        total = objective.weights.new_zeros(objective.weights.shape[2])
        predicted = []
        forward = self._forward(first_phase)
        self.optimizers.zero_grad()
        for index, part in enumerate(zip(tokens, weights, strict=True), start=1):
            module, waits = self._module, index < len(tokens)
            with module.no_sync() if isinstance(module, DistributedDataParallel) and waits else nullcontext():
                with self.hardware.autocast():
                    losses, logits = forward(module, *part, objective.first_target)
                total += losses.detach()
                predicted.append(logits.argmax(dim=2))
                # DistributedDataParallel averages over processes, and the weights call for a sum.
                with repeatable() if self._repeats else nullcontext():
                    (losses[0] * self.hardware.processes).backward()
        return Outcome(total, torch.cat(predicted))

    def _forward(self, first_phase: bool) -> Callable[..., tuple[Tensor, Tensor]]:
        return teacher_force if self._compiled is None or (first_phase and self.compiles_late) else self._compiled

    @property
    def compiles_late(self) -> bool:
        """Each phase is compiled apart, and a short first one would not repay that."""
        is_short = 0 < self.train.lm_steps < STEPS_THAT_REPAY_COMPILING
        return self.hardware.compile and self.train.compile == "auto" and is_short


def bucketed(batch: Batch, max_positions: int) -> Batch:
    """The batch in one of a few shapes, with the same loss: padding has no weight, and no real token sees it."""
    inputs = batch.tokens.shape[1] - 1  # The last token is only a target.
    padding = (0, max(0, min(-inputs % BUCKET, max_positions - inputs)))
    return Batch(
        tokens=F.pad(batch.tokens, padding, value=PAD),
        roles=F.pad(batch.roles, padding, value=UNSUPERVISED),
        output_from=batch.output_from - (batch.output_from - 1) % BUCKET,
    )
