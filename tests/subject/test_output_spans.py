"""Edits that name spans of an output which is still to be generated, on a circuit whose every step is known."""

import copy
import functools
from dataclasses import replace

import pytest
from planted import targeted_counter

from toylab import evaluate
from toylab.errors import NotMeasurable
from toylab.papers.counting.task.layout import SEP
from toylab.subject import EVERYWHERE, Add, Head, Onward, Read, Unreachable, knock_out, zero_heads
from toylab.tasks.example import Example

CONTEXT = targeted_counter()
SUBJECT, TASK = CONTEXT.subject, CONTEXT.task
EXAMPLES = TASK.examples("evaluation")[:3]
PROMPTS = [example.prompt() for example in EXAMPLES]
DECODING = replace(TASK.decoding, max_tokens=10)
BRIEF_TASK = copy.copy(TASK)
BRIEF_TASK.decoding = DECODING
RETRIEVAL = [Head(3, 3)]


def generate(edits, task=TASK):
    return SUBJECT.generate(PROMPTS, DECODING, edits, task=task)


def shares(edits):
    """Of right answers, and of exact traces."""
    rows = evaluate(SUBJECT, BRIEF_TASK, EXAMPLES, edits)
    return rows["correct"].mean(), rows["exact_trace"].mean()


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([], (1, 1)),
        (zero_heads(SUBJECT.heads, Onward("trace")), (0, 0)),
        (zero_heads(SUBJECT.heads, "answer_query"), (0, 1)),
        (zero_heads(RETRIEVAL, "answer_query"), (1, 1)),
        (knock_out([Head(1, 2)], "answer_query", keys="trace"), (0, 1)),
        (knock_out([Head(1, 1)], "answer_query", keys="trace"), (1, 1)),
    ],
)
def test_output_spans_reach_generated_tokens_and_no_others(edits, expected):
    assert shares(edits) == expected


def test_a_span_is_the_same_as_a_rule_that_finds_it():
    first = [[prompt.prompt_length] for prompt in PROMPTS]
    whole = [
        replace(prompt, spans={"output": [range(at, at + 1)]}) for prompt, (at,) in zip(PROMPTS, first, strict=True)
    ]
    by_rule = SUBJECT.generate(whole, DECODING, zero_heads(RETRIEVAL, Onward("output", after=SEP)))
    assert generate(zero_heads(RETRIEVAL, Onward("trace", after=SEP))) == by_rule
    assert generate(zero_heads(SUBJECT.heads, EVERYWHERE)) == generate(zero_heads(SUBJECT.heads, Onward([[0]] * 3)))


@pytest.mark.parametrize("span", ["item_query", "item", "trace"])
def test_a_span_whose_edits_change_it_is_followed_token_by_token(span):
    """The slow way: a token is edited if it lies in the span when only earlier tokens are edited."""
    push = functools.partial(Add, "resid_post", layer=3, value=SUBJECT.backend.model.embedding.weight[SEP] * 0.3)
    for edit in (lambda where: zero_heads(RETRIEVAL, where), lambda where: [push(where)]):
        prompt, edited = PROMPTS[1], []
        for position in range(prompt.prompt_length, prompt.prompt_length + DECODING.max_tokens):
            if not edited or edited[-1] == position - 1:
                marked = replace(prompt, spans={"edited": [range(at, at + 1) for at in edited]})
                (output,) = SUBJECT.generate([marked], DECODING, edit("edited") if edited else [])
            if position in TASK.with_output(prompt, output).positions(span):
                edited.append(position)
        assert edited and generate(edit(span))[1] == output


def test_a_token_stays_edited_when_its_edit_destroys_what_it_was_recognised_by():
    class BeforeTheCount:
        def with_output(self, example, output):
            whole = TASK.with_output(example, output)
            return replace(whole, spans={"query": [range(at - 1, at) for at in whole.positions("answer")]})

    say_sep = Add("resid_post", "query", 3, 100 * SUBJECT.backend.model.embedding.weight[SEP].clamp(0, 1))
    for example, output in zip(EXAMPLES, generate([say_sep], BeforeTheCount()), strict=True):
        count = example.ends("answer")[0] - example.prompt_length
        assert output[:count] == example.output[:count] and output[count] != example.output[count]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: generate(zero_heads(RETRIEVAL, "answer_query"), task=None), "give generate task="),
        (lambda: generate(zero_heads(RETRIEVAL, Onward("trace")), task=None), "give generate task="),
        (lambda: generate(zero_heads(RETRIEVAL, "tarce")), "Did you mean trace"),
        (lambda: generate(zero_heads(RETRIEVAL, Onward("trace", after=0))), "No token follows"),
        (lambda: shares(zero_heads(SUBJECT.heads, [[], [], []])), "list of positions is empty"),
        (lambda: SUBJECT.run(PROMPTS, {"x": Read("z", [[], [], []], 1)}), "list of positions is empty"),
        (lambda: SUBJECT.run(PROMPTS, {"x": Read("z", "item", 1)}), "No example has a span 'item'"),
        (lambda: SUBJECT.run(PROMPTS, {"x": Read("attention", "needle", 1, onto="item")}), "a span 'item'"),
    ],
)
def test_what_reaches_no_token_is_refused(ask, message):
    with pytest.raises(Unreachable, match=message) as refusal:
        ask()
    assert isinstance(refusal.value, NotMeasurable)


def test_one_example_with_the_span_is_enough():
    bare = Example(PROMPTS[0].tokens, PROMPTS[0].prompt_length, {}, {}, 0)
    states = SUBJECT.run([bare, PROMPTS[0]], {"x": Read("z", "needle", 1)})["x"]
    assert states[0].isnan().all() and not states[1].isnan().any()


def test_conditions_share_the_output_until_their_first_edit(monkeypatch):
    """Three conditions that edit the answer query write the trace once, and only read it afterwards."""
    steps, forward = [], SUBJECT.backend.forward
    monkeypatch.setattr(SUBJECT.backend, "forward", lambda *given: steps.append(given[0].shape) or forward(*given))
    conditions = [zero_heads(heads, "answer_query") for heads in (SUBJECT.heads, RETRIEVAL, [Head(1, 2)])]
    together = SUBJECT.generate_each(PROMPTS[2:], DECODING, conditions, task=TASK)
    passes = len(steps)
    assert together == [SUBJECT.generate(PROMPTS[2:], DECODING, edits, task=TASK) for edits in conditions]
    assert together[0] != together[1] and passes < 2 * DECODING.max_tokens
