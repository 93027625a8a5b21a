"""Heads, ablation, sources and dynamics know no task: they find planted heads in one of a user's, and run on boxes."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from planted import Circuit, untrained_subject
from support import random_model

import toylab
from toylab.methods.attention import attention_rows
from toylab.papers.boxes.task.data import BoxesData
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.task import BoxesTask
from toylab.report import Chart
from toylab.studies.ablation import Ablation
from toylab.studies.dynamics import Dynamics
from toylab.studies.heads import Heads
from toylab.studies.sources import Sources
from toylab.study.results import Results, RunLabel
from toylab.study.study import Context, StudySettings
from toylab.study.tables import matching
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.suite import suite_of
from toylab.tasks.custom.data import CustomData
from toylab.tasks.custom.problems import Problems
from toylab.tasks.custom.task import TokenTask

MODES = ("thinking", "nonthinking")


class Letters(toylab.CustomTask):
    """Among digits stand a or b, and c or d. The trace lists both, and the answer, of two tokens, names the second."""

    def tokens(self):
        return [*"abcdCD!0123"]

    def sample(self, rng):
        prompt, places, letters = rng.choices("123", k=8), rng.sample(range(7), 2), [rng.choice("ab"), rng.choice("cd")]
        for place, letter in zip(places, letters, strict=True):
            prompt[place] = letter
        return toylab.Problem(prompt, [letters[1].upper(), "!"], trace=letters, needles=places)


@functools.cache
def letter_reader(mode):
    """L2H1 fetches each item, and L2H2 the answer. Where they find nothing, the model writes 0."""
    settings = Letters(name="letters", examples=60)
    task = TokenTask(CustomData(Problems(settings), mode).record(), settings, mode)
    circuit, sink = Circuit(vocabulary=task.vocabulary), ({"one": 1}, {"<BOS>": 15})
    first, second = dict.fromkeys("ab", 30), dict.fromkeys("cd", 30)
    circuit.previous_token(1, 1, [({"a": 1, "b": 1}, {"after": 1})])
    queries = [sink, ({"<Sep>": 1, "after": -1}, first), ({"after": 1}, second)]
    circuit.head(2, 1, queries, [({letter: 1}, {f"say {letter}": 50}) for letter in "abcd"])
    circuit.head(
        2, 2, [sink, ({"<Ans>": 1}, second)], [({letter: 1}, {f"say {letter.upper()}": 50}) for letter in "cd"]
    )
    following = {"<Think>": "<Sep>", "a": "<Sep>", "b": "<Sep>", "c": "</Think>", "d": "</Think>", "</Think>": "<Ans>"}
    following |= {"<Sep>": "0", "<Ans>": "0", "C": "!", "D": "!", "!": "<EOS>", "0": "<EOS>"}
    for token, then in following.items():
        circuit.relu(1, {token: 1}, {f"say {then}": 10})
    return Context(Subject(ToyBackend(circuit.model)), task, StudySettings(controls=2))


@functools.cache
def on_letters(study, mode):
    return study().run(letter_reader(mode))


def value(estimates, measure, **keys):
    return matching(estimates, {"measure": measure, **keys})["value"].item()


def test_heads_of_a_task_of_ones_own():
    _, estimates = on_letters(Heads, "thinking")
    tops = matching(estimates, {"measure": "top_score"}).set_index("score")
    assert tops.loc[["T_h", "B_h"], "detail"].tolist() == ["L2H1", "L2H2"]
    assert value(estimates, "picks") == 1
    assert value(estimates, "excess", score="T_h") == pytest.approx(0.5, abs=1e-3)
    assert value(estimates, "coverage") == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(("mode", "head"), [("thinking", "L2H1"), ("nonthinking", "L2H2")])
def test_ablation_on_a_task_of_ones_own(mode, head):
    _, estimates = on_letters(Ablation, mode)
    bank = matching(estimates, {"measure": "bank_effect", "method": "zero"})
    assert bank[["detail", "value"]].to_numpy().tolist() == [[head, 1]]
    assert value(estimates, "bank_invalid", method="zero") == 0


def test_sources_on_a_task_of_ones_own():
    direct, traced = (on_letters(Sources, mode)[1] for mode in ("nonthinking", "thinking"))
    assert value(direct, "effect", source="prompt needles") == 1
    assert value(traced, "effect", assay="next needle", source="prompt needles") == 1
    # The answer's letter stands in both the prompt and the trace, and either will do.
    assert (matching(traced, {"measure": "effect", "assay": "answer"})["value"] == 0).all()


def test_dynamics_on_a_task_of_ones_own():
    context = letter_reader("thinking")
    checkpoints = {0: lambda: untrained_subject(context.task.vocabulary), 10: lambda: context.subject}
    _, estimates = Dynamics().following({"heads": Heads()}, ["heads"]).run(replace(context, checkpoints=checkpoints))
    before, after = matching(estimates, {"measure": "top_score", "score": "T_h"})["value"]
    assert before < 0.2 and after > 0.99


@functools.cache
def on_boxes(mode):
    settings = BoxesSettings(boxes=3, objects=10, max_objects=2, operations=2, worlds=12, examples=8, trials=2)
    task = BoxesTask.from_record(BoxesData(settings, mode).record(), settings, mode)
    subject = Subject(ToyBackend(random_model(task.vocabulary, layers=2, heads=2)))
    return Context(
        subject, task, StudySettings(controls=1, heads=1), checkpoints=dict.fromkeys([0, 1], lambda: subject)
    )


def test_a_head_score_on_boxes_is_the_mass_on_each_steps_phrase():
    context = on_boxes("thinking")
    example = max(context.examples("evaluation"), key=lambda example: len(example.spans["item"]))
    (rows,) = attention_rows(context.subject, [example], [example.ends("item_query")], context.subject.heads)
    masses = [row[:, phrase].sum(axis=1) for row, phrase in zip(rows, example.spans["needle"], strict=True)]
    scores = matching(toylab.head_scores(context.subject, [example]), {"score": "T_h"})
    assert len(masses) > 1
    np.testing.assert_allclose(scores["value"], np.mean(masses, axis=0), atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["heads", "ablation", "sources", "dynamics"])
def test_a_common_study_runs_on_boxes_and_cites_no_paper(name, mode):
    study, context = suite_of("boxes").studies[name], on_boxes(mode)
    gold = replace(context, trace="gold", notes=[], settings=replace(context.settings, over=("heads",)))
    tables, estimates = study.run(gold)
    assert estimates["value"].notna().any() and not study.claims
    assert [note for note in gold.notes if "not measured" in note and "Self-repair" not in note] == []
    if mode == "thinking":
        by_name = {name: table.assign(run="run") for name, table in tables.items()}
        results = Results(
            [RunLabel("run", mode, 0)], estimates.assign(run="run"), lambda n: by_name.get(n, estimates[:0])
        )
        charts = [block for block in study.show(results) if isinstance(block, Chart)]
        assert charts and not any("paper" in chart.title for chart in charts)
