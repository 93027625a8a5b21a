"""Takes an analysis through its studies to its report, and says what it had to skip."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from toylab.devices import cpu_threads
from toylab.errors import UserError
from toylab.forked import usable_workers
from toylab.jobs.overrides import PACKAGE
from toylab.jobs.progress import Bar
from toylab.study.analysis import Analysis, Reasons
from toylab.study.description import Description
from toylab.study.page import write_page
from toylab.study.store import Store
from toylab.study.study import Study
from toylab.suite import Suite


def measure_and_report(
    analysis: Analysis,
    suite: Suite,
    studies: Sequence[Study],
    title: str,
    bar: Bar,
    warnings: Sequence[str] = (),
    plot: Sequence[str] = (),
    workers: int = 1,
) -> Path:
    """Run the studies that are not yet stored, and return the report's path. Raises if none measures anything."""
    check_folder(analysis.store, studies)
    for warning in warnings:
        warn(warning)
    to_do = [study for study in studies if not analysis.is_done(study)]
    foreseen = analysis.misfits(to_do)
    _say_skipped(foreseen, analysis)

    analysis.store.folder.mkdir(parents=True, exist_ok=True)
    _measure(analysis, to_do, bar, usable_workers(min(workers, len(to_do) * len(analysis.cases))))

    outcomes = {study.name: analysis.skipped(study) for study in studies}
    unforeseen = {
        name: {why: runs for why, runs in reasons.items() if why not in foreseen.get(name, ())}
        for name, (reasons, _) in outcomes.items()
    }
    _say_skipped(unforeseen, analysis)
    every = list(suite.studies.values())
    description = replace(
        analysis.describe(title, suite.spec.name, every, warnings), about=suite.spec.about, plot=[*plot]
    )
    path = draw(analysis.store, description, every)
    if not any(measured for _, measured in outcomes.values()):
        name, (reasons, _) = next(iter(outcomes.items()))
        raise UserError(f"Nothing could be measured. {name}: {next(iter(reasons))} Choose another study or model.")
    return path


def _measure(analysis: Analysis, studies: Sequence[Study], bar: Bar, workers: int) -> None:
    bar.start_at(0, len(studies) * len(analysis.cases))
    threads = torch.get_num_threads() if workers == 1 else 1
    # The workers are forked before the bar starts its thread.
    with cpu_threads(threads), analysis.measuring(studies, workers) as progress, bar.shown():
        bar.say(studies[0].name if studies and workers == 1 else "")
        for unfinished in progress:
            bar.advance(", ".join(unfinished[:workers]) or "the report is next")


def draw(store: Store, description: Description, studies: Sequence[Study]) -> Path:
    """Make the report from the stored tables, and return its path."""
    with cpu_threads(torch.get_num_threads()):
        path, warnings = write_page(store, description, studies, workers=torch.get_num_threads())
    for warning in (*warnings, *store.files.set_aside):
        warn(warning)
    return path


def check_folder(store: Store, studies: Sequence[Study]) -> None:
    if store.folder.resolve().is_relative_to(PACKAGE):
        raise UserError("An analysis is never written into toylab's own package. Give a folder for it, as out=DIR.")
    store.check_free(study.name for study in studies)


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def _say_skipped(by_study: Mapping[str, Reasons], analysis: Analysis) -> None:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for study, reasons in by_study.items():
        for reason, runs in reasons.items():
            alike["" if len(runs) == len(analysis.cases) else f" for {', '.join(runs)}", reason].append(study)
    for (whose, reason), studies in alike.items():
        print(f"Skipping {', '.join(studies)}{whose}: {reason}", file=sys.stderr)
