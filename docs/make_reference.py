"""Writes the pages of docs/reference from the code: `python docs/make_reference.py`.

The settings come from the docstrings under their fields, the studies and the claims from their declarations, and the
API from the docstrings of what is exported.
"""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import sys
import textwrap
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from toylab.config import RunConfig
from toylab.jobs.of_runs import AnalyzeConfig
from toylab.jobs.overrides import compose
from toylab.jobs.pretrained import PretrainedConfig
from toylab.settings import flatten, plain
from toylab.study import Claim, Quantity, Rule, Study
from toylab.study.measures import keys_of
from toylab.suite import Suite, suite_of
from toylab.tasks import Task
from toylab.tasks.custom import CustomTask, Growth
from toylab.tasks.registry import known_tasks, task_named

FOLDER = Path(__file__).with_name("reference")
GENERATED = "<!-- Made from the code by `python docs/make_reference.py`. Edit the code, and run that again. -->"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def definition_of(thing: Any) -> ast.ClassDef | ast.FunctionDef:
    """The source is read, since it has the docstrings under fields, and is the same in every version of Python."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    assert isinstance(definition, ast.ClassDef | ast.FunctionDef)
    return definition


def field_docstrings(cls: type) -> Iterator[tuple[str, str]]:
    return _assignments_docstrings(definition_of(cls).body)


def constant_docstring(name: str) -> str:
    """What stands under its assignment. The constant's own `__doc__` is that of its type."""
    modules = [module for key, module in sys.modules.items() if key.startswith("toylab.") and name in vars(module)]
    bodies = (ast.parse(inspect.getsource(module)).body for module in modules)
    return next(text for body in bodies for assigned, text in _assignments_docstrings(body) if assigned == name)


def _assignments_docstrings(body: Sequence[ast.stmt]) -> Iterator[tuple[str, str]]:
    for statement, after in itertools.pairwise(body):
        match statement, after:
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                yield name, " ".join(text.split())


def as_markdown(docstring: str) -> str:
    """Sections such as `Args:` become lists, and examples become code."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        body = textwrap.dedent(rest)
        if title == "Example:":
            paragraphs.append(f"```pycon\n{body}\n```")
        elif title.startswith(">>>"):
            paragraphs.append(f"```pycon\n{paragraph}\n```")
        elif title in ("Args:", "Attributes:", "Raises:"):
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
            items = [re.sub(r"^([\w*, ]+):", r"- `\1`:", entry) for entry in entries]
            paragraphs.append("\n".join([f"*{title}*\n", *items]))
        elif title in ("Returns:", "Yields:"):
            paragraphs.append(f"*{title}* {body}")
        else:
            paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


# Settings

OF_THE_COMMAND = {
    "out": "The [run folder](../training.md#the-run-folder), or for a sweep the folder of its runs. By default, a new "
    "one in `runs/`.",
    "resume": "A run folder to continue.",
    "objective": "What a job returns to a sweeper that searches: `loss` or `accuracy`, after `validation/`, `train/` "
    "or the name of a test set. Evaluation inputs are not on offer.",
    "code": "A Python file, or a list of them, that [registers](../concepts.md#your-own-code) tasks, studies, claims "
    "or models.",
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
    meanings = {name: text for base in reversed(cls.__mro__[:-1]) for name, text in field_docstrings(base)}
    hints = typing.get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        parts = list(_parts(hints[field.name]))
        if nested := next((part for part in parts if isinstance(part, type) and dataclasses.is_dataclass(part)), None):
            yield from settings_of(nested, f"{prefix}{field.name}.")
        else:
            yield Setting(prefix + field.name, _allowed(parts), meanings.get(field.name, ""))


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
    if bool in parts:
        names += ["`true`", "`false`"]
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


def _section(title: str, settings: list[Setting], **columns: Mapping[str, Any]) -> str:
    def value(values: Mapping[str, Any], key: str) -> str:
        flat = flatten(values)
        if key in flat:
            return f"`{_written(flat[key])}`"
        inside = {name.removeprefix(f"{key}."): each for name, each in flat.items() if name.startswith(f"{key}.")}
        return f"`{_written(inside or None)}`"

    rows = [
        [f"`{each.key}`", *(value(values, each.key) for values in columns.values()), each.allowed, each.meaning]
        for each in settings
    ]
    return f"## {title}\n\n" + table(["Key", *columns, "Range", "Meaning"], rows)


def _of_task(cls: type) -> list[Setting]:
    """A task that grows is given the fields of `Growth`, without their docstrings."""
    of_growth = {setting.key: setting for setting in settings_of(Growth, "task.")}
    settings = [setting for setting in settings_of(cls, "task.") if setting.key != "task.name"]
    return [setting if setting.meaning else of_growth.get(setting.key, setting) for setting in settings]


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
        "Swaps": (_of_task(task_named("swaps").Settings), {"Default": compose("train", ["task=swaps"])}),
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


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield "Every setting of both commands, to be given as `key=value`. A value beyond its range is refused at once."
    for title, (settings, columns) in sections().items():
        yield _section(title, settings, **columns)


# Studies and claims


def papers() -> dict[str, dict[str, dict[str, Study]]]:
    """For each paper's folder, the studies of each of its tasks."""
    found: dict[str, dict[str, dict[str, Study]]] = {}
    for name, task in sorted(known_tasks().items()):
        if task.studies and task.studies.startswith("toylab.papers."):
            found.setdefault(task.studies.split(".")[2], {})[name] = suite_of(name).as_declared()
    return found


