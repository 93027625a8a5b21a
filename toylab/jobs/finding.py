"""Finds the runs below a folder that can be read, and what a report should say of each."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toylab.config import CIRCUMSTANCES
from toylab.errors import UserError, as_argument
from toylab.runs import RunFolder, find_runs
from toylab.settings import flatten, plain
from toylab.study.tables import Row
from toylab.tasks.task import Mode
from toylab.trained import Run

CODE = "code.sha256"
"""The key of the user's code among a run's settings."""
KEPT_OPEN = 8
"""So many runs stay in memory. Any others are opened again for each study."""
Opener = Callable[[RunFolder, int | None, Mode | None], Run]
"""Opens a run at a step and in a mode. None stands for the step that was asked for, and for the run's first mode."""


@dataclass(frozen=True)
class Found:
    """A run that can be read, in one mode, at the step that will be analysed."""

    name: str
    folder: RunFolder
    mode: Mode
    step: int
    is_final: bool
    """Whether training ended at that step."""
    settings: dict[str, Any]
    """By dotted key."""
    opened: Run | None = None

    @property
    def is_of_both_modes(self) -> bool:
        return self.settings["mode"] != self.mode

    def facts(self) -> dict[str, str]:
        """Its row in the report's table of runs."""
        values, info = self.settings, self.folder.info()
        attempts = [attempt for attempt in (info, info.get("resumed_with", {})) if "device" in attempt]
        devices = [f"{each['device']} ({each.get('device_name')}), {each.get('precision')}" for each in attempts]
        facts = {
            "step": f"{self.step}, the last" if self.is_final else f"{self.step} of {values['train.steps']}",
            "task": values["task.name"],
            "model": f"{values['model.layers']} layers, {values['model.heads']} heads, width {values['model.width']}",
            "trained on": ", then ".join(dict.fromkeys(devices)),
        }
        if start := self.folder.config().get("init_from"):
            facts["started from"] = start
        if "corpus.name" in values:
            facts["corpus"] = f"{values['corpus.name']} ({values['corpus.sha256']})"
        if "task.window" in values:
            facts["window"] = str(values["task.window"])
        return facts

    def history(self) -> list[Row]:
        """What training logged of this mode up to the step, and then a row for each level that it had `mastered`."""
        rows = self.folder.metrics()
        for level in _summary(self.folder).get("mastered") or ():
            rows.append({"mastered" if key == "level" else key: value for key, value in level.items()})
        other_mode = "nonthinking/" if self.mode == "thinking" else "thinking/"
        return [
            {key.removeprefix(f"{self.mode}/"): value for key, value in row.items() if not key.startswith(other_mode)}
            for row in rows
            if row["step"] <= self.step
        ]

    def state_on_disk(self) -> list[object]:
        """Changes when a checkpoint is written again, or a log or a summary is restored."""
        files = [self.folder.checkpoint(step).stat() for step in self.folder.steps() if step <= self.step]
        try:
            logged_rows = len(self.history())
        except UserError:
            logged_rows = None
        return [[(file.st_size, file.st_mtime_ns) for file in files], logged_rows]


def readable_runs(root: Path, open_run: Opener, warnings: list[str]) -> list[Found]:
    """A run that has learnt both modes is found once in each. Any that is left out, or is in doubt, gets a warning."""
    runs: list[Found] = []
    failures: list[UserError] = []
    for folder in find_runs(root):
        name = root.resolve().name if folder.path == root else folder.path.relative_to(root).as_posix()
        try:
            first = open_run(folder, None, None)
            others = [open_run(folder, first.step, mode) for mode in first.modes[1:]]
        except UserError as error:
            failures.append(error)
            warnings.append(f"{name} is left out. {error}")
            continue
        warnings += _doubts(first, name)
        for run in (first, *others):
            runs.append(_found(run, f"{name}/{run.mode}" if others else name, keep_open=len(runs) < KEPT_OPEN))
    if not runs:
        raise failures[0]
    return runs


def _found(run: Run, name: str, keep_open: bool) -> Found:
    info = run.folder.info()
    values = {key: value for key, value in flatten(plain(run.config)).items() if key not in CIRCUMSTANCES}
    # A run on another text under the same name is not one more seed of the others.
    values["corpus.sha256"] = str(info.get("corpus_sha256"))[:8]
    values[CODE] = "+".join(digest[:8] for digest in info.get("code_sha256", ())) or None
    is_final = info.get("status") == "finished" and run.step >= _last_step(run.folder)
    return Found(name, run.folder, run.mode, run.step, is_final, values, run if keep_open else None)


def _doubts(run: Run, name: str) -> Iterator[str]:
    status, summary = run.folder.info().get("status"), _summary(run.folder)
    yield from run.warnings
    for reason in run.skipped:
        yield f"{name} is analysed at step {run.step}. {reason}"
    if status != "finished":
        yield f"{name} has not finished training ({status}): it is at step {run.step} of {run.config.train.steps}."
    elif run.config.gated and not summary:
        yield (
            f"{name} has no summary.json that can be read, so which levels it mastered is not known. "
            f"Training writes that again, given {as_argument('resume', run.folder.path)}"
        )
    with suppress(UserError):  # The study that reads the metrics says what is wrong with them.
        if lost := run.folder.lost_steps(run.config.train.log_every):
            yield f"The metrics.jsonl of {name} has lost the rows of steps {lost}, so its curves lack them."
    if "mastered_at" in summary and summary["mastered_at"] is None:
        yield f"{name} ended before it had mastered the last level of its curriculum."


def _summary(folder: RunFolder) -> dict[str, Any]:
    """Only a finished run has one, and no study depends on it."""
    with suppress(UserError):
        return folder.summary()
    return {}


def _last_step(folder: RunFolder) -> int:
    """Of training, which may have gone on beyond the last checkpoint that is left."""
    steps = folder.steps()
    with suppress(UserError):
        steps += [row["step"] for row in folder.metrics()]
    return max(steps)
