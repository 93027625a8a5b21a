"""Hydra's complaints about settings, as one line that names the cause."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from toylab.errors import UserError, did_you_mean, unknown_name
from toylab.jobs.overrides import compose
from toylab.settings import flatten


@contextmanager
def hydra_errors(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """Raise a `UserError` for whatever Hydra finds wrong with the arguments of `train` or `analyze`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, command, arguments)) from None


def _explain(error: Exception, command: str, arguments: Sequence[str]) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return _unknown_choice(error.missing_cfg_file, error.options or [])
    if key := re.match("Could not override '(.+?)'", str(error)):
        # Which keys there are depends on the task.
        keys = flatten(compose(command, [argument for argument in arguments if re.fullmatch(r"task=\w+", argument)]))
        return f"There is no setting {key[1]}.{_nearest_key(key[1], list(keys))} --help lists the settings."
    cause = str(error).strip().splitlines()[0].rstrip(".")
    if cause.startswith("Ambiguous value"):
        return f"{cause}. Add -m to sweep over several values, or write a list as [a,b]."
    return f"Cannot read the settings: {cause}. --help shows how to write them."


def _nearest_key(typed: str, keys: Sequence[str]) -> str:
    """A shared group would make any two keys look alike, so within one only the last parts are compared."""
    group, dot, name = typed.rpartition(".")
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == group]
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == name]:
        return f" Did you mean {elsewhere[0]}?"
    return did_you_mean(name, siblings, prefix=group + dot) if siblings else did_you_mean(typed, keys)


def _unknown_choice(path: str, options: Sequence[str]) -> str:
    group, _, name = path.rpartition("/")
    if group == "task":
        return f"{unknown_name(group, name, options)} A task of your own needs its file, as code=FILE.py."
    if group != "preset":
        return str(unknown_name(group, name, options))
    task, _, experiment = name.rpartition("_")
    if presets := [option.rpartition("_")[2] for option in options if option.rpartition("_")[0] == task]:
        return f"task={task} has no experiment={experiment}. Choose from: {', '.join(presets)}."
    return f"task={task} is for pretrained models, and cannot be trained on. Use it with analyze."