def _study(study: Study, heading: str, measures: Mapping[str, Any]) -> Iterator[str]:
    module = importlib.import_module(type(study).__module__)
    yield f"### {heading}"
    yield as_markdown(inspect.getdoc(module) or "")
    needs = f" It needs the spans {_quoted(study.spans)}." if study.spans else ""
    yield f"[The code](../../{module.__name__.replace('.', '/')}.py).{needs}"
    if measures:
        rows = [[f"`{name}`", _quoted(keys_of(measure)), str(measure)] for name, measure in measures.items()]
        yield table(["Measure", "Keys", "Meaning"], rows)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def studies_page() -> Iterator[str]:
    yield "# Studies"
    yield (
        "What each study does, and the measures that it estimates. In a claim, in `plot=` and in `plot_measure`, a "
        "measure is named `STUDY/MEASURE`, and then by its keys' values in the order given here."
    )
    yield "## For any task"
    common = Suite(Task).as_declared()
    for name, study in common.items():
        yield from _study(study, name, study.measures)
    for paper, tasks in papers().items():
        yield f"## {paper.capitalize()}"
        choices = _quoted(f"task={name}" for name in tasks)
        yield f"For {choices}. See [its README](../../toylab/papers/{paper}/README.md)."
        forms: dict[str, list[Study]] = {}
        for studies in tasks.values():
            for name, study in studies.items():
                if type(study).__module__.startswith("toylab.papers."):
                    forms.setdefault(name, []).append(study)
        for name, (study, *others) in forms.items():
            measures = {key: measure for form in (study, *others) for key, measure in form.measures.items()}
            yield from _study(study, f"{name} ({paper})", measures)


def _quantity(quantity: Quantity) -> str:
    name = "/".join(filter(None, [quantity.study, quantity.measure, *quantity.values]))
    details = [*quantity.modes[:1], *(f"{key}={value}" for key, value in quantity.keys.items())]
    return f"`{name}` ({', '.join(details)})" if details else f"`{name}`"


def _rule(rule: Rule) -> str:
    return f"{' minus '.join(map(_quantity, rule.quantities))} {rule.bound}"


def _conditions(claim: Claim) -> str:
    def written(condition: Rule | str) -> str:
        if isinstance(condition, Claim | str):
            return f"`{condition if isinstance(condition, str) else condition.key}`"
        return f"{condition.text}: {_rule(condition)}"

    roles = {"Also": claim.also, "Beyond": claim.beyond, "Needs": claim.needs}
    return "<br>".join(f"**{role}.** {written(each)}" for role, given in roles.items() for each in given)


