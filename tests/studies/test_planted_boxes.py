"""A decoder that tracks boxes by weights written by hand, with the global REMOVE that the paper describes."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
from planted import Circuit, found
from support import TRACKING, random_model

from toylab.errors import NoRoom, NotMeasurable
from toylab.model.decoder import ModelSettings
from toylab.papers.boxes.methods.nulling import error_kind
from toylab.papers.boxes.task.data import BoxesData
from toylab.papers.boxes.task.reading import read
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.task import BoxesTask
from toylab.study.study import Context, StudySettings
from toylab.study.verdicts import judge_studies
from toylab.subject import Read, Subject
from toylab.subject.toy import ToyBackend

TASK = BoxesSettings(
    boxes=3, objects=10, max_objects=2, operations=1, kinds=("put", "remove"), worlds=400, examples=500, trials=16
)


@functools.cache
def stored_task(**changes):
    settings = replace(TASK, **changes)
    return BoxesTask.from_record(BoxesData(settings, "nonthinking").record(), settings, "nonthinking")


def moves(source, target, gain=1):
    return [({f"{source}{noun}": 1}, {f"{target} {noun}": gain}) for noun in stored_task().nouns]


def to(keys):
    return [({"one": 1}, keys)]


def context_of(circuit, **changes):
    settings = StudySettings(controls=3, blocks=100, sparsity=1.5, layers=changes.pop("layers", None))
    return Context(Subject(ToyBackend(circuit.model)), stored_task(**changes), settings)


@functools.cache
def boxes_tracker(tagged_by=("remove",), gives_up=False, primed=False, **changes):
    """L1H1 (D) hands a box the object before it, L2H2 (C) gathers those at the query's box, L3H3 (B) brings them to
    the last token, and L4H4 (A) looks them up. L1H2 tags an object after "remove", which L3H1 suppresses anywhere.

    One that `gives_up` says nothing at all in a story with a REMOVE. One that is `primed` favours what the story
    names, as language models do, so that the ranks of wrong objects are no matter of rounding.
    """
    task = stored_task()
    circuit, nouns, digits = Circuit(ModelSettings(4, 4, 128, 1, 1e30), task.vocabulary), task.nouns, "012"
    circuit.previous_token(1, 1, moves("", "held"))
    circuit.previous_token(1, 4, [*moves("", "held"), ({"remove": 1}, {"removed": 1})], back=2)
    circuit.previous_token(1, 2, [(dict.fromkeys(tagged_by, 1), {"removed": 1}), ({".": 1}, {"begins": 1})])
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
    if primed:
        circuit.head(4, 2, to(dict.fromkeys(nouns, 20)), moves("", "say", 6))
    if gives_up:
        circuit.head(4, 1, to({"<BOS>": 20, "remove": 40}), [({"remove": 1}, {"say .": 1000})])
    return context_of(circuit, **changes)


@functools.cache
def boxes_by_punctuation():
    """The mark after a phrase gathers its box and its object, and the last token looks up the marks of its box."""
    circuit = Circuit(ModelSettings(2, 4, 128, 1, 1e30), stored_task().vocabulary)
    circuit.previous_token(1, 1, [({digit: 1}, {f"box {digit}": 1}) for digit in "012"])
    circuit.previous_token(1, 2, moves("", "held"), back=2)
    matches = [({f"box {digit}": 1}, {f"box {digit}": 30}) for digit in "012"]
    circuit.head(2, 1, [*matches, *to({",": 30, ".": 30})], moves("held ", "say", 60))
    return context_of(circuit)


def verdicts(result, study):
    """Each of the study's claims, in order."""
    results = result.results
    return judge_studies([TRACKING[study]], {study: results}, results.runs).summary["verdict"].tolist()


def test_behaviour_is_right_but_for_boxes_that_are_empty():
    result = found(boxes_tracker, "behavior")
    rows = result.tables["behavior.csv"]
    assert result.value("accuracy_if_not_empty") == result.value("first_token") == result.value("recall") == 1
    # It says only a full stop, which is no way of saying "nothing".
    assert rows.loc[rows["size"] == 0, "error_malformed"].all()
    assert result.value("accuracy") == pytest.approx((rows["size"] > 0).mean()) and result.value("accuracy") < 0.99
    # That alone makes operations seem costly, as only they empty a box.
    assert result.rows("cost_of_operations")["low"].item() > 0 and result.value("matched_cost") == 0
    assert "holds" not in verdicts(result, "behavior")


