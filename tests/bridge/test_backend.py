"""The adapter against each model's own eager pass. The subject's contract covers edits and caching."""

import os
from dataclasses import replace

import pytest
import torch
import transformers
from families import COMMON, FAMILIES, GROUPED, SLIDING, YARN, randomised, tiny_model, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from pretrained_bridge.backend import TransformersBackend
from pretrained_bridge.layout import BlockLayout, Unsupported
from pretrained_bridge.self_check import TEXT, checked_backend
from pretrained_bridge.stock_generator import StockGenerator
from toylab.subject import EVERYWHERE, Add, Read, Replace, Subject, Unreachable
from toylab.subject.journal import Journal
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Sampling

LOGITS = {"logits": Read("logits", "query")}


def example(length, seed=0):
    tokens = torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    spans = {"query": [range(length - 3, length)], "needle": [range(2, 5), range(length // 2, length // 2 + 2)]}
    return Example(tuple(tokens), length, spans, {}, 0)


def subject_of(model, positions=2048):
    return Subject(checked_backend(model, positions))


def eager(model, tokens):
    model.set_attn_implementation("eager")
    return model(torch.tensor([tokens]), output_attentions=True, output_hidden_states=True)


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=1e-4)


GPT_OSS = GROUPED | SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN}
SCALED = {
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.3, "embedding_multiplier": 2.0},
    "cohere": {"logit_scale": 0.3},
}
OTHERS = SCALED | {"gpt_oss": GPT_OSS, "smollm3": {"num_key_value_heads": 2, "no_rope_layer_interval": 2}}


@pytest.mark.parametrize("family", FAMILIES | OTHERS)
def test_long_ragged_rows_equal_the_models_own_eager_pass(family):
    model, examples = tiny_model(family, **OTHERS.get(family, {})), [example(540), example(9, seed=1)]
    subject = subject_of(model)
    reads = LOGITS | {str(layer): Read("attention", "query", layer) for layer in subject.layers}
    reads |= {"state": Read("resid_post", "query", 1), "mass": Read("attention", "query", 2, onto="needle")}
    # With no edit it is one pass; with one, a cached prefix and a long masked branch.
    for edits in ([], [Add("embed", "needle", 0, 0.0)], [Add("k", "query", 1, 0.0)]):
        ours = subject.run(examples, reads, edits)
        for row, one in enumerate(examples):
            own, length = eager(model, one.tokens), len(one.tokens)
            close(ours["logits"][row], own.logits[0, -3:])
            close(ours["state"][row], own.hidden_states[1][0, -3:])
            for layer, weights in enumerate(own.attentions, start=1):
                close(ours[str(layer)][row, :, :, :length], weights[0, :, -3:].transpose(0, 1))
            close(ours["mass"][row, :, :, 0], own.attentions[1][0, :, -3:, 2:5].sum(-1).T)


def test_the_text_stack_is_found_inside_a_multimodal_wrapper():
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
    }
    config = transformers.Gemma3Config(
        text_config=COMMON | GROUPED | SLIDING, vision_config=vision, mm_tokens_per_image=4
    )
    model, one = randomised(config), example(20)
    close(subject_of(model).run([one], LOGITS)["logits"][0], eager(model, one.tokens).logits[0, -3:])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text"])
def test_no_tensor_grows_with_the_square_of_the_length(family):
    subject, length, sizes = subject_of(tiny_model(family)), 2000, []

    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                sizes.append(sorted(result.shape)[-2:])
            return result

    with Largest():
        for edits in ([], [Add("embed", "needle", 0, 1.0)]):
            subject.run([example(length)], {"rows": Read("attention", "query", 3)}, edits)
    assert not any(len(size) == 2 and size[0] > length / 2 for size in sizes)


def test_an_edit_to_one_heads_values_leaves_the_rest_of_its_group():
    subject, one, read = subject_of(tiny_model("llama")), example(12), {"z": Read("z", "query", 2)}
    clean, edited = (
        subject.run([one], read, edits)["z"] for edits in ([], [Replace("v", "needle", 2, 0.0, heads=[5])])
    )
    assert ((clean - edited).abs().amax(dim=(0, 1, 3)) > 1e-5).tolist() == [False] * 4 + [True, False]


