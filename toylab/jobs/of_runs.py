"""Analyses runs that were trained here.

1. Find the runs that can be read, and group them into seeds of a recipe.
2. Check the request against them.
3. Make each a `Case`, and hand those to `measure_and_report`.
"""

import gc
import re
import secrets
from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import torch
from pydantic import Field, NonNegativeInt

from toylab.budget import free_bytes
from toylab.devices import choose_device, keep_freed_memory
from toylab.errors import UserError, unknown_name
from toylab.jobs.finding import Found, readable_runs
from toylab.jobs.grouping import FINAL, comparable, compared_keys, distinct
from toylab.jobs.in_memory import has_edited_model
from toylab.jobs.progress import working
from toylab.jobs.provenance import fingerprint
from toylab.jobs.report import measure_and_report, studies_named, warn, with_own_code
from toylab.jobs.stored import report_stored, stored_below
from toylab.jobs.wandb_mirror import add_analysis
from toylab.model import Decoder
from toylab.runs import RunFolder, analysis_folder, find_runs, locate, runs_below
from toylab.settings import flatten, plain, settings
from toylab.study.analysis import Analysis, Case
from toylab.study.results import RunLabel, variant_part
from toylab.study.store import Store
from toylab.study.study import Context, StudySettings
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.suite import Suite, suite_of
from toylab.tasks.registry import task_named
from toylab.tasks.task import Mode
from toylab.trained import Run

NARROW = 128
"""Up to this width, a model gains little from more threads."""
GPU_BYTES_OF_A_WORKER = 10 * 2**30
"""The budget of a pass, and the cache of a full pool of outputs at the size of `experiment=paper`."""
HOST_BYTES_OF_A_GPU_WORKER = 3 * 2**30


@settings
class AnalysisWandbSettings:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Whether the analysis adds its summary to each run's wandb run: at once, or in a copy to sync later."""
    project: str | None = None
    """By default, the one that the run was trained with."""
    entity: str | None = None
    """By default, the one that the run was trained with."""


