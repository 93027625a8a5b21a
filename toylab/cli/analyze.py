"""The analyze command."""

import sys

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from toylab.cli.messages import one_line_errors
from toylab.cli.shell import run_hydra, tidy_command_line
from toylab.jobs.analysis import carry_out, prepare
from toylab.jobs.overrides import resolved


def main() -> None:
    with one_line_errors():
        tidy_command_line()
        prepare(sys.argv[1:])
        run_hydra("analyze", _job)


def _job(composed: DictConfig) -> None:
    path = carry_out(resolved(composed), HydraConfig.get().overrides.task)
    print(f"The report is {path}" if composed.export is None else f"The model and its tokenizer are in {path}")
