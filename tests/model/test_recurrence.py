"""The recurrent mixers, and the edits of their states, against plain loops over tokens."""

import functools

import pytest
import torch
from support import random_model, small_data, task_of

import toylab
from toylab.model import ModelSettings
from toylab.model.recurrence import RECURRENCES
from toylab.subject import EVERYWHERE, Add, Head, Read, Replace, Subject
from toylab.subject.toy import ToyBackend

TASK = task_of(small_data())
EXAMPLES = TASK.examples("evaluation")[:3]
HYBRID = ("gru", "attention", "delta")


def gru_token(mixer, x, state):
    gru, state = mixer.gru, torch.zeros_like(x) if state is None else state
    x_reset, x_update, x_new = (gru.weight_ih_l0 @ x + gru.bias_ih_l0).chunk(3)
    h_reset, h_update, h_new = (gru.weight_hh_l0 @ state + gru.bias_hh_l0).chunk(3)
    update, new = (x_update + h_update).sigmoid(), (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (1 - update) * new + update * state, mixer.out


def delta_token(mixer, x, state):
    heads, dim = mixer.heads, mixer.head_dim
    q, k, v = (linear(x).view(heads, dim) for linear in (mixer.query, mixer.key, mixer.value))
    q, k = q / q.norm(dim=1, keepdim=True), k / k.norm(dim=1, keepdim=True)
    old = torch.zeros(heads, dim, dim) if state is None else state.view(heads, dim, dim)
    new = [
        decay * (torch.eye(dim) - rate * key.outer(key)) @ matrix + rate * key.outer(value)
        for matrix, key, value, rate, decay in zip(
            old, k, v, 2 * mixer.rate(x).sigmoid(), mixer.decay(x).sigmoid(), strict=True
        )
    ]
    return torch.stack(new).flatten(), lambda s: mixer.out(mixer.norm(q[:, None] @ s.view(heads, dim, dim)).flatten())


def loop(name, mixer, xs, change=lambda position, state: state):
    """One sequence's outputs and states."""
    state, outputs, states = None, [], []
    for position, x in enumerate(xs):
        state, read_out = {"gru": gru_token, "delta": delta_token}[name](mixer, x, state)
        state = change(position, state)
        outputs.append(read_out(state))
        states.append(state)
    return torch.stack(outputs), torch.stack(states)


@functools.cache
def subject_with(mixer):
    return Subject(ToyBackend(random_model(TASK.vocabulary, mixer=mixer).requires_grad_(False)))


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "tokens"), [("gru", 30), ("delta", 1), ("delta", 53)])
def test_training_gives_the_outputs_and_gradients_of_a_loop(name, tokens):
    torch.manual_seed(0)
    mixer, x = RECURRENCES[name](ModelSettings(heads=2, width=8)), torch.randn(2, tokens, 8)
    fast, slow = mixer(x), torch.stack([loop(name, mixer, row)[0] for row in x])
    close(fast, slow)
    close(*(torch.autograd.grad(y.square().mean(), list(mixer.parameters())) for y in (fast, slow)))


@pytest.mark.parametrize("layer", [1, 3])
def test_an_edit_of_the_state_is_carried_to_later_tokens(layer):
    subject, name = subject_with(HYBRID), HYBRID[layer - 1]
    block = subject.backend.model.blocks[layer - 1]
    before = Read("resid_post" if layer > 1 else "embed", EVERYWHERE, layer - 1)
    reads = {"x": before, "state": Read("state", EVERYWHERE, layer), "mid": Read("resid_mid", EVERYWHERE, layer)}
    both = subject.run_each(EXAMPLES, reads, [[], [Add("state", "needle", layer, 0.5)]])
    for index, example in enumerate(EXAMPLES):
        needles, length = example.positions("needle"), len(example.tokens)
        x = both["x"][0, index, :length]
        outputs, states = loop(name, block.recurrence, block.attn_norm(x), lambda at, s, n=needles: s + 0.5 * (at in n))
        close(both["state"][1, index, :length], states)
        close(both["mid"][1, index, :length], x + outputs)
        assert not both["state"][0, index, needles[-1] + 1].allclose(states[needles[-1] + 1], atol=1e-2)


def test_writing_and_scoring_go_on_from_an_edited_state():
    subject, edits = subject_with("gru"), [Replace("state", "needle", 2, 3.0)]
    prompts = [example.through(example.positions("needle")[-1] + 1) for example in EXAMPLES]
    outputs = subject.generate(prompts, toylab.Decoding(4), edits)
    scores = subject.score_each(prompts, [[output[:2], output] for output in outputs], [edits])[0]
    for prompt, output, score in zip(prompts, outputs, scores, strict=True):
        whole = toylab.Example(prompt.tokens + output[:-1], len(prompt.tokens), prompt.spans, {}, 0)
        best = subject.run([whole], {"y": Read("logits", EVERYWHERE)}, edits)["y"][0, -4:].log_softmax(dim=1).max(dim=1)
        assert output == tuple(best.indices.tolist())
        close(score, best.values.cumsum(dim=0)[[1, 3]])


def test_gradients_reach_an_edit_of_the_state():
    subject, push = subject_with(HYBRID), torch.zeros(32, requires_grad=True)

    def logit(value):
        return subject.run(EXAMPLES[:1], {"y": Read("logits", "answer_query")}, [Add("state", "item", 1, value)])["y"]

    logit(push)[0, 0, 9].backward()
    step = 1e-2 * push.grad / push.grad.norm()
    assert float((logit(step) - logit(-step))[0, 0, 9]) == pytest.approx(2e-2 * float(push.grad.norm()), rel=0.02)


def test_heads_are_those_of_the_layers_with_attention():
    subject = subject_with(HYBRID)
    assert subject.heads == [Head(2, head) for head in range(1, 5)]
    assert set(toylab.head_scores(subject, EXAMPLES)["layer"]) == {2}


@pytest.mark.parametrize(
    ("mixer", "ask", "message"),
    [
        (HYBRID, lambda s, pairs: s.run(EXAMPLES, {"z": Read("z", "needle", 1)}), "that layer has no attention"),
        (HYBRID, lambda s, pairs: s.run(EXAMPLES, {"s": Read("state", "needle", 2)}), "no site 'state' in layer 2"),
        (HYBRID, lambda s, pairs: toylab.patch_paths(s, *pairs), "outside attention"),
        (HYBRID, lambda s, pairs: toylab.find_circuit(s, *pairs), "outside attention"),
        ("gru", lambda s, pairs: toylab.head_scores(s, EXAMPLES), "no attention heads"),
        ("gru", lambda s, pairs: toylab.patch_heads(s, *pairs), "no attention"),
        ("gru", lambda s, pairs: toylab.view_attention(s, TASK, EXAMPLES), "no attention"),
    ],
)
def test_what_a_model_lacks_is_refused(mixer, ask, message):
    with pytest.raises(toylab.UserError, match=message):
        ask(subject_with(mixer), TASK.contrasts("selection", 8)[0].columns)
