from dataclasses import astuple

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, r2_score

from toylab.methods.intervals import (
    NO_DATA,
    Estimate,
    balanced_accuracy,
    balanced_accuracy_gain,
    bootstrap_mean,
    difference,
    greatest,
    least,
    proportion,
    r_squared,
    r_squared_gain,
    resampling_counts,
    trials_for,
    wilson,
)

pytestmark = pytest.mark.filterwarnings("error")


def trials(successes, n):
    return np.arange(n) < successes


def ends(estimate):
    return estimate.low, estimate.high


def has_no_interval(estimate):
    return np.isnan(ends(estimate)).all()


def brute_force(statistic, groups):
    """scipy's percentile bootstrap of a statistic of row numbers, resampling whole groups."""
    rows = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    result = stats.bootstrap(
        [np.arange(len(rows))],
        lambda chosen: statistic(np.concatenate([rows[group] for group in chosen])),
        n_resamples=2000,
        method="percentile",
        rng=1,
    )
    return pytest.approx(tuple(result.confidence_interval), abs=0.2 * result.standard_error)


@pytest.mark.parametrize(("successes", "n"), [(0, 10), (1, 1), (3, 17), (81, 263), (100, 100)])
def test_wilson_matches_scipy(successes, n):
    expected = stats.binomtest(successes, n).proportion_ci(method="wilson")
    estimate = wilson(trials(successes, n))
    assert astuple(estimate) == pytest.approx((successes / n, *expected, n))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [((56, 70), (48, 80), (0.0524, 0.3339)), ((10, 10), (0, 20), (0.6791, 1.0))],
)
def test_difference_of_wilson_intervals_is_newcombes(a, b, expected):
    estimate = difference(wilson(trials(*a)), wilson(trials(*b)))
    assert estimate.value == pytest.approx(a[0] / a[1] - b[0] / b[1])
    assert ends(estimate) == pytest.approx(expected, abs=1e-4)


def test_bootstrap_mean_matches_brute_force():
    rng = np.random.default_rng(0)
    groups = rng.integers(20, size=200)
    values = rng.normal(size=20)[groups] + rng.normal(size=200)
    estimate = bootstrap_mean(values, groups)
    assert (estimate.value, estimate.n) == pytest.approx((values.mean(), 200))
    assert ends(estimate) == brute_force(lambda rows: values[rows].mean(), groups)


def test_bootstrap_covers_the_mean_of_clustered_data():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 10)
    estimates = [bootstrap_mean(rng.normal(size=40)[groups] + rng.normal(size=400), groups) for _ in range(400)]
    assert 0.91 < np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) < 0.97


def test_within_groups_weighs_groups_equally_after_dropping_nan():
    values, groups = [0, 0, 0, 1, np.nan, np.nan], list("aaabbc")
    assert astuple(bootstrap_mean(values, groups))[::3] == (0.25, 4)
    assert astuple(bootstrap_mean(values, groups, within_groups=True))[::3] == (0.5, 4)
    assert astuple(proportion(values, groups, within_groups=True))[::3] == (0.5, 4)


@pytest.mark.parametrize("groups", range(1, 7))
def test_an_interval_needs_five_groups(groups):
    assert has_no_interval(bootstrap_mean(np.arange(60), np.arange(60) % groups)) == (groups < 5)


def test_the_bootstrap_is_deterministic():
    values, groups = np.random.default_rng(0).normal(size=12), np.arange(12)
    first = bootstrap_mean(values, groups)
    resampling_counts.cache_clear()
    assert bootstrap_mean(values, groups) == first


@pytest.mark.parametrize("successes", [0, 50, 100])
def test_proportion_is_wilson_when_groups_agree(successes):
    outcomes = trials(successes, 100)
    assert astuple(proportion(outcomes, np.arange(100) % 10)) == pytest.approx(astuple(wilson(outcomes)))


def test_proportion_is_the_bootstrap_when_groups_differ():
    outcomes, groups = trials(50, 100), np.arange(100) // 10
    assert ends(proportion(outcomes, groups)) == pytest.approx(stats.binom.interval(0.95, 10, 0.5) / np.array(10))


def test_proportion_takes_fractions():
    estimate = proportion(np.full(20, 0.25), np.arange(20))
    assert astuple(estimate) == pytest.approx(astuple(wilson(trials(5, 20))))


def test_unequal_weights_lower_the_sample_size_of_the_wilson_floor():
    # Three groups of 3 and three of 6 weigh like 36 / (3/3 + 3/6) = 24 independent trials.
    estimate = proportion(np.ones(27), np.repeat(range(6), [3, 6] * 3), within_groups=True)
    assert estimate.low == pytest.approx(wilson(np.ones(24)).low)


