import re

import pytest
import torch
import transformers
from families import saved, tiny_tokenizer

import toylab
from pretrained_bridge import load_pretrained
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer
from toylab.tasks.text import example_from_text

TEXT = "At dawn the baker met Oslo, and the baker left"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def lm(folder):
    return load_pretrained(folder, device="cpu")


def test_logits_and_text_are_those_of_stock_transformers(lm, folder):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = lm.tokenizer(TEXT, return_tensors="pt")["input_ids"]
    example = lm.example(TEXT)
    assert list(example.tokens) == tokens[0].tolist()
    logits = lm.subject.run([example], {"logits": toylab.Read("logits", "answer_query")})["logits"]
    torch.testing.assert_close(logits[0, 0], stock(tokens).logits[0, -1], atol=1e-4, rtol=1e-4)
    written = stock.generate(tokens, do_sample=False, max_new_tokens=6)[0, tokens.shape[1] :]
    assert lm.generate(TEXT, max_tokens=6) == lm.tokenizer.decode(written)
    muted = toylab.zero_heads(lm.subject.heads, toylab.Onward("answer_query"))
    assert lm.generate(example, 6, muted) != lm.generate(example, 6)


def test_with_chat_the_text_is_a_message_and_the_template_holds_no_span(folder):
    lm = load_pretrained(folder, chat=True, mode="thinking")
    example = lm.example("a user", spans={"who": "user"})
    own = lm.tokenizer.apply_chat_template([{"role": "user", "content": "a user"}], add_generation_prompt=True)
    assert list(example.tokens) == own["input_ids"] and len(example.spans["who"]) == 1


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_spans_are_every_occurrence_and_decode_to_their_text(kind):
    tokenizer = PretrainedChatTokenizer(tiny_tokenizer(kind), HfSettings("tiny", chat=False), "bullet")
    spans = {
        "who": "the baker",
        "second": re.compile("and (the) baker"),
        "first": range(2),
        "both": ["left", "Oslo"],
    }
    example = example_from_text(tokenizer, TEXT, spans, ("<s>", ""), output=" for Oslo.")
    pieces = tokenizer.pieces(example.tokens)
    said = {name: ["".join(pieces[r.start : r.stop]).strip() for r in example.spans[name]] for name in spans}
    assert said == {"who": ["the baker"] * 2, "second": ["the"], "first": ["At"], "both": ["Oslo", "left", "Oslo"]}
    assert example.spans["second"][0].start == example.spans["who"][1].start
    assert "".join(pieces[example.prompt_length :]) == " for Oslo."
    assert example.positions("answer_query") == [example.prompt_length - 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm, _: lm.example(TEXT, spans={"who": "butcher"}), "'butcher' is not in the text"),
        (lambda lm, _: lm.example("<|turn|>", spans={"who": "u"}), "only a part of one word"),
        (lambda lm, _: lm.example(TEXT, spans={"who": range(40, 99)}), "not in the text"),
        (lambda lm, _: lm.example(""), "at least one token"),
        (lambda lm, _: lm.token(" the old baker"), r"is \d+ tokens"),
        (lambda lm, _: lm.generate(TEXT, max_tokens=0), "at least 1"),
        (lambda _, folder: load_pretrained(folder, dtyp="float32"), "hf.dtyp"),
        (lambda _, folder: load_pretrained(folder, url="http://127.0.0.1/v1"), "url cannot apply"),
        (lambda _, folder: load_pretrained(folder, mode="musing"), "Unknown mode"),
    ],
)
def test_mistakes_are_named(lm, folder, call, message):
    with pytest.raises(toylab.UserError, match=message):
        call(lm, folder)


def test_weights_in_another_format_are_named_as_the_cause(tmp_path):
    (saved(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(toylab.UserError, match="no weights in the safetensors format"):
        load_pretrained(tmp_path)


def test_weights_that_were_cut_short_are_named_as_the_cause(tmp_path):
    weights = saved(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    with pytest.raises(toylab.UserError, match="weights are damaged"):
        load_pretrained(tmp_path)


def test_a_model_that_cannot_be_read_generates_and_says_why_it_has_no_subject(tmp_path):
    lm = load_pretrained(saved(tmp_path, "bloom"))
    assert lm.generate(TEXT, max_tokens=2)
    with pytest.raises(toylab.UserError, match="only generates"):
        _ = lm.subject
