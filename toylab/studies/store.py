"""An analysis folder. Each study's tables are written as soon as it ends, and are kept while their inputs stand."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from toylab.files import write_atomically
from toylab.studies.results import Results, RunLabel, Tables


@dataclass(frozen=True)
class Store:
    folder: Path

    def write(self, tables: Tables) -> None:
        for name, table in tables.items():
            text = table.to_csv(index=False) if name.endswith(".csv") else table.to_json(orient="records", lines=True)
            write_atomically(self.folder / name, text)

    def read(self, name: str) -> pd.DataFrame:
        path = self.folder / name
        if not path.exists():
            return pd.DataFrame()
        if name.endswith(".csv"):
            # A run's folder may be called 007 or NA.
            return pd.read_csv(path, dtype={"run": str}, keep_default_na=False, na_values=[""], low_memory=False)
        return pd.DataFrame(json.loads(line) for line in path.read_bytes().splitlines())

    def save(self, study: str, fingerprint: str, tables: Tables, notes: Mapping[str, Sequence[str]]) -> None:
        """Replace a study's tables. Its record is written last, and so vouches for them."""
        for name in self._record(study).get("tables", []):
            (self.folder / Path(name).name).unlink(missing_ok=True)
        self.write(tables)
        record = {"fingerprint": fingerprint, "tables": {name: self._checksum(name) for name in tables}, "notes": notes}
        write_atomically(self.folder / f".{study}.json", json.dumps(record))

    @property
    def in_progress(self) -> Path:
        return self.folder / "in_progress"

    @property
    def journal(self) -> Path:
        return self.folder / "journal.sqlite"

    def has_any(self, study: str) -> bool:
        return bool(self._record(study))

    def has(self, study: str, fingerprint: str) -> bool:
        record = self._record(study)
        return record.get("fingerprint") == fingerprint and all(
            self._checksum(name) == checksum for name, checksum in record["tables"].items()
        )

    def notes(self, study: str) -> dict[str, list[str]]:
        return self._record(study)["notes"]

    def results(self, study: str, runs: Sequence[RunLabel]) -> Results | None:
        estimates = self.read(estimates_file(study))
        return Results(runs, estimates, self.read) if len(estimates) else None

    def _record(self, study: str) -> dict:
        try:
            return json.loads((self.folder / f".{study}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def _checksum(self, name: str) -> int | None:
        path = self.folder / name
        return zlib.crc32(path.read_bytes()) if path.exists() else None


def estimates_file(study: str) -> str:
    return f"{study}_by_run.csv"
