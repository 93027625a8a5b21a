"""A pool of rows, refilled, dropped and replayed, writes what one example at a time does without a cache."""

import contextlib
import copy
import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import tiny_model
from support import random_model, small_data

from pretrained_bridge.backend import TransformersBackend
from toylab.errors import UserError
from toylab.subject import (
    EVERYWHERE,
    Add,
    Head,
    Onward,
    Read,
    Replace,
    Subject,
    generation,
    knock_out,
    prefix,
    replay,
    schedule,
)
from toylab.subject.journal import Journal
from toylab.subject.toy import ToyBackend
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Sampling

STOP, TOKENS, MOST = 0, 20, 14
RNG = np.random.default_rng(0)
LENGTHS = [9, 2, 14, 3, 1, 12, 5, 14, 2, 7, 11]
PROMPTS = [tuple(RNG.integers(1, TOKENS, RNG.integers(4, 19)).tolist()) for _ in LENGTHS]
EXAMPLES = [
    Example(tokens, len(tokens), {"early": [range(2, 4)], "last": [range(len(tokens) - 1, len(tokens))]}, {"n": n}, 0)
    for tokens, n in zip(PROMPTS, LENGTHS, strict=True)
]
DECODING = Decoding(MOST, frozenset({STOP}), lambda e, output: STOP if len(output) + 1 == e.labels["n"] else None)
TOYS = {"toy": "attention", "hybrid": ("attention", "attention", "delta"), "shifted": "attention"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="`make gpu-check` runs it on a GPU.")


@functools.cache
def model_of(family):
    if family in TOYS:
        model = random_model(small_data().vocabulary, mixer=TOYS[family]).requires_grad_(False)
        if family == "shifted":
            model.blocks[0].register_forward_hook(lambda _, __, x: x + F.pad(x, (0, 0, 1, -1)))
        return model
    # With a padding token, GPT-2 looks for it in each input, and so waits for the GPU.
    return tiny_model(family, pad_token_id=None) if family == "gpt2" else tiny_model(family)


def backend_of(family, device="cpu"):
    """It notes the shape of each pass."""
    model = copy.deepcopy(model_of(family)).to(device)
    backend = ToyBackend(model) if family in TOYS else TransformersBackend(model, 2048)
    backend.passes, forward = [], backend.forward

    def noting(tokens, *arguments):
        backend.passes.append(tuple(tokens.shape))
        forward(tokens, *arguments)

    backend.forward = noting
    return backend


def conditions(width, rows=slice(None)):
    pushes = 3 * torch.randn(len(EXAMPLES), 1, width, generator=torch.Generator().manual_seed(0))
    return {
        "clean": [],
        "zeroed": [Replace("z", Onward("last"), layer, 0.0, heads=[1, 3]) for layer in (1, 2)],
        "steered": [Add("resid_post", EVERYWHERE, 1, pushes[0, 0]), Replace("neurons", "early", 1, 5.0, neurons=[2])],
        "own keys": [Add("k", Onward("last"), 2, 2.0, heads=[2])],
        "own values": [Add("resid_post", Onward("last"), 1, pushes[rows])],
        "blocked": knock_out([Head(1, 1), Head(1, 2), Head(2, 2)], Onward("last"), keys="early"),
    }


@functools.cache
def alone(family, name):
    """Each token from a new pass over the whole sequence."""
    subject, outputs = Subject(backend_of(family)), []
    for index, example in enumerate(EXAMPLES):
        edits, output = conditions(subject.width, slice(index, index + 1))[name], ()
        while len(output) < MOST and STOP not in output:
            whole = replace(example, tokens=example.tokens + output)
            logits = subject.run([whole], {"y": Read("logits", [[len(whole.tokens) - 1]])}, edits)["y"]
            output += (STOP if len(output) + 1 == example.labels["n"] else int(logits.argmax()),)
        outputs.append(output)
    return outputs


