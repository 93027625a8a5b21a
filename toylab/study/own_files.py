"""Writes into a folder that may hold a user's files too, and never loses one of those."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from toylab.errors import UserError
from toylab.files import write_atomically

LEDGER = ".toylab-files.json"
"""The checksum of each file that an analysis wrote here: None while it is being written."""
DESCRIPTION = "analysis.json"
"""All that the report needs beside the tables."""


@dataclass(frozen=True)
class OwnFiles:
    folder: Path
    set_aside: list[str] = field(default_factory=list)
    """A note on each file that was changed after it was written, and has been kept under another name."""

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse if any of these files is there, and no analysis wrote it."""
        ledger = self.ledger()
        for name in names:
            if name not in ledger and ((self.folder / name).exists() or (self.folder / name).is_symlink()):
                raise UserError(
                    f"The analysis would replace {self.folder / name}, which it did not write. "
                    "Move that file, or choose another out."
                )

    def write(self, files: Mapping[str, bytes]) -> None:
        self.check_free(files)
        with self._locked_ledger() as ledger:
            for name in files:
                self._spare_if_changed(name, ledger.get(name))
            # Entered first, so that a file is still known as ours after a crash.
            self._save(ledger | dict.fromkeys(files))
            for name, contents in files.items():
                write_atomically(self.folder / name, contents)
            self._save(ledger | {name: zlib.crc32(contents) for name, contents in files.items()})

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that an analysis wrote."""
        with self._locked_ledger() as ledger:
            if ours := [name for name in names if name in ledger and Path(name).name == name]:
                for name in ours:
                    self._spare_if_changed(name, ledger.pop(name))
                    (self.folder / name).unlink(missing_ok=True)
                self._save(ledger)

    def checksum(self, name: str) -> int | None:
        path = self.folder / name
        return zlib.crc32(path.read_bytes()) if path.is_file() else None

    def _spare_if_changed(self, name: str, written: int | None) -> None:
        if written is None or self.checksum(name) in (None, written):
            return
        path = self.folder / name
        spares = (path.with_stem(f"{path.stem}.edited-{number}") for number in count(1))
        spare = path.rename(next(spare for spare in spares if not spare.exists()))
        self.set_aside.append(f"{path} was changed after it was written. That version is now {spare.name}.")

    def ledger(self) -> dict[str, int | None]:
        return read_record(self.folder / LEDGER) or self._ledger_in_description()

    @contextmanager
    def _locked_ledger(self) -> Iterator[dict[str, int | None]]:
        """Two commands may run their studies into one folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / f"{LEDGER}.lock"):
            yield self.ledger()

    def _save(self, ledger: Mapping[str, int | None]) -> None:
        write_atomically(self.folder / LEDGER, json.dumps(ledger))

    def _ledger_in_description(self) -> dict[str, int | None]:
        """A folder that was copied without its hidden files has only the copy of the ledger that its report left."""
        written = read_record(self.folder / DESCRIPTION).get("files")
        return {} if written is None else written | {DESCRIPTION: None}


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
