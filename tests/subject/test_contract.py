"""What every back end must satisfy, against plain passes over one unpadded example at a time."""

import functools
import itertools
import math
import statistics

import pytest
import torch
from families import FAMILIES, tiny_model
from support import random_model, small_data, task_of

from pretrained_bridge.self_check import checked_backend
from toylab.errors import UserError
from toylab.model import Hook
from toylab.papers.counting.task.layout import SEP
from toylab.subject import EVERYWHERE, Add, Head, Onward, Read, Replace, Subject, knock_out, zero_heads
from toylab.subject.sites import PATTERN_SITES
from toylab.subject.toy import ToyBackend
from toylab.tasks.task import Decoding, Sampling

TASK = task_of(small_data())
EXAMPLES = TASK.examples("evaluation")[:7]
PROMPTS = [example.through(example.prompt_length + index) for index, example in enumerate(EXAMPLES[2:5])]
BACKENDS = {
    "toy": lambda: ToyBackend(random_model(TASK.vocabulary).requires_grad_(False)),
    "toy with QK-norm and ALiBi": lambda: ToyBackend(
        random_model(TASK.vocabulary, qk_norm=True, positions="alibi").requires_grad_(False)
    ),
    "pythia": lambda: checked_backend(tiny_model("gpt_neox", use_parallel_residual=True), 2048),
    **{family: lambda family=family: checked_backend(tiny_model(family), 2048) for family in FAMILIES},
}
UNLIKE = [("toy", None), ("toy with QK-norm and ALiBi", 0.3), ("pythia", None), ("gemma2", 0.3), ("gemma4_text", None)]
"""Back ends that differ in how passes are run, each with its memory in MB. The others differ only in their sites."""
on_every_backend = pytest.mark.parametrize("subject", [(name, None) for name in BACKENDS], indirect=True, ids=str)


@functools.cache
def backend_named(name):
    return BACKENDS[name]()


@pytest.fixture(params=UNLIKE, ids=str)
def subject(request):
    name, memory_mb = request.param
    return Subject(backend_named(name), memory_mb)


@pytest.fixture
def backend(subject):
    return subject.backend


class Plain(Hook):
    """Records every site of one whole pass, with eager attention, and changes them by `change`."""

    def __init__(self, backend, tokens, change=lambda site, layer, x: None):
        self.seen, self.change = {}, change
        backend.forward(
            torch.tensor([tokens]),
            torch.arange(len(tokens))[None],
            self,
            {("embed", 0), *itertools.product(sites_of(backend), range(1, backend.layers + 1))},
        )
        self.seen["logits", 0] = backend.unembed(self.seen["resid_post", backend.layers])

    def visit(self, site, layer, activation):
        activation = activation.clone()
        self.change(site, layer, activation[0])
        self.seen[site, layer] = activation[0]
        return activation

    def attend(self, layer, q, k, v, rule):
        logits = torch.einsum("qhd,khd->qhk", q[0], k[0]) * rule.scale
        if rule.softcap:
            logits = rule.softcap * torch.tanh(logits / rule.softcap)
        distance = torch.arange(len(logits))[:, None, None] - torch.arange(len(logits))
        if rule.bias:  # ALiBi's slopes for four heads.
            logits = logits - torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None] * distance
        hidden = (distance < 0) | (distance >= (rule.window or 999))
        logits = self.visit("attention_logits", layer, logits.masked_fill(hidden, -math.inf)[None])[0]
        weights = logits.masked_fill(hidden, -math.inf).softmax(-1).nan_to_num()
        weights = self.visit("attention", layer, weights[None])[0].masked_fill(hidden, 0)
        return torch.einsum("qhk,khd->qhd", weights, v[0])[None]


def sites_of(backend):
    return [site for site in Subject(backend).sites if site not in (*PATTERN_SITES, "logits")]


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("span", ["needle", "item"])
def test_a_row_in_a_ragged_batch_reads_as_it_does_alone(subject, backend, span):
    sites = [(site, 2 * backend.sites[site].in_blocks) for site in subject.sites]
    together = subject.run(EXAMPLES, {site: Read(site, span, layer) for site, layer in sites})
    for index, example in enumerate(EXAMPLES):
        plain, positions = Plain(backend, example.tokens).seen, example.positions(span)
        for site, layer in sites:
            expected = plain[site, layer][positions]
            close(together[site][index, : len(positions), ..., : expected.shape[-1]], expected)
            assert together[site][index, len(positions) :].isnan().all()


