import errno
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import yaml
from support import BRIEF, last_checkpoint, letters, metric_rows, read_json, refusal_of, start, train

from benchmarks.harness import preset as composed
from toylab import load_run, user_code
from toylab.cli.messages import explain
from toylab.config import RunConfig
from toylab.jobs.choices import CONF
from toylab.runs import RunFolder, TensorFile
from toylab.tasks.corpus import CorpusSettings

LONGER = [*BRIEF, "train.steps=80", "train.checkpoints=8", "train.log_every=3"]


refusal = functools.partial(refusal_of, train)


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.005)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    train(*LONGER, f"out={run}")
    return run


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "text.txt").write_text(letters())
    return ["corpus=shakespeare", f"corpus.path={tmp_path / 'text.txt'}"]


def test_the_paper_preset_is_table_10():
    config = composed("experiment=paper")
    assert config == RunConfig(corpus=CorpusSettings())
    assert (config.seed, config.corpus.name) == (1234, "shakespeare")
    task, train, optim = config.task, config.train, config.optim
    assert (task.window, task.set_size, task.counts, task.pool_size, task.seed) == (256, 3, range(1, 11), 100, 21_234)
    assert (task.selection_blocks, task.evaluation_blocks, task.permute, task.curriculum) == (20, 10, True, 0)
    assert (train.steps, train.lm_steps, train.batch_size, train.accumulation) == (10_000, 1_500, 128, 1)
    assert train.loss_weights == {"count": 8, "marker": 8, "structure": 16}
    assert (config.model.heads, config.model.rope_base, config.model.max_positions) == (8, 10_000, 384)
    assert (optim.lr, optim.warmup_steps, optim.beta1, optim.beta2, optim.eps) == (3e-4, 500, 0.9, 0.999, 1e-8)
    assert (optim.weight_decay, optim.clip, optim.muon_lr, config.model.qk_norm) == (0.01, 1, None, False)


@pytest.mark.parametrize("preset", ["fast", "standard", "long", "quick", "laptop"])
def test_a_preset_treats_both_modes_alike(preset):
    thinking, nonthinking = (composed(f"experiment={preset}", f"mode={mode}") for mode in ("thinking", "nonthinking"))
    for group in ("corpus", "task", "model", "optim", "train"):
        assert getattr(thinking, group) == getattr(nonthinking, group)


def test_the_laptop_presets_lookback_heads_follow_the_model():
    assert composed("experiment=laptop").model.lookback_heads == 3
    assert composed("experiment=laptop", "model.heads=2").model.lookback_heads == 2
    assert composed("experiment=laptop", "model=quick").model == composed("experiment=quick").model


def test_an_override_beats_any_preset():
    assert (composed().experiment, composed().corpus.name) == ("fast", "letters")
    assert composed() == composed("experiment=fast") and composed("task=boxes").experiment == "standard"
    assert composed("experiment=smoke", "model=paper", "optim=paper").model == RunConfig().model
    assert composed("optim=paper").optim == RunConfig().optim
    config = composed("experiment=paper", "corpus=letters", "task.window=40", "train.steps=7", "model.width=64")
    assert (config.corpus.name, config.task.window, config.train.steps, config.model.width) == ("letters", 40, 7, 64)


def test_a_tiny_model_learns_and_its_folder_is_whole(tmp_path):
    easy = ["task.window=6", "task.max_count=3", "task.set_size=1", "task.pool_size=2", "task.evaluation_blocks=30"]
    train("experiment=smoke", "wandb.mode=disabled", "train.steps=200", "train.checkpoints=2", *easy, f"out={tmp_path}")
    summary, rows = read_json(tmp_path / "summary.json"), metric_rows(tmp_path)
    assert rows[0]["accuracy"] < 0.4 and summary["accuracy"] > 0.9 and summary["exact_trace"] > 0.9
    assert summary["parameters"] == sum(p.numel() for p in load_run(tmp_path).model.parameters())
    assert 0 < summary["seconds_per_step"] < summary["step_seconds"]
    assert 0 < summary["evaluation_seconds"] < summary["train_seconds"] - summary["step_seconds"]
    assert rows[-1]["evaluated"] == 90
    assert set(rows[-1]) >= {
        *("loss", "loss/count", "loss/marker", "loss/structure", "lr", "grad_norm", "accuracy_by_count/3"),
        *("teacher_forced/validation_loss", "teacher_forced/heads/top_score/T_h"),
        "teacher_forced/geometry/by_layer/final_count/2/ncc/probe",
    }
    assert sorted(path.stem for path in (tmp_path / "checkpoints").iterdir()) == [
        "optimizer_000200",
        *(f"step_{step:06}" for step in (0, 100, 200)),
    ]
    assert read_json(tmp_path / "run.json").items() >= {"format_version": 1, "status": "finished", "threads": 1}.items()
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["steps"] == 200


