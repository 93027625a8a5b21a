"""A run from Python: typed text, other inputs, what it refuses and warns of, and analysis without the command."""

import re
import subprocess
import sys
import warnings

import hydra
import pandas as pd
import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from support import BRIEF, ROOT, analyze, refusal_of, train

import toylab
from toylab import user_code
from toylab.jobs.overrides import compose
from toylab.suite import suite_of
from toylab.tasks.registry import known_tasks

pytestmark = pytest.mark.usefixtures("undrawn")

STORED = ROOT / "tests" / "stored_runs" / "format_1"
PROMPT = "<BOS><CountChar>abc<Sep>a xab"


@pytest.fixture(scope="module")
def run():
    return toylab.load_run(STORED / "counting")


def test_typed_text_becomes_just_its_tokens_with_the_tasks_spans(run):
    example = run.example(PROMPT, spans={"word": "xab", "a": "a"})
    assert "".join(run.task.spell(example.tokens)) == PROMPT
    assert example.positions("needle") == [6, 9, 10] and example.labels["count"] == 3
    assert example.positions("word") == [8, 9, 10] and example.positions("a") == [2, 6, 9]
    assert run.example(PROMPT.removeprefix("<BOS>")).tokens == example.tokens
    assert "needle       6 'a', 9 'a', 10 'b'" in str(example)
    assert run.example(f"{PROMPT}<Think><Sep>a<Sep>").positions("item_query") == [12]


@pytest.mark.parametrize("task", ["counting", "boxes"])
def test_a_held_out_example_can_be_typed_again(task):
    run = toylab.load_run(STORED / task)
    for example in run.task.examples("evaluation")[:5]:
        assert run.example("".join(run.task.spell(example.tokens))).tokens == example.tokens
        if task == "counting":
            solved = run.example("".join(run.task.spell(example.prompt().tokens)), solved=True)
            assert (solved.tokens, solved.spans) == (example.tokens, example.spans)


def test_generate_and_evaluate_give_the_models_text(run):
    tokens = list(run.example(f"{PROMPT}<Think>").tokens)
    for _ in range(4):
        tokens.append(int(run.model(torch.tensor([tokens]))[0, -1].argmax()))
    expected = "".join(run.task.spell(tokens[-4:]))
    assert run.generate(PROMPT, max_tokens=4) == expected

    rows = toylab.evaluate(run.subject, run.task, [run.example("to be"), run.example(PROMPT)])
    assert rows["prompt"].tolist() == ["<BOS>to be", f"{PROMPT}<Think>"] and rows["output"][1].startswith(expected)
    assert rows["correct"].isna().tolist() == [True, False] and rows["count"][1] == 3


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("café", {}, "no token 'é'"),
        (PROMPT, {"spans": {"x": "zebra"}}, "not in the text"),
        ("<CountChar>abc<Sep>aaaaa", {"solved": True}, "no right output"),
        ("to be", {"solved": True}, "no right output"),
    ],
)
def test_text_that_cannot_be_used_is_refused(run, text, options, cause):
    with pytest.raises(toylab.UserError, match=cause):
        run.example(text, **options)


def test_other_settings_give_fresh_inputs_in_the_models_own_tokens(run):
    longer = toylab.load_run(STORED / "counting", test_on={"task.window": 20, "max_count": 2}).task
    assert longer.vocabulary.tokens == run.task.vocabulary.tokens
    assert {(len(e.positions("passage")), e.labels["count"]) for e in longer.examples("evaluation")} == {
        (20, 1),
        (20, 2),
    }

    boxes = toylab.load_run(STORED / "boxes")
    fewer = boxes.task_with(boxes=2, operations=5)
    assert fewer.vocabulary.tokens == boxes.task.vocabulary.tokens
    assert max(example.labels["operations"] for example in fewer.examples("evaluation")) > boxes.config.task.operations
    assert all(fewer.score(example, example.output).correct for example in fewer.examples("evaluation"))

    for model, changes, cause in ((run, {"windw": 9}, "Did you mean window"), (boxes, {"objects": 50}, "model lacks")):
        with pytest.raises(toylab.UserError, match=cause):
            model.task_with(**changes)


def hydra_state():
    search_path = GlobalHydra.instance().hydra.config_loader.get_search_path().get_path()
    groups = {name: list(node) for name, node in ConfigStore.instance().repo.items() if isinstance(node, dict)}
    return list(map(str, search_path)), groups, JobRuntime().get("name"), hydra.version.getbase()


