"""What `mode=`, `task=`, `experiment=` and `study=` can name, for Hydra and `--help`, made from the known tasks."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.config_store import ConfigStore

from toylab.settings import parse_settings, plain
from toylab.suite import OWN_STUDIES, built_in_names, common_names, own_names
from toylab.tasks.registry import known_tasks
from toylab.tasks.task import Task
from toylab.user_code import PACKAGE

# A wheel carries the configuration inside the package, and a checkout beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
MODES = {"train": ("thinking", "nonthinking", "both"), "analyze": ("nonthinking", "thinking", "bullet")}
GROUPS = ("mode", "task", "experiment", "preset", "study")
HELP_WIDTH = 116


def groups() -> set[str]:
    """The keys that name a choice, and not a value."""
    return {*GROUPS, *(path.name for path in CONF.iterdir() if path.is_dir())}


def options(command: str, group: str) -> list[str]:
    """All that a group can name."""
    with choices(command):
        offered = ConfigStore.instance().repo.get(group, {})
    return [*(name.removesuffix(".yaml") for name in offered), *_files(group)]


@contextmanager
def choices(command: str) -> Iterator[None]:
    """Offer Hydra the choices of `train` or `analyze`, and then take them back: its store is the whole process's."""
    store = ConfigStore.instance()
    before = store.repo
    store.repo = {name: node for name, node in before.items() if name not in GROUPS}
    try:
        _offer(store, command)
        yield
    finally:
        store.repo = before


def _offer(store: ConfigStore, command: str) -> None:
    def offer(group: str, name: str, node: dict[str, Any], package: str | None = "_global_") -> None:
        if name not in _files(group):  # Hydra would take the one for the other's schema.
            store.store(name, node, group, package)

    for mode in MODES[command]:
        offer("mode", mode, {"mode": mode})
    for task in known_tasks().values():
        offer("task", task.name, plain(parse_settings(task.Settings, {}, "task")), package=None)
        for experiment in _experiments(task):
            offer("experiment", experiment, {"experiment": experiment})
            offer("preset", f"{task.name}_{experiment}", _preset(task, experiment))
        if task.trainable:
            default = {"defaults": [f"{task.name}_{task.default_preset}", "_self_"], "experiment": task.default_preset}
            offer("preset", f"{task.name}_default", default)
    offer("experiment", "default", {"experiment": "default"})
    for name in ("all", *built_in_names(), *OWN_STUDIES):
        offer("study", name, {"name": name}, package=None)
    lines = _training_help() if command == "train" else _analysis_help()
    wrapped = (textwrap.fill(line, HELP_WIDTH, subsequent_indent="    ", break_on_hyphens=False) for line in lines)
    store.store("choices", {"hydra": {"help": {"footer": "\n".join(wrapped)}}}, package="_global_")


def _experiments(task: type[Task]) -> list[str]:
    """Those of the task's own `presets`, of files with its name, and of the presets that it shares."""
    if not task.trainable:
        return []
    return sorted({*task.presets, *_presets_of(task.name), *_presets_of(task.shared_presets)})


def _preset(task: type[Task], experiment: str) -> dict[str, Any]:
    base = experiment if experiment in _presets_of(task.shared_presets) else "standard"
    return {"defaults": [f"{task.shared_presets}_{base}", "_self_"], **task.presets.get(experiment, {})}


def _presets_of(owner: str) -> list[str]:
    return [name.removeprefix(f"{owner}_") for name in _files("preset") if name.startswith(f"{owner}_")]


def _files(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def _training_help() -> Iterator[str]:
    tasks = [task for task in known_tasks().values() if task.trainable]
    yield f"mode: {', '.join(MODES['train'])}"
    yield f"task: {', '.join(task.name for task in tasks)}"
    for task in tasks:
        yield f"experiment, for {task.name}: {', '.join(_experiments(task))} (by default {task.default_preset})"
    for group in ("model", "optim", "corpus"):
        yield f"{group}: {', '.join(_files(group))}"


def _analysis_help() -> Iterator[str]:
    yield f"hf: {', '.join(_files('hf'))}"
    yield f"mode: {', '.join(MODES['analyze'])}, or a list of them"
    yield f"task: {', '.join(known_tasks())}"
    yield f"study, for any task: {', '.join(['all', *common_names(), *OWN_STUDIES])}"
    for task in known_tasks().values():
        if own := own_names(task):
            yield f"  for {task.name}: {', '.join(own)}"
