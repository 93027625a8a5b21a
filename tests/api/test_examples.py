"""The worked examples run as a user runs them, at smoke size, and use public names only."""

import ast
import re
import runpy
import sys

import nbformat
import pytest
from matplotlib import pyplot
from nbclient import NotebookClient
from support import ROOT, letters

import toylab

EXAMPLES = ROOT / "examples"
SMOKE = ["experiment=smoke", "train.steps=2", "train.evaluations=1", "train.checkpoints=1"]
SHORT_TEXT = ["corpus=shakespeare", "corpus.path=letters.txt"]
SCRIPTS = {
    "addition": (["task.longest=2", "task.examples=10"], r"with a scratchpad.* 5 digits(.|\n)*without.* 5 digits"),
    "grokking": (["task.modulus=11", "train.batch_size=8"], r"training set: .*%.*\nheld out: .*%"),
    "positions": (
        ["task.pool_size=5", "task.selection_blocks=1", "task.evaluation_blocks=1", *SHORT_TEXT],
        r"rope(.|\n)*none(.|\n)*learned(.|\n)*alibi.* 72 characters",
    ),
}


def code_of(file):
    if file.suffix == ".py":
        return file.read_text(encoding="utf-8")
    return "\n".join(cell.source for cell in nbformat.read(file, 4).cells if cell.cell_type == "code")


@pytest.mark.parametrize(
    "name", [*(f"{name}.py" for name in SCRIPTS), "tour.ipynb", "hops.py", "parity.py", "logit_lens.py"]
)
def test_an_example_is_a_page_of_public_names(name):
    code = code_of(EXAMPLES / name)
    assert len(code.splitlines()) <= 66
    assert set(re.findall(r"\btoylab\.(\w+)", code)) <= set(toylab.__all__) and "from toylab" not in code
    attributes = [node.attr for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)]
    assert not [attribute for attribute in attributes if attribute.startswith("_")]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_and_draws_its_figure(name, tmp_path, monkeypatch, capsys, forget_registered):
    settings, printed = SCRIPTS[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "letters.txt").write_text(letters(20_000), encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [name, *SMOKE, *settings])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    pyplot.close("all")
    assert re.search(printed, capsys.readouterr().out)
    assert (tmp_path / "runs" / name / f"{name}.png").stat().st_size


def test_the_tour_runs_in_jupyter_and_shows_its_figures_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data["text/html"] for output in outputs if "data" in output]
    assert [html.split()[0] for html in shown] == ["<img", "<iframe", "<img"]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert "The model writes <Sep>c<Sep>b<Sep>a</Think><Ans><3>" in printed
    assert "As it is, the second item is b\nPatched, the second item is a" in printed
