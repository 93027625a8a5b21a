"""Runs studies over many models, and makes one report of all that has been measured."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.files import write_atomically
from toylab.report import Block, Note, Section, Table, write_report
from toylab.studies import charts
from toylab.studies.claims import judge
from toylab.studies.results import Results, RunLabel
from toylab.studies.store import Store, estimates_file
from toylab.studies.study import Context, Part, Row, Study, stack

INTERVALS = (
    "Intervals are 95%. A single run has Wilson's interval or a bootstrap over its blocks. A group of runs has "
    "Student's t across them, or their mean interval where that is wider. Heads and layers are chosen on the "
    "selection split, and measured on the evaluation split."
)


@dataclass(frozen=True)
class Case:
    """One model to study. It is opened only while a study needs it, so memory does not grow with the runs."""

    label: RunLabel
    open: Callable[[], Context]
    facts: Mapping[str, str]
    columns: Mapping[str, str] = field(default_factory=dict)
    """What every row of its tables must say."""


@dataclass(frozen=True)
class Analysis:
    """`fingerprint` stands for all that the tables depend on: a study stored under it is not run again.

    The studies' claims are judged only if they are about this task: they are those of `paper`.
    """

    cases: Sequence[Case]
    store: Store
    fingerprint: str
    paper: str | None = None

    def is_done(self, study: Study) -> bool:
        return self.store.has(study.name, self.fingerprint)

    def measure(self, study: Study, after_each: Callable[[], None] = lambda: None) -> None:
        parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
        notes: dict[str, list[str]] = defaultdict(list)
        for case in self.cases:
            run = case.label.name
            context = replace(case.open(), publish=self._publisher(study, case), keep=partial(self._keep, study, run))
            try:
                tables, estimates = study.run(context)
            except NotMeasurable as reason:
                context.notes.append(f"Not measured. {reason}")
            else:
                for name, table in (tables | {estimates_file(study.name): estimates}).items():
                    if len(table):
                        parts[name].append(table.assign(run=run, **case.columns)[["run", *case.columns, *table]])
            for note in dict.fromkeys(context.notes):
                notes[note].append(run)
            del context  # Before the next model is loaded.
            after_each()
        self.store.save(study.name, self.fingerprint, {name: stack(frames) for name, frames in parts.items()}, notes)
        shutil.rmtree(self.store.in_progress, ignore_errors=True)

    def _keep(self, study: Study, run: str, name: str, measure: Callable[[], Part]) -> Part:
        key = hashlib.sha256(json.dumps([self.fingerprint, study.name, run, name]).encode()).hexdigest()
        path = self.store.in_progress / f".{key}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(measure()))
        return json.loads(path.read_bytes())

    def _publisher(self, study: Study, case: Case) -> Callable[[pd.DataFrame], None]:
        """A study that is started again gives all its rows again, the finished ones at once."""
        path = self.store.in_progress / f"{study.name}-{Path(case.label.name).name}.jsonl"
        path.unlink(missing_ok=True)

        def publish(rows: pd.DataFrame) -> None:
            path.parent.mkdir(exist_ok=True)
            rows.assign(**case.columns).to_json(path, orient="records", lines=True, mode="a")

        return publish

    def report(self, title: str, studies: Sequence[Study], warnings: Sequence[str] = ()) -> Path:
        """Pool the finished studies, write their summaries and the claims, and make the page."""
        sections: list[Section] = []
        claims: list[Row] = []
        for study in filter(self.is_done, studies):
            blocks: list[Block] = list(self._notes(study))
            if results := self.store.results(study.name, [case.label for case in self.cases]):
                self.store.write({f"{study.name}_summary.csv": results.pooled, **study.derive(results)})
                blocks += study.show(results)
            claims += judge(study.claims if self.paper else (), results or self._no_results())
            sections.append(Section(study.name, study.title, blocks))
        if stale := [study.name for study in studies if self.store.has_any(study.name) and not self.is_done(study)]:
            earlier = f"This folder's files for {', '.join(stale)} come from other checkpoints, settings or code."
            warnings = [*warnings, f"{earlier} They are not part of this report."]
        runs = pd.DataFrame({"run": case.label.name, "group": case.label.group, **case.facts} for case in self.cases)
        opening: list[Block] = [
            *(Note(text, warning=True) for text in warnings),
            Table("Runs", runs),
            Note(INTERVALS),
        ]
        overview = [Section("runs", "Runs", opening)]
        if claims:
            self.store.write({"claims.csv": pd.DataFrame(claims)})
            overview.append(Section("claims", "Claims", list(_claim_tables(pd.DataFrame(claims), self.paper))))
        return write_report(self.store.folder, title, overview + sections)

    def _no_results(self) -> Results:
        estimates = pd.DataFrame(columns=["run", "measure", "value", "low", "high", "n"])
        return Results([case.label for case in self.cases], estimates, self.store.read)

    def _notes(self, study: Study) -> Iterator[Note]:
        for note, runs in self.store.notes(study.name).items():
            yield Note(
                f"{'Every run' if len(runs) == len(self.cases) > 1 else ', '.join(runs)}: {note}",
                warning=True,
            )


def _claim_tables(claims: pd.DataFrame, paper: str | None) -> Iterator[Table]:
    for variant, rows in claims.groupby("variant", sort=False):
        shown = charts.readable(rows, ["claim", "paper", "rule"]).rename(columns={"estimate [95% interval]": "here"})
        yield Table(
            f"The paper's findings{f' ({variant})' if variant else ''}",
            shown.assign(verdict=rows["verdict"].to_numpy(), remark=rows["remark"].to_numpy()),
            "claims.csv",
            f"Each finding of {paper} is one quantity. It holds if its whole "
            "interval meets the rule, does not hold if none of the interval does, and is undecided otherwise.",
        )
