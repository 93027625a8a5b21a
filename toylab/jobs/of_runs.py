"""From a folder of runs to an analysis: which runs can be read, and which of them belong together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from toylab.config import CIRCUMSTANCES
from toylab.devices import choose_device, keep_freed_memory
from toylab.errors import UserError, unknown_name
from toylab.jobs.progress import Bar
from toylab.jobs.provenance import fingerprint
from toylab.jobs.report import measure_and_report
from toylab.runs import RunFolder, analysis_folder, find_runs
from toylab.settings import flatten, plain, settings
from toylab.studies.analysis import Analysis, Case
from toylab.studies.registry import suite_of
from toylab.studies.results import RunLabel
from toylab.studies.store import Store
from toylab.studies.study import Context, StudySettings
from toylab.trained import Run


@settings
class AnalyzeConfig:
    run: str
    step: NonNegativeInt | None = None
    group_by: tuple[str, ...] | None = None
    out: str | None = None
    export: str | None = None
    device: str = "auto"
    study: StudySettings = field(default_factory=StudySettings)


@dataclass(frozen=True)
class Found:
    """A run that can be read, at the step that will be analysed."""

    name: str
    folder: RunFolder
    step: int
    settings: dict[str, Any]


def analyze(config: AnalyzeConfig) -> Path:
    choose_device(config.device)
    root, warnings = Path(config.run), list[str]()
    runs = _readable_runs(root, config, warnings)
    if len(tasks := sorted({run.settings["task.name"] for run in runs})) > 1:
        raise UserError(f"{root} holds runs of {' and '.join(tasks)}. Give a folder with the runs of one task.")
    suite = suite_of(tasks[0])
    studies = suite.named(config.study.name, of_a_run=True)
    suite.dynamics.select(config.study.over or ())
    keys = _compared_keys(runs, config.group_by, warnings)
    cases = sorted((_case(run, keys, config) for run in runs), key=lambda case: case.label.mode != "thinking")
    store = Store(Path(config.out) if config.out else analysis_folder(root))
    keep_freed_memory()
    analysis = Analysis(cases, store, _fingerprint(runs, config.study), suite.paper)
    return measure_and_report(analysis, suite, studies, f"toylab: {root.resolve().name}", Bar("analysis"), warnings)


def export(config: AnalyzeConfig, folder: Path) -> None:
    found = find_runs(Path(config.run))
    if len(found) > 1:
        raise UserError(
            f"export takes one run, and {config.run} holds {len(found)}. Name one, such as {found[0].path}."
        )
    from pretrained_bridge import export_run

    run = Run(found[0], config.step, "cpu")
    if run.skipped:
        raise UserError(f"{run.skipped[0]} The last that can be read is step={run.step}.")
    export_run(run, folder)


def _readable_runs(root: Path, config: AnalyzeConfig, warnings: list[str]) -> list[Found]:
    runs, failures = [], []
    for folder in find_runs(root):
        name = folder.path.relative_to(root).as_posix() if folder.path != root else root.resolve().name
        try:
            run = Run(folder, config.step, "cpu")
        except UserError as error:
            failures.append(error)
            warnings.append(f"{name} is left out. {error}")
            continue
        warnings += [f"{name} is analysed at step {run.step}. {reason}" for reason in run.skipped]
        if (status := folder.info().get("status")) != "finished":
            warnings.append(
                f"{name} has not finished training ({status}): it is at step {run.step} of {run.config.train.steps}."
            )
        values = {key: value for key, value in flatten(plain(run.config)).items() if key not in CIRCUMSTANCES}
        # A run that is behind the others, or on another text under the same name, is not one more seed of them.
        extra = {"step": run.step, "corpus.sha256": str(folder.info().get("corpus_sha256"))[:8]}
        runs.append(Found(name, folder, run.step, values | extra))
    if not runs:
        raise failures[0]
    return runs


def _compared_keys(runs: Sequence[Found], group_by: Sequence[str] | None, warnings: list[str]) -> list[str]:
    """The settings that split runs into groups, beside the mode: by default, all that differ but the seed."""
    known = list(runs[0].settings)
    varied = [
        key for key in known if key not in ("mode", "seed") and len({str(run.settings.get(key)) for run in runs}) > 1
    ]
    keys: list[str] = []
    for key in group_by or ():
        key = key if key in known or f"{key}.name" not in known else f"{key}.name"
        if key not in known:
            raise unknown_name("setting to group by", key, known)
        keys += [key] * (key != "mode")

    def splits_further(key: str) -> bool:
        def groups(by: Sequence[str]) -> int:
            return len({tuple(str(run.settings.get(name)) for name in by) for run in runs})

        return groups([*keys, key]) > groups(keys)

    # A key that only follows others, as the step follows train.steps, would just lengthen the labels.
    for key in varied:
        if group_by is None and splits_further(key):
            keys.append(key)
    if mixed := [key for key in varied if splits_further(key)]:
        warnings.append(f"Runs that differ in {', '.join(mixed)} may be pooled here, as group_by leaves that out.")
    return keys


def _case(run: Found, keys: Sequence[str], config: AnalyzeConfig) -> Case:
    values, info = run.settings, run.folder.info()
    variant = ", ".join(f"{key.removesuffix('.name')}={values.get(key)}" for key in keys)

    def open_context() -> Context:
        return Run(run.folder, run.step, config.device).context(config.study)

    trained_on = [
        f"{attempt['device']} ({attempt.get('device_name')}), {attempt.get('precision')}"
        for attempt in (info, info.get("resumed_with", {}))
        if "device" in attempt
    ]
    facts = {
        "step": f"{run.step} of {values['train.steps']}",
        "task": values["task.name"],
        "model": f"{values['model.layers']} layers, {values['model.heads']} heads, width {values['model.width']}",
        "trained on": ", then ".join(dict.fromkeys(trained_on)),
    }
    if "corpus.name" in values:
        facts |= {
            "corpus": f"{values['corpus.name']} ({values['corpus.sha256']})",
            "window": str(values["task.window"]),
        }
    return Case(RunLabel(run.name, values["mode"], values["seed"], variant), open_context, facts)


def _fingerprint(runs: Sequence[Found], study: StudySettings) -> str:
    """Changes with the runs, their checkpoints, the study's settings, and the code."""
    files = [[run.folder.checkpoint(step).stat() for step in run.folder.steps() if step <= run.step] for run in runs]
    return fingerprint(
        [(run.name, run.settings) for run in runs],
        [[(file.st_size, file.st_mtime_ns) for file in checkpoints] for checkpoints in files],
        plain(replace(study, name="all")),
    )
