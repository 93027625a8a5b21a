"""The one road of a command's `key=value` arguments, from a shell or from Python.

1. `Arguments.parse` reads them, and refuses what Hydra would quietly drop.
2. `run_code` runs the user's `code=` files, so that what they register can be named.
3. `compose` lays the arguments over `conf/`, and gives plain dictionaries, which the settings' classes then check.
"""

import os
import re
import shlex
import string
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from toylab.errors import UserError
from toylab.jobs.choices import CONF, choices, groups
from toylab.jobs.mistakes import explain_hydra_error
from toylab.settings import flatten
from toylab.user_code import run_file

APPLICATION_STATE: tuple[type, ...] = (GlobalHydra, JobRuntime, VersionBase)
"""What Hydra keeps, for the whole process, of the application that it was started for."""
_HYDRA = threading.RLock()
"""So one thread at a time may compose."""
PATH_KEYS = (
    *("out", "resume", "run", "export", "init_from", "code", "corpus.path"),
    *("hf.name", "hf.revision", "hf.reference_tokenizer", "hf.thinking.name", "hf.served_name", "hf.checkpoints"),
    *("hf.tokenizer", "task.haystack", "task.path"),
)
LISTS_OF_CHOICES = {"train": (), "analyze": ("mode", "study", "hf")}
"""The groups of which a command takes a list. Of any other list, Hydra would keep the last."""


@dataclass(frozen=True)
class Arguments:
    """What was typed for the command `train` or `analyze`. Of a key that comes twice, the later value counts."""

    command: str
    overrides: tuple[Override, ...]

    @classmethod
    def parse(cls, command: str, lines: Iterable[str], is_sweep: bool = False) -> Self:
        """Only in a sweep does a comma separate several paths."""
        arguments = cls(command, tuple(_parsed(_with_quoted_path(line, is_sweep)) for line in lines))
        for key, value in arguments.values.items():
            if key in groups() and isinstance(value, list) and key not in LISTS_OF_CHOICES[command]:
                several = ",".join(map(str, value))
                raise UserError(f"A job has one {key}, and not a list. For one job each, write -m {key}={several}.")
            if key in groups() and value == []:
                raise UserError(f"{key}=[] names nothing. Name one, or leave it out.")
        return arguments

    @classmethod
    def of_call(cls, command: str, lines: Iterable[str], keywords: Mapping[str, object]) -> Self:
        """From Python, where a setting may also be a keyword. One that is None is not given."""
        typed = cls.parse(command, lines)
        if typed.swept:
            key = typed.swept[0].key_or_group
            raise UserError(f"toylab.{command} does one job, and {key} has several values. Call it in a loop.")
        named = cls.parse(command, [f"{key}={written(value)}" for key, value in keywords.items() if value is not None])
        for key, value in named.values.items():
            if typed.values.get(key, value) != value:
                raise UserError(f"{key} is given twice, as {value} and as {typed.values[key]}. Leave one out.")
        return cls(command, (*named.overrides, *typed.overrides))

    @property
    def lines(self) -> list[str]:
        """As Hydra takes them."""
        return [str(override.input_line) for override in self.overrides]

    @property
    def values(self) -> dict[str, Any]:
        return {override.key_or_group: override.value() for override in self.overrides}

    @property
    def swept(self) -> list[Override]:
        return [override for override in self.overrides if override.is_sweep_override()]

    @property
    def command_line(self) -> str:
        """As it can be pasted into a shell, without the quotes that Hydra does not need."""
        needless = re.compile(r"^([\w.]+)='((?!null'|true'|false')[A-Za-z/.][\w/.-]*)'$")
        return shlex.join([f"toylab-{self.command}", *(needless.sub(r"\1=\2", line) for line in self.lines)])

    def __contains__(self, key: str) -> bool:
        return any(override.key_or_group == key for override in self.overrides)

    def changed(self, key: str, value: object) -> Self:
        """The same, with this value for the key."""
        others = [override for override in self.overrides if override.key_or_group != key]
        return replace(self, overrides=(*others, _parsed(f"{key}={written(value)}")))

    def refuse(self, keys: Sequence[str], reason: str) -> None:
        """Refuse any of these keys, and any setting in a group of them. A key that ends in a dot is only a group."""
        for key in self.values:
            if key in keys or any(key.startswith(f"{group.rstrip('.')}.") for group in keys):
                raise UserError(f"{reason}, so {key} cannot apply. Leave it out.")

    def run_code(self) -> None:
        for override in self.overrides:
            if override.key_or_group == "code" and (value := override.value()) is not None:
                if override.is_sweep_override():
                    raise UserError("code cannot be swept over. For several files, write code=[FIRST.py,SECOND.py].")
                for name in value if isinstance(value, list) else [value]:
                    run_file(Path(str(name)).expanduser())

    def compose(self) -> dict[str, Any]:
        """All the command's settings. Hydra is left as it was found, so this works inside another Hydra application."""
        with self.explaining_errors(), _own_hydra(self.command):
            return resolved(hydra.compose(self.command, self.lines))

    def help(self) -> str:
        """The text of `--help`. Hydra's own would first spend seconds on lists that the text does not show."""
        with self.explaining_errors(), _own_hydra(self.command):
            config = hydra.compose(self.command, self.lines, return_hydra_config=True)
        values = cast(dict[str, Any], OmegaConf.to_container(config))
        texts = values.pop("hydra")["help"]
        template = texts["template"].replace("${hydra.help.footer}", texts["footer"])
        return string.Template(template).safe_substitute(CONFIG=OmegaConf.to_yaml(values))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Raise a `UserError` for whatever Hydra finds wrong."""
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(explain_hydra_error(error, self.command, self._known_keys)) from None

    def _known_keys(self) -> list[str]:
        """Which there are depends on the task."""
        task = [line for line in self.lines if re.fullmatch(r"task='?\w+'?", line)]
        return list(flatten(compose(self.command, task)))


def compose(command: str, lines: Sequence[str]) -> dict[str, Any]:
    """The settings that a command would get from these arguments."""
    arguments = Arguments.parse(command, lines)
    arguments.run_code()
    return arguments.compose()


def resolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def written(value: object) -> str:
    """A Python value in Hydra's grammar."""
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value).replace("${", r"\${"), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, Iterable):
        return f"[{','.join(map(written, value))}]"
    return "null" if value is None else str(value)


