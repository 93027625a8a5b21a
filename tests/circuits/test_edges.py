"""Real edge patching and its estimate, against a dense implementation and against the models' own passes."""

from collections import defaultdict
from random import Random

import pytest
import torch
from circuits.dense import run_densely
from circuits.random_pairs import edges_of, metric_of, random_subject, recorded
from families import tiny_model

from pretrained_bridge.backend import TransformersBackend
from toylab.circuits import attribute_logits
from toylab.circuits.attribution import rank_edges, with_everything_kept
from toylab.circuits.edge_patching import EdgePatcher
from toylab.circuits.graph import EMBEDDING, connected, nodes_of
from toylab.errors import UserError
from toylab.subject import Subject


def all_edges(recording):
    return edges_of(recording.graph.wiring_among(recording.graph.nodes()))


@pytest.mark.parametrize("changes", [{}, {"positions": "alibi", "mlp_ratio": 0}, {"positions": "learned", "layers": 3}])
def test_a_circuit_runs_as_it_would_with_a_whole_stream_for_each_input(changes):
    subject = random_subject(**changes)
    pairs, owners, recording = recorded(subject, count=2)
    patcher, every, outcome = EdgePatcher(recording), all_edges(recording), None
    kept = Random(0).sample(every, len(every) * 2 // 3)
    # The second circuit uses the work of the first.
    for edges in (set(kept), set(kept[10:])):
        outcome = patcher.run(connected(edges), like=outcome)
        for row, (clean, corrupted) in enumerate(zip(pairs.clean, pairs.corrupted, strict=True)):
            logits, _ = run_densely(
                subject.backend.model, clean.tokens, corrupted.tokens, owners[row], edges.__contains__
            )
            assert float(outcome.metric[row]) == pytest.approx(float(metric_of(logits, pairs, row)), abs=1e-4)
            assert all(abs(outcome.metric[row] - end[row]) > 1e-3 for end in recording.ends)


def test_the_nodes_that_are_counted_are_those_between_a_changed_token_and_the_logits():
    *_, recording = recorded(random_subject())
    graph = recording.graph
    every = [node for span in graph.sees for node in graph.senders(span) if node.kind != EMBEDDING]
    assert graph.nodes() == nodes_of(connected(edges_of(graph.wiring_among(every))))
    assert (len(graph.nodes()), len(every)) == (15, 24)


def test_estimates_are_the_gradients_of_the_edges_when_the_inputs_are_close():
    """So near, the integral is the plain gradient of a weight on each edge, which the dense version can give."""
    subject = random_subject()
    model = subject.backend.model
    model.embedding.weight[:] = model.embedding.weight[0] + 0.004 * model.embedding.weight.clone()
    model.untied_output *= 5
    pairs, owners, recording = recorded(subject, count=2)
    weights = defaultdict(lambda: torch.ones((), requires_grad=True))
    for row, (clean, corrupted) in enumerate(zip(pairs.clean, pairs.corrupted, strict=True)):
        logits, _ = run_densely(model, clean.tokens, corrupted.tokens, owners[row], weights.__getitem__)
        metric_of(logits, pairs, row).backward()
    gap = (recording.ends[0] - recording.ends[1]).sum()
    exact = {edge: float(weight.grad / gap) for edge, weight in weights.items() if weight.grad}
    estimates, largest = rank_edges(recording, steps=1, most=10_000), max(map(abs, exact.values()))
    assert len(exact) > 50
    assert {edge: estimates.get(edge, 0) for edge in exact} == pytest.approx(exact, abs=0.02 * largest)
    assert all(abs(value) < 0.02 * largest for edge, value in estimates.items() if edge not in exact)


def test_the_ranking_does_not_depend_on_the_memory_budget():
    estimates = [rank_edges(recorded(random_subject(memory))[2], steps=2, most=10_000) for memory in (None, 0.01)]
    assert estimates[1] == pytest.approx(estimates[0], abs=1e-4)
    assert list(map(abs, estimates[0].values())) == sorted(map(abs, estimates[0].values()), reverse=True)


PARALLEL = {"use_parallel_residual": True}
FAMILIES = [(name, {}) for name in ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2", "persimmon", "glm4")]
FAMILIES += [("granite", {"logits_scaling": 3.0, "residual_multiplier": 0.5}), ("cohere", {"logit_scale": 0.3})]
FAMILIES += [("gpt_oss", {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2})]


@pytest.mark.parametrize(
    ("family", "changes"), [*FAMILIES, ("gpt_neox", PARALLEL), ("phi3", {"num_key_value_heads": 2})]
)
def test_all_edges_together_are_the_stock_model(family, changes):
    model = tiny_model(family, **changes | ({"head_dim": 8} if family == "glm4" else {}))
    subject = Subject(TransformersBackend(model, 100))
    pairs, _, recording = recorded(subject)
    logits = [model(torch.tensor([example.tokens])).logits[0, -1] for example in pairs.clean]
    stock = torch.stack([metric_of(each, pairs, row) for row, each in enumerate(logits)])
    assert (stock - recording.ends[1]).abs().min() > 1e-3
    torch.testing.assert_close(
        EdgePatcher(recording).run_among(recording.graph.nodes()).metric, stock, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(with_everything_kept(recording), stock, atol=1e-4, rtol=0)
    assert set(rank_edges(recording, steps=1, most=200)) <= set(all_edges(recording))

    total = torch.tensor(attribute_logits(subject, pairs.clean, 7).groupby("example")["logit"].sum().tolist())
    cap = recording.parts.softcap
    torch.testing.assert_close(
        cap * (total / cap).tanh() if cap else total, torch.stack(logits)[:, 7], atol=1e-4, rtol=0
    )


def test_a_model_that_is_more_than_its_parts_is_refused():
    with pytest.raises(UserError, match=r"cannot be taken apart .* share keys and values"):
        recorded(Subject(TransformersBackend(tiny_model("gemma4_text"), 100)))
    scaled = tiny_model("llama")
    scaled.model.layers[0].self_attn.o_proj.register_forward_hook(lambda _, __, output: output / 2)
    *_, recording = recorded(Subject(TransformersBackend(scaled, 100)))
    with pytest.raises(UserError, match="do not give its output"):
        with_everything_kept(recording)
