"""Probes for any label, accuracy by any label, and the shapes that a study of one's own may return."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from planted import planted_task
from support import random_model

import toylab
from toylab.errors import NoRoom
from toylab.studies.behavior import Behavior
from toylab.studies.heads import Heads
from toylab.studies.probes import Probes
from toylab.study.function_study import FunctionStudy
from toylab.study.results import Results, RunLabel
from toylab.study.study import Context, StudySettings
from toylab.subject.toy import ToyBackend

TASK = planted_task("thinking")
FIT, HELD_OUT = TASK.examples("selection"), TASK.examples("evaluation")
SUBJECT = toylab.Subject(ToyBackend(random_model(TASK.vocabulary, layers=2)))


def secret(example):
    """Neither a token nor a position gives it away."""
    return np.random.default_rng(example.labels["input"]).integers(3)


class Knowing(toylab.Subject):
    """Its states are loud noise. In layer 2, one quiet coordinate of 21 is the secret."""

    def __init__(self):
        self.layers = (1, 2)

    def without_journal(self):
        return self

    def run(self, examples, reads):
        noise = torch.randn(2, len(examples), 1, 21, generator=torch.Generator().manual_seed(len(examples)))
        noise[1, :, 0, 0] = 1e-3 * torch.tensor(list(map(secret, examples)))
        return dict(zip(reads, noise, strict=True))


@pytest.mark.parametrize("kind", ["logistic", "ridge"])
def test_a_probe_finds_a_planted_label_and_nothing_where_there_is_none(kind):
    scores = toylab.probe(Knowing(), HELD_OUT, FIT, secret, kind=kind)
    gain = scores[scores["measure"] == "gain"].set_index("layer")
    assert gain.loc[2, "low"] > 0.2 and gain.loc[1, "low"] < 0
    assert (scores.query("readout != 'probe'")["value"] < (0.5 if kind == "logistic" else 0.1)).all()


@pytest.mark.parametrize(
    ("label", "span", "baseline"),
    [
        ("count", "answer_query", "position_only"),
        ("index", "item_content", "position_only"),
        (lambda example: [example.tokens[end] for end in example.ends("needle")], "needle", "bag_of_tokens"),
    ],
)
def test_a_label_that_position_or_the_token_gives_away_is_no_gain(label, span, baseline):
    scores = toylab.probe(SUBJECT, FIT, HELD_OUT, label, span, layers=[1]).set_index(["measure", "readout"])["value"]
    assert scores["balanced_accuracy", baseline] == pytest.approx(1) and scores["gain", "probe"] <= 1e-9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((FIT, FIT, "count"), "also fitted on"),
        ((FIT, HELD_OUT, "cuont"), "Did you mean count"),
        ((FIT, HELD_OUT, "count", "nowhere"), "No example has a span"),
        ((FIT, HELD_OUT, lambda example: 1), "single value"),
        ((FIT, HELD_OUT, lambda example: example.labels["count"] / 2), "ridge"),
        ((FIT, HELD_OUT, lambda example: [1, 2]), "one for each"),
    ],
)
def test_a_probe_that_cannot_be_made_says_why(arguments, cause):
    with pytest.raises(toylab.UserError, match=cause):
        toylab.probe(SUBJECT, *arguments, layers=[1])


def test_the_study_gives_what_the_function_gives():
    settings = StudySettings(labels=("index",), spans=("needle",), layers=(2,))
    _, estimates = Probes().run(Context(SUBJECT, TASK, settings, untrained=lambda: SUBJECT))
    direct = toylab.probe(SUBJECT, FIT, HELD_OUT, "index", "needle", layers=[2], untrained=SUBJECT)
    pd.testing.assert_frame_equal(estimates[direct.columns], direct)


@pytest.mark.parametrize("study", [Probes(), Heads()], ids=["probes", "heads"])
def test_an_untrained_model_that_does_not_fit_costs_only_its_baseline(study):
    def too_large():
        raise NoRoom("It does not fit.")

    context = Context(SUBJECT, TASK, StudySettings(blocks=5, labels=("count",), layers=(2,)), untrained=too_large)
    _, estimates = study.run(context)
    assert estimates["value"].notna().any() and "untrained" not in set(estimates.get("readout", ()))
    assert ["It does not fit." in note for note in context.notes] == [True]


def test_accuracy_is_broken_down_by_any_label(monkeypatch):
    labelled = [replace(e, labels={**e.labels, "odd": e.labels["count"] % 2, "same": 1}) for e in HELD_OUT]

    class RightIfOdd:
        def generate(self, examples, decoding):
            return [e.output if e.labels["odd"] else () for e in labelled]

    monkeypatch.setattr(TASK, "examples", lambda split: labelled)
    monkeypatch.setattr(TASK, "resizable", False)
    _, estimates = Behavior().run(Context(RightIfOdd(), TASK))
    rows = estimates[estimates["measure"] == "accuracy_by_label"]
    assert rows[["label", "level", "value", "n"]].to_numpy().tolist() == [["odd", 0, 0, 40], ["odd", 1, 1, 60]]


def own_study(**shapes):
    """Each number spells out its own place: hundreds for the layer's index, and units for the last axis."""

    def mine(subject, task, examples):
        return {
            name: np.broadcast_to(100 * np.arange(layers)[:, None] + np.arange(last), (len(examples), layers, last))
            for name, (layers, last) in shapes.items()
        } | {"count": [example.labels["count"] for example in examples]}

    study = FunctionStudy(mine)
    return study, *study.run(Context(SUBJECT, TASK, StudySettings(blocks=5)))


def test_an_own_study_may_give_a_number_for_each_head_or_position():
    study, tables, estimates = own_study(mass=(2, 4), norm=(3, 6), by_position=(2, 4))
    rows = dict(list(tables["mine.csv"].groupby("measure")))
    assert (rows["count"]["value"] == rows["count"]["count"]).all()
    assert (rows["mass"]["value"] == 100 * (rows["mass"]["layer"] - 1) + rows["mass"]["head"] - 1).all()
    assert (rows["norm"]["value"] == 100 * rows["norm"]["layer"] + rows["norm"]["position"]).all()
    assert rows["by_position"]["head"].isna().all()
    assert estimates.query("head == 'L2H3'")["value"].tolist() == [102]

    runs = [RunLabel(name, "thinking", seed) for seed, name in enumerate("ab")]
    results = Results(runs, pd.concat([estimates.assign(run=run.name) for run in runs]), tables.get)
    assert "mass" not in set(results.pooled["measure"])
    assert [block.name for block in study.show(results) if hasattr(block, "figure")] == ["mine_positions", "mine_heads"]


def test_an_axis_that_could_be_heads_or_positions_is_remarked_on():
    """The model has four heads, and the examples that are cut to four tokens have as many positions."""

    class Cut:
        def examples(self, split):
            return [example.through(3) for example in HELD_OUT]

    def norms(subject, task, examples):
        values = torch.ones(len(examples), 2, 4, requires_grad=True)
        return {"norm": values, "norm by head": values, "norm by position": values}

    context = Context(SUBJECT, Cut(), StudySettings(blocks=1))
    FunctionStudy(norms).run(context)
    (note,) = context.notes
    assert "'norm' was taken for the 4 heads" in note


def test_an_own_study_of_another_shape_is_refused():
    with pytest.raises(toylab.UserError, match=r"has the shape \(25, 5, 4\)"):
        own_study(mass=(5, 4))
