"""Everything public says what it takes and gives, with an example that runs."""

import ast
import doctest
import inspect
import re

import pytest
from support import ROOT

import pretrained_bridge
import toylab

EXPORTED = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (toylab, pretrained_bridge)
    for name in package.__all__
}
PACKAGES = ("toylab", "pretrained_bridge")
OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def documented(name):
    """An exported thing, and the public methods that toylab defines for it."""
    thing = EXPORTED[name]
    members = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else []
    own = {f"{name}.{key}": member for key, member in members if member.__module__.startswith(PACKAGES)}
    return {name: thing} | {key: member for key, member in own.items() if "._" not in key}


METHODS = {
    "toylab.Subject": ("run", "run_each", "read_all", "generate", "generate_each", "score_each", "unembed"),
    "toylab.Run": ("example", "generate", "task_with"),
}
CALLABLE = {name: thing for name, thing in EXPORTED.items() if callable(thing)}
CALLABLE |= {f"{name}.{method}": getattr(EXPORTED[name], method) for name in METHODS for method in METHODS[name]}


@pytest.mark.parametrize("name", CALLABLE)
def test_it_is_explained(name):
    thing = CALLABLE[name]
    assert ">>>" in (thing.__doc__ or ""), "It has no example."
    if inspect.isfunction(thing):
        assert "Returns:" in thing.__doc__ or inspect.signature(thing).return_annotation is None
        arguments = set(inspect.signature(thing).parameters) - {"self"}
        assert not arguments - set(re.findall(r"\w+", thing.__doc__.partition(">>>")[0]))


@pytest.mark.parametrize("name", [name for name, thing in EXPORTED.items() if callable(thing)])
def test_its_examples_run(name, tmp_path, monkeypatch, forget_registered, undrawn):
    monkeypatch.chdir(tmp_path)
    runner, printed = doctest.DocTestRunner(optionflags=OPTIONS, verbose=False), []
    for key, thing in documented(name).items():
        names = vars(inspect.getmodule(thing)) | {"toylab": toylab, "pretrained_bridge": pretrained_bridge}
        runner.run(doctest.DocTestParser().get_doctest(thing.__doc__ or "", names, key, None, 0), out=printed.append)
    assert not runner.failures, "".join(printed)


def test_type_checkers_see_the_names_that_are_exported():
    tree = ast.parse((ROOT / "toylab" / "__init__.py").read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    imported = {alias.name: node.module for node in block.body for alias in node.names}
    assert imported == {name: f"toylab.{home}" for name, home in toylab._HOME_OF.items()}
