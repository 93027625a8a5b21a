from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import random_model

from benchmarks.path_patching import plain_loop
from toylab.errors import NoRoom
from toylab.methods import readout, states
from toylab.methods.intervals import pooled_share, wilson
from toylab.methods.path_patching import Receivers, patch_paths, up_to_the_knee
from toylab.methods.probe_bank import ProbeBank
from toylab.papers.boxes.methods import erasure
from toylab.subject import Head, Read, Subject, zero_heads
from toylab.subject.toy import ToyBackend
from toylab.tasks.example import Example
from toylab.tasks.vocabulary import Vocabulary

MODEL = random_model(Vocabulary("abcdefghijkl"))
SUBJECT = Subject(ToyBackend(MODEL))


def examples(seed):
    rows = torch.randint(12, (5, 9), generator=torch.Generator().manual_seed(seed)).tolist()
    return [Example(tuple(row), 9, {}, {}, 0) for row in rows]


@pytest.mark.parametrize("memory_mb", [None, 0.004])
@pytest.mark.parametrize(
    ("where", "receivers"),
    [
        ([[8]] * 5, None),
        ([[8]] * 5, Receivers([Head(3, 1), Head(2, 2)], "q")),
        ([[1, 6], [2, 6], [3, 4], [0, 7], [1, 6]], Receivers([Head(3, 4), Head(3, 2), Head(2, 1)], "v")),
    ],
)
def test_path_patching_equals_the_plain_loop(where, receivers, memory_mb):
    subject = Subject(SUBJECT.backend, memory_mb)
    arguments = (examples(0), examples(1), where, receivers, torch.arange(10).view(5, 2))
    plain = plain_loop(MODEL, *arguments)
    assert plain.abs().max() > 0.05
    torch.testing.assert_close(patch_paths(subject, *arguments), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([-0.01, -5, 3, -4.5, -0.02, -0.03, -0.015, -0.005], [2, 4]),
        ([1e-7, -1e-7, 2], []),
        ([0, -1, 0], [2]),
        ([-1, -0.8, -0.79], [1, 2, 3]),
        ([-1, -0.98, -0.95, *[-0.01] * 9], [1, 2, 3]),
        ([-1, -0.5, -0.49, -0.48, *[-0.01] * 8], [1, 2, 3, 4]),
    ],
)
def test_heads_are_kept_up_to_the_knee(scores, kept):
    assert up_to_the_knee({Head(1, i): score for i, score in enumerate(scores, 1)}) == [Head(1, i) for i in kept]


@pytest.mark.parametrize("classes", [2, 3])
def test_a_bank_of_probes_is_scikit_learns(classes):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(600, 12, generator=generator) * torch.linspace(0.2, 5, 12) + 30
    scores = (features - 30) @ torch.randn(classes, 12, 4, generator=generator)
    scores[0] += 8
    labels = (scores + 4 * torch.randn(scores.shape, generator=generator)).argmax(dim=0)
    bank, scale = ProbeBank.fit(features, labels, classes), features.std(dim=0, correction=0).median()
    for probe in range(4):
        inputs = ((features - features.mean(dim=0)) / scale).double()
        peer = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=1000).fit(inputs, labels[:, probe])
        assert (bank.predict(features)[:, probe].numpy() == peer.predict(inputs)).mean() > 0.985
        assert torch.cosine_similarity(bank.weights[-1, probe], torch.tensor(peer.coef_[-1]), dim=0) > 0.995


def test_a_class_that_a_probe_never_saw_is_never_predicted():
    features = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.stack([torch.zeros(50), 2 * (features[:, 0] > 0)], dim=1).long()
    assert ProbeBank.fit(features, labels, 3).predict(100 * features).unique().tolist() == [0, 2]
    assert not ProbeBank.fit(features, labels[:, :1], 2).predict(100 * features).any()


def test_states_on_disk_are_those_of_one_pass():
    positions = [[0, 8], [], [3], [1, 2, 4], []]
    stored = states.StoredStates(Subject(SUBJECT.backend, memory_mb=0.002), examples(0), positions, [1, 3])
    whole = SUBJECT.run(examples(0), {"x": Read("resid_post", [list(range(9))] * 5, 3)})["x"]
    torch.testing.assert_close(stored[3], torch.cat([row[where] for row, where in zip(whole, positions, strict=True)]))


@pytest.mark.parametrize(("room_for", "passes"), [(1, 3), (4, 2), (6, 1)])
def test_a_small_disk_holds_a_few_layers_at_a_time_and_gives_the_same_states(room_for, passes, monkeypatch, tmp_path):
    arguments = (SUBJECT, examples(0), [[0, 8], [], [3], [1, 2, 4], []], [1, 2, 3])
    expected = dict(states.StoredStates(*arguments))
    disk, seen, read_layers = room_for * expected[1].nbytes, [], states.read_layers

    def used():
        return sum(file.stat().st_size for file in tmp_path.glob("*/*"))

    monkeypatch.setattr(states.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(states.shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk - used()))
    monkeypatch.setattr(states, "read_layers", lambda *given: seen.append(given) or read_layers(*given))
    for layer, found in states.StoredStates(*arguments).items():
        assert found.equal(expected[layer]) and 0 < used() <= disk
    assert len(seen) == passes

    disk = expected[1].nbytes - 1
    with pytest.raises(NoRoom, match="One layer's states need"):
        states.StoredStates(*arguments)[1]


def test_ranks_and_log_probabilities_are_over_the_whole_vocabulary():
    cramped = Subject(SUBJECT.backend, memory_mb=0.0003)  # Two rows of logits at a time.
    logits = MODEL(torch.tensor([example.tokens for example in examples(0)]))[:, -1].detach()
    for conditions in ([[]], [[], zero_heads([Head(1, 1)], [[8]] * 5)]):
        result = readout.read_out(cramped, examples(0), logits.argsort(descending=True), conditions)
        assert (result.rank[0] == torch.arange(1, 13)).all()
        torch.testing.assert_close(result.log_probability[0], logits.log_softmax(dim=1).sort(descending=True).values)


def test_nulling_and_its_control_move_a_state_equally_far():
    h, w = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
    nulled, pushed = erasure.nulled(h, w), erasure.pushed_aside(h, w, h.flip(0))
    torch.testing.assert_close(nulled, h - (h * w).sum(1, keepdim=True) * w / w.square().sum(1, keepdim=True))
    torch.testing.assert_close((pushed - h).norm(dim=1), (nulled - h).norm(dim=1))
    torch.testing.assert_close((pushed * w).sum(1), (h * w).sum(1))


def test_a_pooled_share_weighs_trials_and_is_never_certain():
    assert pooled_share([1, 9, 0], [10, 10, 0], [0, 1, 2]).value == 0.5
    assert pooled_share([4, 4, 4, 4, 24], [4, 4, 4, 4, 24], range(5)).low == pytest.approx(wilson(np.ones(40)).low)
    assert np.isnan(pooled_share([0], [0], [0]).value)
