"""A report from stored tables alone: one analysis drawn again, or those of several models joined."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from toylab.errors import UserError
from toylab.jobs.progress import working
from toylab.jobs.report import check_folder, draw, warn
from toylab.jobs.stand_ins import stored_verdicts, studies_of, unjudged_claims
from toylab.runs import analysis_folder
from toylab.study import worked_example
from toylab.study.description import Description
from toylab.study.own_files import DESCRIPTION
from toylab.study.results import RunFacts, RunLabel
from toylab.study.store import Store
from toylab.study.tables import stack

JOINED = "joined"
"""The fingerprint of tables that were copied, which no analysis will take for its own."""
OF_THE_INPUTS = ("question", "haystack", "prompt")
"""Facts in which models that are compared should agree."""


@dataclass(frozen=True)
class Source:
    """An analysis folder that is drawn again or joined."""

    name: str
    store: Store
    description: Description

    def run_name(self, run: str) -> str:
        return f"{self.name}/{run}"


def stored_below(root: Path) -> list[Path]:
    """The analysis folder at `root`, or else all below it."""
    found = []
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if DESCRIPTION in files:
            found.append(Path(directory))
            subdirectories.clear()
    return found


def report_stored(
    root: Path,
    out: Path | None = None,
    plot: Sequence[str] | None = None,
    command: str = "",
    folders: Sequence[Path] = (),
) -> Path:
    """One report on the analysis at `root`, or on all below it, or on just those `folders`. Returns its path."""
    sources = _sources(root, folders or stored_below(root))
    if len(tasks := sorted({source.description.task for source in sources})) > 1:
        raise UserError(f"{root} holds analyses of {' and '.join(tasks)}. Give a folder with those of one task.")
    studies = studies_of([source.description for source in sources])
    first, are_several = sources[0], len(sources) > 1
    store = Store(out or (analysis_folder(root) if are_several else first.store.folder))
    is_in_place = any(store.folder.resolve() == source.store.folder.resolve() for source in sources)
    if is_in_place and are_several:
        raise UserError(f"{store.folder} is one of the analyses to be joined. Choose another out.")
    stored = {name for source in sources for name in source.description.records}
    check_folder(store, [] if is_in_place else [study for study in studies if study.name in stored])
    if unknown := stored - {worked_example.NAME, *(study.name for study in studies)}:
        warn(
            f"The stored study {', '.join(sorted(unknown))} cannot be drawn without its file. Pass it as code=FILE.py."
        )

    unjudged = [claim for source in sources for claim in unjudged_claims(source.description, studies)]
    if unjudged and are_several:
        warn(f"The claim '{unjudged[0]}' cannot be judged on the joined tables without its file. Pass code=FILE.py.")
    kept = stored_verdicts(first.store, unjudged) if unjudged and not are_several else None

    with working("drawing the report"), store.reserved(JOINED, [*stored]):
        if are_several:
            description = replace(_join(sources, store, f"toylab: {root.resolve().name}"), command=command)
        else:
            description = first.description if is_in_place else _copy(first, store)
        for warning in description.warnings:
            warn(warning)
        return draw(store, description if plot is None else replace(description, plot=[*plot]), studies, kept)


def _sources(root: Path, folders: Sequence[Path]) -> list[Source]:
    found = {folder: Description.read(folder / DESCRIPTION) for folder in folders}
    # An earlier joined report holds nothing but copies of the others.
    found = {folder: description for folder, description in found.items() if not description.sources} or found
    if not found:
        raise UserError(f"There is no analysis in {root}. Give a folder that analyze wrote, or one that holds several.")
    # A source is named by its model, unless that would give two groups one name.
    groups = [(description.model, label.group) for description in found.values() for label in description.labels]
    by_model = all(model for model, _ in groups) and len(set(groups)) == len(groups)
    sources: list[Source] = []
    for folder, description in found.items():
        store = Store(folder)
        if changed := [name for name, record in description.records.items() if not store.is_intact(record)]:
            raise UserError(
                f"The tables of {changed[0]} in {folder} have changed since its report was made. Analyse that again."
            )
        if twins := [source for source in sources if _tables_of(source.description) == _tables_of(description)]:
            warn(f"{folder} is a copy of {twins[0].store.folder}, and is counted once.")
        else:
            name = description.model if by_model else folder.relative_to(root).as_posix()
            sources.append(Source(name, store, description))
    return sources


def _tables_of(description: Description) -> dict[str, object]:
    return {name: (record["fingerprint"], record["tables"]) for name, record in description.records.items()}


def _file_names(record: Mapping[str, Any]) -> list[str]:
    """A description may come from anyone, so a name never leads out of its folder."""
    return [Path(name).name for name in record["tables"]]


def _copy(source: Source, store: Store) -> Description:
    names = [name for record in source.description.records.values() for name in _file_names(record)]
    store.files.write({name: (source.store.folder / name).read_bytes() for name in names})
    return replace(source.description, sources=[source.name])


def _join_study(study: str, sources: Sequence[Source], store: Store) -> dict[str, Any]:
    """Store one study's tables and notes of all sources as one, and return its record."""
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    notes: dict[str, list[str]] = defaultdict(list)
    commands: list[str] = []
    for source in sources:
        if (record := source.description.records.get(study)) is None:
            notes["This study was not run."] += [source.run_name(label.name) for label in source.description.labels]
            continue
        for name in _file_names(record):
            if len(rows := source.store.read(name)):
                tables[name].append(rows.assign(run=rows["run"].map(source.run_name)))
        for note, runs in record["notes"].items():
            notes[note] += map(source.run_name, runs)
        commands += record.get("commands", ())
    store.save(study, JOINED, {name: stack(frames) for name, frames in tables.items()}, notes, *commands)
    return store.record(study)


