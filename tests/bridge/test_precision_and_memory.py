"""Precision, quantisation and the check of memory. Large models are configurations alone."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from families import saved, tiny_model
from simulated_gpu import simulated_gpu

from pretrained_bridge import Pretrained, load_pretrained, precision
from pretrained_bridge.backend import TransformersBackend
from pretrained_bridge.layout import Unsupported
from pretrained_bridge.settings import HfSettings
from toylab import Add, Read, UserError
from toylab.errors import NoRoom
from toylab.model import Hook

TEXT = "At dawn the baker mended a wooden gate"
LOGITS = {"logits": Read("logits", "answer_query")}
LONG = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131_072}
LLAMA_70B = LONG | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "vocab_size": 128_256}
QWEN_32B = LONG | {"hidden_size": 5120, "intermediate_size": 25_600, "num_hidden_layers": 64, "vocab_size": 151_936}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
W8A8 = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 8}}}}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Makes a model of a configuration, for a GPU whose free gigabytes are `planned.free`."""

    def plan(family, shape, **hf):
        transformers.AutoConfig.for_model(family, **shape).save_pretrained(tmp_path)
        return Pretrained(HfSettings(str(tmp_path), **hf), device="cuda")

    plan.free = 80
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (plan.free * 1e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500e9))
    return plan


@pytest.mark.parametrize(
    ("family", "shape", "tokens", "too_little", "enough"),
    [
        ("llama", LLAMA_70B, 1000, 141, 143),
        # bitsandbytes' and AWQ's copies of Llama 3.1 70B have about 40 GB, and one in 8 bits 73.
        ("llama", LLAMA_70B | {"quantization_config": NF4}, 1000, 39, 41),
        ("llama", LLAMA_70B | {"quantization_config": {"quant_method": "awq", "bits": 4}}, 1000, 38, 41),
        ("llama", LLAMA_70B | {"quantization_config": W8A8}, 1000, 72, 74),
        # 65.5 GB of weights, and 64 layers of 2,048 numbers for each token: 26.2 GB.
        ("qwen3", QWEN_32B, 100_000, 92, 96),
    ],
)
def test_what_fits_is_let_through_and_what_does_not_is_refused(planned, family, shape, tokens, too_little, enough):
    model, planned.free = planned(family, shape), enough
    model.check_room(tokens, "Shorten it")
    planned.free = too_little
    with pytest.raises(UserError, match="GB are free") as refusal:
        model.check_room(tokens, "Shorten it")
    advice = str(refusal.value)
    assert "bfloat16" not in advice and ("hf.quantize" in advice) == ("quantization_config" not in shape)
    assert ("Shorten it" in advice) == (tokens == 100_000) or "quantization_config" in shape


def test_weights_may_wait_on_the_host_but_keys_and_values_may_not(planned):
    model, planned.free = planned("qwen3", QWEN_32B, device_map="auto"), 20
    model.check_room(10_000, "")
    with pytest.raises(UserError, match="GB are free"):
        model.check_room(100_000, "")
    with pytest.raises(NoRoom):
        model.untrained()


def test_only_small_models_are_in_float32_on_a_gpu_whatever_is_free(planned):
    planned.free = 0.1
    assert planned("gpt2", {}).checkpoint.dtype == torch.float32
    assert planned("qwen3", QWEN_32B).checkpoint.dtype == torch.bfloat16
    assert planned("qwen3", QWEN_32B, device_map="cpu").checkpoint.dtype == torch.float32


