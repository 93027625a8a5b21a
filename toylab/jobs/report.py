"""Takes an analysis through its studies to its report, showing progress."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from toylab.devices import cpu_threads
from toylab.jobs.progress import Bar
from toylab.studies.analysis import Analysis
from toylab.studies.registry import Suite
from toylab.studies.study import Study


def measure_and_report(
    analysis: Analysis, suite: Suite, studies: Sequence[Study], title: str, bar: Bar, warnings: Sequence[str] = ()
) -> Path:
    analysis.store.folder.mkdir(parents=True, exist_ok=True)
    to_do = [study for study in studies if not analysis.is_done(study)]
    bar.start_at(0, len(to_do) * len(analysis.cases))
    with cpu_threads(torch.get_num_threads()):
        with bar.shown():
            for study in to_do:
                bar.say(study.name)
                analysis.measure(study, partial(bar.advance, study.name))
        return analysis.report(title, list(suite.studies.values()), warnings)
