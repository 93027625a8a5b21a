"""Runs studies over many models, and stores their tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.forked import side_by_side
from toylab.study import worked_example
from toylab.study.description import Description
from toylab.study.measures import flat_names
from toylab.study.results import RunFacts, RunLabel
from toylab.study.store import Store, estimates_file
from toylab.study.study import Context, Part, Study
from toylab.study.tables import Row, Tables, stack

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
class Measured:
    """What one study found in one case."""

    tables: Tables
    notes: list[str]
    examples: list[Row] = field(default_factory=list)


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

    @contextmanager
    def measuring(self, studies: Sequence[Study], workers: int = 1) -> Iterator[Iterator[list[str]]]:
        """Measures each study on each case, and stores a study as soon as it has them all.

        What this gives must be read to its end. After each study of a case, it names the studies still to be stored.
        """
        needs_examples = not self.store.has(worked_example.NAME, self.fingerprint)
        # Several workers start on the last studies, which are the longest, and fill up with the short ones.
        pairs = [(study, case) for study in (studies if workers == 1 else studies[::-1]) for case in self.cases]
        # The example comes with a study, as a large model is not worth loading again for it.
        jobs = [partial(self._measure, study, case, needs_examples and study is studies[0]) for study, case in pairs]

        def stored(finished: Iterator[tuple[int, Measured]]) -> Iterator[list[str]]:
            waiting: dict[str, dict[str, Measured]] = {study.name: {} for study, _ in pairs}
            for index, measured in finished:
                study, case = pairs[index]
                waiting[study.name][case.label.name] = measured
                if len(waiting[study.name]) == len(self.cases):
                    self._save(study, waiting.pop(study.name), needs_examples and study is studies[0])
                yield list(waiting)

        with side_by_side(jobs, workers) as finished:
            yield stored(finished)
        with suppress(OSError):  # Whatever is left there is not ours.
            self.store.in_progress.rmdir()

    def _measure(self, study: Study, case: Case, with_example: bool) -> Measured:
        context, columns = self._open(study, case), {"run": case.label.name, **case.columns}
        tables = {
            name: table.assign(**columns)[[*columns, *(column for column in table if column not in columns)]]
            for name, table in _tables(study, context)
        }
        measured = Measured(tables, list(dict.fromkeys(context.notes)))
        if with_example:
            with suppress(NotMeasurable):
                measured.examples.append(
                    {"run": case.label.name} | worked_example.worked_example(context, case.is_small)
                )
        return measured

    def _save(self, study: Study, by_run: Mapping[str, Measured], with_examples: bool) -> None:
        runs = [case.label.name for case in self.cases]
        parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
        notes: Reasons = defaultdict(list)
        for run in runs:
            for name, table in by_run[run].tables.items():
                parts[name].append(table)
            for note in by_run[run].notes:
                notes[note].append(run)
        if with_examples:
            examples = pd.DataFrame([example for run in runs for example in by_run[run].examples])
            self.store.save(worked_example.NAME, self.fingerprint, {worked_example.FILE: examples}, {})
        self.store.save(study.name, self.fingerprint, {name: stack(frames) for name, frames in parts.items()}, notes)
        self.store.clear_progress(study.name, runs)

    def _open(self, study: Study, case: Case) -> Context:
        # A study that is started again gives all its rows again, the finished ones at once.
        early_rows = self.store.early_rows(study.name, case.label.name)
        early_rows.unlink(missing_ok=True)

        def publish(rows: pd.DataFrame) -> None:
            early_rows.parent.mkdir(exist_ok=True)
            rows.assign(**case.columns).to_json(early_rows, orient="records", lines=True, mode="a")

        def keep(name: str, measure: Callable[[], Part]) -> Part:
            return self.store.keep(study.name, [self.fingerprint, case.label.name, name], measure)

        return replace(case.open(), publish=publish, keep=keep)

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
            for name, run, value in zip(flat_names(rows, study.measures), rows["run"], rows["value"], strict=True):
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