def test_memory_and_placement_are_no_part_of_a_models_identity(tmp_path):
    folder = str(saved(tmp_path))
    with simulated_gpu():
        usual, *others, half = (
            Pretrained(HfSettings(folder, **hf)).identity()
            for hf in ({}, {"memory_mb": 7}, {"device_map": "auto"}, {"dtype": "bfloat16"})
        )
    assert others == [usual, usual] and half != usual


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_logits_near_100_are_not_rounded_and_have_a_gradient(device, monkeypatch):
    monkeypatch.setattr(precision, "NUMBERS_AT_ONCE", 32 * 70)
    model = tiny_model("gpt2")
    model.transformer.ln_f.bias[0], model.lm_head.weight[:, 0] = 100, 1
    states = torch.randn(2, 3, 32).bfloat16().requires_grad_()
    normalised = model.bfloat16().transformer.ln_f(states)
    exact = normalised.double() @ model.lm_head.weight.double().T
    assert (model.lm_head(normalised) - exact).abs().max() > 0.2
    with simulated_gpu() if device == "cuda" else nullcontext():
        logits = TransformersBackend(model.to(device), 100).unembed(states.to(device)).cpu()
    torch.testing.assert_close(logits, exact.float(), atol=1e-4, rtol=0)
    if device == "cpu":
        ours, true = (torch.autograd.grad((x[..., 7] - x[..., 9]).sum(), states)[0] for x in (logits, exact))
        torch.testing.assert_close(ours, true, atol=0.01, rtol=0.02)


def test_a_model_that_only_generates_has_unrounded_logits_too(tmp_path):
    lm, seen = load_pretrained(saved(tmp_path, "bloom"), dtype="bfloat16"), []
    lm.generator._model.register_forward_hook(lambda _, __, output: seen.append(output.logits))
    lm.generate("the", max_tokens=1)
    (logits,) = seen
    assert logits.dtype == torch.float32 and not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gemma4_text", "gpt_neox"])
def test_a_pass_and_its_logits_never_wait_for_the_gpu(family):
    class Last(Hook):
        def visit(self, site, layer, activation):
            self.activation = activation
            return activation

    with simulated_gpu() as gpu, torch.no_grad():
        backend, hook = TransformersBackend(tiny_model(family).to("cuda", torch.bfloat16), 100), Last()
        tokens = torch.tensor([[5, 6]], device="cuda")
        gpu.forbids_waiting = True
        backend.forward(tokens, tokens, hook, {("resid_post", backend.layers)})
        assert backend.unembed(hook.activation).is_cuda


def test_an_offloaded_unembedding_is_fetched(tmp_path):
    model, states = tiny_model("llama").bfloat16(), torch.randn(3, 36)
    backend = TransformersBackend(model, 100)
    expected = backend.unembed(states)
    placed = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path / "offload"}
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, "llama"), dtype=torch.bfloat16, **placed)
    assert model.lm_head.weight.is_meta and torch.equal(TransformersBackend(model, 100).unembed(states), expected)


def test_a_deep_untrained_baseline_is_read_although_it_magnifies_rounding(tmp_path):
    deep = {"num_hidden_layers": 42, "layer_types": ["sliding_attention", "full_attention"] * 21, "head_dim": 64}
    folder = saved(tmp_path, "gemma4_text", **deep, global_head_dim=64, hidden_size=64, sliding_window=512)
    lm = Pretrained(HfSettings(str(folder), dtype="bfloat16", chat=False))
    with pytest.raises(Unsupported, match="rounding alone"):
        lm.subject_of(lm.checkpoint.untrained())
    example = lm.example(TEXT)
    ours = lm.untrained().run([example], {"state": Read("resid_post", "answer_query", 1)})["state"][0, 0]
    stock = lm.checkpoint.untrained()(torch.tensor([example.tokens]), output_hidden_states=True).hidden_states[1][0, -1]
    assert (ours - stock).norm() < 0.05 * stock.float().norm()


def test_in_int8_conditions_that_share_a_pass_leave_each_other_alone(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny_model("llama", hidden_size=48)
    for block in model.model.layers:  # Outliers, as large models have.
        block.post_attention_layernorm.weight *= 3
    model.save_pretrained(saved(tmp_path))
    lm = load_pretrained(tmp_path, quantize="int8")
    example, push = lm.example(TEXT), Add("embed", "answer_query", 0, torch.linspace(-9, 9, 48) ** 3)
    alone = lm.subject.run([example], LOGITS)["logits"]
    beside = lm.subject.run_each([example], LOGITS, [[], [push]])["logits"][0]
    torch.testing.assert_close(beside, alone, atol=1e-4, rtol=0)
    whole = model(torch.tensor([example.tokens])).logits[0, -1]
    assert 0 < (alone[0, 0] - whole).norm() < 0.1 * whole.norm()
    assert lm.subject.backend.model.model.layers[0].mlp.up_proj.weight.dtype == torch.int8
