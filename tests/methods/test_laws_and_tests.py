import numpy as np
import pytest
import torch
from scipy import stats

from toylab.methods.probes import States
from toylab.methods.significance import holm, mean_is_zero
from toylab.papers.counting.methods.geometry import centroid_cka
from toylab.papers.counting.methods.laws import count_laws, length_laws
from toylab.papers.counting.methods.subspaces import LabelSubspace

COUNTS, LENGTHS = (axis.ravel() for axis in np.meshgrid([1.0, 2, 4, 8, 16], [1e3, 5e3, 2e4, 1e5]))
EVERY = np.ones(len(COUNTS), dtype=bool)
X, Z = (LENGTHS / 1000 - 1) / 99, np.log(LENGTHS / 1000) / np.log(100)


def test_the_count_laws_recover_their_parameters_and_not_each_other():
    laws, per_length = count_laws(COUNTS, LENGTHS), np.array([0.02, 0.05, 0.1, 0.3])
    noise = 2 * stats.norm.cdf(1 / (2 * COUNTS * per_length.repeat(5))) - 1
    steps = 0.9 * (1 - per_length.repeat(5)) ** COUNTS
    assert laws["scalar noise"].fit(noise, EVERY) == pytest.approx(per_length, abs=1e-4)
    assert laws["step success"].fit(steps, EVERY) == pytest.approx([0.1, *per_length], abs=1e-4)
    assert np.abs(laws["scalar noise"].left_out(steps, COUNTS) - steps).max() > 0.1


@pytest.mark.parametrize(
    ("name", "decay"),
    [
        ("linear gamma", 1 - 0.3 * X),
        ("log gamma", 1 - 0.3 * Z),
        ("linear lambda", np.exp(-0.3 * X)),
        ("log lambda", np.exp(-0.3 * Z)),
        ("reciprocal", 1 / (1 + 0.3 * X)),
    ],
)
def test_each_length_law_is_eq_4(name, decay):
    observed = 0.95 * (0.98 * decay) ** COUNTS
    assert length_laws(COUNTS, LENGTHS)[name].fit(observed, EVERY) == pytest.approx([0.05, 0.02, 0.3], abs=1e-4)


def test_a_cell_that_is_left_out_plays_no_part_in_its_prediction():
    observed = 0.9**COUNTS
    spoilt = np.where(COUNTS == 4, 0, observed)
    predicted = count_laws(COUNTS, LENGTHS)["step success"].left_out(spoilt, COUNTS)
    assert predicted[COUNTS == 4] == pytest.approx(observed[COUNTS == 4], abs=1e-3)


def test_holm_steps_down():
    np.testing.assert_allclose(holm([0.04, 0.01, 0.03, 0.005]), [0.06, 0.03, 0.06, 0.02])
    np.testing.assert_allclose(holm([0.4, np.nan, 0.01]), [0.8, np.nan, 0.03])


def test_values_without_spread_are_not_infinitely_significant():
    assert [mean_is_zero(values) for values in ([0, 0, 0], [0.2] * 4)] == [1, stats.binomtest(4, 4).pvalue]
    assert np.isnan(mean_is_zero([1.0]))


def test_cka_is_the_formula_on_class_means():
    rng, labels, groups = np.random.default_rng(0), np.tile(np.arange(5), 8), np.arange(40) // 5
    a, b = (rng.normal(size=(5, 7))[labels] + 0.3 * rng.normal(size=(40, 7)) for _ in range(2))
    x, y = (features.reshape(8, 5, 7).mean(axis=0) - features.mean(axis=0) for features in (a, b))
    estimate = centroid_cka(States(a, labels, groups), States(b, labels, groups))
    assert estimate.value == pytest.approx(((x.T @ y) ** 2).sum() / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y))
    assert estimate.low < estimate.value < estimate.high
    turned = 3 * a @ stats.ortho_group.rvs(7, random_state=0) + 1
    assert centroid_cka(States(a, labels, groups), States(turned, labels, groups)).value == pytest.approx(1)


def test_removal_takes_out_the_label_and_its_control_as_much_of_the_rest():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(4).repeat(50)
    noise = torch.randn(200, 9, generator=generator)
    states = torch.cat([5 * torch.randn(4, 3, generator=generator)[labels], noise], dim=1) + 2
    subspace = LabelSubspace.fit(states, labels)
    aligned, control = (
        subspace.removal("resid_post", "", 1, kind).combine(states, subspace.mean) for kind in (True, False)
    )
    means = torch.stack([aligned[labels == label].mean(dim=0) for label in range(4)])
    torch.testing.assert_close(means, subspace.mean.expand(4, -1), atol=1e-4, rtol=0)
    torch.testing.assert_close((states - aligned).norm(dim=1), (states - control).norm(dim=1))
    assert ((states - control) @ subspace.aligned.T).abs().max() < 1e-4