def test_balanced_accuracy_and_its_gain_match_brute_force():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(15), 20)
    labels = rng.choice(3, size=300, p=[0.6, 0.3, 0.1])
    labels[:5] = 3  # A class that a third of the resamples lack.
    predictions = np.where(rng.random(300) < rng.random(15)[groups], labels, 0)
    baseline = np.where(rng.random(300) < 0.7, predictions, 1)

    def score(guesses, rows):
        return np.mean([np.mean(guesses[rows][labels[rows] == c] == c) for c in set(labels[rows])])

    estimate = balanced_accuracy(labels, predictions, groups)
    assert estimate.value == pytest.approx(balanced_accuracy_score(labels, predictions))
    # The gain over a baseline that is never right is the bootstrap without Wilson's floor.
    unfloored = balanced_accuracy_gain(labels, predictions, labels + 1, groups)
    assert ends(unfloored) == brute_force(lambda rows: score(predictions, rows), groups)
    assert estimate.low <= unfloored.low < unfloored.high <= estimate.high
    gain = balanced_accuracy_gain(labels, predictions, baseline, groups)
    assert gain.value == pytest.approx(estimate.value - balanced_accuracy_score(labels, baseline))
    assert ends(gain) == brute_force(lambda rows: score(predictions, rows) - score(baseline, rows), groups)


def test_perfect_balanced_accuracy_is_not_certain():
    labels = np.arange(100) % 10
    estimate = balanced_accuracy(labels, labels, np.arange(100) // 10)
    assert astuple(estimate) == pytest.approx(astuple(wilson(np.ones(100))))


def test_r_squared_and_its_gain_match_brute_force():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(15), 10)
    labels = 1e8 + rng.integers(10, size=150)
    predictions = labels + rng.normal(size=15)[groups] + rng.normal(size=150)
    baseline = predictions + rng.normal(size=150)

    def score(guesses, rows):
        return 1 - np.mean((guesses - labels)[rows] ** 2) / labels[rows].var()

    estimate = r_squared(labels, predictions, groups)
    assert estimate.value == pytest.approx(r2_score(labels, predictions))
    assert ends(estimate) == brute_force(lambda rows: score(predictions, rows), groups)
    gain = r_squared_gain(labels, predictions, baseline, groups)
    assert gain.value == pytest.approx(estimate.value - r2_score(labels, baseline))
    assert ends(gain) == brute_force(lambda rows: score(predictions, rows) - score(baseline, rows), groups)


def test_r_squared_needs_labels_that_vary():
    assert r_squared([0.1] * 3, [0, 1, 2], [0, 1, 2]) is NO_DATA
    # Only the resamples that hold both labels count.
    assert astuple(r_squared([0.1] * 4 + [0.7], [0.1] * 4 + [0.7], range(5))) == pytest.approx((1, 1, 1, 5))


@pytest.mark.parametrize("missing", [[], [np.nan, np.nan]])
def test_no_data(missing):
    labels = groups = np.arange(len(missing))
    assert wilson(missing) is NO_DATA
    assert difference(wilson([True]), wilson(missing)) is NO_DATA
    for mean in (bootstrap_mean, proportion):
        assert mean(missing, groups) is mean(missing, groups, within_groups=True) is NO_DATA
    for score in (balanced_accuracy, r_squared):
        assert score(labels, missing, groups) is NO_DATA
    for gain in (balanced_accuracy_gain, r_squared_gain):
        assert gain(labels, labels, missing, groups) is NO_DATA


def test_one_group_or_seed_gives_a_value_without_an_interval():
    for estimate in (
        bootstrap_mean([0, 1], [7, 7]),
        proportion([0, 1], [7, 7]),
        balanced_accuracy([0, 1], [0, 0], [7, 7]),
        difference(wilson([True]), proportion([0, 1], [7, 7])),
    ):
        assert estimate.value == 0.5
        assert has_no_interval(estimate)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        proportion([50, 100], [0, 1])
    with pytest.raises(ValueError, match="one length"):
        r_squared([1, 2], [[1], [2]], [0, 1])


def test_the_least_and_the_greatest_are_bounded_by_every_interval():
    sure, unsure = Estimate(0.6, 0.55, 0.65, 10), Estimate(0.7, 0.4, 0.9, 5)
    assert least([sure, unsure]) == Estimate(0.6, 0.4, 0.65, 15)
    assert greatest([sure, unsure]) == Estimate(0.7, 0.55, 0.9, 15)


@pytest.mark.parametrize("precision", [0.02, 0.05, 0.2])
def test_so_many_trials_give_any_share_its_precision(precision):
    trials = trials_for(precision)
    widths = [(share := wilson(np.arange(trials) < right)).high - share.low for right in range(0, trials, 7)]
    assert 0.9 * precision < max(widths) / 2 <= precision
