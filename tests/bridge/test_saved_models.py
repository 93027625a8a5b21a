"""Models as people save them, each against stock transformers. Some tests run only if peft is installed."""

import json

import pytest
import torch
import transformers
from families import TEMPLATE, VOCABULARY, saved, tiny_model, tiny_tokenizer
from safetensors.torch import save_file

from pretrained_bridge import Pretrained, load_pretrained
from pretrained_bridge.history import checkpoints_of, step_of
from pretrained_bridge.settings import HfSettings
from toylab import Read, UserError

TEXT = "The baker mended a gate"
TARGETS = {"llama": "model.layers.1.mlp.down_proj", "gpt2": "transformer.h.1.attn.c_attn"}


def assert_is(lm, stock):
    example = lm.example(TEXT)
    ours = lm.subject.run([example], {"logits": Read("logits", "answer_query")})["logits"][0, 0]
    torch.testing.assert_close(ours, stock(torch.tensor([example.tokens])).logits[0, -1], atol=2e-4, rtol=1e-4)


def with_adapter(folder, family="llama", base=None, extra=None, **options):
    """Saves an adapter of rank 4, and returns the stock model with it as a second path round one linear map."""
    model = tiny_model(family)
    module = model.get_submodule(TARGETS[family])
    outputs, inputs = module.weight.T.shape if family == "gpt2" else module.weight.shape
    down, up, name = 0.3 * torch.randn(4, inputs), 0.3 * torch.randn(outputs, 4), f"base_model.model.{TARGETS[family]}"
    folder.mkdir(exist_ok=True)
    tensors = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up} | (extra or {})
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "base_model_name_or_path": base and str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    scale = 3 if options.get("use_rslora") else 1.5
    module.register_forward_hook(lambda _, given, output: output + scale * given[0] @ down.T @ up.T)
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"), "llama")


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {"use_rslora": True})])
def test_an_adapter_alone_is_merged_into_its_base(tmp_path, family, options):
    base = saved(tmp_path / "base", family)
    stock = with_adapter(tmp_path / "tuned", family, base, **options)
    lm = load_pretrained(tmp_path / "tuned")
    assert_is(lm, stock)
    assert lm.facts()["model"].endswith(f"a LoRA adapter merged into {base}")
    before = lm.identity()
    with_adapter(tmp_path / "tuned", family, base, lora_alpha=100)
    assert lm.identity() != before


def test_an_adapter_beside_weights_is_applied_once_or_not_at_all_as_the_user_says(tmp_path, base):
    stock = with_adapter(saved(tmp_path, "llama"), target_modules=["down_proj"], layers_to_transform=[1])
    with pytest.raises(UserError, match="both whole weights and an adapter"):
        load_pretrained(tmp_path)
    assert_is(load_pretrained(tmp_path, adapter="unmerged"), stock)
    assert_is(load_pretrained(tmp_path, adapter="merged"), tiny_model("llama"))
    with pytest.raises(UserError, match="cannot apply"):
        load_pretrained(base, adapter="merged")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "not plain LoRA .use_dora"),
        ({"alpha_pattern": {"down_proj": 2}}, "not plain LoRA .alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "not plain LoRA .init_lora_weights"),
        ({"peft_type": "IA3"}, "not plain LoRA .peft_type"),
        ({"extra": {"base_model.model.model.norm.weight": torch.ones(36)}}, "also holds model.norm.weight"),
        ({"family": "gpt2"}, "has no linear map transformer"),
        ({"base": "/gone/base"}, "an adapter for /gone/base, which is not here"),
        ({"base": None}, "does not name its base"),
    ],
)
def test_an_adapter_that_would_give_another_model_is_refused_before_any_weights_load(tmp_path, base, options, message):
    with_adapter(tmp_path, **{"base": base} | options)
    with pytest.raises(UserError, match=message):
        Pretrained(HfSettings(str(tmp_path)))


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}])
def test_an_adapter_that_peft_saved_gives_pefts_model(tmp_path, base, options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=7, target_modules="all-linear", init_lora_weights=False, **options)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    tuned.save_pretrained(tmp_path)
    assert_is(load_pretrained(tmp_path), tuned)
    merged = tuned.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_is(load_pretrained(tmp_path, adapter="merged"), merged)


def test_a_trainers_folders_are_told_a_remedy_that_works(tmp_path, base):
    tiny_model("llama").save_pretrained(tmp_path / "checkpoint-500")
    with pytest.raises(UserError, match=r"holds no model.*checkpoint-500"):
        load_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"has no tokenizer.*hf\.tokenizer"):
        load_pretrained(tmp_path / "checkpoint-500")
    lm = load_pretrained(tmp_path / "checkpoint-500", tokenizer=str(base))
    assert_is(lm, tiny_model("llama"))
    assert lm.task("needles", lengths=[200], counts=[1], seeds=2).examples("selection")


