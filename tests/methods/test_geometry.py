from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from toylab.methods.intervals import NO_DATA
from toylab.methods.probes import States
from toylab.papers.counting.methods.geometry import (
    adjacent_noise,
    along_class_means,
    noise_ratios,
    principal_components,
)

pytestmark = pytest.mark.filterwarnings("error")


def number_line(seed, n_groups=20, repeats=2):
    """Labels 1, 2 and 3 at 0, 4 and 6 along one axis, in unit noise: the true noise is 1/4, then 1/2."""
    labels = np.tile([1, 2, 3], n_groups * repeats)
    features = np.random.default_rng(seed).normal(size=(len(labels), 4))
    features[:, 0] += np.array([0, 4, 6])[labels - 1]
    return States(features, labels, np.repeat(np.arange(n_groups), 3 * repeats))


def equation_1(fit, held_out, label):
    direction = fit.features[fit.labels == label + 1].mean(0) - fit.features[fit.labels == label].mean(0)
    projected = held_out.features @ direction / np.linalg.norm(direction)
    lower, upper = projected[held_out.labels == label], projected[held_out.labels == label + 1]
    return np.sqrt((lower.var(ddof=1) + upper.var(ddof=1)) / 2) / abs(upper.mean() - lower.mean())


@pytest.mark.parametrize(("n", "d"), [(100, 8), (10, 30)])
def test_principal_components_match_scikit_learn(n, d):
    rng = np.random.default_rng(0)
    fit, features = np.split(rng.normal(size=(n + 20, d)) @ rng.normal(size=(d, d)) + 5, [n])
    pipeline = make_pipeline(StandardScaler(), PCA(3, svd_solver="full")).fit(fit)
    coordinates, explained = principal_components(fit, features)
    np.testing.assert_allclose(coordinates, pipeline.transform(features), atol=1e-9)
    assert explained == pytest.approx(pipeline[-1].explained_variance_ratio_.sum())


def test_principal_components_beyond_the_rank_are_zero():
    line = np.outer([-1, 1], [1.0, 2, 3, 4, 0])
    coordinates, explained = principal_components(line, line)
    np.testing.assert_allclose(coordinates, [[-2, 0, 0], [2, 0, 0]])
    assert explained == pytest.approx(1)


@pytest.mark.parametrize(("fit", "expected"), [(np.ones((5, 4)), 0), (np.ones((0, 4)), np.nan)])
def test_without_variance_no_share_is_explained(fit, expected):
    coordinates, explained = principal_components(fit, np.ones((2, 4)))
    np.testing.assert_array_equal(coordinates, np.full((2, 3), expected))
    assert np.isnan(explained)


def relative_noise(fit, held_out):
    return {label: pair.estimate() for label, pair in adjacent_noise(fit, held_out).items()}


def test_relative_noise_is_equation_1():
    fit, held_out = number_line(0)[np.arange(2, 117)], number_line(1)[np.arange(1, 59)]
    noise = relative_noise(fit, held_out)
    assert list(noise) == [1, 2]
    for label, estimate in noise.items():
        assert estimate.value == pytest.approx(equation_1(fit, held_out, label))
        assert estimate.n == np.isin(held_out.labels, [label, label + 1]).sum()


def test_the_interval_covers_planted_noise():
    runs = [relative_noise(number_line(seed), number_line(1000 + seed)) for seed in range(100)]
    for label, truth in [(1, 1 / 4), (2, 1 / 2)]:
        assert np.median([noise[label].value for noise in runs]) == pytest.approx(truth, rel=0.06)
        assert np.mean([noise[label].low < truth < noise[label].high for noise in runs]) > 0.85


def test_the_interval_resamples_both_splits_and_refits():
    rng = np.random.default_rng(0)
    # The fit is noisy enough that a fixed direction would give a much narrower interval.
    fit, held_out = number_line(0), number_line(1, repeats=10)
    fit = replace(fit, features=fit.features + 4 * rng.normal(size=fit.features.shape))

    def resample(states):
        return states[np.arange(len(states.labels)).reshape(20, -1)[rng.integers(20, size=20)].ravel()]

    draws = [equation_1(resample(fit), resample(held_out), 1) for _ in range(2000)]
    estimate = relative_noise(fit, held_out)[1]
    assert np.mean(np.less(draws, estimate.low)) == pytest.approx(0.025, abs=0.015)
    assert np.mean(np.greater(draws, estimate.high)) == pytest.approx(0.025, abs=0.015)


def test_pairs_without_enough_states_have_no_data():
    fit, held_out = number_line(0), number_line(1)
    one_state = (held_out.labels < 3) | (np.arange(120) == 2)
    for noise in (
        relative_noise(fit[fit.labels < 3], held_out),
        relative_noise(fit, held_out[held_out.labels < 3]),
        relative_noise(fit, held_out[one_state]),
    ):
        assert noise[1].value == pytest.approx(equation_1(fit, held_out, 1))
        assert noise[2] is NO_DATA
    assert relative_noise(fit, held_out[held_out.labels > 3]) == {1: NO_DATA, 2: NO_DATA}


@pytest.mark.parametrize("value", [0.1, np.nan, np.inf])
def test_identical_or_diverged_states_have_no_data(value):
    states = replace(number_line(0), features=np.full((120, 4), value))
    assert relative_noise(states, states) == {1: NO_DATA, 2: NO_DATA}


def test_one_group_gives_no_interval():
    fit, held_out = number_line(0), number_line(1, n_groups=1, repeats=10)
    estimate = relative_noise(fit, held_out)[1]
    assert estimate.value == pytest.approx(equation_1(fit, held_out, 1))
    assert np.isnan([estimate.low, estimate.high]).all()


def test_the_noise_ratio_and_its_parts_follow_their_formulas():
    def states(seed):
        labels = np.tile(np.arange(1, 7), 300)
        means, spreads = np.array([0, 8, 16, 20, 22, 24]), np.array([1, 1, 1, 1.5, 1.5, 1.5])
        features = np.random.default_rng(seed).normal(means[labels - 1], spreads[labels - 1])[:, None]
        return States(features, labels, np.repeat(np.arange(30), 60))

    fit, held_out = states(0), states(1)
    ratios = noise_ratios(list(adjacent_noise(fit, held_out).values()))
    eta = {label: equation_1(fit, held_out, label) for label in range(1, 6)}
    assert ratios["noise"].value == pytest.approx(np.hypot(eta[4], eta[5]) / np.hypot(eta[1], eta[2]))
    truth = {"noise": 6, "separation": 0.25, "spread": 1.5, "closing over spreading": 4 / 1.5}
    for part, true in truth.items():
        assert ratios[part].low < true < ratios[part].high < 1.4 * true


def test_the_plane_of_the_means_shows_labels_that_other_variation_hides():
    def with_tokens(states):
        tokens = np.random.default_rng(0).normal(size=(len(states.labels), 3)).repeat(5, axis=1)
        return replace(states, features=np.hstack([states.features, tokens]))

    fit, held_out = with_tokens(number_line(0, repeats=10)), with_tokens(number_line(1, repeats=10))
    shown = along_class_means(fit, held_out.features), principal_components(fit.features, held_out.features)[0]
    of_means, of_states = (abs(np.corrcoef(plane[:, 0], held_out.labels)[0, 1]) for plane in shown)
    assert of_means > 0.8 and of_states < 0.3
