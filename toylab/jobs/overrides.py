"""From `key=value` arguments to plain settings, through Hydra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from omegaconf import DictConfig, OmegaConf

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configuration inside the package, and a checkout beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def overrides(arguments: Sequence[str]) -> list[Override]:
    """The `key=value` arguments, as Hydra parses them."""
    return OverridesParser.create().parse_overrides([a for a in arguments if "=" in a and not a.startswith("-")])


def text_of(override: Override) -> str:
    value = override.value()
    return value.text if isinstance(value, QuotedString) else str(value)


def resolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def compose(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The settings that the command `train` or `analyze` would get from these arguments."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return resolved(hydra.compose(command, list(arguments)))
