"""Starts Hydra for a command."""

import os
import sys
from collections.abc import Callable

import hydra
from omegaconf import DictConfig

from toylab.cli.messages import one_line_errors
from toylab.jobs.choices import choices
from toylab.jobs.mistakes import hydra_errors
from toylab.jobs.overrides import CONF, with_quoted_paths


def tidy_command_line() -> None:
    """Quote paths for Hydra, and put the settings together before any option, as argparse needs them."""
    settings = [argument for argument in sys.argv[1:] if _is_setting(argument)]
    options = [argument for argument in sys.argv[1:] if not _is_setting(argument)]
    sys.argv[1:] = [*with_quoted_paths(settings, is_sweep()), *options]


def _is_setting(argument: str) -> bool:
    return not argument.startswith("-") and ("=" in argument or argument.startswith("~"))


def run_hydra(command: str, job: Callable[[DictConfig], object]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the wording to us.
    if not is_sweep():  # Hydra prints a line of its own for any error that leaves a job.
        job = one_line_errors()(hydra_errors(command, sys.argv[1:])(job))
    with hydra_errors(command, sys.argv[1:]), choices(command, CONF):
        hydra.main(str(CONF), command, version_base="1.3")(job)()


def is_sweep() -> bool:
    return bool({"-m", "--multirun"} & set(sys.argv))
