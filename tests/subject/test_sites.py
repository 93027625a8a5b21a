"""A site exists wherever a decoder calls `hook.visit`; and a decoder that a study would get wrong is refused."""

import itertools

import pytest
import torch
from support import random_model, small_data, task_of

from toylab import MLP, Add, Block, Decoder, Example, Hook, ModelSettings, Read, Replace, Subject, UserError, load_run
from toylab.subject.toy import ToyBackend

TASK = task_of(small_data())
EXAMPLES = TASK.examples("evaluation")[:3]


def model():
    return random_model(TASK.vocabulary, max_positions=64).requires_grad_(False)


class Pushing(Hook):
    def __init__(self, edit, example):
        self.edit, self.example, self.seen = edit, example, {}

    def visit(self, site, layer, activation):
        if (site, layer) == (self.edit.site, self.edit.layer):
            activation = activation.clone()
            activation[0, self.example.positions(self.edit.where)] += self.edit.value
        self.seen[site, layer] = activation[0]
        return activation


def with_new_sites(self, x, positions, hook):
    """One site that feeds attention, and one with a vector for each head that follows it."""
    normalised = hook.visit("normalised", self.layer, self.attn_norm(x))
    x = hook.wanted(self.layer, x) + self.attn(normalised, positions, hook)
    x = hook.visit("quarters", self.layer, x.unflatten(2, (4, -1))).flatten(2)
    return x + self.mlp(self.mlp_norm(x), hook)


def mlp_first(self, x, positions, hook):
    x = x + self.mlp(self.mlp_norm(x), hook)
    return hook.wanted(self.layer, x) + self.attn(self.attn_norm(x), positions, hook)


@pytest.mark.parametrize(
    ("forward", "site"), [(with_new_sites, "normalised"), (with_new_sites, "quarters"), (mlp_first, "mlp_out")]
)
def test_a_site_is_read_and_edited_wherever_a_block_visits_it(monkeypatch, forward, site):
    monkeypatch.setattr(Block, "forward", forward)
    decoder = model()
    subject = Subject(ToyBackend(decoder))
    push = torch.linspace(-1, 2, 8 if site == "quarters" else 32)
    edits = [Add(site, span, layer, push) for span in ("needle", "answer_query") for layer in subject.layers]
    reads = {"logits": Read("logits", "answer_query"), "own": Read(site, "answer_query", 3)}
    found = subject.run_each(EXAMPLES, reads, [[edit] for edit in edits])
    for condition, edit in enumerate(edits):
        for row, example in enumerate(EXAMPLES):
            hook, query = Pushing(edit, example), example.positions("answer_query")
            logits = decoder(torch.tensor([example.tokens]), hook=hook)[0]
            torch.testing.assert_close(found["logits"][condition, row], logits[query], atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(found["own"][condition, row], hook.seen[site, 3][query], atol=1e-4, rtol=1e-4)
    assert site in subject.sites and (site, 2) in subject.read_all(EXAMPLES)


def test_a_new_site_with_a_vector_for_each_head_takes_heads(monkeypatch):
    monkeypatch.setattr(Block, "forward", with_new_sites)
    read, silence = {"x": Read("quarters", "answer_query", 1)}, Replace("quarters", "answer_query", 1, 0.0, heads=2)
    found = Subject(ToyBackend(model())).run(EXAMPLES, read, silence)["x"]
    assert found[0, 0].any(dim=1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("visit", "reason"),
    [
        (lambda hook, layer, x: hook.visit("odd", layer, hook.visit("odd", layer, x)), "more than once"),
        (lambda hook, layer, x: hook.visit("odd", layer + 1, x), "outside that layer"),
        (lambda hook, layer, x: hook.visit("odd", layer, x.flatten(0, 1)).view_as(x), r"not \[batch, token"),
    ],
)
def test_a_visit_that_an_edit_would_get_wrong_is_no_site(monkeypatch, visit, reason):
    forward = MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda self, x, hook: visit(hook, self.layer, forward(self, x, hook)))
    with pytest.raises(UserError, match=reason):
        Subject(ToyBackend(model())).run(EXAMPLES, {"x": Read("odd", "needle", 2)})


def shifted(distance):
    return lambda x: x + torch.nn.functional.pad(x, (0, 0, distance, 0))[:, : x.shape[1]]


def with_mixing(monkeypatch, mixed):
    embed = Decoder.embed
    monkeypatch.setattr(ModelSettings, "is_standard", False)
    monkeypatch.setattr(Decoder, "embed", lambda self, *arguments: mixed(embed(self, *arguments)))
    return model()