def test_evaluating_more_often_changes_no_weight(reference, tmp_path):
    train(*LONGER, "train.evaluations=4", "train.track=[heads]", "train.log_every=7", f"out={tmp_path}")
    assert last_checkpoint(tmp_path) == last_checkpoint(reference)


def test_the_modes_start_from_the_same_weights(reference, tmp_path):
    train(*BRIEF, "mode=nonthinking", "train.steps=1", f"out={tmp_path}")
    assert RunFolder(tmp_path).checkpoint(0).read_bytes() == RunFolder(reference).checkpoint(0).read_bytes()
    assert "loss/count" in metric_rows(tmp_path)[-1] and "loss/marker" not in metric_rows(tmp_path)[-1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signalled_run_resumes_bit_for_bit(reference, tmp_path, number):
    process = start(*LONGER, f"out={tmp_path}")
    wait_for(RunFolder(tmp_path).checkpoint(20), process)
    time.sleep(0.05)
    process.send_signal(signal.SIGSTOP)
    assert "Another process is training" in refusal(f"resume={tmp_path}")
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    output, errors = process.communicate()
    if number != signal.SIGKILL:
        assert (process.returncode, read_json(tmp_path / "run.json")["status"]) == (128 + number, "stopped"), errors
        assert f"saved at step {RunFolder(tmp_path).steps()[-1]}" in output
    assert not (tmp_path / "summary.json").exists()
    train(f"resume={tmp_path}") if number == signal.SIGKILL else train(*LONGER, f"out={tmp_path}")
    assert last_checkpoint(tmp_path) == last_checkpoint(reference)
    assert metric_rows(tmp_path) == metric_rows(reference)


def test_a_full_disk_at_any_write_loses_nothing(tmp_path, corpus, monkeypatch):
    """Every file is committed by a rename, so failing each in turn also covers a kill between any two."""
    arguments = [*BRIEF, *corpus, "train.steps=4", "train.checkpoints=2", "train.log_every=1"]
    real, remaining = os.replace, [float("inf")]

    def replace(source, target):
        remaining[0] -= 1
        if remaining[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    remaining[0] = 1_000
    train(*arguments, f"out={tmp_path / 'whole'}")
    writes = 1_000 - remaining[0]
    assert writes > 10
    for allowed in range(writes):
        run, remaining[0] = tmp_path / str(allowed), allowed
        assert "disk is full" in refusal(*arguments, f"out={run}")
        if (run / "metrics.jsonl").exists():
            with (run / "metrics.jsonl").open("a") as file:
                file.write('{"step": 9, "lo')
        remaining[0] = 1_000
        train(*arguments, f"out={run}")
        assert last_checkpoint(run) == last_checkpoint(tmp_path / "whole")
        assert RunFolder(run).metrics()[-1]["step"] == 4
        assert [row["step"] for row in RunFolder(run).metrics()] == [0, 1, 2, 3, 4]
        assert read_json(run / "run.json")["status"] == "finished"


def test_a_checkpoint_is_as_readable_as_other_files_and_a_failed_one_leaves_nothing(tmp_path):
    resource = pytest.importorskip("resource")
    file, plain = TensorFile({"weights": torch.ones(100_000)}, {}), tmp_path / "plain"
    file.write(tmp_path / "first")
    plain.touch()
    assert (tmp_path / "first").stat().st_mode == plain.stat().st_mode
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(OSError) as raised:
            file.write(tmp_path / "second")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "disk is full" in explain(raised.value)
    assert {path.name for path in tmp_path.iterdir()} == {"first", "plain"}


def test_too_little_space_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "disk is too full" in refusal(*BRIEF, f"out={tmp_path}")
    assert not RunFolder(tmp_path).exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_500_000))
    assert "first to fail was thinking-seed1" in refusal("-m", *BRIEF, "seed=1,2,3", f"out={tmp_path}")
    train(*BRIEF, f"out={tmp_path / 'alone'}")


