"""Work that examples, conditions and calls share is done once, and changes no result."""

from dataclasses import replace

import pytest
import torch
from families import tiny_model
from support import random_model, small_data, task_of

from pretrained_bridge.self_check import checked_backend
from toylab.subject import Add, Read, Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.task import Decoding

TASK = task_of(small_data())
EXAMPLES = TASK.examples("evaluation")[:6]
PROMPTS = [example.prompt() for example in EXAMPLES]
OPENING = 20
ALIKE = [replace(e, tokens=EXAMPLES[0].tokens[:OPENING] + e.tokens[OPENING:]) for e in EXAMPLES]
LOGITS = {"logits": Read("logits", "answer_query")}


def counted(backend):
    """Notes the tokens of each pass, and the blocks that it skips."""
    backend.passes, forward = [], backend.forward

    def noting(tokens, positions, hook, sites, skip=0):
        backend.passes.append((tokens.shape, skip))
        forward(tokens, positions, hook, sites, skip)

    backend.forward = noting
    return backend


@pytest.fixture(params=["toy", "gemma2"], scope="module")
def model(request):
    if request.param == "toy":
        return counted(ToyBackend(random_model(TASK.vocabulary, positions="alibi").requires_grad_(False)))
    return counted(checked_backend(tiny_model(request.param), 2048))


@pytest.fixture
def backend(model):
    model.passes.clear()
    return model


def tokens_run(backend):
    return sum(shape.numel() for shape, _ in backend.passes)


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("memory_mb", [None, 0.01])
def test_an_opening_that_all_examples_share_is_run_once(backend, memory_mb):
    subject, prompts = Subject(backend, memory_mb), [example.prompt() for example in ALIKE]
    outputs = subject.generate(prompts, Decoding(3))
    assert tokens_run(backend) == OPENING + len(prompts) * (len(prompts[0].tokens) - OPENING + 2)
    assert outputs == [subject.generate([prompt], Decoding(3))[0] for prompt in prompts]


@pytest.mark.parametrize("spans", [[], ["item"], ["passage"], ["item", "passage", "answer_query"]])
def test_reads_and_edits_are_the_same_after_a_shared_opening_and_from_memory(backend, spans):
    conditions = [[Add("v", span, 2, 1.0)] for span in spans] or [[]]
    alone = torch.cat([Subject(backend).run_each([e], LOGITS, conditions)["logits"] for e in ALIKE[:3]], dim=1)
    close(Subject(backend).run_each(ALIKE[:3], LOGITS, conditions)["logits"], alone)
    remembering = Subject(backend).remembering()
    remembering.run(ALIKE[1:2], LOGITS)
    for _ in range(2):
        close(remembering.run_each([*ALIKE[:3], EXAMPLES[4]], LOGITS, conditions)["logits"][:, :3], alone)


@pytest.mark.parametrize("spans", [[], ["answer_query"], ["item", "passage", "answer_query"]])
def test_a_long_example_starts_from_the_one_before_it(backend, spans, monkeypatch):
    """Each of a series differs from the last from a later token on. Another example stands in their midst."""
    first, other = EXAMPLES[0], EXAMPLES[1]
    series = [replace(first, tokens=other.tokens[:alike] + first.tokens[alike:]) for alike in (12, 16, 22, 22, 18)]
    examples = [*series[:3], EXAMPLES[2], *series[3:]]
    conditions = [[Add("v", span, 2, 1.0)] for span in spans] or [[]]

    def results():
        subject = Subject(backend, memory_mb=0.1)  # One example at a time.
        backend.passes.clear()
        logits = subject.run_each(examples, LOGITS, conditions)["logits"]
        tokens = tokens_run(backend)
        return logits, subject.generate([example.prompt() for example in examples], Decoding(3)), tokens

    alone, written_alone, tokens_alone = results()
    monkeypatch.setattr("toylab.subject.plan.FEWEST_HANDED_ON", 8)
    logits, written, tokens = results()
    close(logits, alone)
    assert written == written_alone
    assert tokens_alone - tokens >= (12 + 16 + 18 if len(spans) < 2 else 0)


@pytest.mark.parametrize(("site", "layer"), [("embed", 0), ("k", 1), ("resid_post", 1), ("z", 2), ("v", 3)])
def test_an_edit_that_all_conditions_begin_with_is_run_once(backend, site, layer, monkeypatch):
    """It is at the first tokens, which all examples share, and at the last, where the conditions part."""
    monkeypatch.setattr("toylab.subject.prefix.SHORTEST_PIECE", 7)
    examples = [example.through(example.ends("answer_query")[0]) for example in ALIKE]
    where = [[1 + index % 2, 9, len(example.tokens) - 1] for index, example in enumerate(examples)]
    noise = Subject(backend).run(examples, {"x": Read(site, where, layer)})["x"].flip(0)
    common = Add(site, where, layer, noise)
    conditions = [[common], *([common, Add("resid_post", "answer_query", n, torch.arange(32.0))] for n in (1, 2))]
    logits = [Subject(backend).run(examples, LOGITS, edits)["logits"] for edits in conditions]
    outputs = [Subject(backend).generate(examples, Decoding(3), edits) for edits in conditions]
    for subject in (Subject(backend).remembering(), Subject(backend, memory_mb=0.01)):
        backend.passes.clear()
        close(subject.run_each(examples, LOGITS, conditions)["logits"], torch.stack(logits))
        assert tokens_run(backend) < 1.5 * sum(len(example.tokens) for example in examples)
        assert subject.generate_each(examples, Decoding(3), conditions) == outputs


