"""From the settings of an analysis to its report: of runs, or of a pretrained model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import Quote, QuotedString

from toylab.errors import UserError
from toylab.jobs.code import load_code
from toylab.jobs.mistakes import hydra_errors
from toylab.jobs.overrides import compose, overrides, with_quoted_paths
from toylab.settings import parse_settings

if TYPE_CHECKING:
    from toylab.jobs.pretrained import PretrainedConfig
    from toylab.trained import Run

OF_RUNS = ("run", "step", "group_by", "test_on", "plot", "wandb", "export")
OF_PRETRAINED = ("hf", "task", "mode", "trace")
OF_WEIGHTS = (
    "hf.revision",
    "hf.dtype",
    "hf.device_map",
    "hf.quantize",
    "hf.yarn",
    "hf.max_positions",
    "hf.memory_mb",
    "hf.chat",
    "hf.checkpoints",
    "device",
)
LISTS = ("layers", "windows", "over", "labels", "spans")
"""Settings of studies for which one value may stand for a list."""
OF_SERVERS = ("hf.concurrency", "hf.retries", "hf.timeout", "hf.served_name")


def analyze(run: "str | Path | Run | None" = None, overrides: Sequence[str] = (), **settings: Any) -> Path:
    """Do what `analyze.py` does: run studies, and write their tables and one report.

    Args:
        run: A run's folder, or a folder of runs; or a `Run`, which brings its step and its `test_on`. Leave it out
            to study a pretrained model, with `hf=`.
        overrides: Settings as the command line has them, such as `["study.blocks=5"]`.
        **settings: The same as keywords, such as `study="heads"`, `out="tables"` or `test_on={"window": 128}`.

    Returns:
        The path of the report, beside which the tables lie; or with `export=`, that folder.

    >>> toylab.analyze("reference/counting/thinking", study="learning", out="curves").name
    'report.html'
    """
    if isinstance(run, str | os.PathLike):
        settings = {"run": run} | settings
    elif run is not None:
        settings = {"run": run.folder.path, "step": run.step, "test_on": run.test_on} | settings
    typed = [overrides] if isinstance(overrides, str) else overrides
    arguments = [*(f"{key}={_written(value)}" for key, value in settings.items() if value is not None), *typed]
    arguments = with_quoted_paths(arguments)
    prepare(arguments)
    with hydra_errors("analyze", arguments):
        values = compose("analyze", arguments)
    return carry_out(values, arguments)


def _written(value: object) -> str:
    """A Python value in Hydra's grammar."""
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value).replace("${", r"\${"), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, Iterable):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else str(value)


def prepare(arguments: Sequence[str]) -> None:
    """What comes before Hydra, which would look for a run's task settings among those of a pretrained model's task."""
    typed = [override.key_or_group for override in overrides(arguments)]
    if "run" in typed:
        of_the_task = [key for key in typed if key.startswith("task.")]
        _refuse(of_the_task, ["task"], "A run has its own task, which only test_on={NAME:VALUE} changes")
    load_code(arguments)


def carry_out(composed: Mapping[str, Any], arguments: Sequence[str]) -> Path:
    """The analysis that Hydra composed from these arguments. It returns the report, or the folder of an export."""
    given = {override.key_or_group: override.value() for override in overrides(arguments)}
    values, typed = _with_lists(composed, given), list(given)
    # Each imports what it needs, so that --help and a mistyped key do not wait for torch.
    if values["run"] is not None:
        _refuse(typed, OF_PRETRAINED, "A run has its own model, task and mode")
        return _of_runs({key: value for key, value in values.items() if key not in OF_PRETRAINED}, typed)
    if values["hf"]["name"] is not None:
        _refuse(typed, OF_RUNS, "A pretrained model is not a run")
        from toylab.jobs.pretrained import analyze_models, analyze_pretrained

        if models := _each_model(arguments, given):
            return analyze_models([_pretrained(_with_lists(each, given), typed) for each in models])
        return analyze_pretrained(*_pretrained(values, typed))
    raise UserError("There is nothing to analyse. Give run=DIR for your runs, or hf.name=MODEL for a pretrained model.")


def _with_lists(composed: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with a list wherever one is due."""
    values = {key: value for key, value in composed.items() if key != "code"}
    if isinstance(given.get("mode"), list):  # Hydra merges a list of choices into its last.
        values["mode"] = given["mode"]
    for key in ("group_by", "plot", "mode"):
        values[key] = [values[key]] if isinstance(values[key], str) else values[key]
    values["study"] = {
        key: [each] if key in LISTS and isinstance(each, str | int) else each for key, each in values["study"].items()
    }
    return values


def _each_model(arguments: Sequence[str], given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """If `hf` or `hf.name` is a list, the settings of each model in it."""
    for key in ("hf", "hf.name"):
        if isinstance(names := given.get(key), list):
            others = [argument for argument in arguments if argument.partition("=")[0] != key]
            return [compose("analyze", [*others, f"{key}={_written(name)}"]) for name in names]
    return []


def _of_runs(values: dict[str, Any], typed: Sequence[str]) -> Path:
    from toylab.jobs import of_runs

    config = parse_settings(of_runs.AnalyzeConfig, values)
    if config.export is None:
        return of_runs.analyze(config)
    _refuse(typed, ("study", "group_by", "test_on", "plot", "wandb", "out"), "export only writes a model")
    folder = Path(config.export).expanduser()
    of_runs.export(config, folder)
    return folder


def _pretrained(values: dict[str, Any], typed: Sequence[str]) -> tuple["PretrainedConfig", dict[str, Any]]:
    """The settings of one model's analysis, and those of its task."""
    if values["hf"]["url"] is None:
        _refuse(typed, OF_SERVERS, "There is no hf.url")
    else:
        _refuse(typed, OF_WEIGHTS, "The server loads the model")
    from pretrained_bridge.export import is_export
    from toylab.jobs.pretrained import PretrainedConfig
    from toylab.tasks.registry import task_named

    if is_export(Path(str(values["hf"]["name"]))):
        _refuse(
            [key for key in typed if key != "task"], ("task", "mode", "trace"), "An export has its own inputs and mode"
        )
    elif (spec := task_named(values["task"]["name"])).plain_text:
        _refuse(typed, ("hf.chat", "hf.reference_tokenizer"), f"The {spec.name} task is plain text")
    own = {key: value for key, value in values.items() if key not in (*OF_RUNS, "task")}
    return parse_settings(PretrainedConfig, own), values["task"]


def _refuse(typed: Sequence[str], keys: Sequence[str], reason: str) -> None:
    if extra := [key for key in typed if key in keys or key.partition(".")[0] in keys]:
        raise UserError(f"{reason}, so {extra[0]} cannot apply. Leave it out.")
