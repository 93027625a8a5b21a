import pytest
import torch
import transformers
from support import BRIEF, analyze, random_model, small_data, train

from pretrained_bridge.export import stock_model
from toylab import load_run


@pytest.mark.parametrize(("qk_norm", "family"), [(False, "GPTNeoXForCausalLM"), (True, "PersimmonForCausalLM")])
def test_the_decoder_is_a_stock_model(qk_norm, family):
    data = small_data()
    model, tokens = random_model(data.vocabulary, qk_norm=qk_norm, rope_base=300), data.batch(0, 1, 4).tokens
    stock = stock_model(model)
    assert type(stock).__name__ == family
    torch.testing.assert_close(stock(tokens).logits, model(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", ["model=quick", "model.qk_norm=false"])
def test_an_export_reads_text_and_generates_as_the_run_does(shape, tmp_path):
    train(*BRIEF, shape, "train.steps=20", f"out={tmp_path / 'run'}")
    analyze(f"run={tmp_path / 'run'}", f"export={tmp_path / 'stock'}")
    run = load_run(tmp_path / "run")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "stock")
    every_token = "".join(run.task.vocabulary.tokens) + " \n\n  ."
    assert tokenizer.decode(tokenizer.encode(every_token)) == every_token
    for example in run.task.examples("evaluation")[:5]:
        prompt = tokenizer("".join(run.task.spell(example.prompt().tokens)), return_tensors="pt")
        assert tuple(prompt.input_ids[0].tolist()) == example.prompt().tokens
        torch.testing.assert_close(stock(**prompt).logits, run.model(prompt.input_ids), atol=1e-4, rtol=0)
        generated = stock.generate(**prompt, do_sample=False, max_new_tokens=run.task.decoding.max_tokens)
        assert [tuple(generated[0, example.prompt_length :].tolist())] == run.subject.generate(
            [example.prompt()], run.task.decoding
        )
