"""Which of the user's code is at work in this process. A run keeps the hashes of that code, and never its path."""

import hashlib
import importlib.util
import secrets
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path

from toylab.errors import UserError

LOADED: set[str] = set()
"""The SHA-256 of each file that could shape a run: those of `code=`, and any other that registers a task or a model."""
_OTHERS: set[str] = set()
"""The same for imported files that register a study, and a random mark for each definition that is in no file."""


def run_file(path: Path) -> None:
    """Run a user's file as a module of its own."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give code= a Python file.")
    source = path.read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    module = importlib.util.module_from_spec(ModuleSpec(f"toylab_code_{digest[:12]}", None, origin=str(path)))
    module.__file__, sys.modules[module.__name__] = str(path), module  # Dataclasses look their module up.
    # The very bytes that were hashed are run: cached bytecode can outlive an edit made within the same second.
    exec(compile(source, str(path), "exec"), vars(module))
    LOADED.add(digest)


def note_definition(definition: object, shapes_runs: bool) -> None:
    """Remember where something that a user registers comes from."""
    file = getattr(sys.modules.get(getattr(definition, "__module__", "")), "__file__", None)
    if file and Path(file).is_file():
        (LOADED if shapes_runs else _OTHERS).add(hashlib.sha256(Path(file).read_bytes()).hexdigest())
    else:
        _OTHERS.add(secrets.token_hex())


def identity() -> list[str]:
    """Changes whenever the user's code may have, so that no table outlives an edit to a file or a notebook's cell."""
    return sorted(LOADED | _OTHERS)


def absent(hashes: Iterable[str]) -> set[str]:
    """Those of these files that have not been run, as they were when they were hashed."""
    return set(hashes) - LOADED - _OTHERS


def forget() -> None:
    LOADED.clear()
    _OTHERS.clear()