@contextmanager
def _own_hydra(command: str) -> Iterator[None]:
    state = Singleton._instances
    with _HYDRA:
        outer = {kind: state.pop(kind) for kind in APPLICATION_STATE if kind in state}
        try:
            with choices(command), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
                yield
        finally:
            for kind in APPLICATION_STATE:
                state.pop(kind, None)
            state.update(outer)


def _parsed(line: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except OverrideParseException:
        raise UserError(f"Cannot read the setting {line}. --help shows how to write it.") from None


def _with_quoted_path(line: str, is_sweep: bool) -> str:
    """Hydra's grammar has no accents or brackets, and would read out=2024_01 as 202401. A path is only text."""
    if not isinstance(line, str):
        raise UserError(f'{line!r} is not a setting. Write each as text, such as "seed=1".')
    key, equals, value = line.partition("=")
    if not equals or key not in PATH_KEYS or value == "null":
        return line
    if not value.strip("'\" "):
        raise UserError(f"{key}= is empty, perhaps from a variable that is not set. Give a value, or leave it out.")
    if key == "out" or os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111  These never raise.
        return f"{key}={_quoted(value)}"
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{_each_quoted(value[1:-1])}]"
    return f"{key}={_each_quoted(value) if is_sweep else _quoted(value)}"


def _each_quoted(paths: str) -> str:
    """They are separated by the commas that are neither quoted nor escaped."""
    items = re.findall(r"""(?:'[^']*'|"[^"]*"|\\,|[^,])+""", paths)
    return ",".join(_quoted(item.strip()) for item in items)


def _quoted(path: str) -> str:
    is_hydras_own = path == "null" or re.fullmatch(r"(choice|range)\(.*|\$\{[^}]*}", path)
    if is_hydras_own:
        return path
    if path[:1] in "'\"" or "\\" in path:  # It may already be quoted or escaped for Hydra.
        with suppress(UserError):
            path = str(_parsed(f"path={path}").value())
    return QuotedString(os.path.expanduser(path), Quote.single).with_quotes()  # noqa: PTH111  Path would tidy a Hub id.
