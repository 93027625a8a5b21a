import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from toylab.methods.intervals import balanced_accuracy
from toylab.methods.probe_bank import ProbeBank
from toylab.papers.boxes.methods.class_counts import Counts, balanced_share
from toylab.papers.boxes.methods.erasure import Erasure, pushed, pushed_aside
from toylab.papers.boxes.studies.tag_probes import structure


def test_balanced_accuracy_from_counts_is_that_of_the_predictions():
    rng = np.random.default_rng(0)
    labels, groups = rng.choice(3, 900, p=[0.8, 0.15, 0.05]), rng.integers(12, size=900)
    guesses = np.where(rng.random(900) < 0.6, labels, 0)
    counts = Counts(groups, labels, 1.0 * (guesses == labels), np.ones(900))
    ours, theirs = balanced_share(counts), balanced_accuracy(labels, guesses, groups)
    assert ours.value == pytest.approx(balanced_accuracy_score(labels, guesses))
    assert (ours.low, ours.high) == pytest.approx((theirs.low, theirs.high), abs=1e-3)
    majority = Counts(groups, labels, 1.0 * (labels == 0), np.ones(900))
    assert balanced_share(counts, majority).value == pytest.approx(ours.value - 1 / 3)


@pytest.mark.parametrize("strength", [0, -2, 3])
def test_a_push_sets_a_states_distance_from_the_null_space_and_nothing_else(strength):
    states, directions = torch.tensor([[3.0, 4], [5, -6]]), torch.tensor([[0.0, 9], [2, 0], [0, 7]])
    edit = Erasure("resid_post", "object", 1, directions, strength)
    moved = edit.apply(states, torch.tensor([1, 2]), torch.zeros(2, dtype=torch.long))
    assert moved.tolist() == [[3 * strength, 4], [5, 6 * strength]]


def test_the_structure_of_planted_weights_is_found():
    """Removed is the opposite of exists, and lies along one of the directions among which absent is spread."""
    absent = torch.cat([torch.diag(torch.tensor([2.2, 2.1, 2, 1.9, 1.8, 1.7]))] * 2)
    absent[6:] *= -1
    removed = torch.zeros(12, 6)
    removed[:, 0] = torch.tensor([1.0, -1]).repeat_interleave(6)
    weights = torch.stack([absent, -removed, removed])
    bank = ProbeBank(weights, torch.zeros(3, 12), torch.ones(3, 12, dtype=torch.bool))
    found = {(row["quantity"], row["classes"]): row["mean"] for row in structure(bank)}
    assert found["cosine", "exists and removed"] == -1
    assert found["cosine", "absent and removed"] == pytest.approx(1 / 6)
    assert (found["components", "absent"], found["components", "removed"]) == (3, 1)
    assert found["norm_kept", "removed in absent"] == pytest.approx(1)
    assert found["norm_kept", "absent in removed"] == pytest.approx(1 / 6)


def test_a_random_push_is_as_large_as_the_push_that_it_controls_and_leaves_the_direction_alone():
    states, directions, noise = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(0))
    aimed, aside = pushed(states, directions, -3) - states, pushed_aside(states, directions, noise, -3) - states
    torch.testing.assert_close(aside.norm(dim=1), aimed.norm(dim=1))
    torch.testing.assert_close((aside * directions).sum(dim=1), torch.zeros(5))
