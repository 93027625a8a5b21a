"""The manual's commands run, at smoke size, and its links lead somewhere."""

import re
import shlex

import pytest
from families import saved
from support import ROOT, analyze, train

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SMOKE = ["experiment=smoke", "train.steps=2", "train.evaluations=1", "train.track=[]", "wandb.mode=disabled"]
FEW = {
    "counting": ["task.pool_size=5", "task.selection_blocks=2", "task.evaluation_blocks=2"],
    "needles": ["task.lengths=[220]", "task.counts=[1,2]", "task.seeds=3", "task.max_tokens=2"],
    "boxes": ["task.worlds=10", "task.examples=10"],
    "hops": ["task.examples=10"],
}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [shlex.split(line)[1:] for block in blocks for line in block.splitlines() if line.startswith("python ")]


def smaller(arguments, model):
    """One seed, in one process, on a tiny model; and of all studies, only the first."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    kept = [a for a in arguments if not a.startswith(("hydra/launcher", "hf=", "hf.name", "seed=", "corpus"))]
    kept += ["seed=1"] * ("seed" in given)
    if "hf" in given or "hf.name" in given:
        return [*kept, f"hf.name={model}", *FEW[given["task"]]]
    if "run" in given:
        return kept + ["study=behavior"] * ("study" not in given)
    return [*kept, *(a for a in SMOKE + FEW[given.get("task", "counting")] if a.partition("=")[0] not in given)]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, tmp_path, monkeypatch, capsys, forget_registered):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    model = saved(tmp_path / "tiny")
    for script, *arguments in commands(page):
        {"train.py": train, "analyze.py": analyze}[script](*smaller(arguments, model))
        results = re.findall(r"The (?:run is in|sweep is in|report is) (\S+?)\.?(?:\s|$)", capsys.readouterr().out)
        assert (tmp_path / results[-1]).exists()


@pytest.mark.parametrize("page", ["python.md", "extending.md"])
def test_python(page, tmp_path, monkeypatch, forget_registered):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL))
    code = code.replace('"experiment=smoke"', '"experiment=smoke", "wandb.mode=disabled", "train.evaluations=1"')
    exec(code.replace("openai-community/gpt2", str(saved(tmp_path / "tiny"))), names := {"__name__": __name__})
    assert names["report"].is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
