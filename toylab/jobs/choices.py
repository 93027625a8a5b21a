"""What `mode=`, `task=`, `experiment=` and `study=` can name, for Hydra and `--help`, made from the tasks' specs."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from toylab.settings import parse_settings, plain
from toylab.suite import OWN_STUDIES, built_in_names, common_names, own_names
from toylab.tasks.registry import known_tasks
from toylab.tasks.task import Task

MODES = {"train": ("thinking", "nonthinking", "both"), "analyze": ("nonthinking", "thinking", "bullet")}
GROUPS = ("mode", "task", "experiment", "preset", "study")
HELP_WIDTH = 116


@contextmanager
def choices(command: str, conf: Path) -> Iterator[None]:
    """Offer Hydra the choices of `train` or `analyze`, and then take them back: its store is the whole process's."""
    store = ConfigStore.instance()
    before = store.repo
    store.repo = {name: node for name, node in before.items() if name not in GROUPS}
    try:
        _offer(store, command, conf)
        yield
    finally:
        store.repo = before


def _offer(store: ConfigStore, command: str, conf: Path) -> None:
    def offer(group: str, name: str, node: dict[str, Any], package: str | None = "_global_") -> None:
        if name not in _files(conf, group):  # Hydra would take the one for the other's schema.
            store.store(name, node, group, package)

    for mode in MODES[command]:
        offer("mode", mode, {"mode": mode})
    for spec in known_tasks().values():
        offer("task", spec.name, plain(parse_settings(spec.Settings, {}, "task")), package=None)
        for experiment in _experiments(spec, conf):
            offer("experiment", experiment, {"experiment": experiment})
            offer("preset", f"{spec.name}_{experiment}", {"defaults": [f"custom_{experiment}"]})
    for name in ("all", *built_in_names(), *OWN_STUDIES):
        offer("study", name, {"name": name}, package=None)
    lines = _training_help(conf) if command == "train" else _analysis_help(conf)
    wrapped = (textwrap.fill(line, HELP_WIDTH, subsequent_indent="    ", break_on_hyphens=False) for line in lines)
    store.store("choices", {"hydra": {"help": {"footer": "\n".join(wrapped)}}}, package="_global_")


def _experiments(spec: type[Task], conf: Path) -> list[str]:
    """A task with no presets of its own has those of `custom`."""

    def presets_of(task: str) -> list[str]:
        return [name.removeprefix(f"{task}_") for name in _files(conf, "preset") if name.startswith(f"{task}_")]

    return (presets_of(spec.name) or presets_of("custom")) if spec.trainable else []


def _files(conf: Path, group: str) -> list[str]:
    return sorted(path.stem for path in (conf / group).glob("*.yaml"))


def _training_help(conf: Path) -> Iterator[str]:
    specs = [spec for spec in known_tasks().values() if spec.trainable]
    yield f"mode: {', '.join(MODES['train'])}"
    yield f"task: {', '.join(spec.name for spec in specs)}"
    for spec in specs:
        yield f"experiment, for {spec.name}: {', '.join(_experiments(spec, conf))}"
    for group in ("model", "optim", "corpus"):
        yield f"{group}: {', '.join(_files(conf, group))}"


def _analysis_help(conf: Path) -> Iterator[str]:
    yield f"hf: {', '.join(_files(conf, 'hf'))}"
    yield f"mode: {', '.join(MODES['analyze'])}, or a list of them"
    yield f"task: {', '.join(known_tasks())}"
    yield f"study, for any task: {', '.join(['all', *common_names(), *OWN_STUDIES])}"
    for spec in known_tasks().values():
        if own := own_names(spec):
            yield f"  for {spec.name}: {', '.join(own)}"