@settings
class AnalyzeConfig:
    run: str
    """A run, a folder of runs, or `reference/TASK`. An analysis folder, or a folder of those, is drawn again."""
    step: NonNegativeInt | None = None
    """The checkpoint. By default, each run's last that can be read."""
    group_by: tuple[str, ...] | None = None
    """The settings that split runs into groups, beside the mode. By default, all that differ but the seed."""
    test_on: dict[str, Any] | None = None
    """Task settings to change, as in `{window:128}`, so that every study runs on fresh inputs of that kind."""
    plot: Annotated[tuple[str, ...], Field(max_length=100)] | None = None
    """Measures for `runs.csv`, to be drawn against each swept setting, as in `[heads/top_score/T_h]`."""
    out: str | None = None
    """The folder for the tables and the report. By default, `analysis` inside `run`; with `test_on` or an
    earlier `step`, a folder in that, such as `analysis/step_400`."""
    export: str | None = None
    """A folder to write the run to as a transformers model, in place of any analysis."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    study: StudySettings = field(default_factory=StudySettings)
    wandb: AnalysisWandbSettings = field(default_factory=AnalysisWandbSettings)


def analyze(config: AnalyzeConfig, names: Sequence[str], command: str, given: Run | None = None) -> Path:
    """Run the named studies on all runs at or below `config.run`, and return the path of the report.

    `given` is that run, if the caller has it open. If its model has been changed, it is studied as it is now.
    """
    root = locate(config.run)
    out = Path(config.out).expanduser() if config.out else None
    if not runs_below(root) and stored_below(root):
        _refuse_measuring(config, names)
        return report_stored(root, out, config.plot, command)

    device = choose_device(config.device)  # Otherwise a wrong one would be taken for a fault of each run.
    warnings: list[str] = []
    with working("opening the runs"):
        edited = given.model if given and _is_edited(given, config) else None
        runs = readable_runs(root, partial(_open, config), warnings)
    runs = comparable(distinct(runs, warnings), config.group_by or ())
    keys = compared_keys(runs, config.group_by, warnings)

    suite = _suite_of(runs, root)
    studies = studies_named(names, suite, of_a_run=True)
    suite.dynamics.select(config.study.over or ())
    _check_plot(config.plot or (), suite)
    _check_layers(config.study.layers or (), runs)

    runs.sort(key=lambda run: run.mode != "thinking")
    cases = [_case(run, keys, config, edited) for run in runs]
    store = Store(out or _default_folder(root, config, edited is not None))
    analysis = Analysis(cases, store, _fingerprint(runs, config, edited is not None), suite.paper, command=command)
    analysis = with_own_code(analysis, config.study.over)
    keep_freed_memory()
    title = f"toylab: {root.resolve().name}"
    workers = _workers(runs, device) if edited is None else 1  # A user's hook may note what it sees.
    setup = [partial(free_bytes, device)]  # A cluster may let only one process open a GPU.
    gc.freeze()  # Each search for garbage would go through all the objects that the imports made.
    try:
        report = measure_and_report(analysis, suite, studies, title, warnings, config.plot or (), workers, setup)
    finally:
        gc.unfreeze()
    if config.wandb.mode != "disabled":
        _tell_wandb(runs, analysis, suite, config)
    return report


def export(config: AnalyzeConfig, given: Run | None = None) -> Path:
    """Write the one run at `config.run` to `config.export` as a transformers model, and return that folder."""
    found = find_runs(locate(config.run))
    if len(found) > 1:
        raise UserError(
            f"export takes one run, and {config.run} holds {len(found)}. Name one, such as {found[0].path}."
        )
    from pretrained_bridge import export_run

    run = given if given and _is_edited(given, config) else Run(found[0], config.step, "cpu")
    if run.skipped:
        raise UserError(f"{run.skipped[0]} The last that can be read is step={run.step}.")
    for warning in run.warnings:
        warn(warning)
    folder = Path(str(config.export)).expanduser()
    export_run(run, folder)
    return folder


def _open(config: AnalyzeConfig, folder: RunFolder, step: int | None, mode: Mode | None) -> Run:
    return Run(folder, config.step if step is None else step, config.device, mode, config.test_on)


def _is_edited(run: Run, config: AnalyzeConfig) -> bool:
    if not has_edited_model(run):
        return False
    if config.step != run.step:
        raise UserError(f"The run's model was changed at step {run.step}, so step={config.step} cannot apply.")
    if config.wandb.mode != "disabled":
        raise UserError("The run's model was changed, so its measures are not those of its wandb run. Leave wandb out.")
    return True


def _suite_of(runs: Sequence[Found], root: Path) -> Suite:
    tasks = sorted({run.settings["task.name"] for run in runs})
    if len(tasks) > 1:
        raise UserError(f"{root} holds runs of {' and '.join(tasks)}. Give a folder with the runs of one task.")
    return suite_of(tasks[0])


def _default_folder(root: Path, config: AnalyzeConfig, is_edited: bool) -> Path:
    """`analysis` is for the runs as they ended. Anything else goes below it, in a folder that says what it is."""
    parts = ["edited"] if is_edited else []
    if config.step is not None and any(max(run.steps(), default=None) != config.step for run in runs_below(root)):
        parts.append(f"step_{config.step}")
    if config.test_on:
        parts.append("test_on")
        parts += [f"{key.removeprefix('task.')}_{value}" for key, value in flatten(config.test_on).items()]
    return analysis_folder(root) / re.sub(r"[^\w.-]+", "_", "-".join(parts)).rstrip("_")


def _workers(runs: Sequence[Found], device: torch.device) -> int:
    """One process keeps neither a GPU busy, nor several cores if the models are narrow."""
    if device.type == "cuda":
        on_host = free_bytes(torch.device("cpu")) // HOST_BYTES_OF_A_GPU_WORKER
        return max(1, min(torch.get_num_threads(), free_bytes(device) // GPU_BYTES_OF_A_WORKER, on_host))
    return torch.get_num_threads() if all(run.settings["model.width"] <= NARROW for run in runs) else 1


def _refuse_measuring(config: AnalyzeConfig, names: Sequence[str]) -> None:
    defaults = AnalyzeConfig(config.run)
    keys = ("step", "group_by", "test_on", "study", "wandb")
    changed = [key for key in keys if getattr(config, key) != getattr(defaults, key)]
    if list(names) != ["all"]:
        changed.append("study")
    if changed:
        raise UserError(f"{config.run} holds stored tables and no run, so {changed[0]} cannot apply. Leave it out.")


def _check_layers(layers: Sequence[int], runs: Sequence[Found]) -> None:
    deepest = max(run.settings["model.layers"] for run in runs)
    if beyond := [layer for layer in layers if layer > deepest]:
        raise UserError(f"study.layers names layer {beyond[0]}, and the last is {deepest}. Leave it out.")


def _check_plot(names: Sequence[str], suite: Suite) -> None:
    """The keys that may follow a measure's name are known only once it is measured."""
    studies = suite.studies
    for name in names:
        study, _, rest = name.partition("/")
        measure = rest.partition("/")[0]
        if study not in studies:
            raise unknown_name("study in plot=[STUDY/MEASURE]", study, studies)
        if (measures := studies[study].measures) and measure not in measures:
            raise unknown_name(f"measure of {study}", measure, measures)


