"""The training loop. The run folder is its only state, so it can be killed at any moment and called again."""

import math
import statistics
import time
from dataclasses import asdict, dataclass
from typing import Protocol

import torch
from torch import Tensor

from toylab.errors import UserError
from toylab.model.decoder import Decoder
from toylab.runs import RunFolder, TensorFile
from toylab.tasks.batch import FIRST_COMPONENT, Batch, TrainingData
from toylab.training.checkpoints import load_weights, weights_file
from toylab.training.objective import full_sequence_objective, weighted_losses
from toylab.training.step import Stepper

Metrics = dict[str, float]


class Callbacks(Protocol):
    def evaluate(self, model: Decoder, final: bool) -> Metrics:
        """Figures to log at an evaluation step. It must leave the model as it is."""

    def begin(self, step: int) -> None:
        """Training goes on from this step, and the folder's metrics end there."""

    def advance(self, step: int, row: Metrics | None) -> None:
        """A step is done; `row` is what it logged."""

    def should_stop(self) -> bool: ...


@dataclass
class Clock:
    """Seconds over all attempts at a run: in the loop, and of those, in optimizer steps."""

    train_seconds: float = 0.0
    step_seconds: float = 0.0


@dataclass
class Interval:
    """The steps since the last logged row."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Trainer:
    def __init__(
        self,
        stepper: Stepper,
        data: TrainingData,
        seed: int,
        folder: RunFolder,
        callbacks: Callbacks,
    ) -> None:
        self.stepper, self.data, self.vocabulary, self.seed = stepper, data, data.vocabulary.tokens, seed
        self.folder, self.callbacks = folder, callbacks
        self.model, self.train, self.hardware = stepper.model, stepper.train, stepper.hardware
        self.clock = Clock()
        self._checkpoints, self._evaluations = self.train.checkpoint_steps(), self.train.evaluation_steps()
        self._monitored = data.monitored()

    def run(self) -> bool:
        """Train from the folder's last checkpoint. Returns False if it stopped early, on request."""
        done = self._restore()
        if self.hardware.leads:
            self.folder.drop_metrics_after(done)
        self.callbacks.begin(max(done, 0))
        began, interval = time.perf_counter() - self.clock.train_seconds, Interval()
        for step in range(done + 1, self.train.steps + 1):
            row: Metrics = self._step(step, interval) if step else {"step": 0}
            if row:
                interval = Interval()
            stopping = self._stopping(logged=bool(row))
            if self.hardware.leads:
                if step in self._evaluations:
                    row |= self._evaluate(step)
                if row:
                    self.folder.append_metrics(row)
                self.clock.train_seconds = time.perf_counter() - began
                if stopping or step in self._checkpoints:
                    self._save(step)
                self.callbacks.advance(step, row or None)
            if stopping and step < self.train.steps:
                return False
        return True

    def summary(self) -> dict[str, float | None]:
        rows = self.folder.metrics()
        return {
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "accuracy": rows[-1].get("accuracy"),
            "exact_trace": rows[-1].get("exact_trace"),
            **asdict(self.clock),
            "seconds_per_step": statistics.median(row["seconds_per_step"] for row in rows if row["step"]),
        }

    def _step(self, step: int, interval: Interval) -> Metrics:
        """Take a step. Only one that is logged waits for the device, and returns a row."""
        began = time.perf_counter()
        batch = self.data.batch(self.seed, step, self.train.batch_size, step / self.train.steps)
        if self.hardware.device.type == "cpu":  # A GPU is still on the last step while this one is sampled.
            began = time.perf_counter()
        losses, norm = self.stepper(step, batch)
        logged = step % self.train.log_every == 0 or step in self._evaluations
        row = self._row(step, batch, losses, norm) if logged else {}
        seconds = time.perf_counter() - began
        self.clock.step_seconds += seconds
        interval.steps += 1
        interval.tokens += batch.tokens.numel()
        interval.seconds += seconds
        if logged:
            row["seconds_per_step"] = interval.seconds / interval.steps
            row["tokens_per_second"] = interval.tokens / interval.seconds
        return row

    def _row(self, step: int, batch: Batch, losses: Tensor, norm: Tensor) -> Metrics:
        loss, *components = self.hardware.total(losses).tolist()
        if not math.isfinite(loss + norm.item()):
            raise _diverged(step)
        named = {
            f"loss/{name}": value
            for role, (name, value) in enumerate(zip(self.data.components, components, strict=True), FIRST_COMPONENT)
            if (batch.roles == role).any()
        }
        return {
            "step": step,
            "loss": loss,
            **named,
            "grad_norm": norm.item(),
            **self.stepper.optimizers.rates(),
        }

    def _stopping(self, logged: bool) -> bool:
        if self.hardware.processes == 1:
            return self.callbacks.should_stop()
        # All processes must agree, and asking makes them wait, so only steps that wait anyway ask.
        if not logged:
            return False
        return bool(self.hardware.total(torch.tensor(int(self.callbacks.should_stop()), device=self.hardware.device)))

    @torch.no_grad()
    def _evaluate(self, step: int) -> Metrics:
        losses = {}
        for name, batch in self._monitored.items():
            objective = full_sequence_objective(batch, 0)
            tokens, weights = (rows.to(self.hardware.device) for rows in (batch.tokens, objective.weights))
            loss = weighted_losses(self.model, tokens, weights, objective.first_target).item()
            if not math.isfinite(loss):
                raise _diverged(step)
            losses[f"teacher_forced/{name}_loss"] = loss
        return self.callbacks.evaluate(self.model, final=step == self.train.steps) | losses

    def _save(self, step: int) -> None:
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise _diverged(step)
        state = TensorFile(self.stepper.optimizers.state(), asdict(self.clock))
        self.folder.save(step, weights_file(self.model, self.vocabulary), state)

    def _restore(self) -> int:
        """Load the last checkpoint and return its step: -1 if not even step 0 was saved."""
        step = max(self.folder.steps(), default=-1)
        if step >= 0:
            try:
                load_weights(self.model, self.vocabulary, self.folder.checkpoint(step))
                state = TensorFile.read(self.folder.optimizer_state(step))
            except UserError as error:
                raise UserError(f"Cannot resume; init_from can start a new run from a checkpoint. {error}") from None
            self.stepper.optimizers.load_state(state.tensors)
            self.clock = Clock(**state.notes)
        return step


def _diverged(step: int) -> UserError:
    return UserError(
        f"The loss is not finite by step {step}; earlier checkpoints are kept. "
        "Start again in another folder with a lower optim.lr or optim.muon_lr."
    )
