"""From a folder of runs to an analysis: which runs can be read, and what the report says of each."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt

from toylab.config import CIRCUMSTANCES
from toylab.devices import choose_device, keep_freed_memory
from toylab.errors import UserError, as_argument, unknown_name
from toylab.jobs.grouping import CODE, FINAL, Found, comparable, compared_keys, distinct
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
from toylab.study.tables import Row
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.suite import Suite, suite_of
from toylab.trained import Run

KEPT_OPEN = 8
"""So many runs stay in memory. Any others are opened again for each study."""
NARROW = 128
"""Up to this width, a model gains little from more threads."""
Opened = dict[str, Run]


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
    root, out = locate(config.run), Path(config.out).expanduser() if config.out else None
    if not runs_below(root) and stored_below(root):
        _refuse_measuring(config, names)
        return report_stored(root, out, config.plot, command)

    choose_device(config.device)
    warnings: list[str] = []
    with working("opening the runs"):
        edited = given.model if given and _is_edited(given, config) else None
        runs, opened = _readable_runs(root, config, warnings)
    runs = comparable(distinct(runs, warnings), config.group_by or ())
    if len(tasks := sorted({run.settings["task.name"] for run in runs})) > 1:
        raise UserError(f"{root} holds runs of {' and '.join(tasks)}. Give a folder with the runs of one task.")
    suite = suite_of(tasks[0])
    studies = studies_named(names, suite, of_a_run=True)
    suite.dynamics.select(config.study.over or ())
    _check_plot(config.plot or (), suite)
    _check_layers(config.study.layers or (), runs)
    keys = compared_keys(runs, config.group_by, warnings)

    runs.sort(key=lambda run: run.mode != "thinking")
    cases = [_case(run, keys, config, opened, edited) for run in runs]
    store = Store(out or _default_folder(root, config, edited is not None))
    inputs = _fingerprint(runs, config, edited is not None)
    analysis = with_own_code(Analysis(cases, store, inputs, suite.paper, command=command), config.study.over)
    keep_freed_memory()
    title = f"toylab: {root.resolve().name}"
    workers = _workers(runs, config.device) if edited is None else 1
    report = measure_and_report(analysis, suite, studies, title, warnings, config.plot or (), workers)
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


def _is_edited(run: Run, config: AnalyzeConfig) -> bool:
    """Whether a run's model is no longer the checkpoint that it was loaded from."""
    stored = Run(run.folder, run.step, "cpu", run.mode, run.test_on)
    if list(run.task.examples("evaluation")) != list(stored.task.examples("evaluation")):
        raise UserError("The run's task is not the one that it was loaded with. Give the changes as test_on={...}.")
    if _is_same_model(run.model, stored.model):
        return False
    if config.step != run.step:
        raise UserError(f"The run's model was changed at step {run.step}, so step={config.step} cannot apply.")
    if config.wandb.mode != "disabled":
        raise UserError("The run's model was changed, so its measures are not those of its wandb run. Leave wandb out.")
    return True


def _is_same_model(model: torch.nn.Module, stored: torch.nn.Module) -> bool:
    """The same modules with the same tensors and plain attributes, and no hook or replaced method in any."""

    def makeup(module: torch.nn.Module) -> object:
        attributes = {key: value for key, value in vars(module).items() if key != "training" and key[0] != "_"}
        simple = {key: value for key, value in attributes.items() if isinstance(value, int | float | str)}
        return type(module), list(attributes), simple, len(module._forward_hooks), len(module._forward_pre_hooks)

    if [makeup(module) for module in model.modules()] != [makeup(module) for module in stored.modules()]:
        return False
    ours, theirs = model.state_dict(), stored.state_dict()
    return ours.keys() == theirs.keys() and all(
        ours[name].dtype == theirs[name].dtype and ours[name].cpu().equal(theirs[name]) for name in ours
    )


def _default_folder(root: Path, config: AnalyzeConfig, is_edited: bool) -> Path:
    """`analysis` is for the runs as they ended. Anything else goes below it, in a folder that says what it is."""
    parts = [f"{key.removeprefix('task.')}_{value}" for key, value in flatten(config.test_on or {}).items()]
    if parts:
        parts.insert(0, "test_on")
    if config.step is not None and any(folder.steps()[-1:] != [config.step] for folder in runs_below(root)):
        parts.insert(0, f"step_{config.step}")
    if is_edited:
        parts.insert(0, "edited")
    return analysis_folder(root) / re.sub(r"[^\w.-]+", "_", "-".join(parts)).rstrip("_")


