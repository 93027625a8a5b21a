"""Estimates with 95% intervals.

Examples of one group (a block, a passage, a world) are not independent, so the bootstrap resamples whole
groups. Its draws are fixed: the same data always give the same interval. Rows holding a NaN are dropped.
An estimate that cannot be made is `NO_DATA`, and an interval that cannot be made has NaN ends.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int, UInt8
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes a second to import.

DRAWS = 10_000
TAIL = 0.025
Z = float(-special.ndtri(TAIL))
FEWEST_GROUPS = 5
"""Fewer give no interval: their resamples do little but repeat the groups' own values."""


@dataclass(frozen=True)
class Estimate:
    """A value, its 95% interval, and the number of observations (not of groups) behind it."""

    value: float
    low: float
    high: float
    n: int


NO_DATA = Estimate(math.nan, math.nan, math.nan, 0)


def exactly(value: float) -> Estimate:
    """A known number, such as a baseline. It adds no width and no observations to a difference."""
    return Estimate(value, value, value, 0)


def without_interval(value: float, n: int = 1) -> Estimate:
    """A number that describes a run, such as a circuit's size. A rule on it must be `exact`."""
    return Estimate(float(value), math.nan, math.nan, n)


def wilson(successes: ArrayLike) -> Estimate:
    """The share of independent trials that succeeded, with Wilson's score interval."""
    (successes,) = _complete_rows(successes)
    _check_fractions(successes)
    if not len(successes):
        return NO_DATA
    share = float(successes.mean())
    return Estimate(share, *_wilson_bounds(share, len(successes)), len(successes))


def trials_for(precision: float) -> int:
    """So many independent trials that Wilson's interval is at most twice `precision` wide, whatever their share.

    It is known before any result is, so that no one need add trials until a verdict appears.
    """
    return math.ceil((Z / (2 * precision)) ** 2)


def binomial(successes: int, trials: int) -> Estimate:
    """The share of a few independent trials, such as seeds, with Clopper and Pearson's exact interval."""
    if not trials:
        return NO_DATA
    failures = trials - successes
    low = special.betaincinv(successes, failures + 1, TAIL) if successes else 0
    high = special.betaincinv(successes + 1, failures, 1 - TAIL) if failures else 1
    return Estimate(successes / trials, float(low), float(high), trials)


def across_runs(runs: Sequence[Estimate]) -> Estimate:
    """The mean of several runs, with the range that their own intervals span.

    The range shows the spread, and is no confidence interval for the mean. Seeds often fall into those that learn and
    those that do not, and a t interval over a few of them covers far less than it says, and can leave [0, 1].
    """
    if len(runs) < 2:
        return runs[0] if runs else NO_DATA
    ends = [end for run in runs for end in (run.low, run.value, run.high)]
    mean = float(np.mean([run.value for run in runs]))
    return Estimate(mean, float(np.nanmin(ends)), float(np.nanmax(ends)), sum(run.n for run in runs))


def difference(a: Estimate, b: Estimate) -> Estimate:
    """`a - b` for independent estimates, by the method of variance estimates recovery (MOVER).

    For two Wilson intervals this is Newcombe's interval. For paired data, bootstrap the differences instead.
    """
    value = a.value - b.value
    if math.isnan(value):
        return NO_DATA
    below = math.hypot(a.value - a.low, b.high - b.value)
    above = math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above, a.n + b.n)


def least(estimates: Sequence[Estimate]) -> Estimate:
    """The smallest of several quantities. Its interval lies above a bound only if all of theirs do."""
    if not estimates:
        return NO_DATA
    value, low, high = np.min([(each.value, each.low, each.high) for each in estimates], axis=0)
    return Estimate(float(value), float(low), float(high), sum(each.n for each in estimates))


def greatest(estimates: Sequence[Estimate]) -> Estimate:
    """The largest of several quantities. Its interval lies below a bound only if all of theirs do."""
    lowest = least([Estimate(-each.value, -each.high, -each.low, each.n) for each in estimates])
    return Estimate(-lowest.value, -lowest.high, -lowest.low, lowest.n)


def bootstrap_mean(values: ArrayLike, groups: ArrayLike, *, within_groups: bool = False) -> Estimate:
    """The mean, with a percentile bootstrap over groups; too few groups give no interval.

    Every value weighs the same, or with `within_groups` every group does.
    """
    values, groups = _complete_rows(values, _numbered(groups))
    weights = equal_share_weights(groups) if within_groups else np.ones(len(values))
    return _bootstrap(np.divide, [weights * values, weights], groups)


