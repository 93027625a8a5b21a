"""Runs that earlier releases wrote must keep opening. Never change `stored_runs`: add a migration."""

import shutil

import pandas as pd
import pytest
import yaml
from support import ROOT, analyze, metric_rows, read_json, refusal_of, train

from toylab import load_run
from toylab.runs import RunFolder

LOG_PROBABILITY = {"format_1/counting": -348.770, "format_1/boxes": -181.269}
"""Of all the gold outputs of the evaluation split, as the release that wrote the run worked it out."""


@pytest.fixture(params=LOG_PROBABILITY)
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests/stored_runs" / request.param, tmp_path / "run"), LOG_PROBABILITY[request.param]


def test_a_stored_run_opens_is_analysed_and_resumes(stored):
    folder, log_probability = stored
    run, rows = load_run(folder), metric_rows(folder)
    examples = run.task.examples("evaluation")
    scores = run.subject.score_each([e.prompt() for e in examples], [[e.output] for e in examples], [[]])
    assert scores.sum().item() == pytest.approx(log_probability, abs=0.01)

    analyze(f"run={folder}", "study=behavior")
    assert len(pd.read_csv(folder / "analysis/behavior.csv")) == len(examples)

    began = read_json(folder / "run.json")
    train(f"resume={folder}")
    info = read_json(folder / "run.json")
    assert info == began | {"status": "finished", "resumed_with": info["resumed_with"]}
    assert info["resumed_with"]["device"] == "cpu"
    assert metric_rows(folder)[:-1] == rows and metric_rows(folder)[-1]["step"] == 24


def test_a_stored_id_cannot_lead_out_of_the_folder(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored_runs/format_1/boxes", tmp_path / "run")
    for path in (folder / "wandb/offline-run-0-a", tmp_path / "other"):
        path.mkdir(parents=True)
    RunFolder(folder).update_info(id="a/../../../other")
    train(f"resume={folder}", "wandb.mode=offline")
    assert (tmp_path / "other").exists()


def test_opening_an_earlier_checkpoint_than_the_last_is_not_silent(stored):
    folder, _ = stored
    last = RunFolder(folder).steps()[-1]
    RunFolder(folder).checkpoint(last + 1).write_bytes(b"cut short")
    with pytest.warns(UserWarning, match=f"Using step {last}"):
        load_run(folder)


@pytest.mark.parametrize(
    "line", ["code: mark.py", "_target_: mark.run", "seed: ${oc.env:HOME}", "seed: !!python/module:mark ''"]
)
def test_nothing_in_a_run_folder_is_executed(line, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/stored_runs/format_1/boxes", tmp_path / "run")
    (folder / "mark.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    del config["seed"]
    (folder / "config.yaml").write_text(f"{yaml.safe_dump(config)}{line}\n")
    for message in (refusal_of(analyze, f"run={folder}"), refusal_of(train, f"resume={folder}")):
        assert "${oc.env:HOME}" in message or "no setting" in message or "damaged" in message
    assert not (folder / "ran").exists()
