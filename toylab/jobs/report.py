"""Takes an analysis through its studies to its report, and says what it had to skip."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from toylab import reporting, user_code
from toylab.devices import cpu_threads, keep_freed_memory
from toylab.errors import NothingMeasured, UserError
from toylab.jobs.progress import Bar, working
from toylab.jobs.provenance import fingerprint
from toylab.jobs.stand_ins import own_claims, own_studies
from toylab.model.registry import PARTS
from toylab.study.analysis import Analysis, Reasons
from toylab.study.description import Description
from toylab.study.own_files import DESCRIPTION
from toylab.study.page import write_page
from toylab.study.store import Store
from toylab.study.study import Study
from toylab.study.verdicts import Verdicts
from toylab.suite import OWN_STUDIES, Suite
from toylab.tasks.registry import TASKS, known_tasks
from toylab.workers import Setup


def studies_named(names: Sequence[str], suite: Suite, of_a_run: bool) -> list[Study]:
    """Each study once, in the order of the report."""
    chosen = {study.name for name in names for study in suite.named(name, of_a_run)}
    return [study for name, study in suite.studies.items() if name in chosen]


def with_own_code(analysis: Analysis, followed: Sequence[str] | None) -> Analysis:
    """The analysis, knowing which studies run the user's code. `followed` are those that `dynamics` is told to run."""
    own = list(OWN_STUDIES)
    if set(own) & set(followed or own):
        own.append("dynamics")
    code = fingerprint(user_code.identity_of_studies())
    return replace(
        analysis, own_code=dict.fromkeys(own, code), never_reused=own if user_code.has_live_studies() else ()
    )


def measure_and_report(
    analysis: Analysis,
    suite: Suite,
    studies: Sequence[Study],
    title: str,
    warnings: Sequence[str] = (),
    plot: Sequence[str] = (),
    workers: int = 1,
    setup: Setup = (),
) -> Path:
    """Run the studies that are not yet stored, and return the report's path. Raises if none measures anything.

    A worker that fails in a call of `setup` takes no part.
    """
    store, every = analysis.store, list(suite.studies.values())
    check_folder(store, studies)
    for warning in warnings:
        warn(warning)
    with store.reserved(analysis.fingerprint, [study.name for study in studies]):
        to_do = [study for study in studies if not analysis.is_done(study)]
        with working("checking the studies"):
            foreseen = analysis.misfits(to_do)
        _say_skipped(foreseen, analysis)
        _measure(analysis, to_do, workers, setup)

        skipped = {study.name: analysis.skipped(study) for study in studies}
        unforeseen = {
            name: {why: runs for why, runs in reasons.items() if why not in foreseen.get(name, ())}
            for name, reasons in skipped.items()
        }
        _say_skipped(unforeseen, analysis)
        with working("drawing the report"), store.lock:
            description = analysis.describe(title, suite.spec.name, every, warnings)
            stored = [study for study in every if study.name in description.records]
            description = replace(
                description,
                about=suite.spec.about,
                plot=[*plot],
                own_studies=own_studies(stored),
                own_claims=own_claims(stored),
            )
            path = draw(store, description, every)
    if all(sum(map(len, reasons.values())) == len(analysis.cases) for reasons in skipped.values()):
        name = studies[0].name
        reason = next(iter(skipped[name]))
        raise NothingMeasured(f"Nothing could be measured. {name}: {reason} Choose another study or model.")
    return path


def _measure(analysis: Analysis, studies: Sequence[Study], workers: int, setup: Setup) -> None:
    jobs = len(studies) * len(analysis.cases)
    is_short = jobs == 1 and not studies[0].of_training
    if is_short or user_code.edited_files():  # A worker would read the files as they are now.
        workers = 1
    bar = Bar("analysis")
    bar.expect(jobs, qualifier=None)  # One study can take longer than all the others, so their pace says nothing.
    running_here = ""

    def on_status(status: str) -> None:
        nonlocal running_here
        running_here = status
        bar.say(status)

    def on_progress(unstored: list[str]) -> None:
        bar.advance(running_here or f"still to end: {', '.join(unstored)}")

    threads = torch.get_num_threads() if workers == 1 else 1
    with cpu_threads(threads), bar.shown(), reporting.listening(on_status):
        analysis.measure(studies, on_progress, workers, [keep_freed_memory, *setup, *_users_code()], bar.say)


def _users_code() -> list[Callable[[], object]]:
    """The calls that give a worker the user's files, tasks and models. A study travels with its job."""
    files = [partial(user_code.run_file, file) for file in user_code.code_files()]
    return [*files, partial(_adopt, known_tasks(), PARTS)]


def _adopt(tasks: Mapping[str, Any], parts: Mapping[str, dict[str, Any]]) -> None:
    TASKS.update(known_tasks() | dict(tasks))
    PARTS.update(parts)


def draw(store: Store, description: Description, studies: Sequence[Study], kept: Verdicts | None = None) -> Path:
    """Make the report from the stored tables, with any verdicts that are `kept` from before, and return its path."""
    with cpu_threads(torch.get_num_threads()):
        code = None if user_code.has_live_studies() else fingerprint(user_code.identity_of_studies())
        path, warnings = write_page(store, description, studies, torch.get_num_threads(), kept, code)
    written = {name: checksum for name, checksum in store.files.ledger().items() if name != DESCRIPTION}
    store.files.write({DESCRIPTION: replace(description, files=written).encoded()})
    for warning in (*warnings, *store.files.set_aside):
        warn(warning)
    return path


def check_folder(store: Store, studies: Sequence[Study]) -> None:
    if store.folder.resolve().is_relative_to(user_code.PACKAGE):
        raise UserError("An analysis is never written into toylab's own package. Give a folder for it, as out=DIR.")
    store.check_free([study.name for study in studies])


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def _say_skipped(by_study: Mapping[str, Reasons], analysis: Analysis) -> None:
    """One line for all the studies that are skipped for the same runs and the same reason."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for study, reasons in by_study.items():
        for reason, runs in reasons.items():
            whose = "" if len(runs) == len(analysis.cases) else f" for {', '.join(runs)}"
            alike[whose, reason].append(study)
    for (whose, reason), studies in alike.items():
        print(f"Skipping {', '.join(studies)}{whose}: {reason}", file=sys.stderr)
