"""What is rebuilt from a model's weights is what the model does, or is refused: under a user's own parts too."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from circuits.random_pairs import VOCABULARY, random_pairs, random_subject, recorded
from families import tiny_model
from planted import targeted_counter
from simulated_gpu import simulated_gpu
from torch.utils._pytree import tree_map_only

from pretrained_bridge.backend import TransformersBackend
from toylab import Attention, Block, Decoder, Head, Subject, UserError, attribute_logits, find_circuit, head_tables
from toylab.circuits.attribution import rank_edges
from toylab.circuits.edge_patching import EdgePatcher
from toylab.circuits.graph import Node
from toylab.circuits.pairs import LAST, partition
from toylab.circuits.roles import describe_heads

STANDARD = Decoder.unembed
OWN_WEIGHTS = torch.randn(VOCABULARY, 16, generator=torch.Generator().manual_seed(0))
LINEAR = {
    "scaled": lambda self, x: 4 * STANDARD(self, x),
    "with its own weights": lambda self, x: F.linear(self.final_norm(x), OWN_WEIGHTS, OWN_WEIGHTS[:, 0]),
    "without a norm": lambda self, x: x @ OWN_WEIGHTS.T,
    "with a token ruled out": lambda self, x: STANDARD(self, x).index_fill(-1, torch.tensor([0]), -torch.inf),
}


@pytest.mark.parametrize("unembed", LINEAR)
def test_attributions_add_up_under_a_linear_unembed_of_ones_own(monkeypatch, unembed):
    monkeypatch.setattr(Decoder, "unembed", LINEAR[unembed])
    subject, (clean, _, right, wrong) = random_subject(), random_pairs()
    totals = attribute_logits(subject, clean, right, wrong).groupby("example")["logit"].sum()
    for total, example, good, bad in zip(totals, clean, right, wrong, strict=True):
        logits = subject.backend.model(torch.tensor([example.tokens]))[0, -1]
        assert total == pytest.approx(float(logits[good].mean() - logits[bad]), abs=1e-3)


def test_the_ov_table_follows_a_scaled_unembed(monkeypatch):
    _, plain = head_tables(random_subject(), Head(1, 2))
    monkeypatch.setattr(Decoder, "unembed", LINEAR["scaled"])
    pd.testing.assert_frame_equal(head_tables(random_subject(), "L1H2")[1], 4 * plain, atol=1e-4)


def test_under_an_unembed_that_is_not_linear_only_discovery_works(monkeypatch):
    context = targeted_counter()
    subject, pairs = context.subject, context.task.contrasts("evaluation", 8)[-1]
    plain = find_circuit(subject, *pairs.columns, spans=[], controls=0)
    monkeypatch.setattr(Decoder, "unembed", lambda self, x: 3 * STANDARD(self, x).asinh())
    circuit = find_circuit(subject, *pairs.columns, spans=[], controls=0)
    assert set(circuit.heads) == set(plain.heads) and circuit.nodes["direct"].isna().all()
    row = circuit.trials.iloc[0]
    pair = pairs.pairs[row["pair"]]
    logits = subject.backend.model(torch.tensor([pair.clean.tokens]))[0, -1].detach()
    assert row["clean"] == pytest.approx(float(logits[pair.right[0]] - logits[pair.wrong[0]]), abs=1e-3)
    clean, _, right, wrong = pairs.columns
    for call in (lambda: attribute_logits(subject, clean, right, wrong), lambda: head_tables(subject, Head(3, 3))):
        with pytest.raises(UserError, match="not a linear map"):
            call()


def test_a_last_norm_that_does_more_than_scale_is_refused():
    subject, (clean, _, right, wrong) = random_subject(), random_pairs()
    subject.backend.model.final_norm.register_forward_hook(lambda *call: call[-1].tanh())
    with pytest.raises(UserError, match="not a linear map"):
        attribute_logits(subject, clean, right, wrong)


@pytest.mark.parametrize(
    ("part", "changed", "reason"),
    [
        (Attention, lambda forward: lambda self, x, *more: forward(self, 2 * x, *more), "do not give its q"),
        (Block, lambda forward: lambda self, *given: 0.5 * forward(self, *given), "do not add up"),
    ],
)
def test_head_tables_and_a_circuits_test_refuse_a_block_that_is_more_than_its_weights(
    monkeypatch, part, changed, reason
):
    context = targeted_counter()
    pairs = context.task.contrasts("evaluation", 8)[-1].columns
    circuit = find_circuit(context.subject, *pairs, spans=[], controls=0)
    monkeypatch.setattr(part, "forward", changed(part.forward))
    with pytest.raises(UserError, match=reason):
        head_tables(random_subject(), Head(1, 2))
    with pytest.raises(UserError, match="cannot be taken apart"):
        circuit.test(context.subject, *pairs)


def test_a_circuit_is_not_tested_in_a_model_of_another_depth():
    pairs = random_pairs(6)
    context = targeted_counter()
    circuit = find_circuit(context.subject, *context.task.contrasts("evaluation", 8)[-1].columns, spans=[], controls=0)
    with pytest.raises(UserError, match="of another shape"):
        circuit.test(random_subject(layers=4, heads=4), *pairs)


def on_gpu(module):
    """As accelerate places it: each module that has weights moves its inputs to them."""

    def move(_, arguments, options):
        return tree_map_only(torch.Tensor, lambda x: x.to("cuda"), (arguments, options))

    for each in module.to("cuda").modules():
        if each.state_dict():
            each.register_forward_pre_hook(move, with_kwargs=True)


def test_the_lenses_and_discovery_give_the_same_with_weights_on_two_devices():
    def results(model):
        subject, (clean, _, right, wrong) = Subject(TransformersBackend(model, 64)), random_pairs()
        pairs, _, recording = recorded(subject, count=2)
        nodes = [Node(layer, kind, head, LAST) for layer in (1, 2) for kind, head in (("head", 1), ("mlp", 0))]
        roles = describe_heads(recording, pairs, partition(pairs.clean, ["a", "b"]), nodes)
        return (
            attribute_logits(subject, clean, right, wrong),
            *head_tables(subject, Head(2, 1), range(5)),
            pd.DataFrame(rank_edges(recording, steps=1, most=5).values()),
            pd.DataFrame(EdgePatcher(recording).run_among(nodes).metric.tolist()),
            pd.DataFrame(roles.values()),
        )

    expected = results(tiny_model("qwen3"))
    with simulated_gpu() as gpu:
        model = tiny_model("qwen3")
        for module in (*model.model.layers[1:], model.model.norm, model.lm_head):
            on_gpu(module)
        found = results(model)
    assert gpu.operations
    for table, other in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(table, other, atol=1e-4)
