"""Runs studies over many models, and stores their tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.studies import worked_example
from toylab.studies.description import Description, RunFacts
from toylab.studies.names import flat_names
from toylab.studies.results import RunLabel
from toylab.studies.store import Store, estimates_file
from toylab.studies.study import Context, Row, Study, stack

NOT_MEASURED = "Not measured. "
Reasons = dict[str, list[str]]
"""Each reason, with the runs that it holds for."""


@dataclass(frozen=True)
class Case:
    """One model to study. It is opened only while a study needs it, so memory does not grow with the runs."""

    label: RunLabel
    open: Callable[[], Context]
    facts: Mapping[str, str]
    columns: Mapping[str, str] = field(default_factory=dict)
    """What every row of its tables must say."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """By dotted key, for a run that was trained here."""
    is_small: bool = False
    """Whether opening it, and generating one output, costs next to nothing."""


@dataclass(frozen=True)
class Analysis:
    """`fingerprint` stands for all that the tables depend on: a study stored under it is not run again.

    The studies' claims are judged only if they are about this task: they are those of `paper`.
    """

    cases: Sequence[Case]
    store: Store
    fingerprint: str
    paper: str | None = None
    model: str = ""
    """The name of a pretrained model."""

    def is_done(self, study: Study) -> bool:
        return self.store.has(study.name, self.fingerprint)

    def misfits(self, studies: Sequence[Study]) -> dict[str, Reasons]:
        """By study, why runs will be skipped, as far as that is known before the work."""
        found: dict[str, Reasons] = defaultdict(lambda: defaultdict(list))
        for case in self.cases:
            if case.is_small and studies:
                context = case.open()
                for study in studies:
                    try:
                        study.check(context)
                    except NotMeasurable as reason:
                        found[study.name][str(reason)].append(case.label.name)
        return found

    def measure(self, study: Study, after_each: Callable[[], None] = lambda: None) -> None:
        parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
        notes: Reasons = defaultdict(list)
        examples: list[Row] = []
        needs_examples = not self.store.has(worked_example.NAME, self.fingerprint)
        for case in self.cases:
            context = self._open(study, case)
            for name, table in _tables(study, context):
                columns = {"run": case.label.name, **case.columns}
                parts[name].append(table.assign(**columns)[[*columns, *(c for c in table if c not in columns)]])
            for note in dict.fromkeys(context.notes):
                notes[note].append(case.label.name)
            if needs_examples:  # Taken here, as a large model is not worth loading again for it.
                with suppress(NotMeasurable):
                    examples.append({"run": case.label.name} | worked_example.worked_example(context, case.is_small))
            del context  # Before the next model is loaded.
            after_each()
        if needs_examples:
            self.store.save(worked_example.NAME, self.fingerprint, {worked_example.FILE: pd.DataFrame(examples)}, {})
        self.store.save(study.name, self.fingerprint, {name: stack(frames) for name, frames in parts.items()}, notes)
        self.store.clear_progress(study.name, [case.label.name for case in self.cases])

    def _open(self, study: Study, case: Case) -> Context:
        # A study that is started again gives all its rows again, the finished ones at once.
        early_rows = self.store.early_rows(study.name, case.label.name)
        early_rows.unlink(missing_ok=True)

        def publish(rows: pd.DataFrame) -> None:
            early_rows.parent.mkdir(exist_ok=True)
            rows.assign(**case.columns).to_json(early_rows, orient="records", lines=True, mode="a")

        key = [self.fingerprint, study.name, case.label.name]
        return replace(case.open(), publish=publish, keep=lambda name, measure: self.store.keep([*key, name], measure))

    def skipped(self, study: Study) -> tuple[Reasons, bool]:
        """Why a finished study has no number for some runs, and whether it has one for any."""
        record = self.store.record(study.name)
        estimates = self.store.results(record, study.name, []).estimates
        without = {case.label.name for case in self.cases} - set(estimates.dropna(subset="value")["run"])
        reasons: Reasons = defaultdict(list)
        for run in (case.label.name for case in self.cases if case.label.name in without):
            notes = [note.removeprefix(NOT_MEASURED) for note, runs in record["notes"].items() if run in runs]
            details = estimates[estimates["run"] == run].get("detail", pd.Series()).dropna().unique()
            reasons[" ".join(notes) or f"It found no data{''.join(f': {why}' for why in details[:1])}."].append(run)
        return reasons, len(without) < len(self.cases)

    def summaries(self, studies: Sequence[Study]) -> dict[str, dict[str, float]]:
        """Each run's stored measures by their flat names, but for those of single heads and of earlier steps."""
        found: dict[str, dict[str, float]] = defaultdict(dict)
        for study in filter(self.is_done, studies):
            rows = self.store.results(self.store.record(study.name), study.name, []).estimates.dropna(subset="value")
            rows = rows[rows.filter(["head", "step"]).isna().all(axis="columns")]
            for name, run, value in zip(flat_names(rows), rows["run"], rows["value"], strict=True):
                found[run][f"{study.name}/{name}"] = value
        return found

    def describe(self, title: str, task: str, studies: Sequence[Study], warnings: Sequence[str]) -> Description:
        """All that has been measured of these studies under the fingerprint, whenever that was."""
        names = [worked_example.NAME, *(study.name for study in studies)]
        records = {name: self.store.record(name) for name in names if self.store.has(name, self.fingerprint)}
        if stale := [study.name for study in studies if study.name not in records and self.store.record(study.name)]:
            earlier = f"This folder's files for {', '.join(stale)} come from other checkpoints, settings or code."
            warnings = [*warnings, f"{earlier} They are not part of this report."]
        runs = [RunFacts(case.label, dict(case.facts), dict(case.settings)) for case in self.cases]
        return Description(title, task, runs, records, paper=self.paper, model=self.model, warnings=[*warnings])


def _tables(study: Study, context: Context) -> Iterator[tuple[str, pd.DataFrame]]:
    try:
        tables, estimates = study.run(context)
    except NotMeasurable as reason:
        context.notes.append(f"{NOT_MEASURED}{reason}")
        return
    for name, table in (tables | {estimates_file(study.name): estimates}).items():
        if len(table):
            yield name, table