def test_train_with_code_leaves_hydra_as_it_was(tmp_path, forget_registered):
    settings = ["experiment=smoke", "train.steps=1", "train.evaluations=1", "task.examples=10", "wandb.mode=disabled"]
    with hydra.initialize_config_dir(str(tmp_path), "mine", version_base="1.2"):
        before = hydra_state()
        run = toylab.train([f"code={ROOT / 'examples' / 'hops.py'}", "task=hops", *settings], out=tmp_path / "run")
        assert hydra_state() == before
    assert (run.config.task.name, run.step, run.warnings) == ("hops", 1, [])
    with pytest.raises(toylab.UserError, match=r"Did you mean task\.hops\?"):
        toylab.train(["task=hops", "task.hop=2"], out=tmp_path / "mistyped")
    with pytest.raises(toylab.UserError, match=r"no setting task\.window\. --help"):
        toylab.train(["task=hops", "task.window=2"], out=tmp_path / "mistyped")


def test_analyze_does_what_the_command_does_and_leaves_hydra_as_it_was(run, tmp_path):
    out, longer = tmp_path / "é, [a=b] 'c' ${d}", toylab.load_run(STORED / "counting", test_on={"window": 20})
    with hydra.initialize_config_dir(str(tmp_path), "mine", version_base="1.2"):  # As a user's own application would.
        before = hydra_state()
        report = toylab.analyze(longer, ["study.windows=20"], study="behavior", out=out)
        assert hydra_state() == before
    assert report == out / "report.html" and not GlobalHydra.instance().is_initialized()

    arguments = ["study=behavior", "study.windows=[20]", "test_on={window:20}", f"out={tmp_path / 'command'}"]
    analyze(f"run={STORED / 'counting'}", *arguments)
    assert (out / "behavior.csv").read_bytes() == (tmp_path / "command" / "behavior.csv").read_bytes()
    prompts = pd.read_json(out / "behavior_outputs.jsonl", lines=True)["prompt"]
    assert {len(re.sub("<.*?>", "", prompt)) for prompt in prompts} == {3 + 20}

    for settings, cause in (({"study": "hedas"}, "Did you mean heads"), ({"stduy": "heads"}, "no setting stduy")):
        with pytest.raises(toylab.UserError, match=cause):
            toylab.analyze(run, **settings)
    assert "test_on" in refusal_of(analyze, f"run={STORED / 'boxes'}", "task.operations=3")


def test_code_that_is_missing_or_has_changed_is_warned_of(tmp_path, capsys, forget_registered):
    code, folder = tmp_path / "mine.py", tmp_path / "run"
    code.write_text("SCALE = 1\n")
    user_code.forget()
    train(
        *BRIEF, "train.steps=1", "task.selection_blocks=1", "task.evaluation_blocks=1", f"code={code}", f"out={folder}"
    )
    user_code.forget()
    with pytest.warns(UserWarning, match="code="):
        toylab.load_run(folder)
    report = toylab.analyze(folder, study="learning")
    assert "code=FILE.py" in report.read_text(encoding="utf-8") and "code=FILE.py" in capsys.readouterr().err

    code.write_text("SCALE = 2\n")
    with pytest.warns(UserWarning, match="has changed"):
        toylab.load_run(folder, code=code)
    code.write_text("SCALE = 1\n")
    with warnings.catch_warnings(action="error"):
        assert not toylab.load_run(folder, code=code).warnings


def test_a_run_of_both_modes_is_opened_in_either(tmp_path):
    small = ["train.steps=1", "task.selection_blocks=1", "task.evaluation_blocks=1"]
    assert toylab.train([*BRIEF, *small, "mode=both"], out=tmp_path).modes == ("thinking", "nonthinking")
    for mode, opening in (("thinking", "<Think>"), ("nonthinking", "<Ans>")):
        run = toylab.load_run(tmp_path, mode=mode)
        assert run.spell(run.task.examples("evaluation")[0].prompt().tokens)[-1] == opening
    with pytest.raises(toylab.UserError, match="has not learnt mode=nonthinking"):
        toylab.load_run(STORED / "counting", mode="nonthinking")


def test_a_study_that_is_defined_again_is_measured_again(run, tmp_path, forget_registered):
    for value in (1, 2):
        cell = f"def constant(subject, task, examples): return {{'value': [{value}] * len(examples)}}"
        exec(cell, names := {"__name__": "a notebook"})
        toylab.register(names["constant"])
        toylab.analyze(run, study="constant", out=tmp_path)
        assert set(pd.read_csv(tmp_path / "constant.csv")["value"]) == {value}


def test_every_study_of_every_task_is_a_choice_and_is_in_the_help():
    command = [sys.executable, "-X", "importtime", "analyze.py", "--help"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "torch" not in printed.stderr
    words = set(re.findall(r"[\w.-]+", printed.stdout))
    assert {path.stem for path in (ROOT / "conf" / "hf").iterdir()} <= words
    for task in known_tasks():
        studies = suite_of(task).studies
        assert all(study.name == name for name, study in studies.items()) and set(studies) <= words
    assert compose("analyze", ["study=erase"])["study"]["name"] == "erase"