def test_behaviour_reads_each_prompt_once(monkeypatch):
    context, seen = boxes_tracker(examples=20), []
    forward = context.subject.backend.forward

    def counted(tokens, *others):
        seen.append(int((tokens == context.task.vocabulary.ids[","]).sum()))
        return forward(tokens, *others)

    monkeypatch.setattr(context.subject.backend, "forward", counted)
    rows = TRACKING["behavior"].measure(context)["behavior.csv"]
    assert len(rows) == 20 and sum(seen) == 20 * 2  # Each story has two commas.
    example = next(e for e in context.task.examples("evaluation") if len(e.story.answer) == 1)
    logits = context.subject.run([example], {"x": Read("logits", "answer_query")})["x"][0, 0]
    logit = rows.set_index("input")["logit"][example.labels["input"]]
    assert logit == pytest.approx(logits[example.output[0]].item(), abs=1e-2)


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
        assert result.value("ceiling", target=target) == result.value("faithfulness", target=target) == 1
    assert verdicts(result, "circuit") == ["holds", "holds", "does not hold"]
    assert not list(TRACKING["circuit"].doubts(result.results, "nonthinking"))
    assert "faithfulness of 1.00" in next(TRACKING["circuit"].explanation(result.results, "nonthinking"))


def test_a_circuit_at_the_punctuation_is_said_to_be_out_of_reach():
    result = found(boxes_by_punctuation, "circuit")
    assert result.value("top_k", target="put", kept="model") == 1 and result.value("ceiling", target="put") < 0.3
    assert verdicts(result, "circuit") == ["does not hold", "does not hold", "not measured"]
    assert "positions cannot carry" in next(TRACKING["circuit"].doubts(result.results, "nonthinking"))


def test_the_mask_keeps_the_directions_that_are_read_and_drops_larger_ones():
    result = found(boxes_tracker, "subspace", layers=(2, 4))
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
    result = found(boxes_tracker, "rank_shift", primed=True)
    for scope in ("queried", "irrelevant"):
        assert result.rows("excess", scope=scope, of="rank")["low"].item() > 0
        assert result.value("shift", scope=scope, of="logit", role="removed") < -100
        assert abs(result.value("shift", scope=scope, of="logit", role="all other")) < 10
    assert verdicts(result, "rank_shift") == ["holds"] * 2
    assert list(result.tables["rank_shift.csv"]) == ["trial", "scope", "role", "logit", "rank"]


@pytest.mark.parametrize(("tagged_by", "verdict"), [(("remove", "put"), "confounded"), ((), "does not hold")])
def test_a_model_that_suppresses_any_repeat_or_none_is_not_said_to_remove(tagged_by, verdict):
    assert verdicts(found(boxes_tracker, "rank_shift", tagged_by=tagged_by, primed=True), "rank_shift")[0] == verdict


def test_shifts_are_split_by_outcome_and_by_place():
    """The removed object sinks by 8 beside the queried box and by 2 farther off, and not at all in wrong answers."""
    rows = pd.DataFrame(
        {"trial": trial, "scope": "irrelevant", "phrase": phrase, "correct": right, "query_place": 1, "place": place}
        | {"role": role, "logit": 0, "rank": {2: 8, 3: 2}[place] * right * (role == "removed")}
        for trial, (right, place, _) in enumerate(itertools.product((True, False), (2, 3), range(5)))
        for phrase, role in itertools.product(("after", "mentioned"), ("removed", "rest"))
    )
    estimates = pd.DataFrame(TRACKING["rank_shift"].estimate({"rank_shift_stories.csv": rows}))
    values = estimates[estimates["of"] != "logit"].groupby("measure")["value"].agg(list)
    assert (values["shift_by_place"], values["nearness"], values["outcome_gap"]) == ([8, 2], [6], [5])


def test_a_put_object_rises_only_in_its_own_box():
    result = found(boxes_tracker, "put_shift")
    assert result.value("shift", scope="queried", of="logit", role="put") > 20
    assert abs(result.value("shift", scope="irrelevant", of="logit", role="put")) < 1
    assert result.rows("excess", scope="queried", of="rank")["high"].item() < 0


def test_erasure_finds_the_tag_on_the_object_in_the_layers_before_it_is_read():
    result = found(boxes_tracker, "erase")

    def success(token, layer, method):
        return result.value("success", operation="remove", token=token, layer=layer, method=method)

    assert success("object", 1, "tag") > 0.8 and success("object", 2, "tag") > 0.5
    assert success("object", 3, "tag") == 0
    assert result.rows("effect", operation="remove", token="object")["low"].item() > 0.25
    assert result.value("effect", operation="remove", token="box_id") == 0
    assert result.value("every_layer_effect", operation="remove", token="object") > 0.5
    assert result.value("found", operation="remove", token="box_id") > 0.5
    assert verdicts(result, "erase")[:2] == ["holds", "not measured"]
    assert "move_out" not in set(result.estimates["operation"])
    assert any(note.startswith("MOVE-OUT was not measured") for note in boxes_tracker().notes)


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("pen cup map", "enumeration"),
        ("map hat", "neighbour"),
        ("egg hat", "neighbour"),
        ("pen", "other"),
        ("egg", None),
    ],
)
def test_a_wrong_object_is_an_enumeration_a_neighbour_or_neither(said, kind):
    boxes = ", ".join(f"the {name} is in Box {box}" for box, name in enumerate(["pen", "cup", "map", "egg", "hat"]))
    story, names = read(f"{boxes}. Box 3 contains").story, frozenset(said.split())
    assert error_kind(story, names, names - {"egg"}) == kind


