"""From `key=value` arguments to plain settings, through Hydra."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from toylab.errors import UserError
from toylab.jobs.choices import choices

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configuration inside the package, and a checkout beside it.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
APPLICATION_STATE: tuple[type, ...] = (GlobalHydra, JobRuntime, VersionBase)
"""What Hydra keeps, for the whole process, of the application that it was started for."""
PATH_KEYS = (
    *("out", "resume", "run", "export", "init_from", "code", "corpus.path"),
    *("hf.name", "hf.revision", "hf.reference_tokenizer", "hf.thinking.name", "hf.served_name", "hf.checkpoints"),
    *("task.haystack", "task.path"),
)


def overrides(arguments: Sequence[str]) -> list[Override]:
    """The `key=value` arguments, as Hydra parses them."""
    settings = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
    try:
        return OverridesParser.create().parse_overrides(settings)
    except OverrideParseException as error:
        raise UserError(f"Cannot read the setting {error.override}. --help shows how to write it.") from None


def text_of(override: Override) -> str:
    value = override.value()
    return value.text if isinstance(value, QuotedString) else str(value)


def resolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def compose(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The settings that the command `train` or `analyze` would get from these arguments.

    Hydra is left as it was found, so this also works inside another Hydra application.
    """
    state = Singleton._instances
    outer = {kind: state.pop(kind) for kind in APPLICATION_STATE if kind in state}
    try:
        with choices(command, CONF), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return resolved(hydra.compose(command, with_quoted_paths(arguments)))
    finally:
        for kind in APPLICATION_STATE:
            state.pop(kind, None)
        state.update(outer)


def with_quoted_paths(arguments: Sequence[str], sweep: bool = False) -> list[str]:
    """Hydra's grammar has no accents or brackets, and would read out=2024_01 as 202401. A path is only text."""
    quoted = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if equals and key in PATH_KEYS and value != "null":
            argument = f"{key}={_quoted_value(key, value, sweep)}"
        quoted.append(argument)
    return quoted


def _quoted_value(key: str, value: str, sweep: bool) -> str:
    if not value.strip("'\" "):
        raise UserError(f"{key}= is empty, perhaps from a variable that is not set. Give a value, or leave it out.")
    if key == "out" or os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111  These never raise.
        return _quoted(value)
    if listed := re.fullmatch(r"\[(.*)]", value):
        return f"[{','.join(map(_quoted, _items(listed[1])))}]"
    return ",".join(map(_quoted, _items(value))) if sweep else _quoted(value)


def _items(values: str) -> list[str]:
    return [item.strip() for item in re.findall(r"""(?:'[^']*'|"[^"]*"|\\,|[^,])+""", values)]


def _quoted(path: str) -> str:
    if path == "null" or re.fullmatch(r"(choice|range)\(.*|\$\{[^}]*}", path):
        return path
    # A path may already be quoted or escaped for Hydra.
    if path[0] in "'\"" or "\\" in path:
        with suppress(UserError):
            path = text_of(overrides([f"path={path}"])[0])
    return QuotedString(os.path.expanduser(path), Quote.single).with_quotes()  # noqa: PTH111  Path would tidy a Hub id.
