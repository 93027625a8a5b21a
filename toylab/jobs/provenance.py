"""Which code made a result."""

import hashlib
import json
import platform
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from toylab import user_code
from toylab.jobs.measuring_code import measuring_code
from toylab.jobs.overrides import PACKAGE

LIBRARIES = ("toylab", "torch", "numpy", "scipy", "scikit-learn", "pandas", "safetensors", "hydra-core")
ONLY_PRESENTS = (
    "toylab/cli/",
    "toylab/report/",
    "toylab/study/page/",
    "toylab/study/claims.py",
    "toylab/study/verdicts.py",
    "toylab/study/wording.py",
)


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
    files = sorted(path for package in packages for path in (PACKAGE.parent / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def measuring_hash() -> str:
    """Of all our source that a table can depend on. Editing a caption, a figure or a claim leaves it as it is."""
    digest = hashlib.sha256()
    for path in sorted([*PACKAGE.rglob("*.py"), *(PACKAGE.parent / "pretrained_bridge").rglob("*.py")]):
        name = path.relative_to(PACKAGE.parent).as_posix()
        if not name.startswith(ONLY_PRESENTS):
            source = path.read_bytes()
            digest.update(measuring_code(source) if "/stud" in name else source)
    return digest.hexdigest()


def fingerprint(*inputs: object) -> str:
    """Changes with the inputs, the libraries' versions, the source that measures, and the user's `code`."""
    return hashlib.sha256(
        json.dumps([*inputs, versions(), measuring_hash(), user_code.identity()]).encode()
    ).hexdigest()
