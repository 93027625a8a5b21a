"""The gate, the schedules and the ends of a run, through the command and `toylab.train`."""

import functools
import os
import shlex
import shutil
import sys

import pandas as pd
import pytest
import yaml
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from support import BRIEF, ROOT, finish, last_checkpoint, letters, metric_rows, read_json, refusal_of, start, train

import toylab
from scripts import judge_runs
from toylab.runs import RunFolder, find_runs

refusal = functools.partial(refusal_of, train)
TINY = [*BRIEF, "train.lm_steps=0", "task.selection_blocks=2", "task.evaluation_blocks=5"]
EASY = [*TINY, "task.window=7", "task.max_count=3", "task.set_size=1", "task.pool_size=2", "mode=nonthinking"]
GATED = [*EASY, "task.curriculum=mastery", "optim.schedule=wsd", "optim.decay_steps=20", "train.steps=2000"]
GATED += ["train.checkpoints=50"]


def interrupted(monkeypatch, rows, *arguments):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("toylab.jobs.training.Job.should_stop", lambda job: len(job.folder.metrics()) >= rows)
        train(*arguments)


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    run = tmp_path_factory.mktemp("gated")
    train(*GATED, f"out={run}")
    return run


def test_a_gated_run_ends_a_decay_after_it_masters_the_full_window(gated):
    summary, rows = read_json(gated / "summary.json"), metric_rows(gated)
    assert [level["level"] for level in summary["mastered"]] == [4, 6, 7]
    assert summary["steps"] == summary["mastered"][-1]["step"] + 20 == RunFolder(gated).steps()[-1] < 2000
    assert [row["window"] for row in rows[1:]] == sorted(row["window"] for row in rows[1:])
    assert [row["lr"] for row in rows[-3:]] == pytest.approx([0.007, 0.007 * 11 / 20, 0.007 / 20])
    assert rows[0]["validation/accuracy"] < 0.4 and min(summary["accuracy"], summary["validation/accuracy"]) > 0.7
    assert "because it had learnt the task" in refusal(f"resume={gated}", "train.steps=3000")


