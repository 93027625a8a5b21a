import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_model, small_data

from toylab.errors import UserError
from toylab.model import AttentionRule, Decoder, Hook, ModelSettings
from toylab.model.cache import KVCache
from toylab.model.positions import Alibi, rotary_angles, rotate
from toylab.model.shortcuts import Linear, gelu
from toylab.settings import parse_settings

DATA = small_data()
TOKENS = DATA.batch(0, 1, 4).tokens


def test_gelu_without_gradients_is_torchs():
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e10, 1e10])])
    torch.testing.assert_close(gelu(x), torch.nn.functional.gelu(x, approximate="tanh"), atol=1e-6, rtol=1e-6)


def test_gelu_by_a_sigmoid_has_the_derivatives_of_torchs_own():
    x = torch.linspace(-12, 12, 2001, requires_grad=True)
    found = []
    for y in (gelu(x, training=True), torch.nn.functional.gelu(x, approximate="tanh")):
        (first,) = torch.autograd.grad(y.sin().sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append([y, first, *torch.autograd.grad(again.sum(), x)])
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-5)


def test_the_papers_decoder():
    model = Decoder(ModelSettings(), 83, range(73, 83))
    assert sum(parameter.numel() for parameter in model.parameters()) == 12_658_176
    assert torch.equal(model.untied_output, model.embedding.weight[73:])
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            assert parameter.std().item() == pytest.approx(0.02, rel=0.05)
        else:
            assert (parameter == name.endswith("norm.weight")).all()


def test_only_the_counts_are_untied():
    model = random_model(DATA.vocabulary)
    same = (model.unembedding() == model.embedding.weight).all(dim=1)
    assert (~same).nonzero()[:, 0].tolist() == list(DATA.vocabulary.counts)


@given(cuts=st.sets(st.integers(1, TOKENS.shape[1] - 1), max_size=8), qk_norm=st.booleans())
def test_cached_passes_equal_one_uncached_pass(cuts, qk_norm):
    model, cache = random_model(DATA.vocabulary, qk_norm=qk_norm), KVCache()
    with torch.no_grad():
        parts = torch.arange(TOKENS.shape[1]).tensor_split(sorted(cuts))
        cached = torch.cat([model(TOKENS[:, part], positions=part[None], hook=cache) for part in parts], dim=1)
        torch.testing.assert_close(cached, model(TOKENS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("keep_from", [0, 20, TOKENS.shape[1] - 1])
def test_shortcuts_change_no_logit(layers, keep_from):
    model = random_model(DATA.vocabulary, layers=layers, qk_norm=True)
    torch.testing.assert_close(
        model(TOKENS, keep_from=keep_from), model(TOKENS, hook=Hook())[:, keep_from:], atol=1e-5, rtol=1e-5
    )


def test_bfloat16_still_tells_late_positions_apart():
    with torch.autocast("cpu", torch.bfloat16):
        angles = rotary_angles(torch.tensor([[300, 301]]), ModelSettings())
        turned = rotate(torch.ones(1, 2, 1, 64, dtype=torch.bfloat16), angles)
    assert angles[0, :, 0, 0].tolist() == [300, 301]
    assert (turned[0, 0] - turned[0, 1]).abs().max() > 0.5


def test_the_compilers_rotation_is_the_same():
    x, angles = torch.randn(2, 9, 3, 64), rotary_angles(torch.arange(9)[None], ModelSettings())
    torch.testing.assert_close(torch.compile(rotate, backend="eager", fullgraph=True)(x, angles), rotate(x, angles))


def test_a_large_product_in_training_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(Linear, "convolves", True)
    torch.manual_seed(0)
    layer, x, upstream = Linear(8, 12), torch.randn(16, 90, 8, requires_grad=True), torch.randn(16, 70, 12)
    inputs = [x, *layer.parameters()]
    ours, plain = layer(x[:, 20:]), x[:, 20:] @ layer.weight.T + layer.bias
    assert ours.grad_fn.name() != torch.nn.functional.linear(x, layer.weight, layer.bias).grad_fn.name()
    torch.testing.assert_close(ours, plain)
    for a, b in zip(*(torch.autograd.grad((y * upstream).mean(), inputs) for y in (ours, plain)), strict=True):
        torch.testing.assert_close(a, b, atol=1e-7, rtol=1e-4)


def test_alibi_has_the_published_slopes():
    """Eight heads halve from 1/2. Twelve add four more, half a step above the first four."""
    halves = [2.0**-n for n in range(1, 9)]
    for heads, slopes in ((8, halves), (12, halves + [slope * 2**0.5 for slope in halves[:4]]), (1, [2.0**-8])):
        assert Alibi(heads)(torch.tensor([[[3]]])).flatten().tolist() == pytest.approx([-3 * x for x in slopes])


@pytest.mark.parametrize("positions", ["rope", "none", "learned", "alibi"])
def test_each_kind_of_position_tells_what_it_should(positions):
    """One layer, so that without positions the last token sees a bag of tokens."""
    model, at = random_model(DATA.vocabulary, layers=1, positions=positions), torch.arange(TOKENS.shape[1])[None]
    swapped = torch.cat([TOKENS[:, :-1].flip(1), TOKENS[:, -1:]], dim=1)
    sees_order = not torch.allclose(model(TOKENS)[:, -1], model(swapped)[:, -1], atol=1e-3)
    sees_a_shift = not torch.allclose(model(TOKENS), model(TOKENS, positions=at + 7), atol=1e-3)
    assert (sees_order, sees_a_shift) == (positions != "none", positions == "learned")


def test_stored_names_and_the_order_of_parameters_stay_as_checkpoints_have_them():
    model = random_model(DATA.vocabulary, layers=1, qk_norm=True)
    stored = {tensor.data_ptr(): name for name, tensor in model.state_dict().items()}
    parts = "attn_norm query key value query_norm key_norm attn_out mlp_norm mlp_in mlp_out".split()  # noqa: SIM905
    assert [stored[parameter.data_ptr()] for parameter in model.parameters()] == [
        "untied_output",
        "embedding.weight",
        *(f"blocks.0.{part}.{kind}" for part in parts for kind in ("weight", "bias")),
        "final_norm.weight",
        "final_norm.bias",
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": 4, "width": 12}, "a multiple of 8"),
        ({"heads": 4, "width": 14, "positions": "none"}, "a multiple of 4"),
        ({"lookback_heads": 1, "positions": "alibi"}, "needs rotary positions"),
        ({"layers": 10**9}, "model.layers=1000000000 is not valid"),
        ({"layers": 200, "width": 8192}, "the limit is 2,000,000,000"),
        ({"positions": "sinusoidal"}, "'rope', 'none', 'learned' or 'alibi'"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        parse_settings(ModelSettings, changes, "model")


def test_attention_on_a_gpu_is_kept_off_cudnn(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    allowed, x = [], torch.zeros(1, 3, 1, 4).as_subclass(OnGpu)

    def kernel(q, *_, **__):
        allowed.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return q

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    for queries in (x, x[:, -1:]):
        AttentionRule(1.0).attend_causally(queries, x, x)
    assert allowed == [(False, True)] * 2 and torch.backends.cuda.cudnn_sdp_enabled()
