"""An analysis does all that it is asked, on the model and the code as they are now."""

import contextlib
import os
import shutil
import time
from dataclasses import replace

import pandas as pd
import pytest
import torch
from conftest import _forgetting as forgetting
from support import BRIEF, analyze, finish, refusal_of, start

import toylab
from toylab import workers
from toylab.devices import cpu_threads
from toylab.errors import NoRoom
from toylab.jobs import progress
from toylab.jobs.finding import Found
from toylab.jobs.grouping import comparable, compared_keys
from toylab.jobs.in_memory import has_edited_model
from toylab.runs import RunFolder
from toylab.studies.behavior import Behavior
from toylab.tasks.registry import known_tasks

pytestmark = pytest.mark.usefixtures("undrawn", "forget_registered")
TINY = [*BRIEF, "train.steps=2", "train.checkpoints=2", "task.selection_blocks=1", "task.evaluation_blocks=2"]
CONSTANT = """
import toylab
{}

@toylab.register
def constant(subject, task, examples):
    return {{"n": [N] * len(examples)}}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return toylab.train([*TINY, "mode=nonthinking", "seed=1"], out=tmp_path_factory.mktemp("trained")).folder.path


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def mean_of(study, report):
    return pd.read_csv(report.parent / f"{study}.csv")["value"].mean()


def test_a_list_of_studies_runs_each_and_the_report_says_how_it_was_made(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    analyze("run=run", "study=[behavior,learning]")
    out = toylab.analyze("run", study=(name for name in ["sources"])).parent
    assert all((out / f"{name}_by_run.csv").exists() for name in ("behavior", "learning", "sources"))
    assert not (out / "heads.csv").exists()
    shown = (out / "report.html").read_text()
    assert "toylab-analyze run=run &#39;study=[behavior,learning]&#39;" in shown and "sources" in shown


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: toylab.analyze(run, study=[]), "names nothing"),
        (lambda run: toylab.analyze(run, study=["behavior", "hedas"]), "Did you mean heads"),
        (lambda run: toylab.analyze(run, ["study=heads"], study="probes"), "given twice"),
        (lambda run: toylab.analyze(run, ["study.name=heads"], study="probes"), "study.name cannot apply"),
        (lambda run: toylab.analyze(run, ["study=heads,probes"]), "in a loop"),
        (lambda run: toylab.analyze(run, ["study.layers=[1,9]"]), "layer 9"),
        (lambda run: toylab.analyze([run, run]), "the folder that holds them"),
        (lambda run: toylab.analyze(hf="gpt2", task=["needles", "boxes"]), "-m task=needles,boxes"),
        (lambda run: toylab.train(["mode=[thinking,nonthinking]"], out=run / "new"), "one mode"),
        (lambda run: toylab.train(["experiment=[paper,smoke]"], out=run / "new"), "one experiment"),
        (lambda run: toylab.train((line for line in ["model=[paper,smoke]"]), out=run / "new"), "one model"),
        (lambda run: toylab.train([f"out={run / 'one'}"], out=run / "new"), "given twice"),
    ],
)
def test_a_request_that_cannot_be_met_in_full_is_refused(call, cause, folder):
    before = sorted(folder.iterdir())
    with pytest.raises(toylab.UserError, match=cause):
        call(folder)
    assert sorted(folder.iterdir()) == before


def final_logits(subject, task, examples):
    return {"size": subject.run(examples, {"y": toylab.Read("logits", "answer_query")})["y"][:, 0].abs().mean(-1)}


def test_a_model_that_was_changed_in_memory_is_studied_as_it_is(folder):
    toylab.register(final_logits)
    run = toylab.load_run(folder)
    main = toylab.analyze(run, study="final_logits")
    before = mean_of("final_logits", main)
    assert main.parent == folder / "analysis"
    for _ in range(2):
        for parameter in run.model.parameters():
            parameter.mul_(1.5)
        report = toylab.analyze(run, study=["final_logits", "learning", "dynamics"])
        due = final_logits(run.subject, run.task, run.task.examples("evaluation"))["size"].mean()
        assert mean_of("final_logits", report) == pytest.approx(float(due)) != pytest.approx(before)
    assert report.parent == folder / "analysis/edited" and mean_of("final_logits", main) == before
    assert "weights=edited" in report.read_text() and not list(report.parent.glob("[ld]*_by_run.csv"))
    with pytest.raises(toylab.UserError, match="step=0 cannot apply"):
        toylab.analyze(run, step=0)

    hooked = toylab.load_run(folder)
    next(hooked.model.children()).register_forward_hook(lambda module, inputs, output: output)
    assert toylab.analyze(hooked, study="final_logits").parent == report.parent
    hooked.task = hooked.task_with(window=20)
    with pytest.raises(toylab.UserError, match="test_on"):
        toylab.analyze(hooked)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.blocks[0].attn, "rule", replace(model.blocks[0].attn.rule, window=3)),
        lambda model: setattr(model.blocks[0].attn, "config", replace(model.config, positions="none")),
        lambda model: model.untied.copy_(model.untied.flip(0)),
    ],
    ids=["a rule", "the settings", "a buffer that is not saved"],
)
def test_a_change_that_no_checkpoint_would_hold_is_seen(change):
    run = toylab.load_run("reference/counting/nonthinking")
    assert not has_edited_model(run)
    change(run.model)
    assert has_edited_model(run)


def test_a_model_that_has_only_been_used_is_not_taken_for_an_edited_one(tmp_path):
    (code := tmp_path / "noting.py").write_text(
        "import toylab\n@toylab.register\nclass Noting(toylab.Block):\n"
        "    def forward(self, x, *rest):\n        self.seen = x\n        return super().forward(x, *rest)\n"
    )
    run = toylab.train([*TINY, f"code={code}", "model.block=noting"], out=tmp_path / "run")
    run.generate(run.task.examples("evaluation")[0])
    assert toylab.analyze(run, study="learning", code=code).parent == tmp_path / "run/analysis"


def test_an_edit_to_a_code_file_or_to_its_module_is_measured_again(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code, found = tmp_path / "mine.py", []
    for number in (1, 2, 1):
        code.write_text(CONSTANT.format(f"N = {number}"))
        found.append(mean_of("constant", toylab.analyze(folder, study="constant", code=code)))
    code.write_text(CONSTANT.format("from edited_number import N"))
    for number in (3, 4):
        (tmp_path / "edited_number.py").write_text(f"N = {number}")
        found.append(mean_of("constant", toylab.analyze(folder, study="constant", code=code)))
    assert found == [1, 2, 1, 3, 4]
    written = (folder / "analysis/constant.csv").stat().st_mtime_ns
    toylab.analyze(folder, study="constant", code=code)
    assert (folder / "analysis/constant.csv").stat().st_mtime_ns == written


def test_a_study_that_reads_a_variable_is_measured_again_and_the_others_are_kept(folder):
    numbers, found = [], []
    written = (toylab.analyze(folder, study="learning").parent / "learning.csv").stat().st_mtime_ns

    @toylab.register
    def constant(subject, task, examples):
        return {"n": numbers[-1:] * len(examples)}

    for number in (1, 2):
        numbers.append(number)
        found.append(mean_of("constant", toylab.analyze(folder, study=["constant", "learning"])))
    assert found == [1, 2] and (folder / "analysis/learning.csv").stat().st_mtime_ns == written


def test_a_study_that_lacked_room_is_tried_again(folder, monkeypatch):
    def no_room(*arguments):
        raise NoRoom("The disk is small.")

    with monkeypatch.context() as patch:
        patch.setattr(Behavior, "run", no_room)
        assert "The disk is small" in toylab.analyze(folder, study=["behavior", "learning"]).read_text()
    assert (toylab.analyze(folder, study="behavior").parent / "behavior.csv").exists()


def test_a_second_analysis_is_kept_out_of_the_folder(folder):
    refusals = []

    @toylab.register
    def meanwhile(subject, task, examples):
        refusals.append(refusal_of(analyze, f"run={folder}", "study=learning", "study.blocks=1"))
        return {"n": [1] * len(examples)}

    toylab.analyze(folder, study="meanwhile")
    assert "Another analysis is writing" in refusals[0] and not (folder / "analysis/learning.csv").exists()


def register_process_study(begun):
    """This process waits in its job until a worker has taken another. Each call adds a letter to `begun`."""
    here = os.getpid()

    @toylab.register
    def process(subject, task, examples):
        deadline = time.monotonic() + 90
        while os.getpid() == here and not begun.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        with begun.open("a") as calls:
            calls.write("x")
        return {"is_worker": [os.getpid() != here] * len(examples)}


def test_workers_have_a_notebooks_task_block_and_study_and_give_the_same_tables(tmp_path, monkeypatch, capsys):
    @toylab.register
    class Last(toylab.CustomTask):
        length: int = 5

        def tokens(self):
            return "abcdefgh"

        def sample(self, rng):
            letters = rng.choices("abcdefgh", k=self.length)
            return toylab.Problem(letters, letters[-1], trace=[letters[-1]])

    @toylab.register
    class Doubled(toylab.Block):
        def forward(self, x, positions, hook):
            return 2 * super().forward(x, positions, hook)

    register_process_study(tmp_path / "begun")
    settings = ["task=last", "model.block=doubled", "mode=both", "experiment=smoke", "task.examples=20"]
    run = toylab.train([*settings, "train.steps=2", "train.checkpoints=1", "wandb.mode=disabled"], out=tmp_path / "run")
    torch.ones(1, requires_grad=True).sum().backward()
    monkeypatch.setattr(workers, "HEAD_START", 0)
    request = {"study": "dynamics", "study.over": ["process", "behavior"], "device": "cpu"}
    with cpu_threads(2):
        shared = pd.read_csv(toylab.analyze(run, out=tmp_path / "shared", **request).parent / "dynamics.csv")
    alone = pd.read_csv(toylab.analyze(run, out=tmp_path / "alone", **request).parent / "dynamics.csv")
    assert set(shared.query("study == 'process'")["value"]) == {0, 1}, capsys.readouterr().err
    pd.testing.assert_frame_equal(*(table.query("study == 'behavior'") for table in (shared, alone)))


def test_workers_share_the_checkpoints_of_one_run(folder, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(progress.Bar, "say", lambda _, status: said.append(status))
    begun = tmp_path / "begun"
    register_process_study(begun)
    monkeypatch.setattr(workers, "HEAD_START", 0)
    monkeypatch.setattr("toylab.study.analysis.PARTS_OF_A_JOB", 1)
    with cpu_threads(2):
        out = toylab.analyze(folder, ["study.over=process"], study="dynamics", out=tmp_path / "shared").parent
    rows = pd.read_csv(out / "dynamics.csv")
    assert set(rows["value"]) == {0, 1} and rows["step"].tolist() == toylab.load_run(folder).folder.steps()
    assert "33% of dynamics" in said and "100% of dynamics, about 0:00:00 left for it" in said
    assert len(begun.read_text()) == len(rows) and not (out / "in_progress").exists()


def test_a_long_study_is_never_silent_and_no_time_left_is_made_up(folder, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.02)

    @toylab.register
    def slow(subject, task, examples):
        time.sleep(0.2)
        return {"n": [1] * len(examples)}

    toylab.analyze(folder, ["study.over=slow"], study=["learning", "slow", "dynamics"])
    lines = capsys.readouterr().err.splitlines()
    of_slow = [line for line in lines if line.endswith("slow of run")]
    assert of_slow and all("1/3" in line and "left" not in line for line in of_slow)
    assert any("dynamics of run: checkpoint 2 of 3" in line and "left" in line for line in lines)


OWN_CODE = """
from toylab.study import estimates, identify, intervals

