"""Each study finds what was planted, and nothing in its controls."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import TASK, Circuit, broad_counter, found, position_counter, targeted_counter
from support import STUDIES

from toylab.papers.counting.studies.transplant import counter_conditions, item_pairs
from toylab.studies import ablation
from toylab.studies.heads import head_scores, rank_heads, retrieval_ranking
from toylab.study.study import StudySettings
from toylab.study.tables import matching
from toylab.subject import Head, Read


@pytest.mark.parametrize("model", [broad_counter, targeted_counter])
def test_planted_models_count_at_every_window(model):
    behavior = found(model, "behavior")
    assert behavior.value("accuracy") == 1
    assert (behavior.rows("error")["value"] == 0).all()
    assert list(behavior.rows("accuracy_by_window")["window"]) == [7, 10, 14, 21, 28]
    assert behavior.value("accuracy_by_window", window=7) == behavior.value("accuracy_by_window", window=21) == 1


def test_broad_score_is_the_planted_mass_and_a_blank_head_is_at_chance():
    heads, counts = found(broad_counter, "heads"), np.array(TASK.counts)
    assert heads.rows("top_score", score="B_h")["detail"].item() == "L2H2"
    assert heads.value("top_score", score="B_h") == pytest.approx(np.mean(counts / (counts + 1)), abs=5e-3)
    visible = 6 + TASK.window + 1
    assert heads.value("chance", score="B_h") == pytest.approx(counts.mean() / visible)
    assert heads.value("score", score="B_h", head="L3H1") == pytest.approx(counts.mean() / visible, abs=1e-6)
    assert set(heads.rows("top_score")["score"]) == {"B_h"}


@pytest.mark.parametrize(("score", "head"), [("T_h", "L3H3"), ("U_h", "L2H2")])
def test_trace_scores_find_their_head_and_no_other(score, head):
    scores = found(targeted_counter, "heads").rows("score", score=score).set_index("head")["value"]
    assert scores[head] > 0.99
    assert scores.drop(head).max() < 0.05


def test_a_head_that_attends_to_all_needles_alike_has_no_excess_and_picks_by_chance():
    heads, counts = found(targeted_counter, "heads", diffuse=True), np.array(TASK.counts)
    assert heads.rows("top_score", score="T_h")["detail"].item() == "L3H3"
    assert heads.value("top_score", score="T_h") == pytest.approx(np.mean(1 / counts), abs=0.01)
    assert heads.value("excess", score="T_h") == pytest.approx(0, abs=0.01)
    assert heads.value("picks") == pytest.approx(4 / (2 + 3 + 4 + 5), abs=0.05)
    assert found(targeted_counter, "heads").rows("picks_by_count")["value"].tolist() == [1] * 4


def test_an_even_head_of_the_first_layer_does_not_outrank_one_that_singles_out_the_needles():
    """Needles fill much of this passage, so an even head has the higher B_h."""
    circuit = Circuit()
    circuit.head(3, 2, [({"one": 1}, {"<BOS>": 24, **dict.fromkeys("abc", 20)})], [])
    context = circuit.context("nonthinking")
    scores = head_scores(context.subject, context.examples("selection"))
    assert rank_heads(scores, "B_h")[0] == Head(1, 1)
    assert retrieval_ranking(scores, "B_h")[0] == Head(3, 2)
    even = matching(scores, {"layer": 1, "head": 1})
    np.testing.assert_allclose(even["control"], even["value"], atol=1e-6)


def test_profiles_and_coverage_are_even_for_the_broad_head_and_diagonal_for_the_targeted():
    broad, targeted = found(broad_counter, "heads"), found(targeted_counter, "heads")
    assert broad.rows("coverage_by_count")["value"].tolist() == pytest.approx([1] * 4, abs=1e-3)
    even = matching(broad.tables["heads_profile.csv"], {"head": "L2H2"})
    assert even["share"].tolist() == pytest.approx([0.2] * 5, abs=0.01)
    diagonal = matching(targeted.tables["heads_profile.csv"], {"score": "T_h"})
    np.testing.assert_allclose(diagonal.pivot_table("share", "query", "needle"), np.eye(5), atol=1e-3)


def test_probes_read_the_linear_counter_and_beat_their_baselines():
    geometry = found(broad_counter, "geometry")
    for target in ("running index", "final count"):
        assert geometry.value("by_layer", target=target, probe="ridge", layer=1, readout="probe") > 0.98
        assert geometry.value("by_layer", target=target, probe="logistic", layer=1, readout="probe") > 0.9
        assert geometry.value("by_layer", target=target, probe="ridge", layer=1, readout="shuffled") < 0.3
    assert geometry.value("chosen_layer", target="final count", probe="ncc", readout="position_only") == pytest.approx(
        0.2, abs=0.05
    )
    verdicts = STUDIES["geometry"].derive(geometry.results)["geometry_probes.csv"]
    assert (
        matching(verdicts, {"target": "final count", "probe": "ridge", "layer": "L1"})["verdict"].item() != "confounded"
    )


def test_a_perfect_probe_is_confounded_when_position_gives_the_label():
    geometry = found(position_counter, "geometry", mixed_lengths=False)
    verdicts = matching(
        STUDIES["geometry"].derive(geometry.results)["geometry_probes.csv"], {"layer": "chosen", "probe": "ncc"}
    )
    assert matching(verdicts, {"target": "final count"})["value"].item() == 1
    assert (verdicts["position_only"] == 1).all()
    assert (verdicts["verdict"] == "confounded").all()
    assert next(STUDIES["geometry"].show(geometry.results)).rows["layer"].str.fullmatch(r"L\d").all()


def test_mixed_lengths_leave_position_little_to_say():
    keys = {"target": "final count", "probe": "ncc"}
    counts, knows_its_place = found(targeted_counter, "geometry"), found(position_counter, "geometry")
    assert counts.value("chosen_layer", readout="probe", **keys) == 1
    assert counts.value("chosen_layer", readout="position_only", **keys) < 0.5
    assert knows_its_place.rows("gain", readout="position_only", **keys)["low"].item() <= 0


def test_a_bank_is_resampled_only_if_its_mean_breaks_the_format_too():
    assert found(broad_counter, "ablation").rows("intact_effect")["detail"].tolist() == ["zero"]
    assert "ablation_resampled.csv" not in found(broad_counter, "ablation").tables
    assert found(targeted_counter, "ablation").rows("intact_effect", removed="bank")["detail"].item() == "mean"
    effect = found(targeted_counter, "ablation", stutters=True).rows("intact_effect", removed="bank")
    assert effect["detail"].item() == "resample"
    assert effect["value"].item() == pytest.approx(2 / 3, abs=0.12)  # One of three letters is right by chance.


def test_ablating_the_broad_head_gives_wrong_answers_and_its_controls_do_not():
    ablation = found(broad_counter, "ablation")
    for method in ("zero", "mean"):
        keys = {"method": method, "k": 1}
        assert ablation.value("accuracy", role="selected", **keys) == pytest.approx(0.2)
        assert ablation.value("invalid", role="selected", **keys) == 0
        assert ablation.value("accuracy", role="control", **keys) == 1
        assert ablation.value("effect", **keys) == pytest.approx(0.8)


def test_the_format_head_is_told_apart_and_kept_out_of_the_controls():
    ablation = found(broad_counter, "ablation")
    rescued = ablation.rows("restored_by_constant")
    assert rescued[["head", "detail", "value"]].to_numpy().tolist() == [["L2H4", "format only", 1]]
    assert ablation.value("invalid_when_zeroed") == 1
    assert set(matching(ablation.tables["ablation.csv"], {"role": "control", "k": 1})["heads"]) == {"L2H1", "L2H3"}


def test_a_large_model_tests_again_only_its_top_head_and_those_that_break_the_format(monkeypatch):
    monkeypatch.setattr(ablation, "FEW_HEADS", 0)
    context = broad_counter()
    every_head = replace(context.settings, heads=len(context.subject.heads), controls=1)
    _, alone = ablation.HeadAblations(replace(context, settings=every_head)).banks()
    assert dict(zip(alone["head"], alone["kind"], strict=True)) == {"L2H2": "ordinary", "L2H4": "format only"}


def test_ablating_the_targeted_head_and_the_successor_head():
    ablation = found(targeted_counter, "ablation")
    assert ablation.value("accuracy", method="zero", k=1, role="selected") == 0
    assert ablation.value("accuracy", method="zero", k=1, role="control") == 1
    assert set(ablation.tables["ablation.csv"]["count"]) == {2, 3, 4, 5}
    # The planted head carries the counter at the queries, so zeroing it at the items alone must change nothing.
    assert set(matching(ablation.tables["ablation_successor.csv"], {"role": "selected"})["heads"]) == {"L2H2"}
    assert ablation.value("successor", role="selected", outcome="exact_trace") == 1


def test_the_bank_holds_no_head_that_does_not_retrieve():
    ablation = found(targeted_counter, "ablation")
    assert ablation.tables["ablation.csv"]["k"].max() == 8
    assert set(ablation.rows("bank_effect")["detail"]) == {"L3H3"}


@pytest.mark.parametrize(
    ("study", "model", "words"),
    [
        ("heads", targeted_counter, "Head L3H3 finds the needles one at a time"),
        ("heads", broad_counter, "head L2H2 looks at the needles"),
        ("geometry", targeted_counter, "which beats every baseline"),
        ("ablation", targeted_counter, "breaks the format too: 100%"),
        ("ablation", broad_counter, "zeroed, the answer is right in 20%"),
        ("sources", broad_counter, "With the needles blocked, the answer is right in 20%"),
        ("sources", targeted_counter, "The format then breaks: 100%"),
        ("transplant", broad_counter, "3 or 5 apart, it gives the source's count in 100%"),
    ],
)
def test_the_opening_says_what_was_planted(study, model, words):
    results = found(model, study).results
    (sentence,) = STUDIES[study].findings(results, results.groups[0])
    assert words in sentence


def test_a_model_that_writes_no_item_keeps_the_rest_of_its_ablation():
    circuit = Circuit()
    circuit.relu(1, {"one": 1}, {"say <EOS>": 50})
    context = replace(circuit.context("thinking"), settings=StudySettings(blocks=1, heads=1, controls=1))
    tables, _ = STUDIES["ablation"].run(context)
    assert list(tables) == ["ablation_repair.csv"]
    assert any("successor-like head was not measured" in note for note in context.notes)


def test_nothing_repairs_the_planted_head():
    ablation = found(broad_counter, "ablation")
    assert ablation.value("repair", k=1, part="lost") > 0.7
    assert ablation.value("repair", k=1, part="regained") == pytest.approx(0, abs=1e-6)


def test_a_backup_head_is_seen_to_take_over():
    assert found(broad_counter, "ablation", backup=True).value("repair", k=1, part="regained") > 0.95


def test_a_successor_head_that_the_trace_needs_is_found():
    ablation = found(targeted_counter, "ablation", needs_successor=True, guesses=True)
    assert ablation.rows("successor", outcome="correct")["value"].tolist() == pytest.approx([1, 0.2, 1])


def test_the_random_push_is_as_large_as_the_transplant():
    context = targeted_counter()
    pairs = item_pairs(context, "evaluation", [0.6])
    asked = [pair.prefix for pair in pairs]
    labels, conditions = zip(*counter_conditions(context, pairs, 1), strict=True)
    read = {"x": Read("resid_post", [pair.positions for pair in pairs], 1)}
    states = dict(
        zip(
            [label["condition"] for label in labels],
            context.subject.run_each(asked, read, conditions)["x"],
            strict=True,
        )
    )
    moved, pushed = ((states[name] - states["clean"]).norm(dim=2) for name in ("transplant", "orthogonal"))
    assert moved.min() > 0.5
    torch.testing.assert_close(moved, pushed, atol=1e-3, rtol=1e-3)


def test_sources_are_the_planted_ones():
    sources = found(targeted_counter, "sources")

    def accuracy(assay, source, role="blocked"):
        return sources.value("accuracy", assay=assay, source=source, role=role)

    assert accuracy("next needle", "prompt needles") == 0
    assert accuracy("answer", "prompt needles") == 1
    assert accuracy("answer", "whole trace") == accuracy("answer", "latest item") == 0
    assert (sources.rows("accuracy", role="control")["value"] == 1).all()
    halfway = matching(
        sources.tables["sources.csv"], {"assay": "next needle", "source": "whole trace", "role": "blocked"}
    )
    assert halfway.groupby("count")["tokens_blocked"].max().to_dict() == {1: 0, 2: 0, 3: 0, 4: 2, 5: 2}
    sizes = sources.tables["sources.csv"].pivot(
        index=["assay", "source", "input"], columns="role", values="tokens_blocked"
    )
    assert (sizes["control"].dropna() == sizes["blocked"].dropna().clip(upper=9)).mean() > 0.95
    at_answer = matching(sources.tables["sources.csv"], {"assay": "answer", "role": "blocked", "count": 3})
    assert at_answer.groupby("source")["tokens_blocked"].max()[["whole trace", "trace and tags"]].tolist() == [6, 8]
    assert halfway.loc[halfway["count"] <= 3, "correct"].all()
    # With no needle in sight, the broad counter always says 1.
    assert found(broad_counter, "sources").value("effect", source="prompt needles") == pytest.approx(0.8)


@pytest.mark.parametrize("pairs", ["all pairs", "same character"])
def test_a_counter_transplant_moves_the_trace_and_its_controls_do_not(pairs):
    transplant = found(targeted_counter, "transplant")
    follows = transplant.rows("follows_source", pairs=pairs, horizon=1).set_index("condition")
    assert follows.loc["transplant", ["value", "detail"]].tolist() == [1, "L1"]
    assert follows.loc[["self", "clean"], "value"].tolist() == [0, 0]
    assert follows.loc["orthogonal", "value"] < 0.1
    assert transplant.value("counter_effect", pairs=pairs, horizon=1, condition="self") == 1


def test_forward_and_backward_transplants_are_told_apart():
    transplant = found(targeted_counter, "transplant")
    assert transplant.rows("counter_effect_by_direction", condition="self")["value"].tolist() == [1, 1]
    assert set(transplant.tables["transplant_counter.csv"].query("direction == 'forward'").eval("d - k")) == {1}
    # The planted model counts its separators anew at each step, so it follows the source once.
    steps = transplant.rows("keeps_following").pivot(index="direction", columns="step", values="value")
    assert steps[[1, 2]].to_numpy().tolist() == [[1, 0], [1, 0]]


def test_the_logits_shift_to_the_source_before_the_counter_is_read():
    first, second = found(targeted_counter, "transplant").rows("logit_shift", pairs="all pairs")["value"]
    assert first > 10 > abs(second)


def test_distant_answers_are_carried_from_the_planted_layer_on():
    transplant = found(broad_counter, "transplant")
    assert transplant.rows("match_apart", apart=3, scope="state")["value"].tolist() == [0, 1, 1]
    assert transplant.rows("match_apart", apart=3, scope="from the layer on")["value"].tolist() == [1, 1, 1]
    assert set(transplant.tables["transplant_apart.csv"].eval("abs(source_count - count)")) == {3}


def test_an_answer_transplant_works_from_the_planted_layer_on():
    transplant = found(broad_counter, "transplant")

    def by_layer(donor, scope):
        return transplant.rows("agreement", donor=donor, scope=scope)["value"].tolist()

    assert by_layer("adjacent count", "state") == by_layer("adjacent count", "cumulative") == [0, 1, 1]
    assert by_layer("adjacent count", "attention only") == [0, 1, 0]
    assert by_layer("same count", "state") == by_layer("adjacent count", "clean") == [0, 0, 0]
    assert transplant.rows("late_effect")[["value", "n"]].to_numpy().tolist() == [[1, 160]]
    controls = matching(transplant.tables["transplant_answer.csv"], {"donor": "same count"})
    assert (controls["donor_block"] != controls["block"]).all()
    assert len(matching(transplant.tables["transplant_answer.csv"], {"donor": "none"})) == 20 * 8