@pytest.fixture
def small_pools(monkeypatch):
    """Four rows or so, one prompt at a time, in pieces of five tokens."""
    monkeypatch.setattr(schedule, "ENOUGH_FOR_A_STEP", {"cpu": 4, "cuda": 4})
    monkeypatch.setattr(schedule, "WORKINGS", 10**9)
    monkeypatch.setattr(prefix, "SHORTEST_PIECE", 5)


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays. Without a GPU, a replay calls again the function that a graph would record."""
    count, graph_of = [], replay._graph_of
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "on_one_gpu", lambda pool: True)
        monkeypatch.setattr(replay, "waiting_forbidden", contextlib.nullcontext)

    def counted(run, device):
        again = graph_of(run, device) if torch.cuda.is_available() else run
        return lambda: count.append(again())

    monkeypatch.setattr(replay, "_graph_of", counted)
    monkeypatch.setattr(generation, "IDLE_BYTES_ON_A_GPU", 0)
    monkeypatch.setattr(replay, "FEWEST_STEPS", 1)
    monkeypatch.setattr(replay, "SPARE_SLOTS", 4)
    monkeypatch.setattr(replay, "SPARE_STEPS", 4)
    return count


GROUPS = [["clean"], ["steered"], ["own values"], ["blocked"], ["clean", "zeroed", "own keys"]]


@pytest.mark.parametrize(
    ("family", "names"),
    [
        *itertools.product(["toy", "gemma3_text"], GROUPS),
        *itertools.product(["hybrid", "shifted"], [["clean", "zeroed"]]),
    ],
    ids=str,
)
def test_a_pool_that_is_refilled_writes_what_each_example_does_alone(family, names, small_pools):
    subject = Subject(backend_of(family))
    edits = conditions(subject.width)
    assert subject.generate_each(EXAMPLES, DECODING, [edits[name] for name in names]) == [
        alone(family, name) for name in names
    ]
    assert all(alone(family, name) != alone(family, "clean") for name in names if name != "clean")


@pytest.mark.parametrize("refilled", [False, True])
@pytest.mark.parametrize("names", GROUPS, ids=" ".join)
@pytest.mark.parametrize("family", ["toy", "gemma3_text"])
def test_a_replayed_step_writes_the_same(family, names, refilled, replays, request):
    if refilled:
        request.getfixturevalue("small_pools")
    subject = Subject(backend_of(family, "cuda" if torch.cuda.is_available() else "cpu"))
    edits = conditions(subject.width)
    outputs = subject.generate_each(EXAMPLES, DECODING, [edits[name] for name in names])
    assert outputs == [alone(family, name) for name in names]
    assert bool(replays) == (names[0] in ("clean", "steered"))


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma4_text", "gpt2", "gpt_neox"])
def test_each_family_is_replayed_on_a_gpu(family, replays):
    assert Subject(backend_of(family, "cuda")).generate(EXAMPLES, DECODING) == alone(family, "clean")
    assert replays


@needs_gpu
def test_a_model_that_waits_for_the_gpu_is_not_replayed(replays):
    backend = backend_of("toy", "cuda")
    backend.model.blocks[1].register_forward_hook(lambda _, __, out: out * float(out.sum().isfinite()))
    assert Subject(backend).generate(EXAMPLES, DECODING) == alone("toy", "clean")
    assert not replays


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_long_prompts_in_pieces_give_stock_logits_on_a_gpu(family, dtype, replays, small_pools, monkeypatch):
    """Against stock in float32. Half precision may be twice as far from that as stock's own is."""
    monkeypatch.setattr(prefix, "SHORTEST_PIECE", 300)
    exact = copy.deepcopy(model_of(family)).cuda()
    exact.set_attn_implementation("eager")
    model = copy.deepcopy(exact).to(dtype)
    backend, seen = TransformersBackend(model, 2048), []
    unembed = backend.unembed
    backend.unembed = lambda states: seen.append(unembed(states)) or seen[-1]
    tokens = torch.randint(3, 500, (1, 920), generator=torch.Generator().manual_seed(0)).cuda()
    prompt, given = tuple(tokens[0, :900].tolist()), tokens[0, 900:].tolist()
    Subject(backend).generate([Example(prompt, 900, {}, {}, 0)], Decoding(20, force=lambda _, out: given[len(out)]))

    truth, stock = (each(tokens).logits[0, 899:-1].float() for each in (exact, model))
    assert replays and len(backend._fused_norms) == {"llama": 7, "qwen3": 13, "gemma2": 0}[family]
    assert (torch.cat(seen)[:, 0] - truth).norm() <= max(1e-4 * truth.norm(), 2 * (stock - truth).norm())


