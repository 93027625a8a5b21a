"""Which configuration to train in which folder, given what Hydra composed and what the folder already holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toylab.config import CIRCUMSTANCES, RunConfig
from toylab.errors import UserError, as_argument
from toylab.jobs.overrides import Arguments
from toylab.jobs.sweep import Sweep
from toylab.runs import RunFolder, locate
from toylab.settings import flatten, parse_settings, plain
from toylab.training.loop import Progress
from toylab.training.schedule import Schedule

OF_THE_COMMAND = ("out", "resume", "code", "objective")
"""Keys that are no part of a run."""
PATHS = ("corpus.path", "init_from")


@dataclass(frozen=True)
class Request:
    """Only one that is `resumed` by name may change the length of its run."""

    config: RunConfig
    folder: RunFolder
    resumed: bool = False

    def check_against_folder(self) -> None:
        """Refuse a folder that holds another run, or files that a new run would replace."""
        if self.folder.is_reference:
            raise UserError(f"{self.folder.path} is part of the package. Start from its weights with init_from.")
        if not self.folder.exists():
            self.folder.check_free()
            return
        stored = stored_config(self.folder)
        ours, theirs = flatten(plain(self.config)), flatten(plain(stored))
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key) and key not in CIRCUMSTANCES]
        if differing == ["train.steps"] and self.resumed:
            _check_new_length(stored, self.config.train.steps, self.folder)
        elif differing:
            conflicts = ", ".join(f"{key}={theirs.get(key)} and not {ours.get(key)}" for key in differing[:3])
            go_on = f"Continue it with just {as_argument('resume', self.folder.path)}"
            remedy = "Lengthen it with resume" if differing == ["train.steps"] else go_on
            raise UserError(f"{self.folder.path} holds another run, with {conflicts}. {remedy}, or choose another out.")

    def may_lengthen(self, steps: int) -> bool:
        """Whether `resume` would take the folder's run on to this many steps."""
        try:
            _check_new_length(self.config, steps, self.folder)
        except UserError:
            return False
        return True


def stored_config(folder: RunFolder) -> RunConfig:
    return parse_settings(RunConfig, folder.config())


def run_config(values: Mapping[str, Any]) -> RunConfig:
    """From what Hydra composed. Paths become absolute, so that the run can be resumed from any folder."""
    own = {key: value for key, value in values.items() if key not in OF_THE_COMMAND}
    for key, value in flatten(own).items():
        if key in PATHS and value is not None:
            _set(own, key, str(locate(str(value)).resolve()))
    return parse_settings(RunConfig, own)


def read_request(arguments: Arguments, values: Mapping[str, Any], sweep: Sweep | None) -> Request:
    """`values` are what the arguments compose to."""
    typed = arguments.values
    out, resume = values["out"], values["resume"]
    if resume is not None:
        if out is not None and Path(str(out)).resolve() != Path(str(resume)).resolve():
            raise UserError("resume continues a run in its own folder. Leave out out.")
        folder = RunFolder(locate(str(resume)))
        return Request(_resumed(folder, flatten(values), list(typed)), folder, resumed=True)
    if out is None:
        raise UserError("out=null names no folder. Give one, or leave out out.")
    folder = RunFolder(sweep.job_folder(values["mode"], values["seed"], typed) if sweep else Path(str(out)))
    # The default preset may have changed since the run began.
    begun_as = stored_config(folder).experiment if folder.exists() else values["experiment"]
    if "experiment" not in typed and begun_as != values["experiment"]:
        values = arguments.changed("experiment", begun_as).compose()
    config = run_config(values)
    _refuse_idle_keys(config, list(typed))
    return Request(config, folder)


def _refuse_idle_keys(config: RunConfig, typed: Sequence[str]) -> None:
    """A key that was typed, and that nothing would read."""
    needs: dict[str, str] = {}
    if not config.gated:
        of_the_gate = ("train.mastery", "train.mixed_every", "train.batch_tokens", "optim.decay_at_cap")
        needs |= dict.fromkeys(of_the_gate, "task.curriculum=mastery")
    if config.optim.schedule != "wsd":
        needs |= dict.fromkeys(("optim.decay_steps", "optim.decay_at_cap"), "optim.schedule=wsd")
    if config.model.positions != "rope":
        needs["model.rope_base"] = "model.positions=rope"
    for key in typed:
        if key in needs:
            raise UserError(f"{key} cannot apply without {needs[key]}. Add that, or leave it out.")


def _resumed(folder: RunFolder, composed: Mapping[str, Any], typed: Sequence[str]) -> RunConfig:
    """The stored configuration, with only those keys that the user typed laid over it."""

    def was_typed(key: str, name: str) -> bool:
        # A group stands for its name if it has one, and otherwise for all that it sets.
        if f"{name}.name" in composed:
            return key == f"{name}.name"
        return key == name or key.startswith(f"{name}.")

    values = plain(stored_config(folder))
    for key, value in composed.items():
        if key not in OF_THE_COMMAND and any(was_typed(key, name) for name in typed):
            _set(values, key, value)
    return run_config(values)


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. The dictionaries on its way are copied, as they may be shared."""
    *parents, leaf = key.split(".")
    for parent in parents:
        values[parent] = dict(values.get(parent) or {})
        values = values[parent]
    values[leaf] = value


def _check_new_length(stored: RunConfig, steps: int, folder: RunFolder) -> None:
    """A run may get another length only if it would have taken the very same steps so far."""

    def refusal(reason: str) -> UserError:
        return UserError(
            f"{folder.path} holds another run than train.steps={steps} would give: {reason}. "
            "Start a new run from its last checkpoint with init_from."
        )

    done = max(folder.steps(), default=0)
    if steps <= done:
        raise refusal(f"it has already taken {done} steps")
    if not done:
        return
    progress = Progress.saved_in(folder)
    old = Schedule(stored.optim, stored.train.steps, stored.gated, progress.mastered_at)
    new = Schedule(stored.optim, steps, stored.gated, progress.mastered_at)
    if progress.stopped_at is not None or new.last_step <= done:
        raise refusal(f"it ended at step {done} because it had learnt the task")
    if not stored.gated and getattr(stored.task, "curriculum", None):
        raise refusal("its task.curriculum is a share of its steps")
    if step := old.first_difference(new, through=done):
        raise refusal(f"with optim.schedule={stored.optim.schedule} the learning rate would differ from step {step} on")