def test_somebody_elses_files_are_not_overwritten_and_a_numeric_name_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024_01").mkdir()
    (tmp_path / "2024_01/summary.json").write_text("mine")
    assert "2024_01 has checkpoints or metrics" in refusal(*BRIEF, "out=2024_01")
    assert (tmp_path / "2024_01/summary.json").read_text() == "mine"


def test_a_last_step_that_diverges_is_no_success(tmp_path):
    assert "not finite" in refusal(*BRIEF, "optim.lr=1e30", "train.steps=1", f"out={tmp_path}")
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_finished_run_is_left_alone_and_another_configuration_is_refused(reference):
    def contents():
        return {path: path.read_bytes() for path in reference.rglob("*.*") if path.name != ".lock"}

    before = contents()
    train(f"resume={reference}", "experiment=smoke", "mode=thinking", "corpus=letters")
    assert "seed=1234 and not 5" in refusal(*LONGER, "seed=5", f"out={reference}")
    for override in ("train.steps=200", "mode=nonthinking", "model=paper", "experiment=quick", "corpus=shakespeare"):
        assert "holds another run" in refusal(f"resume={reference}", override)
    assert contents() == before


def test_init_from_starts_at_the_checkpoint_and_refuses_another_model(reference, tmp_path):
    checkpoint = RunFolder(reference).checkpoint(80)
    train(*BRIEF, "train.steps=1", f"init_from={checkpoint}", f"out={tmp_path / 'a'}")
    assert RunFolder(tmp_path / "a").checkpoint(0).read_bytes() == checkpoint.read_bytes()
    assert "its heads" in refusal(*BRIEF, "model.heads=2", f"init_from={checkpoint}", f"out={tmp_path / 'b'}")
    assert "its shape" in refusal(*BRIEF, "model.layers=3", f"init_from={checkpoint}", f"out={tmp_path / 'b'}")