@pytest.mark.parametrize("site", ["embed", "z"])
def test_a_shallow_read_alone_is_the_same(subject, site):
    read = Read(site, "item", 0 if site == "embed" else 1)
    alone, beside = (
        subject.run(EXAMPLES, {"x": read}),
        subject.run(EXAMPLES, {"x": read, "y": Read("logits", "needle")}),
    )
    close(alone["x"].nan_to_num(), beside["x"].nan_to_num())


@on_every_backend
def test_conditions_side_by_side_equal_plain_edited_passes(subject, backend):
    cases = [
        (site, 2 * backend.sites[site].in_blocks, span)
        for site in sites_of(backend)
        for span in ("needle", "answer_query")
    ]
    sizes = {place: values.shape[-1] for place, values in Plain(backend, EXAMPLES[0].tokens).seen.items()}
    conditions = [[], *([Add(site, span, n, torch.linspace(-1, 2, sizes[site, n]))] for site, n, span in cases)]
    logits = subject.run_each(EXAMPLES, {"logits": Read("logits", "answer_query")}, conditions)["logits"]
    index, example = 5, EXAMPLES[5]
    (query,) = example.positions("answer_query")
    close(logits[0, index, 0], Plain(backend, example.tokens).seen["logits", 0][query])
    for result, (edit,) in zip(logits[1:, index, 0], conditions[1:], strict=True):

        def change(site, layer, x, edit=edit):
            if (site, layer) == (edit.site, edit.layer):
                x[example.positions(edit.where)] += edit.value

        close(result, Plain(backend, example.tokens, change).seen["logits", 0][query])


def test_a_sweep_that_skips_blocks_equals_plain_edited_passes(subject, backend):
    cases = list(itertools.product(("k", "z", "resid_post"), ("needle", "item", "answer_query"), subject.layers))
    conditions = [[Add(site, span, layer, torch.tensor(0.5))] for site, span, layer in cases]
    logits = subject.run_each(EXAMPLES[:3], {"logits": Read("logits", "answer_query")}, conditions)["logits"]
    example = EXAMPLES[1]
    for result, (edit,) in zip(logits[:, 1, 0], conditions, strict=True):

        def change(site, layer, x, edit=edit):
            if (site, layer) == (edit.site, edit.layer):
                x[example.positions(edit.where)] += edit.value

        close(result, Plain(backend, example.tokens, change).seen["logits", 0][example.ends("answer_query")[0]])


@on_every_backend
def test_one_call_reads_every_site_at_every_position(subject, backend):
    everything, example = subject.read_all(EXAMPLES[:2]), EXAMPLES[0]
    plain = {place: x for place, x in Plain(backend, example.tokens).seen.items() if place[0] in subject.sites}
    assert everything.keys() == plain.keys() >= {("neurons", 2), ("attention_logits", 1), ("logits", 0)}
    for place, expected in plain.items():
        close(everything[place][0, : len(example.tokens), ..., : expected.shape[-1]], expected)
        assert everything[place][0, len(example.tokens) :].isnan().all()


