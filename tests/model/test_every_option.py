"""Training, cached generation, analysis and export are one model, whatever its settings.

The cases are made from the fields of `ModelSettings`, so a new option is covered, or fails until it has a value here.
"""

from dataclasses import fields, replace
from typing import Literal, get_args, get_origin

import pytest
import torch
from support import small_data, task_of
from torch import nn

from pretrained_bridge.stock_model import stock_model
from toylab.errors import UserError
from toylab.model import Block, Decoder, Hook, ModelSettings, build_decoder
from toylab.model.cache import KVCache
from toylab.model.registry import PARTS, is_part, register_part
from toylab.subject import EVERYWHERE, Add, Read, Subject, Unreachable
from toylab.subject.toy import ToyBackend
from toylab.tasks.task import Decoding

TASK = task_of(small_data())
EXAMPLES = TASK.examples("evaluation")[:3]
TOKENS = torch.tensor([EXAMPLES[2].tokens])
BASE = ModelSettings(layers=2, heads=4, width=32, mlp_ratio=2, init_std=0.15)


class Relative(Block):
    """A trained bias for each distance, a window, a gate and dropout."""

    def __init__(self, layer, config):
        super().__init__(layer, config)
        self.offsets, self.dropout = nn.Embedding(6, config.heads), nn.Dropout(0.5)
        self.gate = nn.Linear(config.width, config.width, bias=False)
        self.attn.rule = replace(self.attn.rule, window=6, bias=self.bias)

    def bias(self, distance):
        return self.offsets(distance).transpose(2, 3)

    def forward(self, x, positions, hook):
        x = super().forward(x, positions, hook)
        return x + self.dropout(self.gate(x).tanh())


class Sinusoidal(Decoder):
    def embed(self, tokens, positions, hook):
        rates = torch.linspace(0, 1, self.config.width)
        return super().embed(tokens, positions, hook) + (positions[:, :, None] * rates).sin()


class WithGru(Block):
    def __init__(self, layer, config):
        super().__init__(layer, config)
        self.gru = nn.GRU(config.width, config.width, batch_first=True)

    def forward(self, x, positions, hook):
        return super().forward(x + self.gru(x)[0], positions, hook)


class TokenShift(Block):
    """The first token gets the last."""

    def forward(self, x, positions, hook):
        return super().forward(x + x.roll(1, dims=1), positions, hook)


class CountsFromItsInput(Sinusoidal):
    def embed(self, tokens, positions, hook):
        return super().embed(tokens, torch.arange(tokens.shape[1])[None], hook)


class OwnMlp(Block):
    def forward(self, x, positions, hook):
        x = x + self.attn(self.attn_norm(x), positions, hook)
        return x + self.mlp.down(self.mlp.up(x).relu())


OTHER_VALUES = {
    "layers": [1],
    "heads": [1],
    "width": [48],
    "mlp_ratio": [0],
    "rope_base": [50],
    "max_positions": [TOKENS.shape[1] + 8],
    "init_std": [0.05],
    "lookback_heads": [2],
    "block": ["relative", "withgru"],
    "decoder": ["sinusoidal", "countsfromitsinput"],
    "mixer": [("attention", "gru"), ("delta", "attention")],
}


def options():
    yield {}
    for field in fields(ModelSettings):
        if field.type is bool:
            values = [True, False]
        elif get_origin(field.type) is Literal:
            values = get_args(field.type)
        else:
            values = OTHER_VALUES[field.name]
        yield from ({field.name: value} for value in values if value != getattr(BASE, field.name))


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    for kind, known in PARTS.items():
        monkeypatch.setitem(PARTS, kind, dict(known))
    for part in (Relative, Sinusoidal, WithGru, TokenShift, CountsFromItsInput, OwnMlp):
        register_part(part)


def model_with(seed=0, **changes):
    model = build_decoder(replace(BASE, **changes), len(TASK.vocabulary), TASK.vocabulary.untied, seed)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # So that a forgotten bias or gain shows.
        parameter.detach().add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-5, rtol=0)