def test_no_edit_reaches_later_tokens_once_keys_are_shared():
    subject, one = subject_of(tiny_model("gemma4_text")), example(12)
    conditions = [[], *([Add("resid_post", "needle", layer, torch.arange(32.0))] for layer in subject.layers)]
    logits = subject.run_each([one], LOGITS, conditions)["logits"]
    reached = [layer for layer in subject.layers if (logits[layer] - logits[0]).abs().max() > 1e-4]
    assert reached == list(subject.reaching_layers) == [1]


def test_the_model_is_as_it_was_after_a_pass():
    model, one = tiny_model("gemma2"), example(12)
    before, implementation = model(torch.tensor([one.tokens])).logits, model.config._attn_implementation
    subject_of(model).run([one], LOGITS, [Add(site, "needle", 1, 1.0) for site in ("resid_mid", "mlp_out", "z")])
    assert torch.equal(model(torch.tensor([one.tokens])).logits, before)
    assert model.config._attn_implementation == implementation


HYBRID = {"layer_types": ["conv", "full_attention", "conv"], "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"logits_scaling": 3.0}, "logits differ"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary angles"),
        ("bloom", {}, ""),
    ],
)
def test_what_the_adapter_would_get_wrong_is_refused(family, changes, reason):
    with pytest.raises(Unsupported, match=reason or None):
        checked_backend(tiny_model(family, **changes), 2048)


EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


def test_an_edit_of_the_mlps_input_reaches_the_experts_beside_it_and_neurons_are_refused():
    model, one, push = tiny_model("gemma4_text", **EXPERTS), example(12), torch.linspace(-3, 3, 32)
    subject = subject_of(model)
    ours = subject.run([one], LOGITS, [Add("mlp_input", EVERYWHERE, 2, push)])["logits"][0]
    with pytest.raises(Unreachable, match="its experts"):
        subject.run([one], {"x": Read("neurons", "query", 2)})
    block = model.model.layers[1]
    for reader in (block.pre_feedforward_layernorm, block.router, block.pre_feedforward_layernorm_2):
        reader.register_forward_pre_hook(lambda _, inputs: inputs[0] + push)
    close(ours, eager(model, one.tokens).logits[0, -3:])


def test_an_mlp_input_that_misses_the_experts_is_refused(monkeypatch):
    of = BlockLayout.of
    monkeypatch.setattr(BlockLayout, "of", lambda block: replace(of(block), expert_inputs=()))
    assert "mlp_input" in checked_backend(tiny_model("gemma4_text", **EXPERTS), 2048).refused


def test_sinks_hold_in_generation_and_in_edited_attention_and_a_back_end_without_them_fails(monkeypatch):
    model, one = tiny_model("gpt_oss", **GPT_OSS), example(12)
    subject, tokens = subject_of(model), list(one.tokens)
    for _ in range(6):
        tokens.append(int(eager(model, tokens).logits[0, -1].argmax()))
    assert subject.generate([one], Decoding(6)) == [tuple(tokens[12:])]
    # To raise every key's logit is to lower the sink's.
    raised = subject.run([one], LOGITS, [Add("attention_logits", EVERYWHERE, 2, 2.0)])["logits"][0]
    model.model.layers[1].self_attn.sinks -= 2
    close(raised, eager(model, one.tokens).logits[0, -3:])
    monkeypatch.setattr("toylab.model.AttentionRule.weights", lambda _, logits: logits.softmax(dim=-1))
    with pytest.raises(Unsupported, match="differ from the model's own"):
        subject_of(model)


@pytest.mark.parametrize("family", SCALED)
def test_scales_on_the_logits_and_on_the_stream_are_kept(family):
    model, one = tiny_model(family, **SCALED[family]), example(12)
    subject, own = subject_of(model), eager(model, one.tokens)
    ours = subject.run([one], LOGITS | {site: Read(site, "query", 2) for site in ("attn_out", "mlp_out")})
    close(ours["logits"][0], own.logits[0, -3:])
    close((ours["attn_out"] + ours["mlp_out"])[0], (own.hidden_states[2] - own.hidden_states[1])[0, -3:])
    in_the_stream, in_the_mlp = (
        subject.run([one], LOGITS, [Add(site, "needle", 1, torch.arange(32.0))])["logits"]
        for site in ("resid_post", "mlp_out")
    )
    close(in_the_mlp, in_the_stream)


