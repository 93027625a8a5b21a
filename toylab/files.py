"""Writing a file so that a reader, or a crash, finds either the old contents or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, contents: str | bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(contents.encode() if isinstance(contents, str) else contents)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
