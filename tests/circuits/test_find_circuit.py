"""Discovery finds what was planted and nothing else, and refuses what it cannot explain."""

import functools
import math
from dataclasses import replace

import pandas as pd
import pytest
from circuits.random_pairs import random_pairs, random_subject
from planted import broad_counter, last_needle_counter, targeted_counter

from toylab.circuits import discovery, find_circuit, plot_circuit, recording
from toylab.errors import UserError
from toylab.subject import Head


def contrast(model, name, count=12):
    return next(each for each in model().task.contrasts("evaluation", count) if each.name == name)


@functools.cache
def circuit_of(model, name):
    # The last needle changes its role in a few pairs only, and the search must see some of those.
    pairs = contrast(model, name, 40 if model is last_needle_counter else 12)
    return find_circuit(model().subject, *pairs.columns, spans=pairs.spans, controls=2)


def wires(circuit):
    return {f"{edge.sender} > {edge.receiver} {edge.input}" for edge in circuit.kept}


def test_the_broad_counter_is_found_edge_for_edge_without_its_unused_counter():
    circuit = circuit_of(broad_counter, "count")
    assert wires(circuit) == {
        "embedding@changed > L1MLP@changed mlp",
        "L1MLP@changed > L2H2@last k",
        "L2H2@last > L3MLP@last mlp",
        "L3MLP@last > logits logits",
    }
    assert circuit.heads == [Head(2, 2)]
    assert circuit.nodes.set_index("node").loc["L2H2@last", "role"] == "broad retrieval"


@pytest.mark.parametrize(
    ("model", "name", "parts"),
    [
        (last_needle_counter, "count", {"L1H1", "L1MLP", "L2H1", "L3MLP"}),
        (targeted_counter, "count", {"L1H2", "L1MLP"}),
        (targeted_counter, "next_needle", {"L1H1", "L1MLP", "L3H3"}),
        (targeted_counter, "progress", {"L1H2", "L2H2", "L2MLP", "L3H3"}),
    ],
)
def test_each_kind_of_pair_finds_its_own_part_of_a_planted_mechanism(model, name, parts):
    circuit = circuit_of(model, name)
    assert {node.split("@")[0] for node in circuit.nodes["node"]} == parts
    assert circuit.faithfulness == pytest.approx(1, abs=0.1)


def test_the_retrieval_head_learns_which_needle_through_its_keys_and_how_far_through_its_query():
    for name, inputs in (("next_needle", {"k"}), ("progress", {"q"})):
        edges = circuit_of(targeted_counter, name).kept
        assert {edge.input for edge in edges if edge.receiver.part == "L3H3" and edge.sender.layer} == inputs
    nodes = circuit_of(targeted_counter, "progress").nodes.set_index("node")
    assert nodes.loc["L2H2@last", "role"] == "previous token"
    assert nodes.loc["L3H3@last", "role"] == "targeted retrieval; promotes the answer"
    assert nodes.loc["L3H3@last", ["T_h", "direct", "copies"]].tolist() == pytest.approx([1, 1, 1], abs=0.02)


def test_controls_fail_where_the_circuit_passes():
    circuit = circuit_of(targeted_counter, "progress")
    at_size = circuit.curve[circuit.curve["nodes"].isin([len(circuit.nodes), circuit.possible_nodes])]
    values = at_size.set_index("trial")["value"]
    assert values[["found", "everything"]].tolist() == pytest.approx([1, 1], abs=0.02)
    assert values[["random nodes", "other heads", "knocked out"]].abs().max() < 0.1
    assert values["random nodes knocked out"] > 0.4


def test_a_part_that_works_against_the_answer_is_kept():
    """A copy of the retrieval head takes back half of what it writes, so without it faithfulness would be 2."""
    model = targeted_counter.__wrapped__()
    attention, dim = model.subject.backend.model.blocks[2].attn, model.subject.backend.model.config.head_dim
    for linear in (attention.query, attention.key, attention.value):
        linear.weight[:dim] = linear.weight[2 * dim : 3 * dim]
    attention.out.weight[:, :dim] = -0.5 * attention.out.weight[:, 2 * dim : 3 * dim]
    circuit = find_circuit(model.subject, *contrast(targeted_counter, "progress", 8).columns, controls=0)
    effects = circuit.nodes.set_index("node")["effect"]
    assert effects[["L3H3@last", "L3H1@last"]].tolist() == pytest.approx([2, -1], abs=0.05)
    assert circuit.heads[0] == Head(3, 3)


def test_a_node_whose_loss_is_made_up_for_is_ranked_by_its_edge():
    nodes = pd.DataFrame({"node": ["plain", "repaired", "untried"], "effect": [0.2, 0.0, -0.1]})
    edges = pd.DataFrame(
        {
            "sender": ["repaired", "repaired", "plain", "untried"],
            "effect": [0.3, -0.25, 0.9, math.nan],
            "kept": [True, True, False, True],
        }
    )
    ranked = discovery._by_importance(nodes, edges)
    assert list(zip(ranked["node"], ranked["importance"], strict=True)) == [
        ("repaired", 0.3),
        ("plain", 0.2),
        ("untried", 0.1),
    ]


def test_faithfulness_comes_from_pairs_that_the_search_did_not_see():
    """The held-out pairs need another part of the model, so a circuit that had seen them would pass."""
    searched, other = (contrast(targeted_counter, name, 8) for name in ("count", "progress"))
    both = replace(searched, pairs=[*searched.pairs, *other.pairs])
    circuit = find_circuit(targeted_counter().subject, *both.columns, spans=[], held_out=range(8, 16), controls=0)
    assert set(circuit.trials["pair"]) == set(range(8, 16))
    assert abs(circuit.faithfulness) < 0.1
    assert "does not explain the model" in str(circuit)
    assert "does not explain" not in str(circuit_of(broad_counter, "count"))
    again = circuit.test(targeted_counter().subject, *searched.columns).query("trial == 'found'")
    assert again["metric"].tolist() == pytest.approx(again["clean"].tolist(), rel=0.05)


