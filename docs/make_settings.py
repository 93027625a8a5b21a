"""Writes docs/settings.md from the docstrings under the settings' fields: `python docs/make_settings.py`."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from toylab.config import RunConfig
from toylab.jobs.of_runs import AnalyzeConfig
from toylab.jobs.overrides import compose
from toylab.jobs.pretrained import PretrainedConfig
from toylab.settings import flatten, plain
from toylab.tasks.custom import CustomTask, Growth
from toylab.tasks.registry import task_named

PAGE = Path(__file__).with_name("settings.md")
OPENING = """# Settings

Every setting of both commands. [Configuration](configuration.md) says how to write them. A value beyond its range is
refused at once. `python docs/make_settings.py` makes this page from the docstrings under the fields in the source.
"""
OF_THE_COMMAND = {
    "out": "The [run folder](runs.md), or for a sweep the folder of its runs. By default, a new one in `runs/`.",
    "resume": "A run folder to continue.",
    "objective": "What a job returns to a sweeper that searches: `loss` or `accuracy`, after `validation/`, `train/` "
    "or the name of a test set. Evaluation inputs are not on offer.",
    "code": "A Python file, or a list of them, that [registers tasks, studies or models](extending.md).",
}
"""Keys that say what a command is to do, and so are no field of a run's settings."""
BOUNDS = {"ge": "from", "gt": "above", "le": "up to", "lt": "below"}


@dataclasses.dataclass(frozen=True)
class Setting:
    key: str
    allowed: str
    meaning: str


Sections = dict[str, tuple[list[Setting], dict[str, Any]]]


def settings_of(cls: type, prefix: str = "") -> Iterator[Setting]:
    meanings = {name: text for base in reversed(cls.__mro__[:-1]) for name, text in _docstrings(base)}
    hints = typing.get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        parts = list(_parts(hints[field.name]))
        if nested := next((part for part in parts if isinstance(part, type) and dataclasses.is_dataclass(part)), None):
            yield from settings_of(nested, f"{prefix}{field.name}.")
        else:
            yield Setting(prefix + field.name, _allowed(parts), meanings.get(field.name, ""))


def _docstrings(cls: type) -> Iterator[tuple[str, str]]:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    assert isinstance(definition, ast.ClassDef)
    for statement, after in itertools.pairwise(definition.body):
        match statement, after:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, " ".join(text.split())


def _parts(hint: Any) -> Iterator[Any]:
    """A type, and all the types and constraints inside it."""
    yield hint
    if typing.get_origin(hint) is not typing.Literal:
        for part in (*typing.get_args(hint), *getattr(hint, "metadata", ())):
            yield from _parts(part)


def _allowed(parts: list[Any]) -> str:
    names = [
        f"`{name}`" for part in parts if typing.get_origin(part) is typing.Literal for name in typing.get_args(part)
    ]
    names += ["`true`", "`false`"] * (bool in parts)
    bounds = [
        f"{words} {bound:,}" if bound < 2**62 else ""
        for part in parts
        for attribute, words in BOUNDS.items()
        if not isinstance(part, type | types.GenericAlias) and (bound := getattr(part, attribute, None)) is not None
    ]
    return ", ".join(filter(None, [*names, *dict.fromkeys(bounds)]))


def _written(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _table(title: str, settings: list[Setting], **columns: Mapping[str, Any]) -> str:
    def value(values: Mapping[str, Any], key: str) -> str:
        flat = flatten(values)
        inside = {name.removeprefix(f"{key}."): each for name, each in flat.items() if name.startswith(f"{key}.")}
        return f"`{_written(flat.get(key, inside))}`"

    rows = [
        [f"`{each.key}`", *(value(values, each.key) for values in columns.values()), each.allowed, each.meaning]
        for each in settings
    ]
    heading = ["Key", *columns, "Range", "Meaning"]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heading, *rows)]
    return "\n".join([f"## {title}\n", lines[0], "|---" * len(heading) + "|", *lines[1:], ""])


def _of_task(cls: type) -> list[Setting]:
    return [setting for setting in settings_of(cls, "task.") if setting.key != "task.name"]


def sections() -> Sections:
    """For each heading, its settings, and the values that each column shows."""
    of_the_command = {key: Setting(key, "", meaning) for key, meaning in OF_THE_COMMAND.items()}
    presets = {"Default": compose("train", []), "Paper": compose("train", ["experiment=paper"])}
    analysis = {"Default": compose("analyze", [])}
    of_runs = [*settings_of(AnalyzeConfig), of_the_command["code"]]
    shared = {setting.key for setting in of_runs}
    training = [setting for setting in settings_of(RunConfig) if setting.key != "task"]
    return {
        "Training": ([*of_the_command.values(), *training], presets),
        "Counting": (_of_task(task_named("counting").Settings), presets),
        "Boxes": (
            _of_task(task_named("boxes").Settings),
            {"Training": compose("train", ["task=boxes"]), "Pretrained": compose("analyze", ["task=boxes"])},
        ),
        "Your own task": (
            [*_of_task(CustomTask), *_of_task(Growth)],
            {"Default": {"task": plain(CustomTask()) | plain(Growth())}},
        ),
        "Analysis": (of_runs, analysis),
        "Pretrained models": ([each for each in settings_of(PretrainedConfig) if each.key not in shared], analysis),
        "Prompts from a file": (
            _of_task(task_named("prompts").Settings),
            {"Default": compose("analyze", ["task=prompts"])},
        ),
        "Needles": (_of_task(task_named("needles").Settings), analysis),
    }


def page(parts: Sections) -> str:
    return "\n".join([OPENING, *(_table(title, rows, **columns) for title, (rows, columns) in parts.items())])


if __name__ == "__main__":
    PAGE.write_text(page(sections()), encoding="utf-8")
