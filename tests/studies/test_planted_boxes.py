"""A decoder that tracks boxes by weights written by hand, with the global REMOVE that the paper describes."""

import functools
import itertools

import pytest
import torch
from planted import Circuit, found
from support import TRACKING, random_model

from toylab.errors import NotMeasurable
from toylab.model.decoder import ModelSettings
from toylab.studies.claims import judge
from toylab.studies.study import Context, StudySettings
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.boxes.data import BoxesData, StoredBoxesTask
from toylab.tasks.boxes.settings import BoxesSettings

TASK = BoxesSettings(
    boxes=3, objects=10, max_objects=2, operations=1, kinds=("put", "remove"), worlds=400, examples=500, trials=16
)


@functools.cache
def stored_task():
    return StoredBoxesTask(BoxesData(TASK, "nonthinking", torch.device("cpu")).record(), TASK, "nonthinking")


@functools.cache
def boxes_tracker():
    """L1H1 (D) hands a box the object before it, L2H2 (C) gathers those at the query's box, L3H3 (B) brings them to
    the last token, and L4H4 (A) looks them up. L1H2 tags an object after "remove", which L3H1 suppresses anywhere.
    """
    task = stored_task()
    circuit, nouns, digits = Circuit(ModelSettings(4, 4, 128, 1, 1e30), task.vocabulary), task.nouns, "012"

    def moves(source, target, gain=1):
        return [({f"{source}{noun}": 1}, {f"{target} {noun}": gain}) for noun in nouns]

    def to(keys):
        return [({"one": 1}, keys)]

    circuit.previous_token(1, 1, moves("", "held"))
    circuit.previous_token(1, 4, [*moves("", "held"), ({"remove": 1}, {"removed": 1})], back=2)
    circuit.previous_token(1, 2, [({"remove": 1}, {"removed": 1}), ({".": 1}, {"begins": 1})])
    circuit.head(1, 3, to({"<BOS>": 20, "contains": 40}), [({"contains": 1}, {"in answer": 1})])
    circuit.head(2, 2, [({digit: 1}, {digit: 30}) for digit in digits], moves("held ", "fetched"))
    for noun, (level, slope) in itertools.product(nouns, ((0.1, 10), (0.2, -10))):
        circuit.relu(2, {f"fetched {noun}": 1, "one": -level}, {f"found {noun}": slope})
    query = to({"begins": 20, **dict.fromkeys(digits, 20)})
    circuit.head(3, 3, query, moves("found ", "want"))
    circuit.head(3, 4, query, [({digit: 1}, {f"unread {digit}": 100}) for digit in digits])
    circuit.head(3, 1, to({"<BOS>": 48, "removed": 40, **dict.fromkeys(nouns, 20)}), moves("", "say", -600))
    circuit.head(3, 2, to({"<BOS>": 30, "in answer": 20, **dict.fromkeys(nouns, 20)}), moves("", "say", -600))
    circuit.head(4, 4, [({f"want {noun}": 1}, {noun: 60}) for noun in nouns], moves("", "say", 60))
    circuit.relu(1, {"one": 1}, {"say .": 5})
    return Context(Subject(ToyBackend(circuit.model)), task, StudySettings(controls=3, blocks=100, sparsity=1.5))


def test_behaviour_is_right_but_for_boxes_that_are_empty():
    result = found(boxes_tracker, "behavior")
    rows = result.tables["behavior.csv"]
    assert result.value("accuracy_if_not_empty") == result.value("first_token") == result.value("recall") == 1
    # It says only a full stop, which is no way of saying "nothing".
    assert rows.loc[rows["size"] == 0, "error_malformed"].all()
    assert result.value("accuracy") == pytest.approx((rows["size"] > 0).mean()) and result.value("accuracy") < 0.99


def test_path_patching_finds_the_four_heads_and_no_other():
    result = found(boxes_tracker, "circuit")
    chosen = result.tables["circuit.csv"].query("chosen")
    for target in ("description", "put"):
        heads = chosen.loc[chosen["target"] == target, ["heads", "layer", "head"]].to_numpy().tolist()
        assert heads == [["A", 4, 4], ["B", 3, 3], ["C", 2, 2], ["D", 1, 1]]
        assert result.value("top_k", target=target, kept="circuit") == 1
        assert result.value("top_k", target=target, kept="random") < 0.6
        assert (result.rows("group_top_k", target=target, kept="without a group")["value"] < 0.6).all()
        assert result.value("minimality", target=target, heads="C", of="top_k") > 0.4
        assert (result.rows("group_top_k", target=target, kept="with the other's group")["value"] == 1).all()


