"""A task of one's own with a curriculum: its levels, its held-out problems, and the gate."""

import runpy
from collections import Counter

import pandas as pd
import pytest
from pydantic import Field
from support import ROOT

import toylab
from toylab.jobs.overrides import compose
from toylab.tasks import SPLITS
from toylab.tasks.registry import task_named

pytestmark = pytest.mark.usefixtures("forget_registered")


@pytest.fixture
def parity():
    return runpy.run_path(str(ROOT / "examples" / "parity.py"))["Parity"]


def data_of(settings):
    return task_named(settings.name).training_data(settings, "nonthinking")


def prompts_in(batch, data):
    rows = map(data.vocabulary.spell, batch.tokens.tolist())
    return [tuple(row[1 : row.index("<Ans>")]) for row in rows]


def held_out(record):
    return {split: [tuple(row["prompt"]) for row in record[split]] for split in SPLITS}


def test_held_out_problems_cover_each_level_evenly_and_are_never_trained_on(parity):
    data = data_of(parity(length=12, examples=200))
    record = data.record()
    splits = held_out(record)
    assert all(row["labels"] == {"length": len(row["prompt"])} for row in record["evaluation"])
    lengths = Counter(map(len, splits["evaluation"]))
    # A level gives its equal share, or if that is less, a quarter of all the prompts that it has.
    assert [lengths[length] for length in range(1, 7)] == [1, 1, 2, 4, 8, 16]
    assert {lengths[length] for length in range(7, 13)} == {28}
    assert set(map(len, splits["selection"])) == set(range(2, 13))

    levels = [level for level in data.levels.values for _ in range(3)]
    trained = {p for step, level in enumerate(levels) for p in prompts_in(data.batch_at(level, 0, step, 200), data)}
    every = [*trained, *splits["selection"], *splits["evaluation"]]
    assert len(every) == len(set(every))
    assert {prompt for prompt in every if len(prompt) == 3} == {tuple(f"{number:03b}") for number in range(8)}

    for changes in ({"length": 14}, {"length": 5, "seed": 1}, {"grows_from": 4, "length": 4}):
        fresh = held_out(task_named("parity").test_data(data.task, changes, "nonthinking", record).record())
        assert trained.isdisjoint(fresh["evaluation"] + fresh["selection"])
        assert set(map(len, fresh["evaluation"])) == set(range(changes.get("grows_from", 1), changes["length"] + 1))


def test_a_batch_has_every_level_so_far_and_none_beyond(parity):
    data = data_of(parity(length=12, examples=10, grows_from=3, curriculum=0.5))
    assert data.levels.values == (3, 4, 5, 6, 7, 9, 11, 12)

    def lengths(batch):
        return set(map(len, prompts_in(batch, data)))

    assert lengths(data.batch_at(9, 0, 1, 300)) == set(range(3, 10))
    assert [max(lengths(data.batch(0, 1, 100, progress))) for progress in (0, 0.25, 0.5, 1)] == [3, 7, 12, 12]


def test_the_other_methods_read_the_setting_at_their_problems_level():
    @toylab.register
    class Last(toylab.CustomTask):
        length: int = 6
        grows = "length"
        grows_from = 2

        def tokens(self):
            return "abc"

        def sample(self, rng):
            letters = rng.choices("abc", k=self.length)
            return toylab.Problem(letters, letters[-1])

        def judge(self, problem, answer):
            return answer == [problem.prompt[self.length - 1]]

        def corrupted(self, problem, rng):
            other = "a" if problem.answer != "a" else "b"
            return toylab.Problem([*problem.prompt[: self.length - 1], other], other)

    settings = Last(examples=20)
    task = task_named("last").from_record(data_of(settings).record(), settings, "nonthinking")
    assert all(task.score(example, example.output).correct for example in task.examples("evaluation"))
    (contrast,) = task.contrasts("evaluation", 20)
    assert {pair.corrupted.labels["length"] for pair in contrast.pairs} == set(range(2, 7))


def test_the_gate_climbs_to_the_last_level_and_accuracy_is_reported_at_each(tmp_path, undrawn):
    @toylab.register
    class First(toylab.CustomTask):
        length: int = 4
        grows = "length"
        grows_from = 2

        def tokens(self):
            return "abcd"

        def sample(self, rng):
            letters = rng.choices("abcd", k=self.length)
            return toylab.Problem(letters, letters[0])

    brief = ["experiment=smoke", "train.steps=150", "train.evaluations=1", "task.examples=30", "wandb.mode=disabled"]
    run = toylab.train(["task=first", "mode=nonthinking", *brief], out=tmp_path)
    assert [passed["level"] for passed in run.folder.summary()["mastered"]] == [2, 3, 4]
    report = toylab.analyze(run, study="behavior")
    (trained,) = toylab.plot_measure(report, "behavior/accuracy", "length").axes[0].patches
    assert (trained.get_x(), trained.get_width()) == (2, 2)
    summary = pd.read_csv(report.with_name("behavior_summary.csv"))
    assert summary.query("measure == 'accuracy_by_label' and label == 'length'")["level"].unique().tolist() == [2, 3, 4]


def test_a_task_brings_presets_of_its_own(parity):
    @toylab.register
    class Mine(parity):
        presets = {"long": {"task": {"length": 40}}, "smoke": {"train": {"steps": 7}}}  # noqa: RUF012

    long, smoke = (compose("train", ["task=mine", f"experiment={name}"]) for name in ("long", "smoke"))
    assert (long["task"]["length"], long["task"]["curriculum"], long["optim"]["schedule"]) == (40, "mastery", "wsd")
    assert (smoke["task"]["length"], smoke["train"]["steps"], smoke["model"]["width"]) == (24, 7, 32)


def test_a_curriculum_that_cannot_be_is_refused(parity):
    with pytest.raises(toylab.UserError, match="Did you mean length"):
        toylab.register(type("Typo", (parity,), {"grows": "lenght", "__annotations__": {}}))
    for changes, cause in [({"grows_from": 30}, "is above"), ({"training_examples": 9}, "task.curriculum=0")]:
        with pytest.raises(toylab.UserError, match=cause):
            data_of(parity(**changes))

    @toylab.register
    class Pairs(parity):
        length: int = Field(6, ge=2)

    with pytest.raises(toylab.UserError, match=r"no level 1.*Raise task.grows_from"):
        data_of(Pairs())
