"""The discovery study on planted models: its estimates, its checkpoints, its seeds and its part of the report."""

import functools
from dataclasses import replace

import pandas as pd
import pytest
from planted import broad_counter, last_needle_counter
from studies.test_planted_boxes import boxes_by_punctuation

from toylab.errors import NotMeasurable
from toylab.report import Chart
from toylab.studies.discovery import Discovery
from toylab.study import wording
from toylab.study.results import Results, RunLabel
from toylab.study.study import StudySettings
from toylab.tasks.task import Task

SMALL = StudySettings(pairs=8, controls=1)


def run(context, **changes):
    return Discovery().run(replace(context, settings=SMALL, notes=changes.pop("notes", []), **changes))


def results_of(**runs):
    def joined(frames):
        return pd.concat([frame.assign(run=name) for name, frame in zip(runs, frames, strict=True)], ignore_index=True)

    def table(name):
        return joined(tables.get(name, pd.DataFrame()) for tables, _ in runs.values())

    labels = [RunLabel(name, "nonthinking", seed) for seed, name in enumerate(runs)]
    return Results(labels, joined(estimates for _, estimates in runs.values()), table)


def at_strength(share):
    """The broad counter, with its logits turned down."""
    subject = broad_counter.__wrapped__().subject
    subject.backend.model.final_norm.weight *= share
    return subject


@functools.cache
def broad():
    strengths = {100: 0.1, 200: 0.7, 300: 0.2, 400: 0.8, 500: 1}
    return run(broad_counter(), checkpoints={step: functools.partial(at_strength, s) for step, s in strengths.items()})


def test_the_summary_has_the_circuit_beside_its_ceiling_and_controls():
    values = broad()[1].groupby("measure")["value"].first()
    assert values[["faithfulness", "ceiling", "knock_out", "model_right"]].tolist() == pytest.approx([1] * 4, abs=0.02)
    assert abs(values["random_nodes"]) < 0.1
    # Layers 1 and 2 at four spans and layer 3 at the last token, each with four heads and an MLP.
    assert values[["nodes", "edges", "node_share"]].tolist() == pytest.approx([3, 4, 3 / 45])
    assert values["share_of_all_nodes"] == pytest.approx(3 / 60)


def test_a_part_starts_to_matter_when_it_gains_half_of_its_effect_for_good():
    onsets = broad()[1].query("measure == 'onset'").set_index("head")["value"]
    assert onsets[["model", "circuit", "L2H2@last"]].tolist() == [400] * 3


def test_roles_are_counted_across_seeds():
    results = results_of(a=broad(), b=broad(), c=run(last_needle_counter(), brief=True))
    (roles,) = Discovery().derive(results).values()
    counts = roles.set_index(["span", "role"])[["runs", "runs_with_a_circuit"]]
    assert counts.loc["last", "broad retrieval"].tolist() == [2, 3]
    assert set(counts.drop(("last", "broad retrieval"))["runs"]) == {1}


@pytest.mark.parametrize(("ending", "runs"), [("; promotes the answer", 2), ("; suppresses the answer", 1)])
def test_a_role_recurs_whether_or_not_its_head_writes_straight_to_the_logits(ending, runs):
    tables, estimates = broad()
    nodes = tables["discovery_nodes.csv"].replace({"role": {"broad retrieval": f"broad retrieval{ending}"}})
    results = results_of(a=broad(), b=({**tables, "discovery_nodes.csv": nodes}, estimates))
    (roles,) = Discovery().derive(results).values()
    assert roles.set_index(["span", "role"]).loc[("last", "broad retrieval"), "runs"] == runs


def test_the_report_draws_the_circuit_and_states_its_figures():
    results = results_of(a=broad())
    blocks = [*Discovery().highlights(results), *Discovery().show(results)]
    charts = [block.name for block in blocks if isinstance(block, Chart)]
    assert charts == ["discovery_count_nonthinking", "discovery_tests_count_nonthinking"]
    (explanation,) = Discovery().explanation(results, "nonthinking")
    assert "a circuit of 3 heads and MLPs gives 100%" in explanation
    assert "L2H2 at the last token (broad retrieval)" in explanation
    (of_seeds,) = Discovery().explanation(results_of(a=broad(), b=broad()), "nonthinking")
    assert "in 2 of 2 seeds" in of_seeds and "“broad retrieval” at the last token" in of_seeds and "L2" not in of_seeds
    (finding,) = Discovery().findings(results, "nonthinking")
    assert "a circuit of 3 nodes, 7% of those" in finding
    assert f"with shuffled heads {wording.number(results.select('other_heads'))}." in finding


def test_an_untrained_model_gets_no_circuit_and_no_figure():
    notes = []
    results = results_of(a=run(broad_counter(), generator=broad_counter().untrained(), notes=notes))
    assert results.select("faithfulness")["value"].isna().all()
    assert notes[0].startswith("No circuit for 'count'. The model does not do this task")
    assert list(Discovery().findings(results, "nonthinking")) == ["There is no circuit for 'count'."]
    assert not any(isinstance(block, Chart) for block in Discovery().show(results))
    assert not [*Discovery().explanation(results, "nonthinking"), *Discovery().highlights(results)]
    assert list(Discovery().doubts(results, "nonthinking")) == ["No circuit was found for “count”."]


def test_a_boxes_circuit_is_found_at_the_punctuation_where_no_paper_looks():
    nodes = run(boxes_by_punctuation(), brief=True)[0]["discovery_nodes.csv"].groupby("contrast")["node"].agg(set)
    assert nodes["objects"] == {"L1H2@punctuation", "L2H1@last"}
    assert nodes["query"] == {"L1H1@last", "L2H1@last"}


def test_a_task_without_pairs_is_refused():
    with pytest.raises(NotMeasurable, match="no aligned pairs"):
        run(broad_counter(), task=Task())
