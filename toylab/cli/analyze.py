"""The analyze command."""

import sys
import tempfile

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from toylab.cli.messages import one_line_errors
from toylab.cli.shell import is_sweep, run_hydra, tidy_command_line
from toylab.errors import UserError
from toylab.jobs.analysis import carry_out, prepare
from toylab.jobs.overrides import overrides, resolved

OWN_FOLDER = ("run", "hf", "hf.name", "task")
"""Without `out`, each value of these keys is analysed into a folder of its own."""


def main() -> None:
    with one_line_errors():
        tidy_command_line()
        prepare(sys.argv[1:])
        if is_sweep():
            _sweep()
        else:
            run_hydra("analyze", _job)


def _sweep() -> None:
    given = {override.key_or_group: override for override in overrides(sys.argv[1:])}
    for key, override in given.items():
        is_apart = "${" in str(given["out"].input_line) if "out" in given else key in OWN_FOLDER
        if override.is_sweep_override() and key != "study" and not is_apart:
            raise UserError(
                f"The analysis of each {key} would replace the one before. Give each a command and an out of its own."
            )
    with tempfile.TemporaryDirectory() as scratch:  # For Hydra's record of the sweep.
        sys.argv.insert(1, f"hydra.sweep.dir='{scratch}'")
        run_hydra("analyze", _job)


def _job(composed: DictConfig) -> None:
    path = carry_out(resolved(composed), HydraConfig.get().overrides.task)
    print(f"The report is {path}" if composed.export is None else f"The model and its tokenizer are in {path}")
