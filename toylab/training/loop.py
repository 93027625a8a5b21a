"""The training loop. The run folder is its only state, so it can be killed at any moment and called again."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from toylab.devices import cpu_threads
from toylab.errors import UserError
from toylab.model.decoder import Decoder
from toylab.runs import RunFolder, TensorFile
from toylab.tasks.batch import FIRST_COMPONENT, Batch
from toylab.tasks.data import TrainingData
from toylab.training.checkpoints import Saver, load_weights, weights_file
from toylab.training.curriculum import Gate
from toylab.training.monitor import monitor
from toylab.training.randomness import seeded
from toylab.training.schedule import Schedule
from toylab.training.step import Stepper

Metrics = dict[str, float]


class Callbacks(Protocol):
    def evaluate(self, model: Decoder, final: bool) -> Metrics:
        """Figures to log at an evaluation step. It must leave the model as it is."""

    def begin(self, step: int) -> None:
        """Training goes on from this step, and the folder's metrics end there."""

    def expect(self, last_step: int, qualifier: str | None) -> None:
        """When training will end, and how sure that is, as `Trainer.forecast` gives them."""

    def advance(self, step: int, row: Metrics | None) -> None:
        """A step is done; `row` is what it logged."""

    def should_stop(self) -> bool: ...


@dataclass
class Progress:
    """What has been spent and reached, over all attempts at a run. It is saved with the optimizer's state."""

    train_seconds: float = 0.0
    step_seconds: float = 0.0
    """The part of `train_seconds` in optimizer steps."""
    evaluation_seconds: float = 0.0
    """The part in evaluations and live studies."""
    tokens: int = 0
    flops: float = 0.0
    compute_known: bool = True
    """False for a run that was begun by a release which did not count those two."""
    mastered: list[dict[str, float]] = field(default_factory=list)
    """The step, tokens and operations at which each level of the curriculum was passed."""
    mastered_at: int | None = None
    """The step at which the last level was."""
    stopped_at: int | None = None
    """The step at which `train.stop_at` was reached."""
    gate: dict[str, Any] | None = None

    @classmethod
    def saved_in(cls, folder: RunFolder) -> "Progress":
        return cls(**TensorFile.read(folder.optimizer_state(folder.steps()[-1])).notes)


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
        gate: Gate | None,
        monitored: Mapping[str, Batch],
        seed: int,
        folder: RunFolder,
        callbacks: Callbacks,
    ) -> None:
        self.stepper, self.data, self.gate, self.monitored = stepper, data, gate, monitored
        self.seed, self.folder, self.callbacks = seed, folder, callbacks
        self.model, self.train, self.hardware = stepper.model, stepper.train, stepper.hardware
        self.progress = Progress()
        self._checkpoints, self._evaluations = self.train.checkpoint_steps(), self.train.evaluation_steps()
        self._block_parameters = sum(parameter.numel() for parameter in self.model.blocks.parameters())
        self._interval, self._saver = Interval(), Saver(folder)
        self._next_batch: Batch | None = None
        self._threads = torch.get_num_threads()

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.stepper.optim, self.train.steps, self.gate is not None, self.progress.mastered_at)

    @property
    def last_step(self) -> int:
        return self.schedule.last_step if self.progress.stopped_at is None else self.progress.stopped_at

    def forecast(self, step: int) -> tuple[int, str | None]:
        """The likely last step, and the words that go before a time left until then: None if there is no telling."""
        gate, optim = self.gate, self.stepper.optim
        if gate is None or gate.finished or optim.schedule != "wsd":
            return self.last_step, "" if self.train.stop_at is None else "at most "
        if not gate.passed:
            return self.last_step, None
        # The levels take about equally many steps, and the present one is taken to be half done.
        mastered_at = round(step * len(gate.levels.values) / (gate.passed + 0.5))
        return min(mastered_at + optim.decay_steps, self.last_step), "about "

    def run(self) -> bool:
        """Train from the folder's last checkpoint. Returns False if it stopped early, on request."""
        step = self._restore()
        if self.hardware.leads:
            self.folder.drop_metrics_after(step)
        self.callbacks.begin(max(step, 0))
        # A GPU's steps need threads only to draw batches. With one on every core, they would all wait for
        # whichever shares its core with the writing of a checkpoint.
        threads = max(1, self._threads // 4) if self.hardware.device.type == "cuda" else self._threads
        try:
            with cpu_threads(threads):
                return self._train_from(step)
        finally:
            self._saver.wait()

    def _train_from(self, step: int) -> bool:
        began = time.perf_counter() - self.progress.train_seconds
        while step < self.last_step:
            step += 1
            row: Metrics = self._step(step) if step else {"step": 0}
            stopping = self._stopping(logged=bool(row))
            if self._evaluates(step):
                evaluation_began = time.perf_counter()
                with self._evaluating(step):
                    row |= self._evaluate(step)
                self.progress.evaluation_seconds += time.perf_counter() - evaluation_began
            if self.hardware.leads:
                if row:
                    self.folder.append_metrics(row)
                self.progress.train_seconds = time.perf_counter() - began
                if stopping or step in self._checkpoints or step == self.last_step:
                    self._save(step)
                self.callbacks.expect(*self.forecast(step))
                self.callbacks.advance(step, row or None)
            if stopping and step < self.last_step:
                return False
        return True

    def summary(self) -> dict[str, Any]:
        """Of a run at its last step. Its final evaluation is repeated if the metrics have lost it."""
        rows, progress = self.folder.metrics(), self.progress
        final = rows[-1] if rows and rows[-1]["step"] == self.last_step else self._evaluate_again()
        timings = [row["seconds_per_step"] for row in rows if row["step"]]
        headlines = {key: value for key, value in final.items() if key.endswith(("accuracy", "exact_trace", "/loss"))}
        summary = {
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "steps": self.last_step,
            "accuracy": None,
            "exact_trace": None,
            **headlines,
            "train_seconds": progress.train_seconds,
            "step_seconds": progress.step_seconds,
            "evaluation_seconds": progress.evaluation_seconds,
            "seconds_per_step": statistics.median(timings) if timings else None,
            **self._compute(),
        }
        if self.train.stop_at is not None:
            summary["stopped_at"] = progress.stopped_at
        if self.gate:
            summary |= {"mastered": progress.mastered, "mastered_at": progress.mastered_at, "level": self.gate.level}
        return summary

    def _evaluates(self, step: int) -> bool:
        return step in self._evaluations or step == self.last_step

    def _step(self, step: int) -> Metrics:
        """Take a step. Only one that is logged waits for the device, and returns a row."""
        began, gate = time.perf_counter(), self.gate
        batch = self._next_batch or self._batch(step)
        on_gpu = self.hardware.device.type == "cuda"
        if not on_gpu:  # A GPU is still on the last step while this one is drawn.
            began = time.perf_counter()
        on_device, share = batch.to(self.hardware.device), self.schedule.share(step)
        with seeded(self.hardware.device, self.seed, step, self.hardware.rank):
            outcome, norm = self.stepper(step, on_device, share)
        if on_gpu and not gate and step < self.last_step:  # Otherwise the GPU would wait for it after a logged step.
            self._next_batch = self._batch(step + 1)
        self._count_compute(batch)
        if gate:
            self._observe(gate, step, on_device, outcome.predicted)
        logged = step % self.train.log_every == 0 or self._evaluates(step)
        row = self._row(step, batch, outcome.losses, norm, share) if logged else {}

        seconds, interval = time.perf_counter() - began, self._interval
        self.progress.step_seconds += seconds
        interval.steps += 1
        interval.tokens += batch.tokens.numel()
        interval.seconds += seconds
        if logged:
            row["seconds_per_step"] = interval.seconds / interval.steps
            row["tokens_per_second"] = interval.tokens / interval.seconds
            self._interval = Interval()
        return row

    def _batch(self, step: int) -> Batch:
        if self.gate:
            return self.gate.batch(step)
        return self.data.batch(self.seed, step, self.train.batch_size, step / self.train.steps)

    def _count_compute(self, batch: Batch) -> None:
        """The usual estimate: six operations for each token and weight of the blocks, and those of attention."""
        config = self.model.config
        pairwise_layers = sum(config.mixer_of(layer) != "gru" for layer in range(1, config.layers + 1))
        attention = pairwise_layers * config.width * batch.tokens.shape[1]
        self.progress.tokens += batch.tokens.numel()
        self.progress.flops += 6.0 * batch.tokens.numel() * (self._block_parameters + attention)

    def _compute(self) -> Metrics:
        return {"tokens": self.progress.tokens, "flops": self.progress.flops} if self.progress.compute_known else {}

    def _observe(self, gate: Gate, step: int, batch: Batch, predicted: Tensor) -> None:
        level, progress = gate.level, self.progress
        if gate.observe(step, batch.rows(self.hardware.own_rows), predicted):
            progress.mastered.append({"level": level, "step": step, "tokens": progress.tokens, "flops": progress.flops})
            if gate.finished:
                progress.mastered_at = step

    def _row(self, step: int, batch: Batch, losses: Tensor, norm: Tensor, share: float) -> Metrics:
        loss, *components = self.hardware.total(losses).tolist()
        if not math.isfinite(loss + norm.item()):
            raise _diverged(step)
        named = {
            f"loss/{name}": value
            for role, (name, value) in enumerate(zip(self.data.components, components, strict=True), FIRST_COMPONENT)
            if (batch.roles == role).any()
        }
        row = {"step": step, "loss": loss, **named, "grad_norm": norm.item(), **self.stepper.optimizers.rates(share)}
        row |= self._compute()
        if self.gate:
            row |= {self.gate.levels.name: self.gate.level, "mastery": self.gate.mastery()}
        return row

    def _stopping(self, logged: bool) -> bool:
        if self.hardware.processes == 1:
            return self.callbacks.should_stop()
        # All processes must agree, and asking makes them wait, so only steps that wait anyway ask.
        return logged and self._anyone(self.callbacks.should_stop())

    def _anyone(self, says: bool) -> bool:
        return bool(self.hardware.total(torch.tensor(int(says), device=self.hardware.device)))

    @contextmanager
    def _evaluating(self, step: int) -> Iterator[None]:
        """In evaluation mode dropout is off, and a BatchNorm learns nothing from held-out inputs."""
        self.model.eval()
        with torch.no_grad(), cpu_threads(self._threads), seeded(self.hardware.device, self.seed, step, "evaluation"):
            yield
        self.model.train()

    def _evaluate(self, step: int) -> Metrics:
        """Every process comes here, to learn whether `train.stop_at` is reached. Only the leader measures."""
        metrics = monitor(self.model, self.monitored, self.hardware.device) if self.hardware.leads else {}
        if self.train.stop_at is not None and step:
            accuracies = [value for key, value in metrics.items() if key.split("/")[-2:] == ["validation", "accuracy"]]
            if self._anyone(min(accuracies, default=-1) >= self.train.stop_at):
                self.progress.stopped_at = step
        if not self.hardware.leads:
            return {}
        if not math.isfinite(sum(metrics.values())):
            raise _diverged(step)
        return self.callbacks.evaluate(self.model, final=step == self.last_step) | metrics

    def _evaluate_again(self) -> Metrics:
        with self._evaluating(self.last_step):
            metrics = monitor(self.model, self.monitored, self.hardware.device)
            return self.callbacks.evaluate(self.model, final=True) | metrics

    def _save(self, step: int) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.model.parameters()]).all():
            raise _diverged(step)
        self.progress.gate = self.gate.state() if self.gate else None
        state = TensorFile(self.stepper.optimizers.state(), asdict(self.progress))
        self._saver.save(step, weights_file(self.model, self.data.vocabulary.tokens), state)

    def _restore(self) -> int:
        """Load the last checkpoint and return its step: -1 if not even step 0 was saved."""
        step = max(self.folder.steps(), default=-1)
        if step < 0:
            return step
        try:
            load_weights(self.model, self.data.vocabulary.tokens, self.folder.checkpoint(step))
            state = TensorFile.read(self.folder.optimizer_state(step))
        except UserError as error:
            raise UserError(f"Cannot resume; init_from can start a new run from a checkpoint. {error}") from None
        self.stepper.optimizers.load_state(state.tensors)
        notes: dict[str, Any] = {"compute_known": False} | state.notes
        self.progress = Progress(**notes)
        if self.gate and self.progress.gate:
            self.gate.load_state(self.progress.gate)
        return step


def _diverged(step: int) -> UserError:
    return UserError(
        f"The loss is not finite by step {step}; earlier checkpoints are kept. "
        "Start again in another folder with a lower optim.lr or optim.muon_lr."
    )
