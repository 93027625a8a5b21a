"""`toylab.analyze`, and what it shares with the command: from arguments to an analysis of runs or of models."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toylab.errors import UserError
from toylab.jobs.overrides import Arguments
from toylab.settings import parse_settings

# What needs torch is imported where it is used, so that --help and a mistyped key do not wait for it.
if TYPE_CHECKING:
    from toylab.jobs.pretrained import ModelRequest
    from toylab.trained import Run

OF_RUNS = ("study.precision", "run", "step", "group_by", "test_on", "plot", "wandb", "export")
OF_PRETRAINED = ("hf", "task", "mode", "trace", "dry_run")
OF_WEIGHTS = (
    "hf.revision",
    "hf.adapter",
    "hf.dtype",
    "hf.device_map",
    "hf.quantize",
    "hf.yarn",
    "hf.max_positions",
    "hf.memory_mb",
    "hf.chat",
    "hf.checkpoints",
    "device",
    "dry_run",
)
OF_SERVERS = ("hf.concurrency", "hf.retries", "hf.timeout", "hf.served_name")
STUDY_LISTS = ("layers", "windows", "over", "labels", "spans")
"""Settings of studies for which one value may stand for a list."""
NAME_A_MODEL = ("hf", "hf.name")
SHARE_A_REPORT = (*NAME_A_MODEL, "mode", "study")
"""The keys by which a sweep can split one analysis into jobs."""


def analyze(run: "str | Path | Run | None" = None, overrides: Sequence[str] = (), **settings: Any) -> Path:
    """Do what `analyze.py` does: run studies, and write their tables and one report.

    Args:
        run: A run's folder, or a folder of runs; or a `Run`, which brings its step, its `test_on` and any changes
            that you have made to its model. Leave it out to study a pretrained model, with `hf=`.
        overrides: Settings as the command line has them, such as `["study.blocks=5"]`.
        **settings: The same as keywords, such as `study=["heads", "probes"]` or `test_on={"window": 128}`.

    Returns:
        The path of the report, beside which the tables lie; with `export=`, that folder; or with `dry_run`, the
        path of `plan.csv`.

    >>> toylab.analyze("reference/counting/thinking", study="learning", out="curves").name
    'report.html'
    """
    lines = [overrides] if isinstance(overrides, str) else overrides
    if run is None or isinstance(run, str | os.PathLike):
        arguments, opened = Arguments.of_call("analyze", lines, {"run": run} | settings), None
    else:
        arguments, opened = _with_run(Arguments.of_call("analyze", lines, settings), run), run
    check_before_composing(arguments)
    arguments.run_code()
    return carry_out(arguments, arguments.compose(), opened=opened)


def _with_run(arguments: Arguments, run: "Run") -> Arguments:
    from toylab.trained import Run

    if not isinstance(run, Run):
        raise UserError(
            f"analyze takes a folder or one Run, and not a {type(run).__name__}. For several runs, give the folder "
            "that holds them; for a pretrained model, give hf=."
        )
    arguments.refuse(["run"], "The Run is given")
    arguments = arguments.changed("run", run.folder.path)
    for key, value in (("step", run.step), ("test_on", run.test_on)):
        if key not in arguments and value is not None:
            arguments = arguments.changed(key, value)
    return arguments


def check_before_composing(arguments: Arguments) -> None:
    """Hydra would look for a run's task settings among those of a pretrained model's task."""
    if "run" in arguments:
        arguments.refuse(["task."], "A run has its own task, which only test_on={NAME:VALUE} changes")
    if isinstance(arguments.values.get("run"), list):
        raise UserError("run takes one folder. For several runs, give the folder that holds them.")


def carry_out(
    arguments: Arguments, composed: Mapping[str, Any], share: "Share | None" = None, opened: "Run | None" = None
) -> Path:
    """Do the analysis that these arguments compose to, and return its report, or the folder of an export.

    It may be a `share` of a sweep, or be of a run that is `opened` already.
    """
    if composed["run"] is not None:
        return _of_runs(arguments, composed, opened)
    if composed["hf"]["name"] is None:
        raise UserError(
            "There is nothing to analyse. Give run=DIR for your runs, or hf.name=MODEL for a pretrained model."
        )
    arguments.refuse(OF_RUNS, "A pretrained model is not a run")
    from toylab.jobs import pretrained

    listed = [key for key in NAME_A_MODEL if isinstance(arguments.values.get(key), list)]
    if not listed:
        request = _model_request(arguments, composed)
        if share:
            request = request.as_part_of(share.out, share.reference_tokenizer, share.by_mode)
        return pretrained.Job(request).run()
    if "hf" in listed and "hf.name" in arguments:
        raise UserError("hf lists several models, so hf.name cannot apply. Leave one out.")
    each = [arguments.changed(listed[0], name) for name in arguments.values[listed[0]]]
    requests = [_model_request(own, own.compose()) for own in each]
    return pretrained.analyze_models(requests, arguments.command_line)


@dataclass(frozen=True)
class Share:
    """What the jobs of a sweep over models or modes have in common. Each has a folder of its own in `out`."""

    out: Path
    reference_tokenizer: str
    by_mode: bool
    folders: Sequence[Path]

    @classmethod
    def of(cls, sweep: Arguments, out: Path) -> "Share | None":
        """The settings of every model and mode are checked here, before a job waits in a queue."""
        sweep.refuse(["dry_run"], "A sweep has several jobs, and a plan takes lists, as in mode=[FIRST,SECOND]")
        swept = {override.key_or_group for override in sweep.swept}
        if "run" in sweep or not swept & {*NAME_A_MODEL, "mode"}:
            return None
        if any(isinstance(sweep.values.get(key), list) for key in NAME_A_MODEL):
            raise UserError("In a sweep, each model is a job. Write the list without brackets, as hf=FIRST,SECOND.")
        from toylab.jobs import pretrained

        requests = [_model_request(job, job.compose()) for job in _each(sweep, [*NAME_A_MODEL, "mode"])]
        reference, by_mode = pretrained.common_tokenizer(requests), "mode" in swept
        parts = pretrained.in_own_folders(requests, out, by_mode)
        return cls(out, reference, by_mode, [part.folder for part in parts])

    def join(self, command: str) -> Path:
        from toylab.jobs.stored import report_stored

        return report_stored(self.out, command=command, folders=self.folders)


def _each(sweep: Arguments, keys: Sequence[str]) -> list[Arguments]:
    """One job of a sweep for each value of these keys. Any other swept key takes its first value."""
    jobs = [sweep]
    for override in sweep.swept:
        key, values = override.key_or_group, list(override.sweep_iterator())
        values = [getattr(value, "text", value) for value in (values if key in keys else values[:1])]
        jobs = [job.changed(key, value) for job in jobs for value in values]
    return jobs


def _of_runs(arguments: Arguments, composed: Mapping[str, Any], opened: "Run | None") -> Path:
    arguments.refuse(OF_PRETRAINED, "A run has its own model, task and mode")
    from toylab.jobs import of_runs

    config = parse_settings(of_runs.AnalyzeConfig, _own_settings(composed, without=OF_PRETRAINED))
    if config.export is not None:
        arguments.refuse(("study", "group_by", "test_on", "plot", "wandb", "out"), "export only writes a model")
        return of_runs.export(config, opened)
    return of_runs.analyze(config, _studies(arguments, composed), arguments.command_line, opened)


def _model_request(arguments: Arguments, composed: Mapping[str, Any]) -> "ModelRequest":
    if composed["hf"]["url"] is None:
        arguments.refuse(OF_SERVERS, "There is no hf.url")
    else:
        arguments.refuse(OF_WEIGHTS, "The server loads the model")
    from pretrained_bridge.export import is_export
    from toylab.jobs.pretrained import ModelRequest, PretrainedConfig
    from toylab.tasks.registry import task_named

    if is_export(Path(str(composed["hf"]["name"]))):
        arguments.refuse(("task.", "mode", "trace"), "An export has its own inputs and mode")
    elif (task := task_named(composed["task"]["name"])).plain_text:
        arguments.refuse(("hf.chat", "hf.reference_tokenizer"), f"The {task.name} task is plain text")
    values = _own_settings(composed, without=(*OF_RUNS, "task"))
    values["mode"] = _all_chosen(arguments, "mode", composed["mode"])
    config = parse_settings(PretrainedConfig, values)
    return ModelRequest(config, composed["task"], _studies(arguments, composed), arguments.command_line)


def _own_settings(composed: Mapping[str, Any], without: Sequence[str]) -> dict[str, Any]:
    """The settings of one kind of analysis, with a list wherever one is due. Which studies to run is kept apart."""
    values = {key: value for key, value in composed.items() if key not in ("code", *without)}
    for key in values.keys() & {"group_by", "plot"}:
        values[key] = _as_list(values[key])
    study = {key: value for key, value in values["study"].items() if key != "name"}
    values["study"] = {key: _as_list(value) if key in STUDY_LISTS else value for key, value in study.items()}
    return values


def _studies(arguments: Arguments, composed: Mapping[str, Any]) -> list[str]:
    if "study" in arguments:
        arguments.refuse(["study.name"], "study names the studies")
    if not (names := _all_chosen(arguments, "study", composed["study"]["name"])):
        raise UserError("study.name names no study. Name one, or leave it out.")
    return [str(name) for name in names]


def _all_chosen(arguments: Arguments, group: str, composed: object) -> Any:
    """Hydra merges a list of choices into its last, so a list is taken from what was typed."""
    typed = arguments.values.get(group)
    return typed if isinstance(typed, list) else _as_list(composed)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value
