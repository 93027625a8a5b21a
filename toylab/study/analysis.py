"""Runs studies over many models, and stores their tables.

Each study of each model is one job. A study is stored as soon as all its jobs have ended, under a fingerprint of all
that its tables depend on, and is not run again while that stands. With several workers, a long study's parts are
measured ahead of it, and its own job then finds them kept.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any

import pandas as pd

from toylab import reporting
from toylab.errors import NoRoom, NotMeasurable
from toylab.study import worked_example
from toylab.study.description import Description
from toylab.study.measures import flat_names
from toylab.study.results import RunFacts, RunLabel
from toylab.study.store import Store, estimates_file
from toylab.study.study import Context, Part, Study
from toylab.study.tables import Row, Tables, stack
from toylab.subject import Subject
from toylab.workers import Setup, run_all

NOT_MEASURED = "Not measured. "
Reasons = dict[str, list[str]]
"""Each reason, with the runs that it holds for."""
Checkpoints = Mapping[int, Callable[[], Subject]]
PARTS_OF_A_JOB = 8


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
    example: Row | None


@dataclass(frozen=True)
class Analysis:
    cases: Sequence[Case]
    store: Store
    fingerprint: str
    """Stands for all that every table depends on."""
    paper: str | None = None
    """The paper whose claims are judged."""
    model: str = ""
    """The name of a pretrained model."""
    command: str = ""
    """The command line that asks for this."""
    own_code: Mapping[str, str] = field(default_factory=dict)
    """For each study that runs code of the user's, a fingerprint of that code."""
    never_reused: Collection[str] = ()
    """The studies that are measured whenever they are asked for."""

    def is_stored(self, name: str) -> bool:
        return self.store.has(name, self._fingerprint_of(name))

    def is_done(self, study: Study) -> bool:
        """A study that lacked room is stored, so that the report can say so, but it is not done."""
        if study.name in self.never_reused or not self.is_stored(study.name):
            return False
        return not any(NoRoom.PROMISE in note for note in self.store.record(study.name)["notes"])

    def _fingerprint_of(self, name: str) -> str:
        return self.fingerprint + self.own_code.get(name, "")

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

    def measure(
        self,
        studies: Sequence[Study],
        on_progress: Callable[[list[str]], None],
        workers: int = 1,
        setup: Setup = (),
        on_parts: Callable[[str], None] = lambda status: None,
    ) -> None:
        """Measure each study on each case. After each job, `on_progress` gets the studies that are not yet stored.

        `workers` and `setup` are as `run_all` takes them. `on_parts` is told how far the parts are.
        """
        # The example comes with the first study, as a large model is not worth loading again for it.
        with_example = [] if self.is_stored(worked_example.NAME) else studies[:1]
        ahead = self._jobs_ahead(studies) if workers > 1 else {}
        # Several workers start on the last studies, which are the longest, and fill up with the short ones.
        in_order = studies if workers == 1 else studies[::-1]
        unstored: dict[str, dict[str, Measured]] = {study.name: {} for study in in_order}
        pace, kept = reporting.Pace(), count(1)

        def run(chosen: Sequence[Study], others: Sequence[Callable[[], None]]) -> None:
            pairs = [(study, case) for study in chosen for case in self.cases]
            jobs = [partial(self._measure, study, case, study in with_example) for study, case in pairs]

            def collect(index: int, measured: Measured | None) -> None:
                if measured is None:
                    share = next(kept) / len(others)
                    left = pace.left(share)
                    on_parts(f"{share:.0%} of {', '.join(ahead)}" + (f", about {left} left for it" if left else ""))
                    return
                study, case = pairs[index]
                unstored[study.name][case.label.name] = measured
                if len(unstored[study.name]) == len(self.cases):
                    self._save(study, unstored.pop(study.name), study in with_example)
                on_progress(list(unstored))

            run_all([*jobs, *others], workers, collect, setup)

        run([study for study in in_order if study.name not in ahead], [*chain(*ahead.values())])
        run([study for study in in_order if study.name in ahead], [])
        with suppress(OSError):  # Whatever is left there is not ours.
            self.store.in_progress.rmdir()

    def _jobs_ahead(self, studies: Sequence[Study]) -> dict[str, list[Callable[[], None]]]:
        """For each study that has many parts, jobs that keep a few of them each."""
        jobs: dict[str, list[Callable[[], None]]] = defaultdict(list)
        for case in self.cases:
            context = case.open()
            for study in studies:
                if len(names := list(study.parts(context))) > PARTS_OF_A_JOB:
                    shares = (names[first : first + PARTS_OF_A_JOB] for first in range(0, len(names), PARTS_OF_A_JOB))
                    jobs[study.name] += [partial(self._keep_parts, study, case, share) for share in shares]
        return jobs

    def _keep_parts(self, study: Study, case: Case, names: Sequence[str]) -> None:
        with suppress(NotMeasurable):  # The study's own job will say why.
            context = case.open()
            study.check(context)
            parts = study.parts(context)
            for name in names:
                self._keep(study, case, name, parts[name])

    def _keep(self, study: Study, case: Case, name: str, measure: Callable[[], Part]) -> Part:
        return self.store.keep(study.name, [self._fingerprint_of(study.name), case.label.name, name], measure)

    def _measure(self, study: Study, case: Case, with_example: bool) -> Measured:
        with reporting.doing(f"{study.name} of {case.label.name}"):
            context = self._open(study, case)
            columns = {"run": case.label.name, **case.columns}
            tables = {name: _with_first(columns, table) for name, table in _tables(study, context).items()}
            notes = list(dict.fromkeys(context.notes))
            example = None
            if with_example:
                with suppress(NotMeasurable):
                    example = {"run": case.label.name} | worked_example.worked_example(context, case.is_small)
        return Measured(tables, notes, example)

    def _open(self, study: Study, case: Case) -> Context:
        # A study that is started again gives all its rows again, the finished ones at once.
        early_rows = self.store.early_rows(study.name, case.label.name)
        early_rows.unlink(missing_ok=True)

        def publish(rows: pd.DataFrame) -> None:
            early_rows.parent.mkdir(exist_ok=True)
            rows.assign(**case.columns).to_json(early_rows, orient="records", lines=True, mode="a")

        context, keep = case.open(), partial(self._keep, study, case)
        return replace(context, publish=publish, keep=keep, checkpoints=_counted(context.checkpoints))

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
            examples = pd.DataFrame([by_run[run].example for run in runs if by_run[run].example])
            self.store.save(worked_example.NAME, self.fingerprint, {worked_example.FILE: examples}, {})
        tables = {name: stack(frames) for name, frames in parts.items()}
        self.store.save(study.name, self._fingerprint_of(study.name), tables, notes, self.command)
        self.store.clear_progress(study.name, runs)

    def skipped(self, study: Study) -> Reasons:
        """Why a stored study has no number for some runs."""
        record = self.store.record(study.name)
        estimates = self.store.results(record, study.name, []).estimates
        with_numbers = set(estimates.dropna(subset="value")["run"])
        reasons: Reasons = defaultdict(list)
        for run in (case.label.name for case in self.cases if case.label.name not in with_numbers):
            notes = [note.removeprefix(NOT_MEASURED) for note, runs in record["notes"].items() if run in runs]
            details = estimates[estimates["run"] == run].get("detail", pd.Series()).dropna()
            no_data = f"It found no data: {details.iloc[0]}." if len(details) else "It found no data."
            reasons[" ".join(notes) or no_data].append(run)
        return reasons

    def summaries(self, studies: Sequence[Study]) -> dict[str, dict[str, float]]:
        """Each run's stored measures by their flat names, but for those of single heads and of earlier steps."""
        found: dict[str, dict[str, float]] = defaultdict(dict)
        for study in (study for study in studies if self.is_stored(study.name)):
            rows = self.store.results(self.store.record(study.name), study.name, []).estimates.dropna(subset="value")
            rows = rows[rows.filter(["head", "step"]).isna().all(axis="columns")]
            for name, run, value in zip(flat_names(rows, study.measures), rows["run"], rows["value"], strict=True):
                found[run][f"{study.name}/{name}"] = value
        return found

    def describe(self, title: str, task: str, studies: Sequence[Study], warnings: Sequence[str]) -> Description:
        """All that has been measured of these studies under the fingerprint, whenever that was."""
        names = [worked_example.NAME, *(study.name for study in studies)]
        records = {name: self.store.record(name) for name in names if self.is_stored(name)}
        if stale := [study.name for study in studies if study.name not in records and self.store.record(study.name)]:
            earlier = f"This folder's files for {', '.join(stale)} come from other checkpoints, settings or code."
            warnings = [*warnings, f"{earlier} They are not part of this report until those studies are run again."]
        runs = [RunFacts(case.label, dict(case.facts), dict(case.settings)) for case in self.cases]
        return Description(
            title, task, runs, records, paper=self.paper, model=self.model, warnings=[*warnings], command=self.command
        )


def _tables(study: Study, context: Context) -> Tables:
    """A study's tables that have rows, with its estimates. If it does not fit, there are none, and a note says why."""
    try:
        tables, estimates = study.run(context)
    except NotMeasurable as reason:
        context.notes.append(f"{NOT_MEASURED}{reason}")
        return {}
    return {name: table for name, table in (tables | {estimates_file(study.name): estimates}).items() if len(table)}


def _with_first(columns: Mapping[str, str], table: pd.DataFrame) -> pd.DataFrame:
    others = [column for column in table if column not in columns]
    return table.assign(**columns)[[*columns, *others]]


def _counted(checkpoints: Checkpoints) -> Checkpoints:
    """The same checkpoints, of which each says how far the study is when it is opened."""
    pace, unseen = reporting.Pace(), set(checkpoints)

    def open_checkpoint(index: int, step: int) -> Subject:
        if step in unseen:
            unseen.remove(step)
            left = pace.left(index / len(checkpoints))
            reporting.say(f"checkpoint {index + 1} of {len(checkpoints)}" + (f", {left} left for it" if left else ""))
        else:
            reporting.say(f"step {step} again")
        return checkpoints[step]()

    return {step: partial(open_checkpoint, index, step) for index, step in enumerate(checkpoints)}
