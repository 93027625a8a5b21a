"""A pass that resumes kept runs gives the logits and the gradients of `run_each`, which is held to plain passes."""

from random import Random

import pytest
import torch
from families import tiny_model

from pretrained_bridge.backend import TransformersBackend
from toylab import Decoder, Example, ModelSettings, Read, Replace, Subject, Swap
from toylab.subject.resuming import ALL_STATES
from toylab.subject.toy import ToyBackend


def toy(run_whole=False, **changes):
    settings = ModelSettings(layers=3, heads=2, width=8, max_positions=16, **changes)
    model, generator = Decoder(settings, 7, []).requires_grad_(False), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    backend = ToyBackend(model)
    if run_whole:
        backend.mixing, backend.can_skip = "anywhere", False
    return backend


BACKENDS = {
    "rope": toy,
    "learned": lambda: toy(positions="learned"),
    "alibi": lambda: toy(positions="alibi"),
    "hybrid": lambda: toy(mixer=("gru", "delta", "attention")),
    "run whole": lambda: toy(run_whole=True, mixer=("delta", "attention", "gru")),
    "gemma2": lambda: TransformersBackend(tiny_model("gemma2"), 16),
    "gemma4_text": lambda: TransformersBackend(tiny_model("gemma4_text"), 16),
}


@pytest.mark.parametrize(
    ("name", "most_following", "positions", "memory_mb"),
    [
        *((name, 2, 2, None) for name in BACKENDS),
        ("rope", 0, 1, None),
        ("hybrid", 0, 1, 0.01),
    ],
)
def test_resumed_passes_agree_with_whole_ones(name, most_following, positions, memory_mb):
    subject, rng = Subject(BACKENDS[name](), memory_mb), Random(0)
    wholes = [Example([1, 2, 3, *rng.choices(range(7), k=13)], 3, {}, {}, 0) for _ in range(2)]
    examples = [whole.through(end) for whole in wholes for end in (6, 13)]
    following = [rng.choices(range(7), k=count % (most_following + 1)) for count in range(4)]
    where = [rng.sample(range(1, len(example.tokens)), positions) for example in examples]
    names = [site for site in ("embed", "k", "z", "state", "resid_post") if site in subject.sites]
    sites = [(site, layer) for site in names for layer in subject.layers_with(site)[:: 1 if site == "state" else 2]]

    reads = [Read(site, where, layer) for site, layer in sites]
    states = [subject.run(examples, {"x": read})["x"] for read in reads]
    runs = subject.clean_runs(sites)
    plain = [(read, own) for read, own in zip(reads, states, strict=True) if read.site != "k"]  # Heads may share keys.
    torch.testing.assert_close(runs.read(examples, [read for read, _ in plain]), [own for _, own in plain])

    torch.manual_seed(0)
    edits = [
        Swap(site, where, layer, torch.randn_like(own), torch.randn(rank, own[0, 0].numel(), requires_grad=True))
        for (site, layer), own in zip(sites, states, strict=True)
        for rank in (1, 3)
    ]
    longer = [Example(e.tokens + tuple(more), 3, {}, {}, 0) for e, more in zip(examples, following, strict=True)]
    queries = [
        [min(len(own.tokens) - 1 + step, len(whole.tokens) - 1) for step in range(most_following + 1)]
        for own, whole in zip(examples, longer, strict=True)
    ]
    truth = subject.run_each(longer, {"y": Read("logits", queries)}, [[edit] for edit in edits])["y"]
    found = torch.full_like(truth, torch.nan)
    for group, rows, logits in runs.resume(examples, following, edits, [2, 0, 3, 1]):
        steps = torch.arange(truth.shape[2]).clamp(max=logits.shape[2] - 1)
        found[torch.tensor(group)[:, None], rows] = logits[:, :, steps]
    torch.testing.assert_close(found, truth, atol=1e-4, rtol=1e-3)

    bases = [edit.basis for edit in edits]
    gradients = [torch.autograd.grad(each.sin().sum(), bases, materialize_grads=True) for each in (found, truth)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


def test_an_edit_of_all_states_puts_each_layer_s_part_of_the_edited_whole_in_its_place():
    subject, rng = Subject(BACKENDS["hybrid"]()), Random(0)
    examples = [Example(rng.choices(range(7), k=length), 3, {}, {}, 0) for length in (5, 9)]
    where, runs = [[2], [7]], subject.clean_runs([(ALL_STATES, 2)])
    own = torch.cat([subject.run(examples, {"x": Read("state", where, layer)})["x"] for layer in (1, 2)], dim=2)
    torch.testing.assert_close(runs.read(examples, [Read(ALL_STATES, where, 2)]), [own])

    value, basis = torch.randn_like(own), torch.linalg.qr(torch.randn(own.shape[2], 3)).Q.T
    gru, delta = (own + (value - own) @ basis.T @ basis).split([8, 32], dim=2)
    edits = [Replace("state", where, 1, gru), Replace("state", where, 2, delta)]
    truth = subject.run(examples, {"y": Read("logits", [[4], [8]])}, edits)["y"]
    ((_, _, logits),) = runs.resume(examples, [(), ()], [Swap(ALL_STATES, where, 2, value, basis)], [0, 1])
    torch.testing.assert_close(logits[0], truth, atol=1e-4, rtol=1e-3)