def test_a_finished_row_gives_its_place_to_the_next_prompt(small_pools, monkeypatch):
    monkeypatch.setattr(prefix, "SHORTEST_PIECE", 256)
    backend = backend_of("toy")
    outputs = Subject(backend).generate(EXAMPLES * 4, DECODING)
    steps = [rows for rows, tokens in backend.passes if tokens == 1 and rows > 1]
    assert max(steps) == 4
    assert sum(steps) < 1.1 * sum(len(output) - 1 for output in outputs)


def test_a_long_prompt_is_read_in_pieces(small_pools):
    backend = backend_of("toy")
    Subject(backend).generate(EXAMPLES, DECODING, conditions(backend.width)["steered"])
    assert max(tokens for _, tokens in backend.passes) == 5


def test_the_pool_is_as_large_as_its_real_cache_allows():
    """Two heads of keys and of values, of 12 numbers each, in three layers; and a row's logits."""
    backend, example = backend_of("qwen3"), Example((5,) * 8, 8, {}, {}, 0)
    examples = [replace(example, tokens=(index, *example.tokens[1:])) for index in range(40)]
    row = 4 * (2 * 2 * 12 * 3 * 135 + 4 * backend.vocabulary_size)  # 108 slots, and a quarter more to grow into.
    Subject(backend, memory_mb=10.5 * row / 2**20).generate(examples, Decoding(101))
    assert max(rows for rows, _ in backend.passes) == 10


def test_equal_prompts_need_no_mask(monkeypatch):
    masks, attend = [], F.scaled_dot_product_attention
    backend = backend_of("qwen3")

    def noting(q, k, v, mask, **options):
        masks.append(mask)
        return attend(q, k, v, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    Subject(backend).generate([example.through(3) for example in EXAMPLES], Decoding(5))
    assert len(masks) > 5 * backend.layers and all(mask is None for mask in masks)


def test_a_sampled_output_does_not_depend_on_its_batch(small_pools):
    subject, decoding = Subject(backend_of("toy")), replace(DECODING, sampling=Sampling(temperature=3, seed=1))
    together = subject.generate([*EXAMPLES, EXAMPLES[2]], decoding)
    assert together[:-1] == [subject.generate([example], decoding)[0] for example in EXAMPLES]
    assert together[-1] != together[2]


def test_a_finished_output_is_not_edited_further():
    """Each example has values for just the tokens that it will run."""
    subject = Subject(backend_of("toy"))
    values = torch.zeros(len(EXAMPLES), MOST, subject.width)
    values[torch.arange(MOST) >= torch.tensor(LENGTHS)[:, None]] = torch.nan
    assert subject.generate(EXAMPLES, DECODING, [Add("resid_post", Onward("last"), 1, values)]) == alone("toy", "clean")


def test_a_stopped_job_repeats_no_finished_output_whatever_its_new_budget(tmp_path, small_pools):
    class Stop(Exception):
        pass

    def stop_late(done, total, steps_left):
        shares.append(done / total)
        if done > 0.6 * total:
            raise Stop

    shares, decoding = [], Decoding(MOST)
    with pytest.raises(Stop):
        Subject(backend_of("toy"), journal=Journal(tmp_path / "j", "", stop_late)).generate(EXAMPLES, decoding)
    assert shares == sorted(shares) and len(set(shares)) > len(EXAMPLES)  # It reports between outputs too.

    whole, resumed = backend_of("toy"), backend_of("toy")
    outputs = Subject(resumed, memory_mb=0.01, journal=Journal(tmp_path / "j", "")).generate(EXAMPLES, decoding)
    assert outputs == Subject(whole, memory_mb=0.01).generate(EXAMPLES, decoding)
    assert 0 < len(resumed.passes) < 0.7 * len(whole.passes)


def test_logits_that_are_not_numbers_are_never_scored():
    backend = backend_of("toy")
    backend.model.final_norm.weight[0] = torch.nan
    with pytest.raises(UserError, match="are NaN"):
        Subject(backend).generate(EXAMPLES, DECODING)
