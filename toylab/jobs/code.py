"""`code=FILE.py`: runs a user's file, and gives Hydra a choice for each task and study that it registers.

Only the command line can name such a file. A run folder records its hash, and never its path.
"""

import hashlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

from hydra.core.config_store import ConfigStore

from toylab.errors import UserError
from toylab.jobs.overrides import overrides, text_of

LOADED: set[str] = set()
"""The SHA-256 of each file that this process has run."""


def load_code(arguments: Sequence[str]) -> None:
    for override in overrides(arguments):
        if override.key_or_group == "code" and override.value() is not None:
            if override.is_sweep_override():
                raise UserError("code cannot be swept over. For several files, write code=[FIRST.py,SECOND.py].")
            value = override.value()
            for name in value if isinstance(value, list) else [text_of(override)]:
                _run(Path(getattr(name, "text", str(name))).expanduser())
            _offer_choices()


def _run(path: Path) -> None:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    loader = SourceFileLoader(f"toylab_code_{digest[:12]}", str(path))
    module = importlib.util.module_from_spec(ModuleSpec(loader.name, loader, origin=str(path)))
    module.__file__, sys.modules[loader.name] = str(path), module  # Dataclasses look their module up.
    loader.exec_module(module)
    LOADED.add(digest)


def _offer_choices() -> None:
    from toylab.settings import parse_settings, plain
    from toylab.studies.registry import OWN_STUDIES, SUITES
    from toylab.tasks.registry import TASKS

    store = ConfigStore.instance()
    for name in TASKS.keys() - SUITES.keys():
        store.store(name, plain(parse_settings(TASKS[name].settings, {}, "task")), group="task")
        for experiment in ("quick", "smoke"):
            store.store(f"{name}_{experiment}", {"defaults": [f"custom_{experiment}"]}, "preset", "_global_")
    for name in OWN_STUDIES:
        store.store(name, {"name": name}, group="study")