def test_the_time_left_follows_the_levels_and_not_the_cap(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr("toylab.jobs.progress.Bar.expect", lambda bar, *forecast: told.append(forecast))
    train(*GATED, "train.checkpoints=1", f"out={tmp_path}")
    summary, by_step = read_json(tmp_path / "summary.json"), told[1:]
    first_level, mastered, last = summary["mastered"][0]["step"], summary["mastered_at"], summary["steps"]
    assert set(by_step[:first_level]) == {(2000, None)}
    assert all(last / 2 < end < 2 * last and words == "about " for end, words in by_step[first_level:mastered])
    assert set(by_step[mastered:]) == {(last, "")}


def test_a_gated_run_resumes_bit_for_bit_within_a_level_and_within_its_decay(gated, tmp_path, monkeypatch):
    for rows in (8, len(metric_rows(gated)) - 1):
        interrupted(monkeypatch, rows, *GATED, f"out={tmp_path}")
    train(f"resume={tmp_path}")
    assert last_checkpoint(tmp_path) == last_checkpoint(gated) and metric_rows(tmp_path) == metric_rows(gated)


def test_two_processes_with_accumulation_have_the_loss_and_the_gate_of_one(gated, tmp_path):
    """From a half-trained model, so that the processes' rows differ in what they get right."""
    start_at = RunFolder(gated).checkpoint(RunFolder(gated).steps()[1])
    arguments = [*GATED, f"init_from={start_at}", "train.steps=21", "train.log_every=1", "train.mastery=0.05"]
    arguments += ["train.batch_size=7", "train.batch_tokens=160", "optim.lr=1e-4", "optim.muon_lr=1e-4"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    process = start(*arguments, "train.accumulation=2", f"out={tmp_path / 'two'}", program=torchrun, env=loopback)
    train(*arguments, f"out={tmp_path / 'one'}")
    finish(process)
    assert RunFolder(tmp_path / "two").info()["processes"] == 2
    one, two = (metric_rows(tmp_path / name)[1:] for name in ("one", "two"))
    for key in ("loss", "grad_norm", "mastery", "window"):
        assert [row[key] for row in two] == pytest.approx([row[key] for row in one], rel=1e-3)
    assert len({row["window"] for row in two}) > 1 and 0 < two[0]["mastery"] < 1 / 20


def test_a_run_that_falls_short_says_so_and_its_advice_can_be_pasted(gated, tmp_path, capsys):
    run = tmp_path / "l'été [2], 试=验"
    train(*GATED, "train.steps=30", f"out={run}")
    warning, _, advice = capsys.readouterr().err.partition("Give it longer with ")
    assert "never mastered the full task: it ended at window 4" in warning
    train(*shlex.split(advice))
    assert read_json(run / "summary.json")["steps"] == 60
    train(f"resume={run}", "train.steps=2000")
    assert last_checkpoint(run) == last_checkpoint(gated)


def test_a_cap_that_cuts_the_decay_short_is_reported(gated, tmp_path, capsys):
    mastered_at = read_json(gated / "summary.json")["mastered_at"]
    train(f"resume={gated}")
    assert "Warning" not in capsys.readouterr().err

    train(*GATED, f"train.steps={mastered_at}", f"out={tmp_path}")
    assert "decayed over 0 steps, not 20. Give it longer" in capsys.readouterr().err

    train(f"resume={tmp_path}", f"train.steps={mastered_at + 4}")
    assert "decayed over 4 steps, not 20. It cannot be lengthened" in capsys.readouterr().err
    assert "would differ" in refusal(f"resume={tmp_path}", "train.steps=2000")


def test_a_run_that_falls_short_under_a_cosine_is_not_told_to_resume(tmp_path, capsys):
    train(*EASY, "task.curriculum=mastery", "train.steps=20", f"out={tmp_path}")
    warning = capsys.readouterr().err
    assert "never mastered" in warning and "start again" in warning and "resume=" not in warning


def test_a_folder_alone_points_to_resume(gated):
    assert f"with just resume={gated}" in refusal(f"out={gated}")


def test_the_judges_table_follows_a_lengthened_run(tmp_path):
    run, table = tmp_path / "run", tmp_path / "table.csv"
    train(*EASY, "optim.schedule=constant", "train.steps=1", f"out={run}")
    judge_runs.main(run, table)
    train(f"resume={run}", "train.steps=100")
    judge_runs.main(run, table)
    (row,) = pd.read_csv(table).to_dict("records")
    assert row["steps"] == 100
    assert row["accuracy"] == pytest.approx(read_json(run / "summary.json")["accuracy"], abs=1e-4)


def test_a_run_is_lengthened_only_if_its_schedule_so_far_stays(tmp_path, monkeypatch):
    wsd = [*EASY, "optim.schedule=wsd", "optim.decay_steps=5", "train.log_every=1"]
    train(*wsd, "train.steps=24", f"out={tmp_path / 'whole'}")
    assert "differ from step 21 on" in refusal(f"resume={tmp_path / 'whole'}", "train.steps=40")
    interrupted(monkeypatch, 12, *wsd, "train.steps=20", f"out={tmp_path / 'parts'}")
    assert "Lengthen it with resume" in refusal(*wsd, "train.steps=24", f"out={tmp_path / 'parts'}")
    train(f"resume={tmp_path / 'parts'}", "train.steps=24")
    assert last_checkpoint(tmp_path / "parts") == last_checkpoint(tmp_path / "whole")
    assert toylab.load_run(tmp_path / "parts").config.train.steps == 24


def test_stop_at_ends_a_run_at_the_first_evaluation_that_reaches_it(tmp_path, capsys):
    tests = "train.tests={long:{window:20}}"
    train(*EASY, "train.steps=1000", "train.evaluations=40", "train.stop_at=0.9", tests, f"out={tmp_path}")
    *before, last = [row for row in metric_rows(tmp_path) if "validation/accuracy" in row]
    assert max(row["validation/accuracy"] for row in before) < 0.9 <= last["validation/accuracy"]
    assert last["step"] == RunFolder(tmp_path).steps()[-1] < 1000 and last["evaluated"] == 15
    assert last["long/loss"] > last["validation/loss"]
    assert read_json(tmp_path / "summary.json")["stopped_at"] == last["step"]
    assert "It ended on reaching train.stop_at=0.9." in capsys.readouterr().out


def test_one_model_learns_both_modes(tmp_path):
    run = toylab.train([*GATED, "mode=both", "optim.decay_steps=150"], out=tmp_path)
    summary = run.folder.summary()
    scores = [summary[key] for key in ("thinking/accuracy", "thinking/exact_trace", "nonthinking/accuracy")]
    assert min(scores) > 0.7  # Chance is a third.
    assert "no token that asks for one mode" in refusal("task=boxes", "experiment=smoke", "mode=both", "out=unused")


def test_python_trains_the_commands_run_and_leaves_hydra_as_it_was(gated, tmp_path):
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        outer = GlobalHydra.instance().hydra
        run = toylab.train(GATED, out=tmp_path / "run")
        assert GlobalHydra.instance().hydra is outer
    assert last_checkpoint(tmp_path / "run") == last_checkpoint(gated) and run.step == RunFolder(gated).steps()[-1]
    with pytest.raises(toylab.UserError, match=r"Did you mean train\.steps"):
        toylab.train(["train.step=1"], out=tmp_path / "other")
    assert not GlobalHydra.instance().is_initialized()


def test_a_command_without_an_experiment_goes_on_under_the_runs_own(tmp_path, monkeypatch):
    arguments = [*(argument for argument in TINY if argument != "experiment=smoke"), "train.steps=12"]
    interrupted(monkeypatch, 1, "experiment=smoke", *arguments, f"out={tmp_path}")
    train(*arguments, f"out={tmp_path}")
    assert (RunFolder(tmp_path).config()["experiment"], RunFolder(tmp_path).steps()[-1]) == ("smoke", 12)


@pytest.mark.parametrize("name", ["task.json", "run.json", "config.yaml", "metrics.jsonl"])
def test_a_users_own_file_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    refusal(*TINY, f"out={tmp_path}")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


def test_lost_metrics_are_named_and_a_lost_summary_is_made_again(gated, tmp_path, capsys):
    run = shutil.copytree(gated, tmp_path / "run")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:4]) + lines[4][:20])
    (run / "summary.json").unlink()
    train(f"resume={run}")
    before, after = read_json(gated / "summary.json"), read_json(run / "summary.json")
    assert f"lost the rows of steps 40 to {before['steps']}" in capsys.readouterr().err
    assert after | {"seconds_per_step": 0} == before | {"seconds_per_step": 0}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  window: 7", "  window: 70", "were made with 7"),
        ("window: 7", "window: '7'", "task.window='7'"),
        ("  window", "\twindow", "line 7"),
    ],
)
def test_an_edited_configuration_is_refused(old, new, message, gated, tmp_path):
    file = shutil.copytree(gated, tmp_path / "run") / "config.yaml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(toylab.UserError, match=message):
        toylab.load_run(file.parent)


def test_paths_may_have_any_characters_and_m_may_stand_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "données, [v=2] (1).txt").write_text(letters())
    corpus = ["corpus=shakespeare", "corpus.path=données, [v=2] (1).txt"]
    train(*TINY, "train.steps=1", "-m", *corpus, "seed=1,2", "train.track=heads", "out=~/实验,a")
    assert [run.path.name for run in find_runs(tmp_path / "home/实验,a")] == ["thinking-seed1", "thinking-seed2"]
    assert not (tmp_path / "~").exists()


def test_optuna_searches_a_range_by_the_validation_loss(tmp_path):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"]
    train("-m", *EASY, "train.steps=5", *search, "optim.lr=tag(log,interval(0.0001,0.1))", f"out={tmp_path}")
    losses = {run.config()["optim"]["lr"]: run.summary()["validation/loss"] for run in find_runs(tmp_path)}
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(losses) == 3 and best["best_value"] == min(losses.values())
    assert losses[best["best_params"]["optim.lr"]] == best["best_value"]


def test_a_released_run_is_lengthened_nowhere_that_its_cosine_would_change(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored_runs/format_1/counting", tmp_path / "run")
    assert "optim.schedule=cosine" in refusal(f"resume={run}", "train.steps=5000")