def proportion(successes: ArrayLike, groups: ArrayLike, *, within_groups: bool = False) -> Estimate:
    """`bootstrap_mean` of booleans or fractions, never narrower than Wilson's interval.

    The bootstrap alone would claim certainty whenever all groups agree, as they do at 0% and 100%.
    """
    successes, groups = _complete_rows(successes, _numbered(groups))
    _check_fractions(successes)
    weights = equal_share_weights(groups) if within_groups else np.ones(len(successes))
    return _at_least_wilson(bootstrap_mean(successes, groups, within_groups=within_groups), weights)


def pooled_share(successes: ArrayLike, trials: ArrayLike, groups: ArrayLike) -> Estimate:
    """`proportion`, for rows that each count several trials."""
    estimate = pooled_ratio(successes, trials, groups)
    return _at_least_wilson(estimate, np.ones(estimate.n))


def pooled_ratio(amounts: ArrayLike, trials: ArrayLike, groups: ArrayLike) -> Estimate:
    """`bootstrap_mean`, for rows that each hold the sum of several trials."""
    amounts, trials, groups = _complete_rows(amounts, trials, _numbered(groups))
    some = trials > 0
    return replace(_bootstrap(np.divide, [amounts[some], trials[some]], groups[some]), n=int(trials.sum()))


def paired_change(changes: ArrayLike, groups: ArrayLike, *, within_groups: bool = False) -> Estimate:
    """`bootstrap_mean` of paired differences between successes, never narrower than seeing no change allows.

    If no trial of n changed, a share up to Wilson's bound for 0 of n still could, in either direction.
    """
    estimate = bootstrap_mean(changes, groups, within_groups=within_groups)
    if math.isnan(estimate.low):
        return estimate
    margin = _wilson_bounds(0.0, estimate.n)[1]
    low, high = max(estimate.value - margin, -1.0), min(estimate.value + margin, 1.0)
    return replace(estimate, low=min(estimate.low, low), high=max(estimate.high, high))


def balanced_accuracy(labels: ArrayLike, predictions: ArrayLike, groups: ArrayLike) -> Estimate:
    """Recall averaged over classes: Eq. 10 of "Targeted Retrieval, Compact Representations".

    A class absent from a resample is left out of its average. Like `proportion`, the interval is never
    narrower than Wilson's.
    """
    labels, predictions, groups = _complete_rows(labels, predictions, _numbered(groups))
    estimate = _mean_over_classes(predictions == labels, labels, groups)
    return _at_least_wilson(estimate, equal_share_weights(labels))


def balanced_accuracy_gain(
    labels: ArrayLike, predictions: ArrayLike, baseline_predictions: ArrayLike, groups: ArrayLike
) -> Estimate:
    """Balanced accuracy minus that of a baseline, both scored on the same resamples."""
    labels, predictions, baseline, groups = _complete_rows(labels, predictions, baseline_predictions, _numbered(groups))
    return _mean_over_classes((predictions == labels).astype(float) - (baseline == labels), labels, groups)


def r_squared(labels: ArrayLike, predictions: ArrayLike, groups: ArrayLike) -> Estimate:
    """The share of the labels' variance that the predictions explain; `NO_DATA` if labels do not vary."""
    labels, predictions, groups = _complete_rows(labels, predictions, _numbered(groups))
    missed = _share_of_variance((predictions - labels) ** 2, labels, groups)
    return Estimate(1 - missed.value, 1 - missed.high, 1 - missed.low, missed.n) if missed.n else NO_DATA


def r_squared_gain(
    labels: ArrayLike, predictions: ArrayLike, baseline_predictions: ArrayLike, groups: ArrayLike
) -> Estimate:
    """R squared minus that of a baseline, both scored on the same resamples."""
    labels, predictions, baseline, groups = _complete_rows(labels, predictions, baseline_predictions, _numbered(groups))
    return _share_of_variance((baseline - labels) ** 2 - (predictions - labels) ** 2, labels, groups)


def equal_share_weights(keys: ArrayLike) -> Float[np.ndarray, " n"]:
    """Weights under which the rows of each distinct key sum to one."""
    index = _numbered(keys)
    return 1 / np.bincount(index)[index]


@lru_cache(maxsize=128)
def resampling_counts(n_groups: int) -> UInt8[np.ndarray, "draws groups"]:
    """How many times each bootstrap draw takes each group."""
    counts = np.random.default_rng(0).multinomial(n_groups, np.full(n_groups, 1 / n_groups), size=DRAWS)
    counts = counts.astype(np.uint8)  # Counts average one, and bytes keep the cache small.
    counts.flags.writeable = False
    return counts


