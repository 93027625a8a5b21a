import functools
import json

import pandas as pd
import pytest
import transformers
from families import saved
from proofs import measured_on
from support import TRACKING, analyze, last_checkpoint, refusal_of, train

from toylab import evaluate, load_run
from toylab.errors import NotMeasurable
from toylab.study.outcomes import next_needles
from toylab.study.study import StudySettings

BOXES = ["task=boxes", "experiment=smoke", "wandb.mode=disabled", "train.evaluations=1"]
FEW = {"worlds": 60, "examples": 40, "trials": 5}
SMALL = StudySettings(layers=(1,), controls=1, heads=1, pairs=5, labels=("size",))


@functools.cache
def context_of(mode, **changes):
    return load_run(f"reference/boxes/{mode}", test_on=FEW | changes).context(SMALL)


@pytest.mark.parametrize("name", [name for name in TRACKING if name not in ("learning", "discovery")])
def test_a_study_measures_and_draws_a_trained_model(name):
    """The planted models of test_planted_boxes.py have no trace, so this is the one with."""
    study = TRACKING[name]
    more = {"worlds": 200, "examples": 200} if name == "erase_along" else {}
    results = measured_on(study, thinking=context_of("thinking", **more))[name]
    assert results.estimates["value"].notna().any() and list(study.show(results))


def test_probes_that_saw_too_few_stories_are_named_as_the_reason_for_no_result():
    with pytest.raises(NotMeasurable, match=r"Raise task\.examples"):
        TRACKING["erase_along"].run(context_of("thinking"))


def test_a_step_of_the_trace_is_right_in_any_order():
    context = context_of("thinking")
    several = [example for example in context.examples("selection") if len(example.story.history()[0]) > 1]
    asked = [example.through(example.ends("item_query")[0]) for example in several]
    written = context.subject.generate(asked, context.task.decoding)
    assert any(own[:2] != example.output[:2] for own, example in zip(written, several, strict=True))
    assert next_needles(context, asked, [[]])[0]["correct"].all()


def test_a_model_is_tested_on_longer_stories_than_it_was_trained_on():
    run = load_run("reference/boxes/nonthinking", test_on={"operations": 6, "worlds": 60, "examples": 200})
    accuracy = evaluate(run.subject, run.task, run.task.examples("evaluation")).groupby("operations")["correct"].mean()
    assert accuracy.index.tolist() == list(range(7)) and accuracy[:3].min() > 0.9


def test_an_export_gives_the_runs_own_answers(tmp_path):
    run = tmp_path / "run"
    train(*BOXES, "mode=thinking", "task.examples=20", f"out={run}")
    analyze(f"run={run}", f"export={tmp_path / 'model'}")
    analyze(f"hf.name={tmp_path / 'model'}", "task=boxes", "study=behavior", f"out={tmp_path / 'bridge'}")
    own = TRACKING["behavior"].measure(load_run(run).context(SMALL))["behavior.csv"]
    bridge = pd.read_csv(tmp_path / "bridge" / "behavior.csv")
    columns = ["input", "correct", "hits", "claimed", "logit", "rank"]
    pd.testing.assert_frame_equal(own[columns], bridge[columns], atol=1e-3)
    task = load_run(run).task
    tokens = task.examples("evaluation")[0].tokens
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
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