def test_outputs_and_scores_from_one_pass_are_those_from_two(backend):
    subject, conditions = Subject(backend), [[], [Add("resid_post", "passage", 1, torch.linspace(-99, 99, 32))]]
    options = [[(5, 6), (7,), (5, 8, 9)], [(9,)], [(6, 5)]]
    outputs, scores = subject.generate_and_score(PROMPTS[:3], Decoding(3), options, conditions)
    together = tokens_run(backend)
    assert outputs == subject.generate_each(PROMPTS[:3], Decoding(3), conditions) and outputs[0] != outputs[1]
    torch.testing.assert_close(scores, subject.score_each(PROMPTS[:3], options, conditions), equal_nan=True)
    assert together < 0.4 * tokens_run(backend)


def test_remembered_prompts_are_not_run_again_unless_memory_is_short(backend):
    for memory_mb, each in ((None, 1), (0.001, len(PROMPTS[0].tokens))):
        subject = Subject(backend, memory_mb).remembering()
        first = subject.generate(PROMPTS, Decoding(1))
        backend.passes.clear()
        assert subject.generate(PROMPTS, Decoding(1)) == first
        assert tokens_run(backend) == each * len(PROMPTS)


def test_a_layer_sweep_skips_the_blocks_before_each_edit(backend):
    Subject(backend).run_each(EXAMPLES * 4, LOGITS, [[Add("z", "passage", layer, 1.0)] for layer in (1, 2, 3)])
    assert [skip for _, skip in backend.passes] == [0, 2, 1, 0]


def test_the_last_block_works_only_on_the_tokens_that_are_used():
    model, shapes = random_model(TASK.vocabulary).requires_grad_(False), []
    subject = Subject(ToyBackend(model))
    model.blocks[-1].mlp.register_forward_hook(lambda _, __, out: shapes.append(out.shape[:2]))
    subject.run(EXAMPLES, LOGITS, [Add("z", "passage", 1, 1.0)])
    assert shapes == [(len(EXAMPLES), 2)]  # The answer query, and the last token.


def test_a_pass_ends_with_its_last_read():
    model, calls = random_model(TASK.vocabulary).requires_grad_(False), []
    subject = Subject(ToyBackend(model))
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda mlp, *_: calls.append(mlp.layer))
    subject.run(EXAMPLES, {"a": Read("attention", "answer_query", 2), "b": Read("z", "needle", 1)})
    assert calls == [1]


@pytest.mark.parametrize("prefix", [False, True])
def test_small_tiles_of_queries_change_no_result(backend, monkeypatch, prefix):
    edits = [Add("v", [[7]] * len(EXAMPLES), 1, 1.0)] if prefix else []
    whole = Subject(backend).run(EXAMPLES, LOGITS, edits)
    monkeypatch.setattr("toylab.subject.mask.FEWEST_TOKENS_FOR_SMALL_TILES", 0)
    monkeypatch.setattr("toylab.subject.mask.SMALL_TILE", 4)
    close(Subject(backend).run(EXAMPLES, LOGITS, edits), whole)


def test_rows_that_have_stopped_are_dropped(backend):
    lengths = dict(zip([prompt.tokens for prompt in PROMPTS], [2, 9, 2, 5, 2, 2], strict=True))

    free = Subject(backend).generate(PROMPTS, Decoding(9))
    stop = next(token for token in range(backend.vocabulary_size) if not any(token in output for output in free))

    def force(example, output):
        return stop if len(output) + 1 == lengths[example.tokens] else None

    backend.passes.clear()
    outputs = Subject(backend).generate(PROMPTS, Decoding(9, frozenset({stop}), force))
    assert outputs == [(*output[: n - 1], stop) for output, n in zip(free, lengths.values(), strict=True)]
    assert [shape[0] for shape, _ in backend.passes[1:]] == [6, 6, 2, 2, 2, 1, 1, 1, 1]


def test_generating_and_following_runs_each_prompt_once(backend):
    subject, continuations = Subject(backend), [(), (9,), (9, 12, 20)]
    outputs, states = subject.generate_and_follow(PROMPTS[:3], Decoding(4), continuations)
    assert tokens_run(backend) == 3 * (len(PROMPTS[0].tokens) + 3 + 3)
    assert outputs == subject.generate(PROMPTS[:3], Decoding(4))
    wholes = [
        replace(prompt, tokens=prompt.tokens + more) for prompt, more in zip(PROMPTS, continuations, strict=False)
    ]
    last = Read("resid_post", [[len(whole.tokens) - 1] for whole in wholes], subject.layers[-1])
    close(states, subject.run(wholes, {"x": last})["x"][:, 0])


def test_chunks_cover_everything_within_the_budget(backend):
    subject = Subject(backend, memory_mb=1)
    assert subject.chunks(5, 2**17) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert subject.chunks(2, 2**30) == [slice(0, 1), slice(1, 2)]
    assert subject.chunks(0, 0) == []