@toylab.register
class Last(toylab.CustomTask):
    '''Repeat the last letter.'''
    def tokens(self):
        return "abcdefgh"
    def sample(self, rng):
        letters = rng.choices("abcdefgh", k=5)
        return toylab.Problem(letters, letters[-1])

@toylab.register
class Lengths(toylab.Study):
    name, measures = "lengths", {"tokens": "tokens in a prompt"}
    def measure(self, context):
        return {"lengths.csv": identify(context.examples("evaluation")).assign(tokens=7)}
    def estimate(self, tables):
        return estimates(tables["lengths.csv"], "tokens", intervals.bootstrap_mean)

toylab.register(toylab.Claim("It is mostly right", measure="behavior/accuracy", above=0.9))
N = 3
"""


def test_a_report_is_drawn_again_without_the_code_of_its_task_studies_and_claims(tmp_path):
    (code := tmp_path / "mine.py").write_text(CONSTANT.format(OWN_CODE))
    with contextlib.contextmanager(forgetting)():
        settings = ["task=last", "mode=nonthinking", "experiment=smoke", "task.examples=40", "train.steps=1"]
        run = toylab.train([f"code={code}", *settings, "wandb.mode=disabled"], out=tmp_path / "run")
        made = toylab.analyze(run, study=["behavior", "constant", "lengths"], code=code).parent
    assert "last" not in known_tasks()
    shared = shutil.copytree(made, tmp_path / "shared", ignore=shutil.ignore_patterns(".*"))
    toylab.analyze(shared)
    shown = (shared / "report.html").read_text()
    assert all(text in shown for text in ("It is mostly right", "tokens in a prompt", "Repeat the last letter"))
    assert shown == (made / "report.html").read_text()
    assert (shared / "claims.csv").read_text() == (made / "claims.csv").read_text()
    assert not list(shared.glob("*.edited-*"))


def test_submitit_jobs_share_the_studies_of_one_report_through_a_folder_in_out(folder, tmp_path):
    out, code = tmp_path / "out", tmp_path / "mine.py"
    code.write_text(CONSTANT.format("import sys\nN = 'out/.sweep-' in sys.argv[-1]"))
    swept = ["-m", "study=constant,learning", "hydra/launcher=submitit_local"]
    finish(start(*swept, f"run={folder}", f"code={code}", f"out={out}", program=["analyze.py"]))
    assert all(f'id="{name}"' in (out / "report.html").read_text() for name in ("constant", "learning"))
    assert mean_of("constant", out / "report.html") == 1 and not list(out.glob(".sweep-*"))


def test_seeds_that_start_from_like_checkpoints_are_one_group(trained, tmp_path):
    def parent(name, **changes):
        folder = RunFolder(shutil.copytree(trained, tmp_path / name))
        folder.update_info(trained_with={})
        folder.write_config(folder.config() | changes)
        return folder

    def groups(*starts, group_by=None):
        runs = [
            Found(str(index), None, "thinking", 2, True, {"seed": seed, "init_from": start and str(start)})
            for index, (seed, start) in enumerate(starts)
        ]
        runs = comparable(runs, group_by or ())
        keys = compared_keys(runs, group_by, [])
        labels = [[run.settings[key] for key in keys] for run in runs]
        return [labels.index(label) for label in labels]

    first, second, other = parent("a", seed=1), parent("b", seed=2), parent("c", seed=3, mode="thinking")
    ends = [folder.checkpoint(2) for folder in (first, second, other)]
    assert groups((1, ends[0]), (2, ends[1])) == groups((1, ends[0]), (1, ends[1])) == [0, 0]
    assert groups((1, ends[0]), (2, ends[1]), group_by=["init_from"]) == [0, 1]
    assert groups((1, ends[0]), (2, second.checkpoint(1)), (3, ends[2]), (4, None)) == [0, 1, 2, 3]
    assert groups((1, "gone/x"), (2, "gone/y")) == [0, 0]
    assert groups(*((seed, f"{name}-seed{seed}/x") for name in "pq" for seed in (1, 2))) == [0, 0, 2, 2]