def test_checkpoints_may_be_adapters(tmp_path, base):
    stock = with_adapter(tmp_path / "step-20k", base=base)
    hf = HfSettings(str(base), chat=False, checkpoints=(str(tmp_path / "step-20k"),))
    assert_is(checkpoints_of(Pretrained(hf), hf, "auto")[20_000], stock)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *{"step-20k": 20_000, "step1.5K": 1500, "1M": 10**6, "step_20_000": 20_000, "step1e4": 10_000}.items(),
        *{"iter_0001000": 1000, "global_step7": 7, "checkpoint-3-step-500": 500, "epoch=3-step=40": 40}.items(),
        *{"stage1-step1000-tokens5B": 1000, "step500_105b": 500, "step9/checkpoint-8": 8, "300": 300}.items(),
        *{"step-20-k": 20_000, "warmup_steps_100-step_500": 500, "steps_40": 40, "1000steps-checkpoint-5": 5}.items(),
        *dict.fromkeys(("step-20b", "step1.5", "final", "run2", "5000steps_1", "maxsteps9-checkpoint-5")).items(),
    ],
)
def test_a_name_gives_its_step_or_is_refused(name, step):
    if step is None:
        with pytest.raises(UserError, match="does not say its step"):
            step_of(name)
    else:
        assert step_of(name) == step


def test_a_template_gets_a_fixed_date_which_the_report_names(tmp_path, base):
    lm = load_pretrained(saved(tmp_path, template="{{ strftime_now('%d %B %Y') }}" + TEMPLATE), chat=True)
    assert lm.tokenizer.decode(lm.example(TEXT).tokens).startswith("01 January 2026<s>")
    assert lm.facts()["date in the prompt"] == "2026-01-01"
    assert "date in the prompt" not in Pretrained(HfSettings(str(base))).facts()


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "CodeLlamaTokenizer"])
def test_plain_text_gets_the_tokens_that_the_stock_tokenizer_gives(tmp_path, kind):
    pieces = json.loads(tiny_tokenizer("spaces").backend_tokenizer.to_str())["model"]
    tokenizer = getattr(transformers, kind)(pieces["vocab"], list(map(tuple, pieces["merges"])), add_bos_token=True)
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    lm = load_pretrained(tmp_path)
    stock = lm.tokenizer("the baker left")["input_ids"]
    assert lm.tokenizer.convert_ids_to_tokens(stock[:2]) == ["<s>", "\u2581the"]
    example = lm.example("the baker left", spans={"who": "baker"})
    assert list(example.tokens) == list(lm.example("<s>the baker left").tokens) == stock
    assert lm.tokenizer.decode([stock[position] for position in example.positions("who")]) == "baker"
    story = lm.task("boxes", worlds=40, examples=4, trials=2).examples("evaluation")[0].prompt().tokens
    assert list(story) == lm.tokenizer(lm.tokenizer.decode(story[1:]))["input_ids"]
    assert lm.tokenizer.convert_ids_to_tokens(story[1]).startswith("\u2581")


def test_a_token_with_no_embedding_is_named_and_other_text_still_runs(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(VOCABULARY + 1 - len(tokenizer))])
    tokenizer.save_pretrained(saved(tmp_path))
    lm, last = load_pretrained(tmp_path), tokenizer.convert_ids_to_tokens(VOCABULARY)
    assert_is(lm, tiny_model("qwen3"))
    for use in (lm.example, lm.generate, lm.token, lambda text: lm.example("a", output=text)):
        with pytest.raises(UserError, match=f"none for the token '{last}'"):
            use(last)


def test_weights_of_another_shape_than_the_configuration_says_are_refused(tmp_path):
    tiny_model("qwen3", vocab_size=700).config.save_pretrained(saved(tmp_path))
    with pytest.raises(UserError, match=r"has the shape \[600, 32\], and config.json says \[700, 32\]"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["bert", "roberta", "bart", "t5"])
def test_what_is_no_decoder_is_refused_from_its_configuration(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a decoder"):
        load_pretrained(tmp_path)


def test_a_decoders_family_that_sees_later_tokens_or_has_diverged_is_refused(tmp_path):
    with pytest.raises(UserError, match="a token sees those after it"):
        load_pretrained(saved(tmp_path, "gemma3_text", use_bidirectional_attention=True))
    diverged = tiny_model("llama")
    diverged.model.norm.weight[0] = torch.nan
    diverged.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not finite"):
        load_pretrained(tmp_path)


def test_no_kernel_is_fetched(base, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    lm = load_pretrained(base)
    lm.untrained()
    assert asked == [False]
