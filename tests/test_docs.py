"""The manual's code and commands run, at smoke size; its links lead somewhere; and its reference is current.

A page's `python` and `sh` blocks are run in order. A `python` block whose first line is `# NAME.py` is saved under that
name instead. Commands that are too long to run are in `bash` blocks, and only their settings' names are checked.
"""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from families import saved
from support import ROOT, analyze, train

from toylab.jobs.overrides import compose
from toylab.settings import flatten
from toylab.suite import suite_of
from toylab.tasks.registry import known_tasks

DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(DOCS.glob("tutorials/*.md"))]
PAGES = sorted({*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("toylab/papers/*/README.md")})
SMOKE = ["experiment=smoke", "train.steps=2", "train.evaluations=1", "train.track=[]", "wandb.mode=disabled"]
QUICK = ["study.blocks=5", "study.windows=[48]"]
FEW = {
    "counting": ["task.pool_size=5", "task.selection_blocks=2", "task.evaluation_blocks=2"],
    "needles": ["task.lengths=[220]", "task.counts=[1,2]", "task.seeds=3", "task.max_tokens=2"],
    "boxes": ["task.worlds=10", "task.examples=10"],
    "walk": ["task.examples=10"],
    "prompts": [],
}


def name_of(page):
    return str(page.relative_to(ROOT))


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    """The README's Python has a test of its own, which checks what it prints."""
    languages = "sh" if page == ROOT / "README.md" else "sh|python"
    return re.findall(rf"```({languages})\n(.*?)```", text_of(page), re.DOTALL)


def smaller(arguments, model):
    """One seed, in one process, on a tiny model; and of all studies, only the first."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    kept = [a for a in arguments if not a.startswith(("hydra/launcher", "hf=", "hf.name", "seed=", "corpus"))]
    if "seed" in given:
        kept.append("seed=1")
    if "hf" in given or "hf.name" in given:
        return [*kept, f"hf.name={model}", *FEW[given["task"]]]
    if given.get("run", "").startswith("reference/"):
        kept += QUICK
    if "run" in given:
        is_redrawn = Path(given["run"], "analysis.json").exists()
        return kept if "study" in given or is_redrawn else [*kept, "study=behavior"]
    return [*kept, *(a for a in SMOKE + FEW[given.get("task", "counting")] if a.partition("=")[0] not in given)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("models") / "tiny")


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks_of(page)], ids=name_of)
def test_a_page_runs_from_top_to_bottom(page, model, tmp_path, monkeypatch, capsys, forget_registered, undrawn):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for language, code in blocks_of(page):
        if language == "sh":
            commands = [shlex.split(line)[1:] for line in code.splitlines() if line.startswith("python ")]
            for script, *arguments in commands:
                {"train.py": train, "analyze.py": analyze}[script](*smaller(arguments, model))
                printed = capsys.readouterr().out
                results = re.findall(r"The (?:run is in|sweep is in|report is) (\S+?)\.?(?:\s|$)", printed)
                assert Path(results[-1]).exists()
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            code = code.replace("openai-community/gpt2", str(model))
            exec(code.replace('study="behavior"', f'{QUICK}, study="behavior"'), names)
            for figure in re.findall(r'savefig\("(.+?)"\)', code):
                assert Path(figure).read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", text_of(page), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", text_of(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_stored_result_is_cited():
    text = "".join(map(text_of, PAGES))
    files = [*DOCS.glob("results/*"), *DOCS.glob("tutorials/figures/*")]
    assert not [file.name for file in files if f"{file.parent.name}/{file.name}" not in text]


@pytest.fixture(scope="module")
def maker():
    return runpy.run_path(str(DOCS / "make_reference.py"))


@pytest.fixture(scope="module")
def settings(maker):
    return [setting for rows, _ in maker["sections"]().values() for setting in rows]


def test_the_reference_is_current(maker):
    stale = [path.name for path, text in maker["pages"]().items() if text_of(path) != text]
    assert not stale, "Run: python docs/make_reference.py"


def test_the_reference_has_every_claim():
    page = text_of(DOCS / "reference" / "claims.md")
    claims = [claim for task in known_tasks() for study in suite_of(task).studies.values() for claim in study.claims]
    assert claims and not [claim.text for claim in claims if f"| {claim.text} <br>" not in page]


def test_every_setting_is_explained_beside_its_field(settings):
    assert not [setting.key for setting in settings if not setting.meaning]
    known = {setting.key for setting in settings} | {"task.name"}
    for command in ("train", "analyze"):
        assert not [key for key in flatten(compose(command, [])) if known.isdisjoint([key, key.rpartition(".")[0]])]


def test_the_manual_names_no_setting_that_does_not_exist(settings):
    of_the_tutorials = {"task.places", "task.moves"}
    known = {setting.key for setting in settings} | of_the_tutorials
    commands = "\n".join(re.sub(r"```python\n.*?```", "", text_of(page), flags=re.DOTALL) for page in MANUAL)
    named = re.findall(r"[`' ]((?:train|task|model|optim|study|hf|wandb|corpus)\.[a-z_.]*[a-z])[`=]", commands)
    assert named and not set(named) - known - {"train.py", "task.json"}