def _workers(runs: Sequence[Found], device: str) -> int:
    """On a CPU, each core takes a study of its own if the models are narrow."""
    is_narrow = all(run.settings["model.width"] <= NARROW for run in runs)
    return torch.get_num_threads() if is_narrow and choose_device(device).type == "cpu" else 1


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
        study, measure = [*name.split("/"), ""][:2]
        if study not in studies:
            raise unknown_name("study in plot=[STUDY/MEASURE]", study, studies)
        if (measures := studies[study].measures) and measure not in measures:
            raise unknown_name(f"measure of {study}", measure, measures)


def _readable_runs(root: Path, config: AnalyzeConfig, warnings: list[str]) -> tuple[list[Found], Opened]:
    """A run that has learnt both modes is found once in each."""
    runs, opened, failures = list[Found](), Opened(), list[UserError]()
    for folder in find_runs(root):
        name = folder.path.relative_to(root).as_posix() if folder.path != root else root.resolve().name
        try:
            first = Run(folder, config.step, config.device, test_on=config.test_on)
            others = [Run(folder, first.step, config.device, mode, config.test_on) for mode in first.modes[1:]]
        except UserError as error:
            failures.append(error)
            warnings.append(f"{name} is left out. {error}")
            continue
        warnings += _doubts(first, name)
        for run in (first, *others):
            runs.append(_found(run, f"{name}/{run.mode}" if others else name))
            if len(opened) < KEPT_OPEN:
                opened[runs[-1].name] = run
    if not runs:
        raise failures[0]
    return runs, opened


def _doubts(run: Run, name: str) -> list[str]:
    doubts = [*run.warnings, *(f"{name} is analysed at step {run.step}. {reason}" for reason in run.skipped)]
    if (status := run.folder.info().get("status")) != "finished":
        doubts.append(
            f"{name} has not finished training ({status}): it is at step {run.step} of {run.config.train.steps}."
        )
    elif run.config.gated and not _summary(run.folder):
        doubts.append(
            f"{name} has no summary.json that can be read, so which levels it mastered is not known. "
            f"Training writes that again, given {as_argument('resume', run.folder.path)}"
        )
    with suppress(UserError):  # The study that reads the metrics says what is wrong with them.
        if lost := run.folder.lost_steps(run.config.train.log_every):
            doubts.append(f"The metrics.jsonl of {name} has lost the rows of steps {lost}, so its curves lack them.")
    if _summary(run.folder).get("mastered_at", True) is None:
        doubts.append(f"{name} ended before it had mastered the last level of its curriculum.")
    return doubts


def _summary(folder: RunFolder) -> dict[str, Any]:
    """Only a finished run has one, and no study depends on it."""
    with suppress(UserError):
        return folder.summary()
    return {}


def _found(run: Run, name: str) -> Found:
    info = run.folder.info()
    values = {key: value for key, value in flatten(plain(run.config)).items() if key not in CIRCUMSTANCES}
    # A run on another text under the same name is not one more seed of the others.
    values["corpus.sha256"] = str(info.get("corpus_sha256"))[:8]
    values[CODE] = "+".join(digest[:8] for digest in info.get("code_sha256", ())) or None
    is_final = info.get("status") == "finished" and run.step >= _last_step(run.folder)
    return Found(name, run.folder, run.mode, run.step, is_final, values)


def _last_step(folder: RunFolder) -> int:
    """Of training, which may have gone on beyond the last checkpoint that is left."""
    steps = folder.steps()
    with suppress(UserError):
        steps += [row["step"] for row in folder.metrics()]
    return max(steps)


