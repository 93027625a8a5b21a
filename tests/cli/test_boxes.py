import json
import re

import pandas as pd
import pytest
import transformers
from families import saved
from support import ROOT, TRACKING, analyze, last_checkpoint, read_json, refusal_of, train

from toylab import load_run

BOXES = ["task=boxes", "experiment=smoke", "wandb.mode=disabled", "train.evaluations=1"]
# Enough to learn which box was described with which object.
LEARNS = [*BOXES, "model.lookback_heads=2", "task.curriculum=0.7", "task.operations=1", "train.steps=450"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    train("-m", *LEARNS, "train.checkpoints=1", "mode=thinking,nonthinking", f"out={folder}")
    return folder


def test_a_model_learns_and_gets_every_study(sweep):
    assert read_json(sweep / "nonthinking-seed1234" / "summary.json")["accuracy"] > 0.5
    analyze(f"run={sweep}", "study.layers=[1]", "study.controls=1")
    assert "too few stories with one operation right" in (sweep / "analysis" / "report.html").read_text()
    for study in TRACKING.keys() - {"erase"}:
        assert "nonthinking-seed1234" in set(pd.read_csv(sweep / "analysis" / f"{study}_by_run.csv")["run"]), study
    claims = pd.read_csv(sweep / "analysis" / "claims.csv")
    manual = (ROOT / "docs" / "claims.md").read_text().partition("## Boxes")[2]
    documented = re.findall(r"^\| (.+?) \|.*\| ((?:above|below) [\d.]+) \|$", manual, re.MULTILINE)
    assert list(zip(claims["claim"], claims["rule"], strict=True)) == documented
    assert "Unknown study for this task 'heads'" in refusal_of(analyze, f"run={sweep}", "study=heads")


def test_an_export_gives_the_runs_own_answers(sweep, tmp_path):
    run = sweep / "thinking-seed1234"
    analyze(f"run={run}", f"export={tmp_path / 'model'}")
    analyze(f"hf.name={tmp_path / 'model'}", "task=boxes", "study=behavior", f"out={tmp_path / 'bridge'}")
    analyze(f"run={run}", "study=behavior", f"out={tmp_path / 'own'}")
    own, bridge = (pd.read_csv(tmp_path / name / "behavior.csv").drop(columns="run") for name in ("own", "bridge"))
    pd.testing.assert_frame_equal(own, bridge, atol=1e-3)
    task = load_run(run).task
    tokens, tokenizer = (
        task.examples("evaluation")[0].tokens,
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
    )
    assert tuple(tokenizer("".join(task.spell(tokens)))["input_ids"]) == tokens


def test_a_run_is_a_function_of_its_command(tmp_path):
    for name in "ab":
        train(*BOXES, "train.steps=5", "task.scenarios=[no_op]", f"out={tmp_path / name}")
    train(f"resume={tmp_path / 'b'}")
    assert last_checkpoint(tmp_path / "a") == last_checkpoint(tmp_path / "b")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("task.prompt=two_shot", "for pretrained models"),
        ("corpus=letters", "no setting corpus"),
        ("experiment=paper", "no experiment=paper"),
        ("task.objects=5", "at least 10 objects"),
        ("task.scenarios=[noop]", "no_op"),
    ],
)
def test_bad_settings_are_refused(override, cause, tmp_path):
    arguments = [given for given in BOXES if given.partition("=")[0] != override.partition("=")[0]]
    assert cause in refusal_of(train, *arguments, override, f"out={tmp_path}")


def test_a_pretrained_model_is_scored_on_every_row_of_a_file_and_called_weak(tmp_path):
    rows = [
        f"The pen is in Box 0, the {name} is in Box 1. Box 1 contains the {name}." for name in ("yak", "cup", "map")
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"sentence": row}) + "\n" for row in rows))
    given = [
        f"hf.name={saved(tmp_path / 'tiny')}",
        "task=boxes",
        "task.trials=2",
        f"task.path={tmp_path / 'rows.jsonl'}",
    ]
    analyze(*given, f"out={tmp_path / 'out'}")
    outputs = pd.read_json(tmp_path / "out" / "behavior_outputs.jsonl", lines=True)
    assert sorted(outputs["gold"]) == [" the cup.", " the map.", " the yak."]
    assert "too few worlds" in (tmp_path / "out" / "report.html").read_text()
    assert "plain text" in refusal_of(analyze, *given, "mode=bullet", f"out={tmp_path / 'other'}")