@pytest.mark.parametrize("option", list(options()), ids=str)
def test_training_generation_analysis_and_export_agree(option):
    model = model_with(**option)
    plain, trained = model(TOKENS, hook=Hook()), model(TOKENS, keep_from=20)
    assert option.keys() <= {"max_positions"} or not torch.allclose(plain, model_with()(TOKENS), atol=1e-3)

    close(trained, plain[:, 20:])
    gradients = [torch.autograd.grad(x.square().mean(), list(model.parameters())) for x in (trained, plain[:, 20:])]
    close(*gradients)

    runs_whole = option in ({"block": "withgru"}, {"decoder": "countsfromitsinput"})
    assert (ToyBackend(model).mixing == "anywhere") == runs_whole
    with torch.no_grad():
        cache, parts = KVCache(), torch.arange(TOKENS.shape[1]).tensor_split([] if runs_whole else [9, 10, 11, 25])
        close(torch.cat([model(TOKENS[:, at], positions=at[None], hook=cache) for at in parts], dim=1), plain)

    subject = Subject(ToyBackend(model.train()))
    # Edits that change nothing still lead through a prefix, branches, skipped blocks and attention worked out in full.
    first, last = subject.attention_layers[0], subject.attention_layers[-1]
    sites = [("attention_logits", "needle", first), ("z", "item", last), ("resid_post", "item", 1)]
    conditions = [[Add(*site, 0.0)] for site in sites]
    close(subject.run(EXAMPLES, {"x": Read("logits", EVERYWHERE)})["x"][2], plain[0])
    studied = subject.run_each(EXAMPLES, {"x": Read("logits", "answer_query")}, conditions)["x"]
    close(studied[:, 2], plain[:, EXAMPLES[2].positions("answer_query")].expand(3, -1, -1))
    output, prompt = subject.generate([e.prompt() for e in EXAMPLES], Decoding(5))[2], EXAMPLES[2].prompt().tokens
    assert model.training
    again = model.eval()(torch.tensor([prompt + output[:-1]]), keep_from=len(prompt) - 1)[0]
    assert output == tuple(again.argmax(dim=1).tolist())
    score = subject.score_each([EXAMPLES[2].prompt()], [[output]], [[]])
    close(score.squeeze(), again.log_softmax(dim=1).amax(dim=1).sum())

    try:
        stock = stock_model(model)
    except UserError as refusal:
        assert f"model.{min(option)}" in str(refusal)
    else:
        close(stock(TOKENS).logits, plain)


def test_a_parts_own_weights_follow_the_seed_and_are_saved():
    first, again, other = (model_with(seed, block="relative") for seed in (1, 1, 2))
    assert torch.equal(first(TOKENS), again(TOKENS))
    assert not torch.equal(first.blocks[0].offsets.weight, other.blocks[0].offsets.weight)
    other.load_state_dict(first.state_dict())
    assert torch.equal(first(TOKENS), other(TOKENS))


def test_a_block_that_sees_the_future_is_refused():
    with pytest.raises(UserError, match="Let no token see later ones"):
        ToyBackend(model_with(block="tokenshift"))


def test_an_edit_of_the_decoder_that_fools_a_shortcut_is_refused(monkeypatch):
    def in_place(self, tokens, positions, hook):
        return hook.visit("token_embed", 0, self.embedding(tokens)).add_(positions[:, :, None] * torch.arange(32) / 99)

    monkeypatch.setattr(Decoder, "embed", in_place)
    with pytest.raises(UserError, match="change no tensor in place"):
        ToyBackend(model_with())


@pytest.mark.parametrize(("option", "reason"), [({"mlp_ratio": 0}, "attention only"), ({"block": "ownmlp"}, "visit")])
def test_a_site_that_the_model_lacks_is_refused(option, reason):
    subject = Subject(ToyBackend(model_with(**option)))
    assert "mlp_out" not in subject.sites and ("attn_out", 2) in subject.read_all(EXAMPLES)
    with pytest.raises(Unreachable, match=reason):
        subject.generate(EXAMPLES, Decoding(1), [Add("mlp_out", "item", 1, 1.0)])


def test_parts_are_known_by_name():
    assert is_part(Relative) and is_part(Sinusoidal) and not is_part(nn.Linear) and not is_part(model_with)
    with pytest.raises(UserError, match=r"model.block=relatve is not registered. Did you mean relative\?.*code="):
        model_with(block="relatve")
    with pytest.raises(UserError, match="cannot be called 'standard'"):
        register_part(type("Standard", (Block,), {}))
