"""An analysis folder. Each study's tables are written as soon as it ends, and are kept while their inputs stand."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from toylab.files import write_atomically
from toylab.study.own_files import DESCRIPTION, OwnFiles, read_record
from toylab.study.results import Results, RunLabel
from toylab.study.study import Part
from toylab.study.tables import Tables

FORMULA = re.compile(r"(?!'*[+-]?\d+\.?\d*(e[+-]?\d+)?\Z)'*\s*[=+\-@]")
"""Text that a spreadsheet would compute, or that looks like the guarded form of such text. A number is neither."""
TEXT_COLUMNS = dict.fromkeys(["run", "detail"], str)


@dataclass(frozen=True)
class Store:
    folder: Path

    @cached_property
    def files(self) -> OwnFiles:
        return OwnFiles(self.folder)

    def check_free(self, studies: Iterable[str]) -> None:
        """Refuse, before the work, a folder in which a user's file has a name that is sure to be needed."""
        tables = [name for study in studies for name in (estimates_file(study), summary_file(study), f"{study}.csv")]
        self.files.check_free(["report.html", "runs.csv", DESCRIPTION, *tables])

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

    def save(self, study: str, fingerprint: str, tables: Tables, notes: Mapping[str, Sequence[str]]) -> None:
        """Replace a study's tables. Its record is written last, and so vouches for them."""
        self.write(tables)
        self.files.remove({*self.record(study).get("tables", ()), summary_file(study)} - tables.keys())
        checksums = {name: self.files.checksum(name) for name in tables}
        record = {"fingerprint": fingerprint, "tables": checksums, "notes": notes}
        write_atomically(self.folder / f".{study}.json", json.dumps(record))

    def record(self, study: str) -> dict[str, Any]:
        """The `fingerprint` under which a study was saved, its `tables` with their checksums, and its `notes`."""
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