def _join(sources: Sequence[Source], store: Store, title: str) -> Description:
    """Each source becomes a variant of its own, so that no two models are pooled as seeds."""
    studies = dict.fromkeys(name for source in sources for name in source.description.records)
    records = {study: _join_study(study, sources, store) for study in studies}
    warnings = [f"{source.name}: {text}" for source in sources for text in source.description.warnings]
    joined = _joined_runs(sources, warnings)
    return replace(
        sources[0].description,
        title=title,
        model="",
        runs=joined,
        records=records,
        own_studies={name: own for source in sources for name, own in source.description.own_studies.items()},
        warnings=[*warnings, *_unlike_inputs(sources)],
        own_claims=[],
        sources=[source.name for source in sources],
    )


def _joined_runs(sources: Sequence[Source], warnings: list[str]) -> list[RunFacts]:
    """One model may have been analysed twice, and must not have two votes in a median."""
    runs: list[RunFacts] = []
    firsts: dict[tuple[str, str], str] = {}
    for source in sources:
        model = source.description.model
        has_a_vote = model and "behavior" in source.description.records
        for run in source.description.runs:
            renamed = _renamed(run, source)
            name = renamed.label.name
            first = firsts.setdefault((model, run.label.group), name) if has_a_vote else name
            if first != name:
                warnings.append(f"{name} is of the same model as {first}. Only the latter counts in any median.")
            runs.append(replace(renamed, is_repeat=first != name))
    return runs


def _unlike_inputs(sources: Sequence[Source]) -> Iterator[str]:
    runs = [run for source in sources for run in source.description.runs]
    for fact in OF_THE_INPUTS:
        values = dict.fromkeys(run.facts[fact] for run in runs if fact in run.facts)
        if len(values) > 1:
            yield f"The models were not given the same {fact}: {'; '.join(values)}. They are compared all the same."


def _renamed(run: RunFacts, source: Source) -> RunFacts:
    label = run.label
    variant = ", ".join(filter(None, [f"model={source.name}", label.variant]))
    renamed = RunLabel(source.run_name(label.name), label.mode, label.seed, variant)
    return RunFacts(renamed, run.facts, run.settings | {"model": source.name})
