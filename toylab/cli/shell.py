"""Starts Hydra for a command."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf

from toylab.cli.messages import one_line_errors
from toylab.errors import UserError, did_you_mean
from toylab.settings import flatten

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configuration inside the package, and a checkout beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
PATH_KEYS = r"out|resume|run|export|init_from|corpus\.path|hf\.name|hf\.revision|task\.haystack|task\.path|code"


def overrides(arguments: Sequence[str]) -> list[Override]:
    """The `key=value` arguments, as Hydra parses them."""
    return OverridesParser.create().parse_overrides([a for a in arguments if "=" in a and not a.startswith("-")])


def text_of(override: Override) -> str:
    value = override.value()
    return value.text if isinstance(value, QuotedString) else str(value)


def resolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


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
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return list(flatten(resolved(hydra.compose(config_name, task))))


def is_sweep() -> bool:
    return bool({"-m", "--multirun"} & set(sys.argv))