def test_edits_of_attention_and_of_neurons_equal_plain_edited_passes(subject, backend):
    def knocked_out(x, example):
        for query in example.positions("item"):
            x[query, 1, example.positions("trace")] = -math.inf

    def blind(x, example):
        x[example.positions("answer_query")] = -math.inf

    def uniform(x, _):
        x[:, 0] = 0

    def unnormalised(x, example):
        x[example.ends("answer_query")[0], :, example.positions("answer_query")] += 2

    def silent(x, example):
        x[example.positions("item"), 2] = 9

    cases = [
        (knock_out([Head(1, 2)], "item", keys="trace"), knocked_out),
        (knock_out([head for head in subject.heads if head.layer == 2], "answer_query", EVERYWHERE), blind),
        ([Replace("attention_logits", EVERYWHERE, 2, 0.0, heads=[1])], uniform),
        ([Add("attention", "answer_query", 2, 2.0, keys="answer_query")], unnormalised),
        ([Replace("neurons", "item", 1, 9.0, neurons=[3])], silent),
    ]
    reads = {"logits": Read("logits", "answer_query"), "attention": Read("attention", "answer_query", 2)}
    results = subject.run_each(EXAMPLES[:3], reads, [[], *(edits for edits, _ in cases)])
    example, (query,) = EXAMPLES[1], EXAMPLES[1].positions("answer_query")
    for index, ((edit,), by_hand) in enumerate(cases, start=1):

        def change(site, layer, x, edit=edit, by_hand=by_hand):
            if (site, layer) == (edit.site, edit.layer):
                by_hand(x, example)

        plain = Plain(backend, example.tokens, change).seen
        close(results["logits"][index, 1, 0], plain["logits", 0][query])
        close(results["attention"][index, 1, 0, :, : len(example.tokens)], plain["attention", 2][query])
        assert not torch.allclose(results["logits"][index], results["logits"][0], atol=1e-5)


def test_a_pattern_can_be_frozen_at_what_a_read_gave(subject):
    reads = {"attention": Read("attention", "item", 2), "z": Read("z", "item", 2)}
    clean = subject.run(EXAMPLES, reads)
    edits = [Replace("q", "item", 2, 1.0), Replace("attention", "item", 2, clean["attention"])]
    close(subject.run(EXAMPLES, reads, edits)["z"].nan_to_num(), clean["z"].nan_to_num())


def test_each_example_gets_its_own_values_in_the_named_head_only(subject):
    read = {"v": Read("v", "needle", 1)}
    clean = subject.run(EXAMPLES, read)["v"]
    values = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    edited = subject.run(EXAMPLES, read, [Replace("v", "needle", 1, values, heads=[2])])["v"]
    present = ~clean[:, :, 0, 0].isnan()
    close(edited[present][:, 1], values[present][:, 1])
    close(edited[present][:, [0, 2, 3]], clean[present][:, [0, 2, 3]])


@pytest.mark.parametrize("after", [None, SEP, "a generated token"])
def test_cached_generation_equals_recomputing_everything(subject, backend, after):
    if after == "a generated token":
        after = statistics.mode(itertools.chain(*subject.generate(PROMPTS, Decoding(6))))
    starts = [[len(prompt.tokens) - 2] for prompt in PROMPTS]
    heads = [[], [Head(1, 1), Head(1, 2), Head(1, 3)], [Head(2, 1)]]
    conditions = [zero_heads(named, Onward(starts, after)) for named in heads]
    outputs = subject.generate_each(PROMPTS, Decoding(8), conditions)
    assert outputs[0] != outputs[1] or outputs[0] != outputs[2]
    for named, generated in zip(heads, outputs, strict=True):
        for prompt, (start,), output in zip(PROMPTS, starts, generated, strict=True):
            tokens = list(prompt.tokens)

            def change(site, layer, x, tokens=tokens, start=start, named=named):
                for head in named:
                    for position in range(start, len(tokens)):
                        if (site, layer) == ("z", head.layer) and after in (None, tokens[position - 1]):
                            x[position, head.head - 1] = 0

            for _ in range(8):
                tokens.append(int(Plain(backend, tokens, change).seen["logits", 0][-1].argmax()))
            assert output == tuple(tokens[len(prompt.tokens) :])


def test_generation_ends_with_its_stop_token(subject):
    free = subject.generate(PROMPTS, Decoding(8))
    stop = free[0][2]
    expected = [output[: output.index(stop) + 1] if stop in output else output for output in free]
    assert subject.generate(PROMPTS, Decoding(8, stop=frozenset({stop}))) == expected


def test_sampling_is_seeded_whatever_the_batch(subject, backend):
    def draw(subject, seed):
        return subject.generate(PROMPTS * 2, Decoding(3, sampling=Sampling(2.0, seed=seed)))

    assert draw(subject, 1) == draw(Subject(backend, memory_mb=0.1), 1) != draw(subject, 2)


