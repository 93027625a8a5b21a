"""Which code made a result: the libraries' versions, the commit, and hashes of our source and of the user's."""

import hashlib
import json
import platform
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from toylab import user_code
from toylab.user_code import PACKAGE

LIBRARIES = ("toylab", "torch", "numpy", "scipy", "scikit-learn", "pandas", "safetensors", "hydra-core")


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), **dict.fromkeys(LIBRARIES)}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # A checkout runs without being installed.
            found[name] = metadata.version(name)
    return found


def git_commit() -> str | None:
    """The checkout's commit, marked if it has changes; None for an installed copy."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=PACKAGE, capture_output=True, text=True).stdout.strip() or None
    return None


def source_hash(packages: Sequence[str] = ("toylab", "pretrained_bridge")) -> str:
    """Of every Python file in these folders, whole."""
    files = sorted(path for package in packages for path in (PACKAGE.parent / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def fingerprint(*inputs: object) -> str:
    """Changes with the inputs, the libraries' versions, our source, and the user's tasks and models."""
    code = [versions(), source_hash(), user_code.identity()]
    return hashlib.sha256(json.dumps([*inputs, *code]).encode()).hexdigest()
