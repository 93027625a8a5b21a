"""What a hurried researcher might write, on the reference runs: each gives the right value, or is refused."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch

import toylab
from toylab import EVERYWHERE, Add, Decoding, Edit, Head, Onward, Read, Remove, Replace, Sampling, UserError
from toylab.subject.journal import Journal

RUN = toylab.load_run("reference/counting/thinking")
SUBJECT, TASK = RUN.subject, RUN.task
EXAMPLES = list(TASK.examples("evaluation")[:4])
PROMPTS = [example.prompt() for example in EXAMPLES]


def read(site, where, layer=0, edits=(), examples=EXAMPLES, **options):
    return SUBJECT.run(examples, {"x": Read(site, where, layer, **options)}, edits)["x"]


def logits(edits=()):
    return read("logits", "answer_query", edits=edits)


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-3, rtol=1e-3, equal_nan=True)


def outputs(edits, examples=EXAMPLES):
    return toylab.evaluate(SUBJECT, TASK, examples, edits)["output"].tolist()


@pytest.mark.parametrize("where", ["needle", "trace", Onward("trace"), EVERYWHERE], ids=str)
def test_a_run_patched_with_its_own_cache_is_unchanged(where):
    cache = SUBJECT.read_all(EXAMPLES, sites="resid_post")["resid_post", 1]
    close(logits(Replace("resid_post", where, 1, cache)), logits())
    assert outputs(Replace("resid_post", where, 1, cache)) == outputs([])


def test_generation_takes_values_that_were_read_from_the_prompts():
    cache, own = (read("resid_post", where, 1, examples=PROMPTS) for where in (EVERYWHERE, "needle"))
    for value in (cache, own):
        assert outputs(Replace("resid_post", "needle", 1, value)) == outputs([])
        assert outputs(Replace("resid_post", "needle", 1, -value)) != outputs([])
    with pytest.raises(UserError, match="new token for which it has no value"):
        outputs(Replace("resid_post", Onward("needle"), 1, cache))


def test_the_values_of_some_examples_may_keep_the_padding_of_all():
    own = read("z", "needle", 1)
    assert own[:2, 2:].isnan().all()
    close(read("logits", "answer_query", 0, Replace("z", "needle", 1, own[:2]), EXAMPLES[:2]), logits()[:2])


def test_a_pattern_can_be_frozen_while_the_model_writes():
    pattern = read("attention", "needle", 1, examples=PROMPTS)
    frozen = SUBJECT.generate(PROMPTS, TASK.decoding, Replace("attention", "needle", 1, pattern))
    assert frozen == SUBJECT.generate(PROMPTS, TASK.decoding)


def test_a_token_that_is_named_twice_is_edited_once():
    push, gradients = torch.zeros(SUBJECT.width, requires_grad=True), []
    for where in ([[9, 9]] * 4, [[9]] * 4):
        gradients += torch.autograd.grad(logits(Add("resid_post", where, 1, push))[..., 9].sum(), push)
    close(*gradients)


def test_heads_may_be_named_in_any_way():
    expected = logits(Replace("z", EVERYWHERE, 2, 0.0, heads=[3]))
    assert not torch.allclose(expected, logits(Replace("z", EVERYWHERE, 2, 0.0, heads=[2, 3])), atol=1e-3)
    for heads in (3, Head(2, 3), [Head(2, 3)], torch.tensor([3]), {3}, 3.0):
        close(logits(Replace("z", EVERYWHERE, torch.tensor(2), 0.0, heads=heads)), expected)
    for heads in (Head(2, 3), "L2H3", np.array([[2, 3]]), pd.Series(["L2H3"]), iter([(2, 3)])):
        close(logits(toylab.zero_heads(heads, EVERYWHERE)), expected)


def test_remove_takes_out_the_span_of_rows_that_depend_on_each_other():
    states = read("resid_post", "answer_query", 2)[:, 0]
    rows = 1e-3 * (states - states.mean(dim=0))  # Four rows that span three directions.
    axes = torch.linalg.svd(rows.double(), full_matrices=False).Vh[:3].float()
    after = read("resid_post", "answer_query", 2, Remove("resid_post", "answer_query", 2, 0.0, rows))[:, 0]
    close(after, states - states @ axes.T @ axes)


def test_gradients_reach_a_basis_and_an_edits_own_module():
    @dataclass(frozen=True, eq=False)
    class Mapped(Edit):
        module: torch.nn.Module

        def combine(self, old, value):
            return self.module(old)

    def removed(direction):
        return logits(Remove("resid_post", "answer_query", 2, 0.0, direction))[..., 9].sum()

    direction = torch.randn(SUBJECT.width, generator=torch.Generator().manual_seed(0)).requires_grad_()
    (gradient,) = torch.autograd.grad(removed(direction), direction)
    step = 0.05 * gradient / gradient.norm()
    slope = (removed(direction.detach() + step) - removed(direction.detach() - step)) / 0.1
    assert float(slope) == pytest.approx(float(gradient.norm()), rel=0.05)
    module = torch.nn.Linear(SUBJECT.width, SUBJECT.width)
    logits(Mapped("resid_post", "answer_query", 2, 0.0, module))[..., 9].sum().backward()
    assert module.weight.grad.any()


def test_a_basis_that_is_changed_in_place_is_used_as_it_is_now():
    basis = torch.eye(SUBJECT.width)[:1].clone()
    edit = Remove("resid_post", "answer_query", 2, 0.0, basis)
    logits(edit)
    basis.copy_(basis.roll(1))
    assert read("resid_post", "answer_query", 2, edit)[..., 1].abs().max() < 1e-4


def test_the_studies_functions_take_any_container():
    silence = toylab.zero_heads(SUBJECT.heads[:4], EVERYWHERE)
    assert outputs(iter(silence), pd.Series(EXAMPLES)) == outputs(silence) != outputs([])
    scores = toylab.head_scores(SUBJECT, iter(EXAMPLES), iter(silence))
    pd.testing.assert_frame_equal(scores, toylab.head_scores(SUBJECT, EXAMPLES, silence))
    assert RUN.generate(EXAMPLES[2], edits=iter(silence)) == RUN.generate(EXAMPLES[2], edits=silence)
    assert RUN.spell(torch.tensor(EXAMPLES[0].output)) == RUN.spell(EXAMPLES[0].output)
    assert toylab.view_attention(SUBJECT, TASK, iter(EXAMPLES), Head(2, 1), "item_query").heads == ["L2H1"]


def test_an_edit_with_its_own_init_keeps_its_state_in_generation_and_in_the_journal(tmp_path):
    class Scale(Edit):
        def __init__(self, factor=1.0):
            super().__init__("resid_post", "item_query", 2, 0.0)
            self.factor = factor

        def combine(self, old, value):
            return self.factor * old

    assert outputs(Scale(0.0)) == outputs(Replace("resid_post", "item_query", 2, 0.0)) != outputs([])
    journaled = toylab.Subject(SUBJECT.backend, journal=Journal(tmp_path / "journal.sqlite", "model"))
    once, twice = (journaled.run(EXAMPLES, {"x": Read("resid_post", "item", 2)}, Scale(n))["x"][:, 0] for n in (1, 2))
    close(twice, 2 * once)


def test_a_stop_token_may_be_given_alone():
    (free,) = SUBJECT.generate(PROMPTS[3], Decoding(4))
    assert SUBJECT.generate(PROMPTS[3], Decoding(4, torch.tensor(free[1]))) == [free[:2]]


class Ratio(Edit):
    def combine(self, old, value):
        return value / (old - old)


class Flat(Edit):
    def combine(self, old, value):
        return old.mean(dim=1)


def used_up():
    edits = (edit for edit in toylab.zero_heads(SUBJECT.heads, "needle"))
    logits(edits)
    return edits


def one_head_by_position(example):
    """It has as many needles as the model has heads."""
    second_head = read("z", "needle", 1, examples=example)[:, :, 1]
    return read("logits", "answer_query", 0, Replace("z", "needle", 1, second_head, heads=2), example)


def without_needles():
    return toylab.head_scores(SUBJECT, [replace(e, spans={**e.spans, "needle": []}) for e in EXAMPLES])


WIDTH = SUBJECT.width
REFUSED = {
    "holds NaN": lambda: outputs(Replace("z", "needle", 1, read("z", "needle", 1).mean((0, 1)))),
    "holds infinity": lambda: logits(Add("resid_post", "needle", 1, float("inf"))),
    "whose place has 1": lambda: logits(Replace("z", "needle", 1, read("z", "needle", 1).flip(0))),
    "has 2 positions for example 0": lambda: outputs(Replace("z", "item_query", 1, read("z", "trace", 1))),
    r"value\[:, None\]": lambda: logits(Add("resid_post", "needle", 1, torch.ones(4, WIDTH))),
    "does not end as": lambda: logits(Add("z", "needle", 1, torch.ones(WIDTH))),
    "too many axes": lambda: logits(Add("resid_post", "needle", 1, torch.ones(1, 4, 4, WIDTH))),
    "two values for position 9": lambda: logits(Add("embed", [[9, 9]] * 4, 0, torch.arange(2.0).view(1, 2, 1))),
    "is a row of": lambda: logits(Remove("resid_post", "needle", 1, 0.0, torch.eye(WIDTH)[:, :2])),
    "gave NaN": lambda: logits(Ratio("z", "needle", 1, 0.0)),
    "must return a tensor of the shape": lambda: logits(Flat("z", "needle", 1, 0.0)),
    "nothing left in it": lambda: logits(used_up()),
    "Join lists": lambda: logits([[], toylab.zero_heads(SUBJECT.heads, "needle")]),
    "for each run": lambda: SUBJECT.run_each(EXAMPLES, {}, toylab.zero_heads(SUBJECT.heads, "needle")),
    "L1H2 is not in it": lambda: Replace("z", "needle", 2, 0.0, heads=Head(1, 2)),
    "not True": lambda: Replace("z", "needle", 2, 0.0, heads=[True, False, True, False]),
    "a layer and a head for each": lambda: toylab.zero_heads([1, 2], "needle"),
    "a list of positions for each": lambda: Read("z", [3, 4, 5, 6], 1),
    "one span's name": lambda: Read("z", ["needle", "item"], 1),
    "not False": lambda: read("z", torch.zeros(4, 9, dtype=torch.bool), 1),
    "a token's id": lambda: Onward("trace", after="<Sep>"),
    "without `after`": lambda: logits(toylab.knock_out(Head(1, 1), "item", Onward("trace", after=3))),
    "a name for each Read": lambda: SUBJECT.run(EXAMPLES, Read("z", "needle", 1)),
    "run.example": lambda: read("z", "needle", 1, examples=["some text"]),
    "has the token -1": lambda: read("z", EVERYWHERE, 1, examples=toylab.Example([-1], 1, {}, {}, 0)),
    "In the span 'needle'": lambda: read("z", "needle", 1, examples=replace(PROMPTS[0], tokens=(1, 2))),
    "lists of token ids": lambda: SUBJECT.score_each(PROMPTS, [e.output for e in EXAMPLES], [[]]),
    "no room for a token": lambda: SUBJECT.generate(PROMPTS, Decoding(0)),
    "stop takes whole numbers": lambda: SUBJECT.generate(PROMPTS, Decoding(2, {"<EOS>"})),
    "temperature >= 0": lambda: SUBJECT.generate(PROMPTS, Decoding(2, sampling=Sampling(-1))),
    "numbers, and these are": lambda: SUBJECT.unembed(read("z", "needle", 1)),
    "cannot be ranked": lambda: toylab.rank_heads(without_needles(), "B_h"),
    "4 of the examples": lambda: toylab.probe(SUBJECT, EXAMPLES, PROMPTS, "count", "needle"),
    "or that of the heads": lambda: one_head_by_position(EXAMPLES[3]),
    "a list of ranges": lambda: read("z", "it", 1, examples=replace(PROMPTS[0], spans={"it": [3, 4]})),
    "cannot end at -2": lambda: EXAMPLES[0].through(-2),
    "such as run.subject": lambda: toylab.evaluate(RUN, TASK, EXAMPLES),
    "function gave a": lambda: toylab.probe(SUBJECT, EXAMPLES[:2], EXAMPLES[2:], lambda _: "a", layers=1),
    "name of one label": lambda: toylab.probe(SUBJECT, EXAMPLES[:2], EXAMPLES[2:], [1, 2]),
    "that head_scores returns": lambda: toylab.rank_heads(pd.DataFrame(), "B_h"),
    "'nedle' to mark": lambda: toylab.view_attention(SUBJECT, TASK, EXAMPLES[0], marked="nedle"),
    "ids are 0 to": lambda: RUN.spell([-1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_one_meaning_is_refused_with_the_cause(message):
    with pytest.raises(UserError, match=message):
        REFUSED[message]()
