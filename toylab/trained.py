"""A run folder opened for analysis."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from toylab.config import RunConfig
from toylab.devices import choose_device
from toylab.errors import NotMeasurable, UserError
from toylab.model.decoder import Decoder
from toylab.runs import RunFolder
from toylab.settings import parse_settings
from toylab.studies.study import Context, StudySettings
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.task import ToyTask
from toylab.training.checkpoints import load_weights


class Run:
    """A run at one checkpoint. `skipped` says why any later checkpoints were passed over."""

    def __init__(self, folder: RunFolder, step: int | None, device: str) -> None:
        self.folder, self._device = folder, choose_device(device)
        self.config = parse_settings(RunConfig, folder.config())
        self._vocabulary = self.task.vocabulary
        self.skipped: list[str] = []
        steps = folder.steps()
        if not steps:
            raise UserError(f"{folder.path} has no checkpoint yet. Train it first.")
        if step is not None and step not in steps:
            nearest = min(steps, key=lambda saved: abs(saved - step))
            raise UserError(f"{folder.path} has no checkpoint at step {step}. The nearest is step={nearest}.")
        for self.step in reversed(steps) if step is None else [step]:
            try:
                self.model = self._load(self.step)
                return
            except UserError as error:
                self.skipped.append(str(error))
        raise UserError(self.skipped[0])

    @cached_property
    def task(self) -> ToyTask:
        try:
            return self.config.kind.task(self.folder.task(), self.config.task, self.config.mode)
        except (KeyError, ValueError, TypeError):
            raise UserError(f"The task of {self.folder.path} is damaged. Restore it from a copy of the run.") from None

    @cached_property
    def subject(self) -> Subject:
        return Subject(ToyBackend(self.model))

    def context(self, settings: StudySettings) -> Context:
        """What the studies get. Checkpoints are loaded one at a time, when asked for."""
        checkpoints: dict[int, Callable[[], Subject]] = {
            step: partial(self._subject_at, step) for step in self.folder.steps() if step <= self.step
        }
        return Context(
            self.subject,
            self.task,
            settings,
            untrained=lambda: Subject(ToyBackend(self._untrained())),
            checkpoints=checkpoints,
            history=lambda: [row for row in self.folder.metrics() if row["step"] <= self.step],
        )

    def _untrained(self) -> Decoder:
        """Drawn again from the seed, because step 0 is not untrained after `init_from`."""
        return self.config.untrained(self._vocabulary).to(self._device).requires_grad_(False)

    def _load(self, step: int) -> Decoder:
        model = self._untrained()
        load_weights(model, self._vocabulary.tokens, self.folder.checkpoint(step))
        return model

    def _subject_at(self, step: int) -> Subject:
        try:
            return Subject(ToyBackend(self._load(step)))
        except UserError as error:
            raise NotMeasurable(str(error)) from None


def load_run(path: str | Path, step: int | None = None, device: str = "auto") -> Run:
    """Open a run at a step, or at its last checkpoint that can be read. It has `subject`, `task` and `config`."""
    run = Run(RunFolder(Path(path)), step, device)
    if run.skipped:
        warnings.warn(f"Using step {run.step}. {run.skipped[0]}", stacklevel=2)
    return run