def test_a_continuations_score_is_the_sum_over_its_tokens(subject, backend):
    options = [[(9,), (9, 20 + row), (12, 9, 30)] for row in range(len(PROMPTS))]
    conditions = [[], [Replace("z", "needle", 1, 0.0)], [Replace("z", "needle", 1, 1.0)]]
    scores = subject.score_each(PROMPTS, options, conditions)
    for (condition, value), (row, prompt) in itertools.product(enumerate((None, 0, 1)), enumerate(PROMPTS)):

        def change(site, layer, x, value=value, prompt=prompt):
            if (site, layer) == ("z", 1) and value is not None:
                x[prompt.positions("needle")] = value

        for option, score in zip(options[row], scores[condition, row], strict=True):
            logits = Plain(backend, prompt.tokens + option, change).seen["logits", 0][len(prompt.tokens) - 1 : -1]
            close(score, -torch.nn.functional.cross_entropy(logits, torch.tensor(option), reduction="sum"))


def test_results_are_differentiable_in_an_edit(subject, backend):
    value = torch.zeros(backend.width, requires_grad=True)
    conditions = [[Add("resid_post", span, 1, value)] for span in ("needle", "item")]
    logits = subject.run_each(EXAMPLES, {"x": Read("logits", "answer_query")}, conditions)["x"]
    (gradient,) = torch.autograd.grad(logits[..., 9].sum(), value)
    total = 0
    for example in EXAMPLES:
        for span in ("needle", "item"):

            def change(site, layer, x, positions=example.positions(span)):  # noqa: B008
                if (site, layer) == ("resid_post", 1):
                    x[positions] += value

            total += Plain(backend, example.tokens, change).seen["logits", 0][example.ends("answer_query")[0], 9]
    torch.testing.assert_close(gradient, torch.autograd.grad(total, value)[0], atol=1e-3, rtol=1e-3)


def test_nothing_outlives_an_edit_that_raises(subject):
    class Failing(Replace):
        def combine(self, old, value):
            raise ZeroDivisionError

    read = {"x": Read("logits", "answer_query")}
    before = subject.run(EXAMPLES, read)["x"]
    with pytest.raises(ZeroDivisionError):
        subject.run(EXAMPLES, read, [Replace("z", "item", 1, 0.0), Failing("z", "item", 2, 0.0)])
    assert torch.equal(subject.run(EXAMPLES, read)["x"], before)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Replace("z", "item", 0, 0.0), "layers 1 to"),
        (Replace("z", "item", 1, 0.0, heads=[0]), "count from 1"),
        (Replace("resid_post", "item", 1, 0.0, heads=[1]), "has no heads"),
        (Replace("logits", "item", 1, 0.0), "no site"),
        (Replace("z", "item", 1, 0.0, keys="needle"), "has no keys"),
        (Replace("z", "item", 1, 0.0, neurons=[1]), "has no neurons"),
        (Replace("neurons", "item", 1, 0.0, neurons=[0]), "count from 1 to 64"),
        (Replace("z", "item", 1, torch.zeros(8, 5, 4, 8)), "values for 8 examples"),
        (Replace("z", "item", 1, torch.zeros(7, 2, 4, 8)), "has 2 positions"),
        (Replace("z", Onward("trace", after=0), 1, 0.0), "No token follows"),
        (Replace("attention", "item", 1, 0.0, keys="neddle"), "Did you mean needle"),
        (Replace("z", "itme", 1, 0.0), "No example has a span"),
        (Replace("z", [[1]], 1, 0.0), "positions for 1"),
        (Replace("z", [[-1]] * 7, 1, 0.0), "not all inside"),
    ],
)
def test_an_edit_that_would_miss_is_refused(edit, message):
    with pytest.raises(UserError, match=message) as refusal:
        Subject(backend_named("toy")).run(EXAMPLES, {"x": Read("logits", "answer_query")}, [edit])
    assert isinstance(refusal.value, ValueError)