def test_more_force_works_where_the_tag_is_read_and_never_on_the_box():
    result = found(boxes_tracker, "erase_variants", layers=(1, 3))

    def success(method, layer):
        return result.rows("success", token="object", method=method, layer=layer)["value"].max()

    assert success("up to it", 3) > 0.8 and success("from it on", 1) > 0.8 and success("remove tag negated", 1) > 0.8
    assert success("one layer", 3) == success("from it on", 3) == success("remove tag negated", 3) == 0
    pushes = result.rows("success", token="object", layer=1, strength=1).set_index("method")["value"]
    assert pushes["remove tag negated"] > pushes["random push as large"]
    assert not result.rows("target", token="box_id", method="remove tag negated", strength=1)["value"].any()


def test_nulling_works_on_the_object_at_each_place_of_the_story():
    result = found(boxes_tracker, "erase_along", layers=(1,), operations=2)
    keys = {"tag": "remove tag", "kinds": "all"}
    nulled = result.rows("success", token="object", method="tag", **keys)
    assert nulled["phrase"].tolist() == [4, 5] and (nulled["value"] > 0.7).all()
    assert not result.rows("success", token="box_id", method="tag", **keys)["value"].any()


def test_a_remove_that_names_its_object_is_patched_by_content_and_not_by_place():
    result = found(boxes_tracker, "remove_patching")

    def returned(part, method):
        return result.rows("returned", donor="other object", part=part, method=method)["value"].tolist()

    assert returned("object", "one layer") == returned("phrase", "from it on") == [1, 1, 0]
    assert returned("object", "up to it") == [1, 1, 1] and returned("full stop", "one layer") == [0, 0, 0]
    assert not result.rows("returned", donor="same object, other place")["value"].any()


def test_a_global_remove_fails_all_three_scenarios_and_is_repaired():
    result = found(boxes_tracker, "failures", layers=(1, 3))
    for scenario in ("no_op", "shared_label", "reintroduction"):
        assert result.value("excess", scenario=scenario) == 1
        assert result.value("effect", scenario=scenario) > 0.4
        assert result.value("found", scenario=scenario) > 0.9
    assert verdicts(result, "failures") == ["holds"] * 5


def test_a_model_that_any_remove_throws_off_is_not_said_to_remove_globally():
    result = found(boxes_tracker, "failures", gives_up=True, layers=(1,), trials=4)
    assert result.value("excess", scenario="no_op") == 1
    assert verdicts(result, "failures")[:3] == ["confounded"] * 3


def test_probes_find_the_local_state_once_it_arrives_and_never_the_global_one():
    result = found(boxes_tracker, "state_probes", layers=(2, 4))
    assert result.value("by_layer", target="local", metric="F1", layer=4) > 0.9
    assert result.value("by_layer", target="local", metric="F1", layer=2) < 0.5
    assert result.rows("gain", target="local")["low"].item() > 0.1
    assert result.value("chosen", target="global", metric="non_trivial", readout="probe") < 0.75
    assert result.value("chosen", target="mention", metric="all", readout="bag of tokens") == 1
    assert "confounded" in result.rows("gain", target="mention")["detail"].item()
    assert verdicts(result, "state_probes")[:2] == ["holds", "holds"]


def test_tags_are_read_where_they_were_planted():
    result = found(boxes_tracker, "tag_probes", layers=(1,))
    assert result.value("by_kind", target="object", kind="remove") > 0.6  # Each probe sees about three.
    assert result.value("chosen", target="box_id", metric="box", readout="probe") > 0.9
    assert result.value("chosen", target="box_id", metric="pair", readout="majority") > 0.85
    assert result.value("balanced", target="box_id", readout="majority") == pytest.approx(0.5, abs=0.02)
    assert result.value("balanced", target="box_id", readout="probe") > 0.7
    # With one operation, the counts of tokens give its tag away.
    assert result.value("balanced", target="box_id", readout="bag of tokens") > 0.7
    assert verdicts(result, "tag_probes")[1] == "confounded"


@pytest.mark.parametrize("study", ["state_probes", "tag_probes"])
def test_a_full_disk_is_not_blamed_on_the_model(study, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=100))
    with pytest.raises(NoRoom, match="TMPDIR"):
        TRACKING[study].run(boxes_tracker(examples=100))


def test_an_untrained_model_decides_no_claim():
    def boxes_untrained():
        task = stored_task(examples=100)
        return Context(Subject(ToyBackend(random_model(task.vocabulary, layers=1))), task)

    for study in ("behavior", "state_probes"):
        assert set(verdicts(found(boxes_untrained, study), study)) == {"not measured"}


@pytest.mark.parametrize("study", ["circuit", "subspace", "rank_shift", "erase"])
def test_a_weak_model_is_called_so(study):
    model = random_model(stored_task().vocabulary)
    with pytest.raises(NotMeasurable, match="too weak"):
        TRACKING[study].run(Context(Subject(ToyBackend(model)), stored_task()))