def test_a_pair_that_the_search_saw_is_not_held_out_the_other_way_round():
    clean, corrupted, right, wrong = contrast(broad_counter, "count", 6).columns
    clean, corrupted = ([replace(example, group=0) for example in each] for each in (clean, corrupted))
    twice = clean + corrupted, corrupted + clean, right + wrong, wrong + right
    unseen = set(find_circuit(broad_counter().subject, *twice, controls=0).trials["pair"])
    assert len(unseen) == 6
    assert unseen == {(index + 6) % 12 for index in unseen}


def test_an_untrained_model_has_no_circuit():
    circuit = find_circuit(broad_counter().untrained(), *contrast(broad_counter, "count").columns)
    assert not circuit
    assert circuit.heads == []
    assert math.isnan(circuit.faithfulness)
    assert str(circuit).startswith("No circuit. The model does not do this task")
    with pytest.raises(UserError, match="no circuit to draw"):
        plot_circuit(circuit)


def test_the_diagram_names_every_node_and_keeps_tokens_as_text(tmp_path):
    circuit = circuit_of(broad_counter, "count")
    figure = plot_circuit(replace(circuit, example=circuit.example.assign(clean="$\\x$")))
    figure.savefig(tmp_path / "circuit.pdf")
    texts = " ".join(text.get_text() for text in figure.axes[0].texts)
    assert all(name in texts for name in ("L1 MLP", "L2H2", "L3 MLP", "broad retrieval", "changed"))
    assert "strongest 2 nodes" in plot_circuit(circuit, most_nodes=2).axes[0].get_title("left")


CLEAN, CORRUPTED, RIGHT, WRONG = random_pairs(4)
SHORTER = [*CORRUPTED[:2], CORRUPTED[2].through(5), CORRUPTED[3]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupted": SHORTER}, r"do not align: clean\[2\] has 10 tokens, and corrupted\[2\] has 6"),
        ({"corrupted": CORRUPTED[:3]}, "4 clean examples and 3 corrupted"),
        ({"corrupted": CLEAN}, "are the same, so the metric cannot differ"),
        ({"wrong": RIGHT}, "are the same, so the metric cannot differ"),
        ({"right": RIGHT[:3]}, "right has 3 entries"),
        ({"right": [" Ann"] * 4}, "must hold token ids"),
        ({"wrong": [-1] * 4}, "ids from 0 to 19"),
        ({"clean": ["some text"] * 4}, "takes Examples"),
        ({"spans": ["aa"]}, "Unknown span 'aa'. Did you mean a"),
        ({"held_out": range(4)}, "its test needs others"),
        ({"held_out": [4]}, "from 0 to 3"),
        ({"target": 95}, "target in"),
        ({"most_nodes": 0}, "at least 1"),
    ],
)
def test_bad_pairs_get_one_line_before_any_pass(monkeypatch, changes, message):
    subject = random_subject()
    monkeypatch.delattr(recording.Recording, "of")
    with pytest.raises(UserError, match=message) as refusal:
        find_circuit(subject, **{"clean": CLEAN, "corrupted": CORRUPTED, "right": RIGHT, "wrong": WRONG} | changes)
    assert "\n" not in str(refusal.value)


def test_too_little_memory_is_refused_before_any_pass(monkeypatch):
    monkeypatch.setattr(recording, "free_bytes", lambda device: 1000)
    monkeypatch.delattr(recording.Recording, "of")
    with pytest.raises(UserError, match=r"4 pairs of up to 10 tokens need about .* GB"):
        find_circuit(random_subject(), CLEAN, CORRUPTED, RIGHT, WRONG)


def test_a_metric_that_does_not_differ_is_refused_before_the_search(monkeypatch):
    """The planted counter cannot tell one background letter from another."""
    context = broad_counter()
    clean, _, right, wrong = contrast(broad_counter, "count", 4).columns
    x, y = context.task.vocabulary.encode("xy")
    swapped = [replace(e, tokens=tuple({x: y, y: x}.get(token, token) for token in e.tokens)) for e in clean]
    monkeypatch.delattr(discovery, "rank_edges")
    with pytest.raises(UserError, match="The metric does not differ"):
        find_circuit(context.subject, clean, swapped, right, wrong)


def test_half_of_the_pairs_are_held_out_however_uneven_their_groups():
    clean, *others = contrast(broad_counter, "count").columns

    def held_out(groups, seed):
        grouped = [replace(example, group=group) for example, group in zip(clean, groups, strict=True)]
        circuit = find_circuit(broad_counter().subject, grouped, *others, spans=[], controls=0, seed=seed)
        return set(circuit.trials["pair"])

    for seed in range(3):
        unseen = held_out([0] * 5 + [1, 2, 3, 4, 5, 6, 7], seed)
        assert 5 <= len(unseen) <= 7 and len(unseen & set(range(5))) in (0, 5)
    with pytest.raises(UserError, match="10 of the 12 pairs share a group"):
        held_out([0] * 10 + [1, 2], 0)


def test_every_pair_that_is_named_is_tested_and_its_copies_leave_the_search():
    columns = [[*column, column[0]] for column in contrast(broad_counter, "count", 6).columns]
    circuit = find_circuit(broad_counter().subject, *columns, spans=[], held_out=iter([4, 5, 6]), controls=0)
    assert set(circuit.trials["pair"]) == {4, 5, 6} and circuit.copies == [0]
    assert "not given 1 pairs" in str(circuit)