def _case(run: Found, keys: Sequence[str], config: AnalyzeConfig, opened: Opened, edited: Decoder | None) -> Case:
    values = run.settings
    changes = {f"test_on.{key}": str(value) for key, value in flatten(config.test_on or {}).items()}
    if edited is not None:
        changes["weights"] = "edited"
    apart = {"mode": values["mode"]} if values["mode"] != run.mode else {}
    apart |= {key: values.get(key) for key in keys} | changes
    variant = ", ".join(variant_part(key, value) for key, value in apart.items())

    def open_context() -> Context:
        model = opened.get(run.name) or Run(run.folder, run.step, config.device, run.mode, config.test_on)
        context = replace(model.context(config.study), history=_untested if changes else partial(_history, run))
        if edited is None:
            return context
        return replace(context, generator=Subject(ToyBackend(edited)), checkpoints={}, history=_not_trained)

    label = RunLabel(run.name, run.mode, values["seed"], variant)
    ended = {"final_step": run.step} if values["step"] == FINAL else {}
    return Case(label, open_context, _facts(run) | changes, settings=values | ended, is_small=True)


def _facts(run: Found) -> dict[str, str]:
    values, info = run.settings, run.folder.info()
    trained_on = [
        f"{attempt['device']} ({attempt.get('device_name')}), {attempt.get('precision')}"
        for attempt in (info, info.get("resumed_with", {}))
        if "device" in attempt
    ]
    facts = {
        "step": f"{run.step}, the last" if run.is_final else f"{run.step} of {values['train.steps']}",
        "task": values["task.name"],
        "model": f"{values['model.layers']} layers, {values['model.heads']} heads, width {values['model.width']}",
        "trained on": ", then ".join(dict.fromkeys(trained_on)),
    }
    if start := run.folder.config().get("init_from"):
        facts["started from"] = start
    if "corpus.name" in values:
        facts["corpus"] = f"{values['corpus.name']} ({values['corpus.sha256']})"
        facts["window"] = str(values["task.window"])
    return facts


def _history(run: Found) -> list[Row]:
    """What training logged of this mode up to the step, and then a row for each level that it had `mastered`."""
    rows = run.folder.metrics()
    for level in _summary(run.folder).get("mastered") or ():
        rows.append({"mastered" if key == "level" else key: value for key, value in level.items()})
    other = "nonthinking/" if run.mode == "thinking" else "thinking/"
    return [
        {key.removeprefix(f"{run.mode}/"): value for key, value in row.items() if not key.startswith(other)}
        for row in rows
        if row["step"] <= run.step
    ]


def _untested() -> list[Row]:
    raise UserError("Training logged the run's own inputs, and not those of test_on.")


def _not_trained() -> list[Row]:
    raise UserError("Training logged the stored model, and not the one that was changed since.")


def _fingerprint(runs: Sequence[Found], config: AnalyzeConfig, is_edited: bool) -> str:
    """Changes with the runs, their checkpoints, the inputs, the study's settings, and the code that measures."""
    files = [[run.folder.checkpoint(step).stat() for step in run.folder.steps() if step <= run.step] for run in runs]
    return fingerprint(
        [(run.name, run.settings) for run in runs],
        [[(file.st_size, file.st_mtime_ns) for file in checkpoints] for checkpoints in files],
        [_logged_rows(run) for run in runs],
        config.test_on,
        plain(config.study),
        secrets.token_hex() if is_edited else None,  # No hash can see what a hook does.
    )


def _logged_rows(run: Found) -> int | None:
    """A log or a summary that has been restored changes the learning curves."""
    with suppress(UserError):
        return len(_history(run))
    return None


def _tell_wandb(runs: Sequence[Found], analysis: Analysis, suite: Suite, config: AnalyzeConfig) -> None:
    summaries = analysis.summaries(list(suite.studies.values()))
    chosen = {key: value for key, value in plain(config.wandb).items() if value is not None}
    for folder in dict.fromkeys(run.folder for run in runs):
        summary: dict[str, float] = {}
        contexts = {}
        for run, case in zip(runs, analysis.cases, strict=True):
            if run.folder == folder:
                mode = f"{run.mode}/" if run.settings["mode"] != run.mode else ""
                step = "" if run.is_final else f"step={run.step}/"
                tested = "".join(f"{key}={value}/" for key, value in flatten(config.test_on or {}).items())
                prefix = f"analysis/{step}{tested}{mode}"
                summary |= {prefix + name: value for name, value in summaries[run.name].items()}
                contexts[prefix] = case.open()
        add_analysis(folder, chosen, analysis.store.folder, summary, contexts)
