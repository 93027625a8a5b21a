import json
import os
import signal
import threading
import time

import joblib
import pytest
import wandb
from support import BRIEF, finish, last_checkpoint, metric_rows, read_json, start, train
from wandb.proto import wandb_internal_pb2

from toylab.jobs.sweep import Sweep
from toylab.runs import RunFolder, find_runs

TINY = [*BRIEF, "train.steps=10"]
BOTH_MODES = ["-m", *TINY, "mode=thinking,nonthinking", "seed=1"]
HALF_THE_CORES = max(1, joblib.cpu_count() // 2)


def wandb_file(run):
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    return path


def wandb_records(run):
    """The records of an offline run, which is a LevelDB log."""
    data, offset, pending = wandb_file(run).read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (room := 32768 - offset % 32768) < 7:
            offset += room
            continue
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending, offset = pending + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(pending)
            pending = b""


def wandb_history(run):
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(run)
        if record.HasField("history")
    ]


@pytest.fixture
def under_an_agent(monkeypatch):
    """wandb reads the environment once, and keeps it until it is torn down."""
    wandb.teardown()
    monkeypatch.setenv("WANDB_RUN_ID", "agents")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    yield
    wandb.teardown()


def test_three_jobs_with_one_failing_are_three_wandb_runs_with_one_failed(tmp_path, capsys, under_an_agent):
    with pytest.raises(SystemExit, match="Not every job"):
        train("-m", *TINY, "wandb.mode=offline", "optim.lr=0.01,1e30,0.02", f"out={tmp_path}")
    assert "not finite" in capsys.readouterr().err
    runs = {folder.config()["optim"]["lr"]: folder.path for folder in find_runs(tmp_path)}
    assert runs[0.01].name == "thinking-seed1234-lr_0.01"
    opened = {}
    for rate, run in runs.items():
        records = list(wandb_records(run))
        opened[rate] = next(record.run for record in records if record.HasField("run"))
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [int(rate > 1)]
        config = {item.key: json.loads(item.value_json) for item in opened[rate].config.update}
        assert config.items() >= RunFolder(run).config().items()
    assert len({run.run_id for run in opened.values()} - {"agents"}) == 3
    assert len({run.run_group for run in opened.values()} - {""}) == 1


def test_the_wandb_run_mirrors_the_metrics_even_after_resuming(tmp_path, monkeypatch, under_an_agent):
    arguments = [*TINY, "wandb.mode=offline", "train.log_every=2", "train.track=[heads,geometry]", f"out={tmp_path}"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("toylab.jobs.training.Job.should_stop", lambda job: len(job.folder.metrics()) > 2)
        train(*arguments)
    train(f"resume={tmp_path}")
    mirrored, rows = wandb_history(tmp_path), metric_rows(tmp_path)
    assert [row["step"] for row in mirrored] == [0, 2, 4, 6, 8, 10]
    assert all(mirror.items() >= row.items() for mirror, row in zip(mirrored, rows, strict=True))
    assert "teacher_forced/heads/score/T_h/L2H1" in mirrored[-1]
    assert {record.run.run_id for record in wandb_records(tmp_path) if record.HasField("run")} == {"agents"}
    (media,) = tmp_path.glob("wandb/offline-run-*/files/media")
    assert len(read_json(next(media.glob("table/samples*.json")))["data"]) == 10
    assert len(list(media.glob("images/head_maps/?_h*.png"))) == 3


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.sdk.wandb_run.Run.log"])
def test_a_wandb_failure_costs_nothing(broken, tmp_path, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise RuntimeError("no luck")

    monkeypatch.setattr(broken, fail)
    train(*TINY, "wandb.mode=offline", f"out={tmp_path}")
    assert read_json(tmp_path / "run.json")["status"] == "finished"
    assert capsys.readouterr().err.count("wandb failed (no luck)") == 1


def test_disabled_wandb_and_transformers_are_never_imported(tmp_path):
    process = start(*TINY, f"out={tmp_path}", program=["-X", "importtime", "train.py"])
    imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
    assert process.returncode == 0 and "torch" in imported
    assert not imported & {"wandb", "transformers"}


@pytest.fixture(scope="module")
def one_by_one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("basic")
    train(*BOTH_MODES, f"train.threads={HALF_THE_CORES}", f"out={folder}")
    return folder


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_parallel_launchers_give_the_basic_launchers_runs_without_oversubscribing(launcher, tmp_path, one_by_one):
    unlimited = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    finish(start(*BOTH_MODES, f"hydra/launcher={launcher}", f"out={tmp_path / 'parallel'}", env=unlimited))
    runs = find_runs(tmp_path / "parallel")
    assert [run.path.name for run in runs] == ["nonthinking-seed1", "thinking-seed1"]
    assert [run.info()["threads"] for run in runs] == [HALF_THE_CORES] * 2
    for run in runs:
        assert last_checkpoint(run.path) == last_checkpoint(one_by_one / run.path.name)


def test_jobs_take_turns_on_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    sweep, inside, seen = Sweep("name", tmp_path, (), jobs=4), [], []

    def job():
        with sweep.share_of_cores(at_once=8) as (_, threads):
            inside.append(threads)
            seen.append(sum(inside))
            time.sleep(0.2)
            inside.pop()

    workers = [threading.Thread(target=job) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(seen) == 4 and max(seen) <= 2


def test_sigterm_to_a_parallel_sweep_saves_its_jobs_and_starts_no_more(tmp_path):
    process = start(
        "-m",
        *BRIEF,
        "train.steps=100000",
        "seed=1,2,3",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        f"out={tmp_path}",
    )
    while not list(tmp_path.glob("*/checkpoints/step_*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=120)
    assert process.returncode == 143
    assert {run.info()["status"] for run in find_runs(tmp_path)} == {"stopped"}
    assert not (tmp_path / "thinking-seed3").exists()


def test_two_launches_without_out_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    for _ in range(2):
        train(*BRIEF, "train.steps=1")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(find_runs(tmp_path)) == 2