def _case(run: Found, keys: Sequence[str], config: AnalyzeConfig, edited: Decoder | None) -> Case:
    """Its group is named by the compared `keys`, and by whatever is not as it was in training."""
    changes = {f"test_on.{key}": str(value) for key, value in flatten(config.test_on or {}).items()}
    if edited is not None:
        changes["weights"] = "edited"
    named = ["mode", *keys] if run.is_of_both_modes else keys
    apart = {key: run.settings.get(key) for key in named} | changes
    variant = ", ".join(variant_part(key, value) for key, value in apart.items())

    def open_context() -> Context:
        context = (run.opened or _open(config, run.folder, run.step, run.mode)).context(config.study)
        if edited is not None:
            history = partial(_not_logged, "the stored model, and not the one that was changed since")
            return replace(context, generator=Subject(ToyBackend(edited)), checkpoints={}, history=history)
        if config.test_on:
            return replace(context, history=partial(_not_logged, "the run's own inputs, and not those of test_on"))
        return replace(context, history=run.history)

    label = RunLabel(run.name, run.mode, run.settings["seed"], variant)
    ended = {"final_step": run.step} if run.settings["step"] == FINAL else {}
    grows = getattr(task_named(run.settings["task.name"]).Settings, "grows", None)
    levels = {"grows": grows} if grows else {}  # A figure marks the trained levels, even without the task's code.
    return Case(label, open_context, run.facts() | changes, settings=run.settings | ended | levels, is_small=True)


def _not_logged(what: str) -> NoReturn:
    raise UserError(f"Training logged {what}.")


def _fingerprint(runs: Sequence[Found], config: AnalyzeConfig, is_edited: bool) -> str:
    """Changes with the runs, the inputs, the studies' settings, and the code."""
    of_runs = [(run.name, run.settings, run.state_on_disk()) for run in runs]
    of_edits = secrets.token_hex() if is_edited else None  # No hash can see what a hook does.
    return fingerprint(of_runs, of_edits, config.test_on, plain(config.study))


def _tell_wandb(runs: Sequence[Found], analysis: Analysis, suite: Suite, config: AnalyzeConfig) -> None:
    """Add each run's measures to its wandb run, under names that say the step, the inputs and the mode."""
    summaries = analysis.summaries(list(suite.studies.values()))
    chosen = {key: value for key, value in plain(config.wandb).items() if value is not None}
    tested = "".join(f"{key}={value}/" for key, value in flatten(config.test_on or {}).items())
    for folder in dict.fromkeys(run.folder for run in runs):
        summary: dict[str, float] = {}
        contexts: dict[str, Context] = {}
        for run, case in zip(runs, analysis.cases, strict=True):
            if run.folder == folder:
                step = "" if run.is_final else f"step={run.step}/"
                mode = f"{run.mode}/" if run.is_of_both_modes else ""
                prefix = f"analysis/{step}{tested}{mode}"
                summary |= {prefix + name: value for name, value in summaries[run.name].items()}
                contexts[prefix] = case.open()
        add_analysis(folder, chosen, analysis.store.folder, summary, contexts)
