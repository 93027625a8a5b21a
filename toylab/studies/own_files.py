"""Writes into a folder that may hold a user's files too, and never loses one of those."""

import json
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from toylab.errors import UserError
from toylab.files import write_atomically

LEDGER = ".toylab-files.json"
"""The checksum of each file that an analysis wrote here: None where it is not known."""
FIRST_LINES = {"report.html": b"default-src 'none'; img-src data:;", "claims.csv": b"variant,claim,paper,rule,"}
"""What toylab 0.1, which kept no ledger, wrote near the top of these files."""


@dataclass(frozen=True)
class OwnFiles:
    folder: Path
    set_aside: list[str] = field(default_factory=list)
    """A note on each file that was changed after it was written, and has been kept under another name."""

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse if any of these files is there, and no analysis wrote it."""
        ledger = self._ledger()
        for name in names:
            if name not in ledger and ((self.folder / name).exists() or (self.folder / name).is_symlink()):
                raise UserError(
                    f"The analysis would replace {self.folder / name}, which it did not write. "
                    "Move that file, or choose another out."
                )

    def write(self, files: Mapping[str, bytes]) -> None:
        self.check_free(files)
        ledger = self._ledger()
        for name in files:
            self._spare_if_changed(name, ledger.get(name))
        # Entered first, so that a file is still known as ours after a crash.
        self._save(ledger | dict.fromkeys(files))
        for name, contents in files.items():
            write_atomically(self.folder / name, contents)
        self._save(ledger | {name: zlib.crc32(contents) for name, contents in files.items()})

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that an analysis wrote."""
        ledger = self._ledger()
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

    def _ledger(self) -> dict[str, int | None]:
        return read_record(self.folder / LEDGER) or self._written_without_ledger()

    def _save(self, ledger: Mapping[str, int | None]) -> None:
        write_atomically(self.folder / LEDGER, json.dumps(ledger))

    def _written_without_ledger(self) -> dict[str, int | None]:
        """The files that the studies' own records vouch for, and those that were made from them."""
        ledger: dict[str, int | None] = {}
        for path in self.folder.glob(".*.json"):
            if (record := read_record(path)).keys() >= {"fingerprint", "tables"}:
                study = path.stem.removeprefix(".")
                made = [f"{study}_summary.csv", *(["geometry_probes.csv"] if study == "geometry" else [])]
                made += [f"figures/{figure.name}" for figure in self.folder.glob(f"figures/{study}*.pdf")]
                ledger |= {name: None for name in made if record["tables"]} | record["tables"]
        for name, line in FIRST_LINES.items():
            with suppress(OSError):
                if line in (self.folder / name).read_bytes()[:1000]:
                    ledger[name] = None
        return {name: checksum for name, checksum in ledger.items() if (self.folder / name).exists()}


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
