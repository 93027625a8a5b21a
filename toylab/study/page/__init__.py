"""From stored tables to the report. Nothing here needs a model, and nothing here can change a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from toylab.report import Block, Note, Section, Table, charts, write_report
from toylab.report.blocks import Plain
from toylab.report.page import seldom_collecting
from toylab.report.palette import shared_palette
from toylab.study import worked_example
from toylab.study.analysis import NOT_MEASURED
from toylab.study.description import Description
from toylab.study.own_files import DESCRIPTION
from toylab.study.page import claims, opening, sweep
from toylab.study.page.drawings import Drawings
from toylab.study.results import Results, RunLabel
from toylab.study.store import Store, summary_file
from toylab.study.study import Study
from toylab.study.tables import Tables, stack
from toylab.study.verdicts import Verdicts, judge_studies

INTERVALS = (
    "A single run's interval is 95%: Wilson's, or a bootstrap over its blocks. For a group of seeds, a number is their "
    "mean, and its brackets or band reach from the lowest end of any seed's interval to the highest. n counts the "
    "observations behind a number, in all its runs. Heads and layers are chosen on the selection split, and measured "
    "on the evaluation split."
)
SWEPT = "against the settings"
SOMETIMES_WRITTEN = {"claims.csv", "claims_by_seed.csv"}


@seldom_collecting()
def write_page(
    store: Store,
    description: Description,
    studies: Sequence[Study],
    workers: int = 1,
    kept: Verdicts | None = None,
    code: str | None = None,
) -> tuple[Path, Sequence[str]]:
    """Pool the stored studies, write their summaries and the verdicts, and draw the report.

    `kept` are earlier verdicts on claims whose code is not here.
    With a `code`, which stands for all the code that draws, the studies' parts are kept for the next time.
    Returns the report's path, and the warnings that arose on the way.
    """
    labels = description.labels
    records = description.records
    stored = [study for study in studies if study.name in records]
    found = {study.name: store.results(records[study.name], study.name, labels) for study in stored}
    found = {name: replace(results, facts=description.runs) for name, results in found.items()}
    verdicts = judge_studies(studies, found, labels)
    if kept:
        verdicts = Verdicts(stack([verdicts.summary, kept.summary]), stack([verdicts.by_seed, kept.by_seed]))
    swept = sweep.Sweep.of(description, stored, found)

    tables = {"runs.csv": swept.table, **verdicts.tables, **_summaries(stored, found)}
    store.write(tables)
    derived = {name for study in studies for name in study.sometimes_derived}
    store.files.remove((SOMETIMES_WRITTEN | derived) - tables.keys())
    store.files.write({DESCRIPTION: description.encoded()})

    examples = store.read(worked_example.FILE) if worked_example.NAME in records else pd.DataFrame()
    measured = [study for study in stored if len(found[study.name].estimates)]
    drawings = Drawings(store.files, code)
    with shared_palette({label.group: label.mode for label in labels}):
        drawings.add(SWEPT, [description.runs, swept.table.to_csv(), swept.drawn], swept.show)
        for study in measured:
            results = found[study.name]
            record = records[study.name]
            inputs = [
                type(study).__name__,
                study.title,
                study.measures,
                description.runs,
                record["tables"],
                record["notes"],
            ]
            drawings.add(study.name, inputs, partial(_study, study, results, record["notes"]))
            drawings.add(f"{study.name}, in brief", inputs, partial(study.highlights, results))
    drawn = drawings.drawn(workers)

    causal_first = sorted(measured, key=lambda study: not study.explains)
    in_brief: list[Block | Plain] = [
        *(Note(text, warning=True) for text in (*description.warnings, *swept.warnings)),
        *opening.in_brief(description, examples, studies, found),
        *(block for study in causal_first for block in drawn[f"{study.name}, in brief"]),
        *opening.further_findings(labels, studies, found),
    ]
    main = {claim.text for study in studies for claim in study.claims if claim.main}
    sections = [
        Section("in-brief", "In brief", in_brief),
        Section("claims", "Claims", list(claims.show(verdicts, description.paper, main))),
        Section("runs", "Runs", [_runs(description), Note(INTERVALS), *drawn[SWEPT], *_commands(description)]),
    ]
    sections = [section for section in sections if section.blocks]
    sections += [Section(study.name, study.title, drawn[study.name]) for study in measured]
    if unmeasured := [study for study in stored if study not in measured]:
        sections.append(Section("not-measured", "Not measured", [_reasons(unmeasured, description)]))
    return write_report(store.folder, description.title, sections, store.files.write, workers), swept.warnings


def _summaries(studies: Sequence[Study], found: Mapping[str, Results]) -> Tables:
    tables: Tables = {}
    for study in studies:
        if len((results := found[study.name]).estimates):
            tables |= {summary_file(study.name): results.pooled, **study.derive(results)}
    return tables


def _runs(description: Description) -> Table:
    rows = pd.DataFrame({"run": run.label.name, "group": run.label.group, **run.facts} for run in description.runs)
    return Table("What was analysed", rows, "runs.csv", "The file has a column for each setting that differs.")


def _commands(description: Description) -> Iterator[Table]:
    if commands := description.commands:
        yield Table("The commands that made this report", pd.DataFrame({"command": commands}))


def _study(study: Study, results: Results, notes: Mapping[str, Sequence[str]]) -> Iterator[Block]:
    for note, runs in notes.items():
        yield Note(f"{_whose(runs, results.runs)}: {note}", warning=not note.startswith(NOT_MEASURED))
    with charts.describing(study.measures):
        blocks = list(study.show(results))
    yield from blocks


def _reasons(studies: Sequence[Study], description: Description) -> Table:
    rows = [
        (study.name, _whose(runs, description.labels), note.removeprefix(NOT_MEASURED))
        for study in studies
        for note, runs in (description.records[study.name]["notes"] or {"It found no data.": []}).items()
    ]
    return Table("Studies that have no number", pd.DataFrame(rows, columns=["study", "of", "why"]))


def _whose(runs: Sequence[str], labels: Sequence[RunLabel]) -> str:
    if len(labels) > 1 and len(runs) in (0, len(labels)):
        return "Every run"
    for mode in {label.mode for label in labels}:
        if len(runs) > 1 and set(runs) == {label.name for label in labels if label.mode == mode}:
            return f"Every {mode} run"
    return ", ".join(runs)
