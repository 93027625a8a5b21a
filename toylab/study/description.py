"""What an analysis folder says of itself: with its tables, all that a report is made from."""

import json
from dataclasses import field
from pathlib import Path
from typing import Any

import pydantic
from pydantic.dataclasses import dataclass

from toylab.errors import UserError
from toylab.study.results import RunFacts, RunLabel


@dataclass(frozen=True)
class OwnStudy:
    """Enough of a user's study to draw its tables without its code."""

    title: str
    measures: dict[str, tuple[str, list[str]]]
    """Each with its words and its keys."""
    reading: str | None
    """The docstring of a study that is a function. None for a class."""


@dataclass(frozen=True)
class Description:
    title: str
    task: str
    runs: list[RunFacts]
    records: dict[str, dict[str, Any]]
    """The record of each study that is part of the report, as `Store.record` gives it."""
    about: str = ""
    """The task, in a few sentences."""
    paper: str | None = None
    """The paper whose claims are judged."""
    model: str = ""
    """The name of a pretrained model."""
    warnings: list[str] = field(default_factory=list)
    plot: list[str] = field(default_factory=list)
    """The measures that the user wants against the swept settings."""
    sources: list[str] = field(default_factory=list)
    """The analysis folders that this one joins, if it measured nothing itself."""
    command: str = ""
    """The command line that made the report."""
    own_studies: dict[str, OwnStudy] = field(default_factory=dict)
    own_claims: list[str] = field(default_factory=list)
    """The texts of the user's claims."""
    files: dict[str, int | None] = field(default_factory=dict)
    """The checksum of each file that toylab wrote in the folder."""

    @property
    def commands(self) -> list[str]:
        """Those that measured its studies, and last the one that made the report."""
        of_studies = [command for record in self.records.values() for command in record.get("commands", ())]
        return [command for command in dict.fromkeys([*of_studies, self.command]) if command]

    @property
    def labels(self) -> list[RunLabel]:
        return [run.label for run in self.runs]

    def encoded(self) -> bytes:
        return json.dumps(_ADAPTER.dump_python(self, mode="json"), indent=1).encode()

    @classmethod
    def read(cls, path: Path) -> "Description":
        try:
            return _ADAPTER.validate_json(path.read_bytes())
        except ValueError:
            raise UserError(f"{path} is damaged, or is not toylab's. Analyse the model again.") from None


_ADAPTER = pydantic.TypeAdapter(Description)
