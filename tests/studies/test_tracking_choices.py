"""Layers are chosen, and probes fitted, without the data that they are then scored on."""

import pandas as pd
import torch
from support import random_model

from toylab.papers.boxes.methods import probe_scores, probing
from toylab.papers.boxes.methods.baselines import over_guessing
from toylab.papers.boxes.methods.nulling import at_the_best_layer
from toylab.papers.boxes.studies.state_probes import at_the_query
from toylab.papers.boxes.task.data import BoxesData
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.task import BoxesTask
from toylab.study.study import Context
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend

SETTINGS = BoxesSettings(boxes=3, objects=10, operations=2, worlds=100, examples=40)
RECORD = BoxesData(SETTINGS, "nonthinking").record()


def test_a_probes_layer_is_chosen_on_validation_data():
    rows = pd.DataFrame({"split": ["validation"] * 2 + ["evaluation"] * 2, "layer": [1, 2] * 2, "hits": [1, 2, 9, 0]})
    assert probe_scores.chosen_layer(rows.assign(claimed=9, present=9)) == 2


def test_the_lead_over_guessing_counts_each_story_once():
    row = over_guessing(pd.DataFrame({"block": range(10), "first_token": [True] * 8 + [False] * 2, "guess": 0.25}))
    assert (round(row["value"], 6), row["n"]) == (0.55, 10)


def test_an_erasures_layer_is_chosen_on_the_selection_split():
    rows = pd.DataFrame(
        {"split": split, "layer": layer, "method": method, "trial": trial, "success": method == "tag" and layer == best}
        for split, best in (("selection", 2), ("evaluation", 1))
        for layer in (1, 2)
        for method in ("tag", "random")
        for trial in range(3)
    )
    found = at_the_best_layer(rows.assign(exact_success=rows["success"]), "success")
    assert [(row["detail"], row["value"]) for row in found] == [("L2", 0)] * 4


def test_random_labels_cannot_be_predicted_outside_the_fitted_rows():
    task = BoxesTask.from_record(RECORD, SETTINGS, "nonthinking")
    examples = task.examples("selection")
    labels = torch.randint(2, (len(examples), 50), generator=torch.Generator().manual_seed(0))
    target = probing.Target(labels, 2, {"all": torch.ones_like(labels, dtype=torch.bool)})
    keys = pd.DataFrame({"block": [example.group for example in examples]})
    sample = probing.Sample(examples, [[example.prompt_length - 1] for example in examples], keys, {"noise": target})
    context = Context(Subject(ToyBackend(random_model(task.vocabulary, layers=1, width=64))), task)
    rows = probing.probe(context, [probing.Probing(sample, sample)]).query("readout == 'probe'")
    accuracy = {split: probe_scores.accuracy(part, "all").value for split, part in rows.groupby("split")}
    assert accuracy["validation"] < 0.6 and accuracy["evaluation"] > 0.75


def test_prior_states_count_back_over_the_queried_boxs_own_operations():
    text = "The pen is in Box 0, the cup is in Box 1. Put the map into Box 0. Put the egg into Box 1. "
    text += "Remove the pen from Box 0. Box 0 contains"
    task = BoxesTask.from_record(RECORD | {"evaluation": [(0, text)]}, SETTINGS, "nonthinking")
    targets = at_the_query(task, task.examples("evaluation"), [True]).targets

    def held(name):
        return {noun: label for noun, label in zip(task.nouns, targets[name].labels[0].tolist(), strict=True) if label}

    assert [set(held(name)) for name in ("local", "prior 1", "prior 2")] == [{"map"}, {"pen", "map"}, {"pen"}]
    assert not targets["prior 3"].labelled.any() and held("global") == {"map": 1, "cup": 2, "egg": 2}