def percentile_estimate(value: float, draws: Float[np.ndarray, " draws"], n: int) -> Estimate:
    """`value` with the central 95% of its defined bootstrap draws, extended if need be to contain it."""
    if math.isnan(value):
        return NO_DATA
    draws = np.sort(draws[~np.isnan(draws)])
    if not len(draws):
        return Estimate(float(value), math.nan, math.nan, n)
    # The nearest draws: interpolating between two would turn an infinite end into NaN.
    low, high = (draws[round(share * (len(draws) - 1))] for share in (TAIL, 1 - TAIL))
    return Estimate(float(value), float(min(low, value)), float(max(high, value)), n)


def _bootstrap(statistic: Callable[..., np.ndarray], terms: list[np.ndarray], groups: np.ndarray) -> Estimate:
    """Bootstrap a statistic that is a function of the sums of `terms` over rows.

    A resample's sums are its counts times the groups' sums, so all draws take one matrix product.
    """
    if not len(groups):
        return NO_DATA
    index = _numbered(groups)
    sums = np.array([np.bincount(index, weights=term) for term in terms])
    n_groups = sums.shape[1]
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*sums.sum(axis=1)))
        draws = statistic(*(sums @ _draws_by_group(n_groups))) if n_groups >= FEWEST_GROUPS else np.empty(0)
    return percentile_estimate(value, draws, len(groups))


@lru_cache(maxsize=2)
def _draws_by_group(n_groups: int) -> Float[np.ndarray, "groups draws"]:
    """`resampling_counts` as a product needs them. To convert them takes longer than the product."""
    return np.ascontiguousarray(resampling_counts(n_groups).T, dtype=float)


def _mean_over_classes(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean score within each class, averaged over the classes present."""
    members = [labels == label for label in np.unique(labels)]

    def statistic(*sums: np.ndarray) -> np.ndarray:
        totals, sizes = np.split(np.array(sums), 2)
        return np.nanmean(totals / sizes, axis=0)

    return _bootstrap(statistic, [scores * member for member in members] + members, groups)


def _share_of_variance(amounts: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Estimate:
    """The sum of `amounts` over the labels' sum of squares about their mean."""
    shifted = labels - labels[:1]  # A large offset would cost the sum of squares its precision.

    def statistic(amount: np.ndarray, size: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
        spread = squares - total**2 / size
        return np.where(spread > 1e-12 * squares, amount / spread, np.nan)

    return _bootstrap(statistic, [amounts, np.ones(len(labels)), shifted, shifted**2], groups)


def _wilson_bounds(share: float, n: float) -> tuple[float, float]:
    # scipy's version takes whole numbers only.
    centre = n * share + Z**2 / 2
    margin = Z * math.sqrt(n * share * (1 - share) + Z**2 / 4)
    low, high = (centre - margin) / (n + Z**2), (centre + margin) / (n + Z**2)
    return (low if share > 0 else 0.0), (high if share < 1 else 1.0)


def _at_least_wilson(estimate: Estimate, weights: np.ndarray) -> Estimate:
    """The hull of an interval and Wilson's, at the effective sample size of the weighted rows (Kish's)."""
    if math.isnan(estimate.low):
        return estimate
    low, high = _wilson_bounds(estimate.value, float(weights.sum() ** 2 / (weights**2).sum()))
    return replace(estimate, low=min(estimate.low, low), high=max(estimate.high, high))


def _numbered(keys: ArrayLike) -> Int[np.ndarray, " n"]:
    """Keys of any sortable type, renumbered from 0."""
    return np.unique(np.asarray(keys), return_inverse=True)[1]


def _complete_rows(*columns: ArrayLike) -> list[np.ndarray]:
    """The columns as floats, without the rows in which any of them is NaN."""
    arrays = [np.asarray(column, dtype=float) for column in columns]
    if any(array.ndim != 1 or array.shape != arrays[0].shape for array in arrays):
        raise ValueError(f"Expected flat arrays of one length, got shapes {[a.shape for a in arrays]}.")
    complete = ~np.isnan(arrays).any(axis=0)
    return [array[complete] for array in arrays]


def _check_fractions(successes: np.ndarray) -> None:
    if ((successes < 0) | (successes > 1)).any():
        raise ValueError(f"Successes must lie in [0, 1], got {successes.min():g} to {successes.max():g}.")
