"""Writes into a folder that may hold a user's files too, and never loses one of those."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import filelock

from toylab.errors import UserError
from toylab.files import write_atomically

LEDGER = ".toylab-files.json"
"""The checksum of each file that an analysis wrote here: None where it is not known."""
DESCRIPTION = "analysis.json"
"""All that the report needs beside the tables."""
# Every release has written these near the top of its report and of its claims.
REPORT_MARK = b"default-src 'none'; img-src data:;"
CLAIMS_HEADING = b"variant,claim,paper,rule,"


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

    def _ledger(self) -> dict[str, int | None]:
        return read_record(self.folder / LEDGER) or self._written_without_ledger()

    @contextmanager
    def _locked_ledger(self) -> Iterator[dict[str, int | None]]:
        """Two commands may run their studies into one folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / f"{LEDGER}.lock"):
            yield self._ledger()

    def _save(self, ledger: Mapping[str, int | None]) -> None:
        write_atomically(self.folder / LEDGER, json.dumps(ledger))

    def _written_without_ledger(self) -> dict[str, int | None]:
        """In a folder of toylab 0.1, or one copied without its hidden files: what the other records vouch for."""
        records = {path.stem.removeprefix("."): read_record(path) for path in self.folder.glob(".*.json")}
        made = self._linked_from_our_report()
        if (description := read_record(self.folder / DESCRIPTION)).keys() >= {"task", "runs", "records"}:
            records = description["records"] | records
            made += [DESCRIPTION, "runs.csv", "claims.csv", "claims_by_seed.csv", "across_models.csv"]
        tables: dict[str, int | None] = {}
        for study, record in records.items():
            if "fingerprint" in record and record.get("tables"):
                tables |= record["tables"]
                made += [f"{study}_summary.csv", *(["geometry_probes.csv"] if study == "geometry" else [])]
                made += [f"figures/{figure.name}" for figure in self.folder.glob(f"figures/{study}*.pdf")]
        if self._start_of("claims.csv").startswith(CLAIMS_HEADING):
            made.append("claims.csv")
        ledger = dict.fromkeys(made) | tables
        return {name: checksum for name, checksum in ledger.items() if (self.folder / name).exists()}

    def _linked_from_our_report(self) -> list[str]:
        if REPORT_MARK not in self._start_of("report.html"):
            return []
        page = (self.folder / "report.html").read_text("utf-8", errors="replace")
        return ["report.html", *map(unquote, re.findall(r'<a class="file" href="([^"]+)"', page))]

    def _start_of(self, name: str) -> bytes:
        with suppress(OSError), (self.folder / name).open("rb") as file:
            return file.read(1000)
        return b""


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
