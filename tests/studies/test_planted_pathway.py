"""Appendix D's tests find the planted pathway, and nothing in their controls."""

import re
from dataclasses import replace

import pytest
from planted import broad_counter, found, last_needle_counter, targeted_counter
from support import STUDIES

from toylab.errors import NotMeasurable
from toylab.papers.counting.methods import pathway
from toylab.papers.counting.studies import serial
from toylab.study.tables import matching


def test_corruption_leaves_no_needle_and_its_control_is_as_large():
    context = broad_counter()
    for example in context.examples("evaluation")[:20]:
        spoilt = pathway.corrupted(example)
        changed = [p for p, (a, b) in enumerate(zip(example.tokens, spoilt.tokens, strict=True)) if a != b]
        assert changed == example.positions("needle")
        assert set(context.task.spell([spoilt.tokens[p] for p in changed])) <= set("xyz")
        assert len(set(spoilt.positions("ordinary")) & set(example.outside("passage", "needle"))) == len(changed)


def test_needles_are_restored_only_before_they_are_read(monkeypatch):
    monkeypatch.setattr(pathway, "STATE_BYTES", 400_000)
    restoration = found(broad_counter, "restoration")
    damage = restoration.value("error", patch="corrupted") - restoration.value("error", patch="clean")
    assert damage > 0.3
    for patch, first in (("needles", damage), ("needles, reversed", damage), ("ordinary text", 0)):
        assert restoration.rows("effect", patch=patch)["value"].tolist() == pytest.approx([first, 0, 0], abs=1e-3)


def test_steering_moves_an_answer_that_reads_the_counter_and_no_other():
    steering = found(last_needle_counter, "steering")
    assert set(steering.tables["steering.csv"]["count"]) == {3}
    assert steering.rows("moved", inputs="correct", direction="count")["value"].tolist() == [1, 0, 0]
    assert steering.value("expected_shift", inputs="all", direction="count", layer=1) > 0.9
    assert steering.value("moved", inputs="all", direction="orthogonal", layer=1) == 0
    assert steering.rows("moved", inputs="all", direction="a whole step")["value"].tolist() == [1, 0, 0]
    unused = found(broad_counter, "steering")
    assert abs(unused.value("expected_shift", inputs="all", direction="count", layer=1)) < 0.3
    assert unused.value("most_moved", direction="a whole step") == 0
    assert unused.value("most_moved", direction="a whole step, at the answer query") == 1


def test_removal_hurts_from_the_layer_that_brings_the_count():
    removal = found(last_needle_counter, "removal")
    first, second, _ = removal.rows("excess_error", inputs="all")["value"]
    assert first == pytest.approx(0, abs=0.03) and second > 0.2
    tests = matching(removal.tables["removal_tests.csv"], {"inputs": "all"}).set_index("layer")
    assert tests.loc[2, "p_holm"] < 0.05 < tests.loc[1, "p_holm"]


def test_the_serial_test_finds_one_pathway():
    effects = found(broad_counter, "serial").rows("effect").set_index("contrast")
    assert re.fullmatch("L1, .*L2H2.*, L[23]", effects["detail"].iloc[0])
    assert effects.loc["restoration", "value"] == pytest.approx(
        found(broad_counter, "restoration").value("effect", patch="needles", layer=1), abs=1e-3
    )
    assert effects.loc["retrieval removal", "low"] > 0.1


def test_the_serial_test_restores_the_needles_before_any_head_reads_them():
    """The planted head is in layer 2, so a bank in layer 3 must not have the needles restored just before it."""
    assert serial._needle_layer(broad_counter(), retrieval_layer=3) == 1


@pytest.mark.parametrize("study", ["restoration", "steering", "removal", "serial"])
def test_the_pathway_is_not_tested_on_a_trace(study):
    with pytest.raises(NotMeasurable, match="no trace"):
        STUDIES[study].run(targeted_counter())


def test_probes_transfer_to_the_same_layout_and_not_to_another():
    context = broad_counter()

    class Varied:
        def __init__(self, task, relabel=lambda count: count):
            self.task, self.relabel = task, relabel

        def __getattr__(self, name):
            return getattr(self.task, name)

        def examples(self, split):
            given = self.task.examples(split)
            return [replace(e, labels={**e.labels, "count": self.relabel(e.labels["count"])}) for e in given]

        def variants(self):
            return {"scrambled": Varied(self.task, {1: 3, 2: 5, 3: 1, 4: 2, 5: 4}.get)}

    _, estimates = STUDIES["transfer"].run(replace(context, task=Varied(context.task)))
    final = matching(estimates, {"target": "final count"})
    assert matching(final, {"readout": "ncc"})["value"].tolist() == pytest.approx([1, 0], abs=0.05)
    same, other = matching(final, {"measure": "cka"})["value"]
    assert same > 0.99 and other < 0.5
