import sys
from dataclasses import asdict

import pytest
import torch
import transformers
from support import analyze, random_model, small_data, task_of

from pretrained_bridge import export_run, load_pretrained
from pretrained_bridge.lens import lens_of, to_transformer_lens
from pretrained_bridge.stock_model import stock_model
from toylab import UserError, load_run
from toylab.model import AttentionRule, ModelSettings
from toylab.settings import settings
from toylab.subject import EVERYWHERE, Head, Subject, zero_heads
from toylab.subject.toy import ToyBackend

DATA = small_data()
RUN = "reference/counting/thinking"
TOKENS = DATA.batch(0, 1, 4).tokens


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({}, "GPTNeoXForCausalLM"),
        ({"qk_norm": True}, "PersimmonForCausalLM"),
        ({"qk_norm": True, "mlp_ratio": 0}, "PersimmonForCausalLM"),
        ({"positions": "learned"}, "GPT2LMHeadModel"),
        ({"positions": "none", "mlp_ratio": 0}, "GPT2LMHeadModel"),
    ],
)
def test_the_decoder_is_a_stock_model(changes, family, tmp_path):
    model = random_model(DATA.vocabulary, rope_base=300, **changes)
    stock_model(model).save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(stock).__name__ == family
    close(stock(TOKENS).logits, model(TOKENS))


def test_an_export_reads_text_and_generates_as_the_run_does(tmp_path):
    analyze(f"run={RUN}", f"export={tmp_path / 'stock'}")
    run = load_run(RUN)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "stock")
    every_token = "".join(run.task.vocabulary.tokens) + "  a "
    assert tokenizer.decode(tokenizer.encode(every_token)) == every_token
    for example in run.task.examples("evaluation")[:3]:
        prompt = tokenizer("".join(run.task.spell(example.prompt().tokens)), return_tensors="pt")
        assert tuple(prompt.input_ids[0].tolist()) == example.prompt().tokens
        close(stock(**prompt).logits, run.model(prompt.input_ids))
        generated = stock.generate(**prompt, do_sample=False, max_new_tokens=run.task.decoding.max_tokens)
        assert [tuple(generated[0, example.prompt_length :].tolist())] == run.subject.generate(
            [example.prompt()], run.task.decoding
        )


def test_an_export_opens_as_a_pretrained_model_though_it_knows_few_characters(tmp_path):
    run, text = load_run(RUN), "<BOS><CountChar>abc<Sep>a cab<Think>"
    export_run(run, tmp_path)
    lm = load_pretrained(tmp_path)
    assert lm.generate(text, edits=zero_heads([Head(2, 1)], "answer_query")) == run.generate(
        text, edits=zero_heads([Head(2, 1)], [[len(run.example(text).tokens) - 1]])
    )
    assert lm.spell([lm.token("<Sep>")]) == ["<Sep>"]
    with pytest.raises(UserError, match="no token for some of"):
        lm.example("<BOS>東京")


@pytest.mark.parametrize("convert", [stock_model, lens_of])
def test_what_has_no_exact_counterpart_is_refused(convert):
    @settings
    class WithMore(ModelSettings):
        dropout: float = 0.0

    with pytest.raises(UserError, match="positions=alibi"):
        convert(random_model(DATA.vocabulary, positions="alibi"))
    model = random_model(DATA.vocabulary)
    model.config = WithMore(**asdict(model.config))
    with pytest.raises(UserError, match=r"does not know the setting model\.dropout"):
        convert(model)


def test_a_change_that_no_setting_shows_is_refused_and_nothing_is_written(tmp_path):
    run = load_run(RUN)
    run.model.blocks[1].attn.rule = AttentionRule(run.model.blocks[1].attn.rule.scale, window=100)
    with pytest.raises(UserError, match="logits would differ"):
        export_run(run, tmp_path / "stock")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_an_export(tmp_path):
    run = load_run(RUN)
    for _ in range(2):
        export_run(run, tmp_path / "stock")
    (tmp_path / "config.json").write_text("mine")
    for taken in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(UserError, match="no export"):
            export_run(run, taken)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_rotary_base_that_transformer_lens_would_round_is_refused():
    with pytest.raises(UserError, match=r"round model\.rope_base=300\.5"):
        lens_of(random_model(DATA.vocabulary, rope_base=300.5))


def test_without_transformer_lens_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_lens.config", None)
    with pytest.raises(UserError, match="pip install"):
        lens_of(random_model(DATA.vocabulary))


@pytest.mark.parametrize(
    "changes", [{}, {"qk_norm": True}, {"positions": "learned", "qk_norm": True}, {"positions": "none", "mlp_ratio": 0}]
)
def test_transformer_lens_gives_the_same_logits_patterns_and_ablations(changes):
    pytest.importorskip("transformer_lens")
    model, example = random_model(DATA.vocabulary, rope_base=300, **changes), task_of(DATA).examples("evaluation")[0]
    lens, subject, tokens = lens_of(model), Subject(ToyBackend(model)), torch.tensor([example.tokens])
    (logits, cache), ours = lens.run_with_cache(tokens), subject.read_all([example])
    close(logits, ours["logits", 0])
    close(cache["blocks.1.attn.hook_pattern"].transpose(1, 2), ours["attention", 2])
    close(cache["blocks.1.attn.hook_z"], ours["z", 2])
    close(cache["blocks.2.hook_resid_post"], ours["resid_post", 3])

    def silence(z, hook):
        return z.index_fill(2, torch.tensor([2]), 0)

    ablated = lens.run_with_hooks(tokens, fwd_hooks=[("blocks.0.attn.hook_z", silence)])
    close(ablated, subject.read_all([example], zero_heads([Head(1, 3)], EVERYWHERE))["logits", 0])
    lens.enable_compatibility_mode()
    close(lens(tokens).log_softmax(dim=2), logits.log_softmax(dim=2))


def test_transformer_lens_reads_a_runs_text():
    pytest.importorskip("transformer_lens")
    run = load_run(RUN)
    lens, example = to_transformer_lens(run), run.task.examples("evaluation")[0]
    close(lens("".join(run.task.spell(example.tokens))), run.model(torch.tensor([example.tokens])))
