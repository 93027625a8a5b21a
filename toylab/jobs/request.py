"""Which configuration to train in which folder, given what Hydra composed and what the folder already holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toylab.config import CIRCUMSTANCES, RunConfig
from toylab.errors import UserError
from toylab.jobs.overrides import overrides
from toylab.jobs.sweep import Sweep
from toylab.runs import RunFolder
from toylab.settings import flatten, parse_settings, plain


def read_request(values: dict[str, Any], arguments: Sequence[str], sweep: Sweep | None) -> tuple[RunConfig, RunFolder]:
    del values["code"]
    out, resume = values.pop("out"), values.pop("resume")
    if out is None and resume is None:
        raise UserError("out=null names no folder. Give one, or leave out out.")
    if resume is not None:
        if out is not None and Path(str(out)).resolve() != Path(str(resume)).resolve():
            raise UserError("resume continues a run in its own folder. Leave out out.")
        folder = RunFolder(Path(str(resume)))
        return _resumed(folder, flatten(values), [override.key_or_group for override in overrides(arguments)]), folder
    # Absolute paths, so that the run can be resumed from any folder.
    for holder, key in ((values.get("corpus", {}), "path"), (values, "init_from")):
        if holder.get(key) is not None:
            holder[key] = str(Path(str(holder[key])).expanduser().resolve())
    config = parse_settings(RunConfig, values)
    if sweep is None:
        return config, RunFolder(Path(str(out)))
    typed = {override.key_or_group: override.value() for override in overrides(arguments)}
    return config, RunFolder(sweep.job_folder(config.mode, config.seed, typed))


def _resumed(folder: RunFolder, composed: Mapping[str, Any], typed: Sequence[str]) -> RunConfig:
    """The stored configuration, with only those keys that the user typed laid over it."""
    values = plain(parse_settings(RunConfig, folder.config()))
    for key, value in composed.items():
        # A group stands for its name if it has one, and otherwise for all that it sets.
        if any(
            key in (name, f"{name}.name") or (key.startswith(f"{name}.") and f"{name}.name" not in composed)
            for name in typed
        ):
            *parents, leaf = key.split(".")
            holder = values
            for parent in parents:
                holder[parent] = holder.get(parent) or {}
                holder = holder[parent]
            holder[leaf] = str(Path(str(value)).resolve()) if key in ("corpus.path", "init_from") and value else value
    return parse_settings(RunConfig, values)


def check_same_run(config: RunConfig, folder: RunFolder) -> None:
    stored, asked = flatten(plain(parse_settings(RunConfig, folder.config()))), flatten(plain(config))
    different = [key for key in asked if key not in CIRCUMSTANCES and asked[key] != stored.get(key)]
    if different:
        conflicts = ", ".join(f"{key}={stored.get(key)} and not {asked[key]}" for key in different[:3])
        raise UserError(
            f"{folder.path} holds another run, with {conflicts}. Drop those overrides, or choose another out."
        )