def test_a_loss_that_is_not_finite_keeps_only_good_checkpoints(tmp_path):
    assert "not finite" in refusal(*BRIEF, "optim.lr=1e30", "train.checkpoints=60", f"out={tmp_path}")
    folder = RunFolder(tmp_path)
    assert folder.info()["status"] == "failed" and 0 in folder.steps()
    assert all(TensorFile.read(folder.checkpoint(step)) for step in folder.steps())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mode=thinkng", "Did you mean thinking?"),
        ("experiment=rapid", "paper, quick, smoke, standard"),
        ("task=countin", "Did you mean counting?"),
        ("train.step=5", "no setting train.step. Did you mean train.steps?"),
        ("+train.step=5", "no setting train.step"),
        ("train.steps=0", "train.steps=0 is not valid"),
        ("task.trace=short", "'paper', 'numbered'"),
        ("train.track=[head]", "Did you mean heads?"),
        ("model.heads=5", "does not divide"),
        ("task.max_count=30", "cannot be reached"),
        ("task.max_count=24 task.pool_size=1", "cannot be reached"),
        ("task.pool_size=99999", "Lower task.pool_size"),
        ("model.max_positions=20", "Raise model.max_positions"),
        ("corpus.path=text.txt", "Add corpus=shakespeare"),
        ("corpus=shakespeare corpus.path=absent.txt", "No such file"),
        ("corpus=shakespeare corpus.path=short.txt", "too short"),
        ("corpus=shakespeare corpus.path=utf16.txt", "Save it as UTF-8"),
        ("mode=nonthinking task.trace=filler", "cannot apply"),
        ("init_from=absent.safetensors", "no checkpoint"),
        ("train.device=cuda:99", "no device"),
        ("resume=run", "no run in"),
        ("seed=1,2", "Add -m"),
        ("mode=Thinking", "Did you mean thinking?"),
        ("corpus=shakespeare corpus.path=unmarked.txt", "Save it as UTF-8"),
        ("corpus=shakespeare corpus.path=dna.txt", "task.set_size"),
        ("corpus=shakespeare corpus.path=dna.fasta", "task.set_size"),
        ("task.held_out_counts=3", "Write 'task.held_out_counts=[3]'"),
        ("task=hops", "code=FILE.py"),
        ("train.eval_blocks=1e9", "100000"),
        ("out=.", "has a config.yaml that toylab did not write"),
        ("out=", "out= is empty"),
        ("out=short.txt", "is a file"),
        ("train.mastery=0.8", "without task.curriculum=mastery"),
        ("optim.decay_steps=5", "without optim.schedule=wsd"),
        ("task.held_out_counts=[9]", "not a count of the task"),
        ("objective=accuracy", "Did you mean train/accuracy?"),
        ("train.tests={many:{max_count:7}}", "task.count_tokens=7"),
        ("train.tests={train:{window:30}}", "cannot be called"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("To be, or not to be")
    (tmp_path / "utf16.txt").write_text(letters(), encoding="utf-16")
    (tmp_path / "unmarked.txt").write_text(letters(), encoding="utf-16-le")
    (tmp_path / "dna.txt").write_text("GATTACA" * 1000)
    (tmp_path / "dna.fasta").write_text(">chr1 Homo\n" + "GATTACA" * 1000)
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert message in refusal(*BRIEF, "out=run", *arguments.split())
    assert not (tmp_path / "run").exists()


def test_crlf_and_a_byte_order_mark_give_the_same_run(tmp_path, corpus):
    (tmp_path / "windows.txt").write_text(letters(), encoding="utf-8-sig", newline="\r\n")
    train(*BRIEF, *corpus, "train.steps=3", f"out={tmp_path / 'clean'}")
    train(*BRIEF, *corpus, f"corpus.path={tmp_path / 'windows.txt'}", "train.steps=3", f"out={tmp_path / 'saved'}")
    assert last_checkpoint(tmp_path / "saved") == last_checkpoint(tmp_path / "clean")
    assert len({RunFolder(tmp_path / name).info()["corpus_sha256"] for name in ("clean", "saved")}) == 1
    (tmp_path / "text.txt").write_text(letters()[::-1])
    assert "not the text" in refusal(f"resume={tmp_path / 'clean'}")


def test_a_lost_last_row_is_named_and_a_damaged_summary_is_made_again(reference, tmp_path, capsys):
    run = shutil.copytree(reference, tmp_path / "run")
    train(f"resume={run}")
    assert "lost" not in capsys.readouterr().err
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    (run / "summary.json").write_text('{"param')
    train(f"resume={run}")
    assert "lost the rows of steps 80." in capsys.readouterr().err  # No multiple of train.log_every.
    assert read_json(run / "summary.json")["accuracy"] == read_json(reference / "summary.json")["accuracy"]


def test_a_finished_run_without_its_code_file_says_so(tmp_path, capsys, forget_registered):
    code, run = tmp_path / "mine.py", tmp_path / "run"
    code.write_text("SCALE = 1")
    train(*BRIEF, "train.steps=1", f"code={code}", f"out={run}")
    for arguments in ([f"code={code}"], []):
        user_code.forget()
        train(f"resume={run}", *arguments)
        assert ("other code" in capsys.readouterr().err) == (not arguments)


def test_help_does_not_load_torch():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "train.py", "--help"], cwd=CONF.parent, capture_output=True, text=True
    )
    assert "task: boxes, counting" in shown.stdout
    assert not [name for name in ("torch", "joblib", "pandas", "matplotlib") if f" {name}\n" in shown.stderr]