def claims_page() -> Iterator[str]:
    yield "# Claims"
    yield (
        "The papers' findings, as the rules by which a report judges them. "
        "[Concepts](../concepts.md#claims-and-verdicts) explains the verdicts and the three kinds of condition, and "
        "[Studies](studies.md) the measures. The bounds are toylab's own. Under each claim is its id, by which a claim "
        "of yours can need it. A claim with nothing to be judged on is not measured, and the report says why."
    )
    for tasks in papers().values():
        for task, studies in tasks.items():
            yield f"## task={task}"
            for name, study in studies.items():
                rows = [
                    [
                        f"{claim.text} <br>`{claim.key}`",
                        " or ".join(claim.modes) or "each",
                        _rule(claim),
                        _conditions(claim),
                        claim.paper,
                    ]
                    for claim in study.claims
                ]
                if rows:
                    yield f"### {name} ({task})"
                    yield table(["Claim", "Mode", "Rule", "Conditions", "In the paper"], rows)


# The API


def _parameters(function: ast.FunctionDef) -> str:
    """Names and defaults. The docstring says what each takes."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(function.args))


def _constructor(cls: type) -> str | None:
    if dataclasses.is_dataclass(cls):
        fields = [field for field in dataclasses.fields(cls) if field.init and not field.name.startswith("_")]
        names = [field.name for field in fields if not field.kw_only]
        keywords = [field.name for field in fields if field.kw_only]
        return ", ".join([*names, "*", *keywords] if keywords else names)
    methods = {node.name: node for node in definition_of(cls).body if isinstance(node, ast.FunctionDef)}
    return _parameters(methods["__init__"]) if "__init__" in methods else None


def _members(cls: type) -> Iterator[str]:
    """The attributes and methods that have a docstring."""
    if attributes := [f"- `{name}`: {text}" for name, text in field_docstrings(cls) if not name.startswith("_")]:
        yield "\n".join(attributes)
    for node in definition_of(cls).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and (text := ast.get_docstring(node)):
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            call = "" if is_property else f"({_parameters(node)})"
            yield f"**`{cls.__name__}.{node.name}{call}`**"
            yield as_markdown(text)


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if not callable(thing):
        yield as_markdown(inspect.getdoc(thing) or "") if inspect.ismodule(thing) else constant_docstring(name)
        return
    definition = definition_of(thing)
    parameters = _parameters(definition) if isinstance(definition, ast.FunctionDef) else _constructor(thing)
    if parameters is not None:
        yield f"`{name}({parameters})`"
    if docstring := ast.get_docstring(definition):
        yield as_markdown(docstring)
    if inspect.isclass(thing):
        yield from _members(thing)


def _is_defined_here(thing: Any) -> bool:
    """A function or a class of ours, and no constant or alias of a type."""
    return (inspect.isclass(thing) or inspect.isfunction(thing)) and thing.__module__.startswith("toylab")


def _package(package: str, things: Mapping[str, Any]) -> Iterator[str]:
    yield f"## {package}"
    yield ", ".join(f"`{name}`" for name in things)
    for name, thing in things.items():
        yield from _entry(name, thing)


def exports_of(package: str) -> dict[str, Any]:
    """Its `__all__`, or else the public names that it defines."""
    module = importlib.import_module(package)
    own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == package]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    return {name: getattr(module, name) for name in names}


def api_page() -> Iterator[str]:
    yield "# The API"
    yield "All that `toylab` and `pretrained_bridge` export. `help(toylab.probe)` shows the same text."
    for package in ("toylab", "pretrained_bridge"):
        yield from _package(package, exports_of(package))


KIT = ("toylab.study", "toylab.methods.intervals", "toylab.study.outcomes", "toylab.methods", "toylab.tasks")


def kit_page() -> Iterator[str]:
    yield "# The kit"
    yield (
        "The further public names with which a study or a full task is written, as the papers' are. `intervals` and "
        "`outcomes` can be imported from `toylab.study`. What `toylab` itself exports is in [the API](api.md)."
    )
    shown = list(exports_of("toylab").values())
    for package in KIT:
        things = {name: thing for name, thing in exports_of(package).items() if _is_defined_here(thing)}
        things = {name: thing for name, thing in things.items() if thing not in shown}
        shown += things.values()
        yield from _package(package, things)


def pages() -> dict[Path, str]:
    makers = {
        "settings": settings_page,
        "studies": studies_page,
        "claims": claims_page,
        "api": api_page,
        "kit": kit_page,
    }
    return {FOLDER / f"{name}.md": "\n\n".join([GENERATED, *make()]) + "\n" for name, make in makers.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
