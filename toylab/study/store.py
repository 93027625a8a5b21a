"""An analysis folder. Each study's tables are written as soon as it ends, and are kept while their inputs stand.

Beside its tables, a study has a record, `.STUDY.json`, which is written last and so vouches for them.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from toylab.errors import UserError
from toylab.files import write_atomically
from toylab.study.own_files import DESCRIPTION, OwnFiles, read_record
from toylab.study.results import Results, RunLabel
from toylab.study.study import Part
from toylab.study.tables import Tables

FORMULA = re.compile(r"(?!'*[+-]?\d+\.?\d*(e[+-]?\d+)?\Z)'*\s*[=+\-@]")
"""Text that a spreadsheet would compute, or that looks like the guarded form of such text. A number is neither."""
OF_THE_REPORT = ("runs.csv", "claims.csv", "claims_by_seed.csv", "across_models.csv", "mastery.csv")
"""The tables that are made with the report, and do not begin with a study's name."""
TEXT_COLUMNS = dict.fromkeys(["run", "detail"], str)


@dataclass(frozen=True)
class Store:
    folder: Path

    @cached_property
    def files(self) -> OwnFiles:
        return OwnFiles(self.folder)

    @property
    def lock(self) -> filelock.BaseFileLock:
        """Held while a study is stored or the report is drawn, so that neither sees half of the other."""
        return filelock.FileLock(self.folder / ".lock-tables", is_singleton=True)

    @contextmanager
    def reserved(self, fingerprint: str, studies: Sequence[str]) -> Iterator[None]:
        """Keep out any analysis that would mix its results with these. One of other studies of the same may join.

        Each running analysis leaves a notice, and holds a lock on it, which the system drops if the process dies.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        notice = self.folder / f".running-{secrets.token_hex(4)}"
        held = _lock_on(notice)
        try:
            with self.lock:
                for other in self._running():
                    if other["fingerprint"] != fingerprint or set(other["studies"]) & set(studies):
                        raise UserError(f"Another analysis is writing to {self.folder}. Wait, or choose another out.")
                held.acquire()
                write_atomically(notice, json.dumps({"fingerprint": fingerprint, "studies": studies}))
            yield
        finally:
            notice.unlink(missing_ok=True)
            held.release()
            Path(held.lock_file).unlink(missing_ok=True)

    def _running(self) -> Iterator[dict[str, Any]]:
        for notice in self.folder.glob(".running-????????"):
            try:
                with _lock_on(notice) as abandoned:
                    notice.unlink(missing_ok=True)
                Path(abandoned.lock_file).unlink(missing_ok=True)
            except filelock.Timeout:
                if record := read_record(notice):
                    yield record

    def check_free(self, studies: Sequence[str]) -> None:
        """Refuse, before the work, a name that is sure to be needed and is the user's, or is needed twice."""
        tables = {study: [f"{study}.csv", estimates_file(study)] for study in studies}
        self._check_names(tables)
        of_studies = [name for study in studies for name in (*tables[study], summary_file(study))]
        self.files.check_free(["report.html", "runs.csv", DESCRIPTION, *of_studies])

    def write(self, tables: Tables) -> None:
        self.files.write({name: _encoded(name, table) for name, table in tables.items()})

    def read(self, name: str) -> pd.DataFrame:
        path = self.folder / name
        if not path.exists():
            return pd.DataFrame()
        if not name.endswith(".csv"):
            return pd.DataFrame(json.loads(line) for line in path.read_bytes().splitlines() if line.strip())
        # A run's folder may be called 007 or NA.
        table = pd.read_csv(path, dtype=TEXT_COLUMNS, keep_default_na=False, na_values=[""], low_memory=False)
        return _with_text(table, lambda text: text[1:] if text.startswith("'") and FORMULA.match(text) else text)

    def save(
        self, study: str, fingerprint: str, tables: Tables, notes: Mapping[str, Sequence[str]], *commands: str
    ) -> None:
        """Replace a study's tables. `commands` are those that measured them."""
        self.files.check_free(tables)
        self._check_names({study: tables})
        encoded = {name: _encoded(name, table) for name, table in tables.items()}
        with self.lock:
            self.files.write(encoded)
            self.files.remove({*self.record(study).get("tables", ()), summary_file(study)} - tables.keys())
            checksums = {name: self.files.checksum(name) for name in tables}
            record = {"fingerprint": fingerprint, "tables": checksums, "notes": notes, "commands": commands}
            write_atomically(self.folder / f".{study}.json", json.dumps(record))

    def _check_names(self, tables: Mapping[str, Iterable[str]]) -> None:
        """No study may take a file of another, or of the report. Some file systems ignore case."""
        stored = {study: record["tables"] for study, record in self._records() if study not in tables}
        owners = dict.fromkeys(OF_THE_REPORT, "the report")
        for study, names in {**stored, **tables}.items():
            for name in (*names, summary_file(study)):
                if owner := owners.get(name.lower()):
                    raise UserError(f"The study {study} would replace {name}, a file of {owner}. Rename your study.")
                owners[name.lower()] = f"the study {study}"

    def _records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for path in self.folder.glob(".*.json"):
            if "fingerprint" in (record := read_record(path)):
                yield path.stem.removeprefix("."), record

    def record(self, study: str) -> dict[str, Any]:
        """The `fingerprint` under which a study was saved, its `tables` with checksums, `notes` and `commands`."""
        return read_record(self.folder / f".{study}.json")

    def has(self, study: str, fingerprint: str) -> bool:
        record = self.record(study)
        return record.get("fingerprint") == fingerprint and self.is_intact(record)

    def is_intact(self, record: Mapping[str, Any]) -> bool:
        return all(self.files.checksum(name) == checksum for name, checksum in record["tables"].items())

    def results(self, record: Mapping[str, Any], study: str, runs: Sequence[RunLabel]) -> Results:
        """Only the tables that the record vouches for are read, each at most once."""
        if estimates_file(study) not in record["tables"]:
            return Results.empty(runs)
        read = cache(self.read)

        def table(name: str) -> pd.DataFrame:
            return read(name).copy() if name in record["tables"] else pd.DataFrame()

        return Results(runs, table(estimates_file(study)), table)

    @property
    def journal(self) -> Path:
        return self.folder / "journal.sqlite"

    @property
    def in_progress(self) -> Path:
        return self.folder / "in_progress"

    def keep(self, study: str, key: Sequence[str], measure: Callable[[], Part]) -> Part:
        """A part of a long study, which is measured unless an interrupted attempt has left it."""
        path = self.in_progress / f".{study}.{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"
        if not path.exists():
            write_atomically(path, json.dumps(measure()))
        return json.loads(path.read_bytes())

    def early_rows(self, study: str, run: str) -> Path:
        """Where users can see a study's rows before it ends."""
        return self.in_progress / f"{study}-{run.replace('/', '-')}.jsonl"

    def clear_progress(self, study: str, runs: Iterable[str]) -> None:
        parts = self.in_progress.glob(f".{study}.{'[0-9a-f]' * 64}.json")
        for path in [*parts, *(self.early_rows(study, run) for run in runs)]:
            path.unlink(missing_ok=True)


def _lock_on(notice: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{notice}.lock", blocking=False)


def estimates_file(study: str) -> str:
    return f"{study}_by_run.csv"


def summary_file(study: str) -> str:
    return f"{study}_summary.csv"


def _encoded(name: str, table: pd.DataFrame) -> bytes:
    if not name.endswith(".csv"):
        return table.to_json(orient="records", lines=True).encode()
    guarded = _with_text(table, lambda text: f"'{text}" if FORMULA.match(text) else text)
    return guarded.to_csv(index=False, lineterminator="\n").encode()


def _with_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """The table with each cell and heading that is text changed."""
    changed = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        texts = (cell for cell in table[column].dropna().unique() if isinstance(cell, str))
        if changes := {text: new for text in texts if (new := change(text)) != text}:
            changed[column] = table[column].astype(object).map(lambda cell, known=changes: known.get(cell, cell))
    return changed.rename(columns=lambda name: change(name) if isinstance(name, str) else name)
