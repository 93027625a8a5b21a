"""Starts Hydra for a command."""

import os
import re
import sys
from collections.abc import Callable

import hydra
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig

from toylab.cli.messages import one_line_errors
from toylab.errors import UserError, did_you_mean
from toylab.jobs.overrides import CONF, compose
from toylab.settings import flatten

PATH_KEYS = r"out|resume|run|export|init_from|corpus\.path|hf\.name|hf\.revision|task\.haystack|task\.path|code"


def quote_numeric_paths() -> None:
    """Hydra would read out=2024_01 as the number 202401."""
    sys.argv[1:] = [re.sub(rf"^({PATH_KEYS})=([\d_.eE+-]+)$", r"\1='\2'", argument) for argument in sys.argv[1:]]


def run_hydra(config_name: str, job: Callable[[DictConfig], None]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the wording to us.
    if not is_sweep():  # Hydra prints a line of its own for any error that leaves a job.
        job = one_line_errors()(job)
    try:
        hydra.main(str(CONF), config_name, version_base="1.3")(job)()
    except ConfigCompositionException as error:
        if key := re.match("Could not override '(.+?)'", str(error)):
            hint = did_you_mean(key[1], _keys(config_name))
            raise UserError(f"There is no setting {key[1]}.{hint} --help lists the settings.") from None
        raise


def _keys(config_name: str) -> list[str]:
    task = [argument for argument in sys.argv if re.fullmatch(r"task=\w+", argument)]
    return list(flatten(compose(config_name, task)))


def is_sweep() -> bool:
    return bool({"-m", "--multirun"} & set(sys.argv))
