"""Hybrids and state-space models, against stock transformers with plain hooks."""

import functools
from dataclasses import replace

import pytest
import torch
from families import tiny_model

from pretrained_bridge.backend import TransformersBackend
from pretrained_bridge.layout import BlockLayout, Unsupported
from pretrained_bridge.self_check import checked_backend
from pretrained_bridge.stock_generator import HybridSubject, StockGenerator
from toylab.subject import Add, Head, Read, Unreachable, zero_heads
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding

DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 2,
    "head_dim": 8,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_key_value_heads": 2},
    "qwen3_next": DELTA | EXPERTS,
    "qwen3_5_text": DELTA,
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_key_value_heads": 2,
        **dict.fromkeys(("head_dim", "mamba_head_dim", "ssm_state_size", "chunk_size"), 8),
        "mamba_num_heads": 8,
        "n_groups": 1,
    },
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
}
EXAMPLES = [Example(tuple(range(7, 7 + 3 * n, 3)), n, {"at": [range(2, 4)]}, {}, 0) for n in (11, 6)]
LAST = {"y": Read("logits", [[10], [5]])}
PUSH = torch.linspace(-2, 2, 32)


@functools.cache
def subject_of(family):
    return HybridSubject(checked_backend(tiny_model(family, **FAMILIES[family]), 2048), None, None)


def stock_logits(subject, tokens):
    return subject.backend.model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def at_the_span(change):
    return lambda x: torch.cat([x[:, :2], change(x[:, 2:4]), x[:, 4:]], dim=1)


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_edit_of_the_stream_is_that_of_a_plain_hook_in_reading_and_in_writing(family):
    subject, edits = subject_of(family), [Add("resid_post", "at", 1, PUSH)]
    clean, edited = subject.run_each(EXAMPLES, LAST, [[], edits])["y"][:, :, 0]
    outputs = subject.generate(EXAMPLES, Decoding(3), edits)
    assert subject.generate(EXAMPLES, Decoding(3)) == subject.generate_each(EXAMPLES, Decoding(3), [[]])[0]
    assert not clean.allclose(edited, atol=1e-2)
    close(clean, torch.stack([stock_logits(subject, example.tokens) for example in EXAMPLES]))
    with subject.backend.blocks[0].register_forward_hook(lambda _, __, x: at_the_span(PUSH.add)(x)):
        close(edited, torch.stack([stock_logits(subject, example.tokens) for example in EXAMPLES]))
        for example, output in zip(EXAMPLES, outputs, strict=True):
            assert output == tuple(int(stock_logits(subject, example.tokens + output[:n]).argmax()) for n in range(3))


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "qwen3_5_text", "nemotron_h"])
def test_heads_are_ablated_in_the_layers_that_have_them(family):
    subject = subject_of(family)
    assert subject.heads == [Head(2, head) for head in range(1, 5)]
    assert subject.layers_with("mlp_out") == ([3] if family == "nemotron_h" else [1, 2, 3])
    with pytest.raises(Unreachable, match="that layer has no attention"):
        subject.run(EXAMPLES, {"z": Read("z", "at", 1)})

    ours = subject.run(EXAMPLES, LAST, zero_heads([Head(2, 2)], [[10], [5]]))["y"][0, 0]
    attention = BlockLayout.of(subject.backend.blocks[1]).attention
    projection = attention.out_proj if family == "lfm2" else attention.o_proj

    def silence(_, inputs):
        inputs[0][:, -1, 8:16] = 0

    with projection.register_forward_pre_hook(silence):
        close(ours, stock_logits(subject, EXAMPLES[0].tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hybrid_that_is_run_in_parts_fails_its_check(family, monkeypatch):
    start = TransformersBackend.__init__

    def as_if_attention_were_all(backend, *arguments):
        start(backend, *arguments)
        backend.mixing = "attention"

    model = subject_of(family).backend.model
    monkeypatch.setattr(TransformersBackend, "__init__", as_if_attention_were_all)
    with pytest.raises(Unsupported, match="differ from the model's own"):
        checked_backend(model, 2048)


def test_a_part_that_is_taken_for_another_fails_the_check(monkeypatch):
    model, of = subject_of("lfm2").backend.model, BlockLayout.of
    monkeypatch.setattr(BlockLayout, "of", lambda block: replace(of(block), mlp=block.ffn_norm))
    with pytest.raises(Unsupported, match="residual sums"):
        checked_backend(model, 2048)


def test_the_stock_loop_writes_what_is_forced():
    generator = StockGenerator(tiny_model("llama"), 99, None, "")
    prompt = Example((3, 4), 2, {}, {}, 0)
    (forced,) = generator.generate([prompt], Decoding(3, force=lambda _, output: None if output else 7))
    assert forced == (7, *generator.generate([Example((3, 4, 7), 3, {}, {}, 0)], Decoding(2))[0])
