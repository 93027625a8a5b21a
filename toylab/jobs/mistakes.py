"""Hydra's complaints about settings, as one line that names the cause."""

import re
from collections.abc import Callable, Sequence

from hydra.errors import MissingConfigException

from toylab.errors import did_you_mean, unknown_name
from toylab.jobs.choices import options


def explain_hydra_error(error: Exception, command: str, known_keys: Callable[[], Sequence[str]]) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return _unknown_choice(group, name, error.options or options(command, group))
    if key := re.match("Could not override '(.+?)'", str(error)):
        return f"There is no setting {key[1]}.{_nearest_key(key[1], known_keys())} --help lists the settings."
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


def _unknown_choice(group: str, name: str, known: Sequence[str]) -> str:
    if group == "task":
        return f"{unknown_name(group, name, known)} A task of your own needs its file, as code=FILE.py."
    if group != "preset":
        return str(unknown_name(group, name, known))
    task, _, experiment = name.rpartition("_")
    if presets := [option.rpartition("_")[2] for option in known if option.rpartition("_")[0] == task]:
        return f"task={task} has no experiment={experiment}. Choose from: {', '.join(presets)}."
    return f"task={task} is for pretrained models, and cannot be trained on. Use it with analyze."