def test_the_mask_keeps_the_directions_that_are_read_and_drops_larger_ones():
    result = found(boxes_tracker, "subspace")
    masks = result.tables["subspace_masks.csv"]
    # The first two components are the box's unread number, and the next nine the ten objects.
    kept = masks.loc[(masks["layer"] == 4) & masks["content put"], "component"]
    assert kept.tolist() == list(range(3, 12))
    assert not masks.loc[masks["layer"] <= 2].filter(like=" ").any(axis=None)

    def content(patch, **keys):
        rows = result.rows("accuracy", layer=4, patch=patch, **keys)
        return rows.loc[rows["label"].str.startswith("content"), "value"].sum()

    assert content("full") == content("learnt", learnt_for="content put") == 1
    assert content("none") == 0 and content("random", learnt_for="content put") < 0.5
    assert result.value("order_gain") == 0


def test_a_removed_object_sinks_whichever_box_is_queried():
    result = found(boxes_tracker, "rank_shift")
    for scope in ("queried", "irrelevant"):
        assert result.rows("excess", scope=scope, of="rank")["low"].item() > 0
        assert result.value("shift", scope=scope, of="logit", role="removed") < -100
        assert abs(result.value("shift", scope=scope, of="logit", role="all other")) < 10


def test_erasure_finds_the_tag_on_the_object_in_the_layers_before_it_is_read():
    result = found(boxes_tracker, "erase")

    def success(token, layer, method):
        return result.value("success", operation="remove", token=token, layer=layer, method=method)

    assert success("object", 1, "tag") > 0.8 and success("object", 2, "tag") > 0.5
    assert success("object", 3, "tag") == 0
    assert result.rows("effect", operation="remove", token="object")["low"].item() > 0.25
    assert result.value("effect", operation="remove", token="box_id") == 0
    assert [type(block).__name__ for block in TRACKING["erase"].show(result.results)] == ["Chart", "Table"]
    assert "move_out" not in set(result.estimates["operation"])
    assert any(note.startswith("MOVE-OUT was not measured") for note in boxes_tracker().notes)


def test_a_global_remove_fails_all_three_scenarios_and_is_repaired():
    result = found(boxes_tracker, "failures")
    for scenario in ("no_op", "shared_label", "reintroduction"):
        assert result.value("excess", scenario=scenario) == 1
        assert result.value("effect", scenario=scenario) > 0.4


def test_probes_find_the_local_state_once_it_arrives_and_never_the_global_one():
    result = found(boxes_tracker, "state_probes")
    assert result.value("by_layer", target="local", metric="F1", layer=4) > 0.9
    assert result.value("by_layer", target="local", metric="F1", layer=2) < 0.5
    assert result.rows("gain", target="local")["low"].item() > 0.1
    assert result.value("chosen", target="global", metric="non_trivial", readout="probe") < 0.75
    assert result.value("chosen", target="mention", metric="all", readout="bag of tokens") == 1
    assert "confounded" in result.rows("gain", target="mention")["detail"].item()


def test_tags_are_read_where_they_were_planted():
    result = found(boxes_tracker, "tag_probes")
    assert result.value("by_kind", target="object", kind="remove") > 0.7  # Each probe sees about three.
    assert result.value("chosen", target="box_id", metric="box", readout="probe") > 0.9
    assert result.value("chosen", target="box_id", metric="pair", readout="majority") > 0.85


def test_a_weak_models_probes_decide_no_claim():
    def boxes_untrained():
        return Context(Subject(ToyBackend(random_model(stored_task().vocabulary, layers=1))), stored_task())

    for model, decided in ((boxes_untrained, False), (boxes_tracker, True)):
        verdicts = {
            row["verdict"] for row in judge(TRACKING["state_probes"].claims, found(model, "state_probes").results)
        }
        assert (verdicts != {"undecided"}) == decided


@pytest.mark.parametrize("study", ["circuit", "subspace", "erase"])
def test_a_weak_model_is_called_so(study):
    model = random_model(stored_task().vocabulary)
    with pytest.raises(NotMeasurable, match="too weak"):
        TRACKING[study].run(Context(Subject(ToyBackend(model)), stored_task()))