def test_an_mlp_beside_attention_costs_one_site_and_not_the_model():
    subject = subject_of(tiny_model("gpt_neox", use_parallel_residual=True))
    assert set(subject_of(tiny_model("gpt_neox")).sites) - set(subject.sites) == {"resid_mid"}
    with pytest.raises(Unreachable, match="MLP runs beside its attention"):
        subject.run([example(12)], {"x": Read("resid_mid", "query", 1)})


FAULTS = {
    "a scale that is a quarter too large": (
        "_find_rules",
        lambda own, self: {layer: replace(rule, scale=1.25 * rule.scale) for layer, rule in own(self).items()},
    ),
    "positions that start again after a cache": (
        "forward",
        lambda own, self, tokens, positions, *rest: own(self, tokens, positions - positions.min(), *rest),
    ),
    "values of the wrong heads": (
        "_attend",
        lambda own, self, hook, sites, module, q, k, v, _: own(self, hook, sites, module, q, k, v.roll(1, 2), _),
    ),
    "logits that are a quarter too large": ("unembed", lambda own, self, states: 1.25 * own(self, states)),
}


@pytest.fixture(scope="module", params=["tiny", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def in_bfloat16(request):
    if request.param == "tiny":
        return tiny_model("llama").bfloat16(), 2048, tiny_tokenizer()
    if not os.environ.get("TOYLAB_GPT2"):
        pytest.skip("set TOYLAB_GPT2=1 to download GPT-2 and SmolLM2")
    model = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.bfloat16)
    return model, 1024, transformers.AutoTokenizer.from_pretrained(request.param)


def test_in_bfloat16_a_sound_adapter_passes_on_real_text(in_bfloat16):
    model, _, tokenizer = in_bfloat16
    inputs = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].tolist())):
        assert not checked_backend(*in_bfloat16).refused
    assert tokenizer(TEXT)["input_ids"][:24] in inputs


@pytest.mark.parametrize("fault", FAULTS)
def test_in_bfloat16_a_planted_fault_still_fails(in_bfloat16, fault, monkeypatch):
    name, faulty = FAULTS[fault]
    own = getattr(TransformersBackend, name)
    monkeypatch.setattr(TransformersBackend, name, lambda *arguments: faulty(own, *arguments))
    with pytest.raises(Unsupported, match="differ from the model's own"):
        checked_backend(*in_bfloat16)


def test_a_precision_in_which_attention_is_noise_is_refused():
    """As in Pythia, the keys share a large part, which adds a constant to each row of logits."""
    model = tiny_model("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.bias[32:64] += 1000
    checked_backend(model, 2048)
    with pytest.raises(Unsupported, match=r"rounding alone .* Set hf\.dtype=float32"):
        checked_backend(model.bfloat16(), 2048)


@pytest.mark.parametrize("family", ["olmo2", "glm4", "phi3"])
def test_an_unlisted_family_of_the_usual_kind_works(family):
    model, one = tiny_model(family, num_key_value_heads=2, head_dim=8), example(12)
    close(subject_of(model).run([one], LOGITS)["logits"][0], eager(model, one.tokens).logits[0, -3:])


@pytest.mark.parametrize("family", ["lfm2", "gpt2"])
def test_generation_is_a_plain_argmax_loop_whatever_the_models_defaults(family, tmp_path):
    model, one = tiny_model(family, **HYBRID if family == "lfm2" else {}), example(8)
    model.generation_config.update(repetition_penalty=50.0, do_sample=True, temperature=9.0, no_repeat_ngram_size=1)
    tokens = list(one.tokens)
    for _ in range(10):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    stock = StockGenerator(model, 2048, Journal(tmp_path / "journal", ""), "")
    assert stock.generate([one], Decoding(10)) == [tuple(tokens[8:])]
    if family == "gpt2":
        assert subject_of(model).generate([one], Decoding(10)) == [tuple(tokens[8:])]
        sampled = Decoding(10, sampling=Sampling(1.5, top_k=20, top_p=0.9))
        assert stock.generate([one] * 2, sampled) == subject_of(model).generate([one] * 2, sampled)


def test_generation_ends_where_the_context_does():
    subject = subject_of(tiny_model("gpt2", max_position_embeddings=30), positions=30)
    assert [len(output) for output in subject.generate([example(28), example(8)], Decoding(10))] == [3, 10]