@pytest.mark.parametrize("distance", [1, 8, 62])
def test_tokens_that_meet_outside_attention_are_noticed_at_any_distance(monkeypatch, distance):
    decoder = with_mixing(monkeypatch, shifted(distance))
    tokens = torch.randint(len(TASK.vocabulary), (64,), generator=torch.Generator().manual_seed(0))
    prompt = Example(tokens[:60], 60, {}, {}, 0)
    score = Subject(ToyBackend(decoder)).score_each(prompt, [[tokens[60:]]], [[]])
    plain = decoder(tokens[None])[0, 59:63].log_softmax(dim=1)[range(4), tokens[60:]].sum()
    assert float(score) == pytest.approx(float(plain), abs=1e-3)


def test_rows_that_meet_are_refused(monkeypatch):
    with pytest.raises(UserError, match="other rows"):
        ToyBackend(with_mixing(monkeypatch, lambda x: x + x.roll(1, dims=0)))


def test_a_step_between_the_last_block_and_unembed_is_refused(monkeypatch):
    run = Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda self, *arguments: run(self, *arguments).relu())
    with pytest.raises(UserError, match="into `unembed`"):
        ToyBackend(model())


def assert_plain_logits(subject, decoder):
    """Under conditions that share a pass and skip blocks, for examples of several lengths."""
    examples = [example.through(example.ends("answer_query")[0]) for example in EXAMPLES]
    nothing = [Add("resid_post", "answer_query", 2, 0.0)]
    found = subject.run_each(examples, {"y": Read("logits", "answer_query")}, [nothing] * 3)["y"][-1, :, 0]
    plain = torch.stack([decoder(torch.tensor([example.tokens]), hook=Hook())[0, -1] for example in examples])
    torch.testing.assert_close(found, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "places",
    [lambda given: given[0], lambda given: given[:, :1] + torch.arange(given.shape[1]), lambda given: given.view(-1)],
    ids=["of the first row", "counted on from the first", "as one row"],
)
def test_a_block_may_take_positions_to_be_those_of_training(monkeypatch, places):
    forward = Block.forward

    def with_waves(self, x, positions, hook):
        return forward(self, x + (places(positions)[..., None] * torch.arange(32)).sin(), positions, hook)

    monkeypatch.setattr(ModelSettings, "is_standard", False)
    monkeypatch.setattr(Block, "forward", with_waves)
    decoder = model()
    assert_plain_logits(Subject(ToyBackend(decoder)), decoder)


def test_a_hook_on_a_block_that_is_skipped_acts_once():
    decoder = model()
    decoder.blocks[0].register_forward_hook(lambda _, __, x: x + torch.linspace(-1, 2, 32))
    decoder.blocks[0].register_forward_pre_hook(lambda _, given: (given[0].flip(2), *given[1:]))
    assert_plain_logits(Subject(ToyBackend(decoder)), decoder)


def test_a_runs_subject_follows_its_model():
    run = load_run("reference/counting/nonthinking")
    first = run.subject
    assert run.subject is first
    run.model.blocks[0].register_forward_hook(lambda _, __, x: shifted(1)(x))
    assert run.subject.backend.mixing == "anywhere"
    run.model = model()
    assert run.subject.backend.model is run.model


def test_a_decoder_that_loops_is_read_after_its_last_round_or_refused(monkeypatch):
    def looped(visited_rounds):
        def run(self, tokens, positions, hook):
            x = hook.visit("embed", 0, self.embed(tokens, positions, hook))
            for turn, (layer, block) in itertools.product((1, 2), enumerate(self.blocks, start=1)):
                x = block(x, positions, hook)
                x = hook.visit("resid_post", layer, x) if turn in visited_rounds else x
            return x

        monkeypatch.setattr(Decoder, "run", run)
        return model()

    monkeypatch.setattr(ModelSettings, "is_standard", False)
    with pytest.raises(UserError, match="only the last time"):
        ToyBackend(looped({1, 2}))
    subject = Subject(ToyBackend(decoder := looped({2})))
    assert_plain_logits(subject, decoder)
    assert "attention" not in subject.sites


def test_an_unembed_that_reads_other_tokens_is_refused(monkeypatch):
    unembed = Decoder.unembed
    monkeypatch.setattr(Decoder, "unembed", lambda self, x: unembed(self, x.cumsum(dim=-2)))
    with pytest.raises(UserError, match="each state by itself"):
        ToyBackend(model())
