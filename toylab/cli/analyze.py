"""The analyze command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from toylab.cli.messages import one_line_errors
from toylab.cli.shell import quote_numeric_paths, run_hydra
from toylab.errors import UserError
from toylab.jobs.code import load_code
from toylab.jobs.overrides import overrides, resolved

OF_RUNS = ("run", "step", "group_by", "export")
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
    "device",
)
OF_SERVERS = ("hf.concurrency", "hf.retries", "hf.timeout")


def main() -> None:
    with one_line_errors():
        quote_numeric_paths()
        load_code(sys.argv[1:])
        run_hydra("analyze", _job)


def _job(composed: DictConfig) -> None:
    values = resolved(composed)
    del values["code"]
    given = {override.key_or_group: override.value() for override in overrides(HydraConfig.get().overrides.task)}
    typed = list(given)
    if isinstance(given.get("mode"), list):  # Hydra merges a list of choices into its last.
        values["mode"] = given["mode"]
    for key in ("group_by", "mode"):
        values[key] = [values[key]] if isinstance(values[key], str) else values[key]
    # Each imports what it needs, so that --help and a mistyped key do not wait for torch.
    if values["run"] is not None:
        _refuse(typed, OF_PRETRAINED, "A run has its own model, task and mode")
        _of_runs({key: value for key, value in values.items() if key not in OF_PRETRAINED}, typed)
    elif values["hf"]["name"] is not None:
        _refuse(typed, OF_RUNS, "A pretrained model is not a run")
        _of_pretrained({key: value for key, value in values.items() if key not in OF_RUNS}, typed)
    else:
        raise UserError(
            "There is nothing to analyse. Give run=DIR for your runs, or hf.name=MODEL for a pretrained model."
        )


def _of_runs(values: dict[str, Any], typed: Sequence[str]) -> None:
    from toylab.jobs.of_runs import AnalyzeConfig, analyze, export
    from toylab.settings import parse_settings

    config = parse_settings(AnalyzeConfig, values)
    if config.export is None:
        print(f"The report is {analyze(config)}")
        return
    _refuse(typed, ("study", "group_by", "out"), "export only writes a model")
    export(config, Path(config.export))
    print(f"The model and its tokenizer are in {config.export}")


def _of_pretrained(values: dict[str, Any], typed: Sequence[str]) -> None:
    if values["hf"]["url"] is None:
        _refuse(typed, OF_SERVERS, "There is no hf.url")
    else:
        _refuse(typed, OF_WEIGHTS, "The server loads the model")
    from pretrained_bridge.export import is_export
    from toylab.jobs.pretrained import PretrainedConfig, analyze_pretrained
    from toylab.settings import parse_settings

    if is_export(Path(str(values["hf"]["name"]))):
        _refuse(
            [key for key in typed if key != "task"], ("task", "mode", "trace"), "An export has its own inputs and mode"
        )
    elif values["task"]["name"] == "boxes":
        _refuse(typed, ("hf.chat", "hf.reference_tokenizer"), "The boxes task is plain text")
    task = values.pop("task")
    print(f"The report is {analyze_pretrained(parse_settings(PretrainedConfig, values), task)}")


def _refuse(typed: Sequence[str], keys: Sequence[str], reason: str) -> None:
    if extra := [key for key in typed if key in keys or key.partition(".")[0] in keys]:
        raise UserError(f"{reason}, so {extra[0]} cannot apply. Leave it out.")
