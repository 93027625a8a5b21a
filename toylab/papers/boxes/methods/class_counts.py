"""Balanced accuracy and its interval from counts, for more predictions than a table could list."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from jaxtyping import Float, Shaped

from toylab.methods.intervals import FEWEST_GROUPS, NO_DATA, Estimate, percentile_estimate, resampling_counts, wilson


@dataclass(frozen=True)
class Counts:
    """In each entry, `right` of `size` predictions for one class in one group were right."""

    groups: Shaped[np.ndarray, " entry"]
    classes: Shaped[np.ndarray, " entry"]
    right: Float[np.ndarray, " entry"]
    size: Float[np.ndarray, " entry"]

    def totals(self, groups: np.ndarray, classes: np.ndarray) -> Float[np.ndarray, "2 group klass"]:
        """`right` and `size` for each of these sorted groups and classes."""
        kept = (self.size > 0) & np.isin(self.classes, classes)
        cells = np.searchsorted(groups, self.groups[kept]), np.searchsorted(classes, self.classes[kept])
        totals = np.zeros((2, len(groups), len(classes)))
        for total, amounts in zip(totals, (self.right, self.size), strict=True):
            np.add.at(total, cells, amounts[kept])
        return totals


def balanced_share(counts: Counts, minus: Counts | None = None) -> Estimate:
    """The share of right predictions within each class, averaged over classes, with a bootstrap over groups.

    With `minus` it is the difference between two such shares, on the same resamples and in the classes that both have.
    """
    sides = [counts] if minus is None else [counts, minus]
    classes = reduce(np.intersect1d, [np.unique(side.classes[side.size > 0]) for side in sides])
    if not len(classes):
        return NO_DATA
    groups = np.unique(np.concatenate([side.groups for side in sides]))
    resamples = resampling_counts(len(groups)) if len(groups) >= FEWEST_GROUPS else np.empty((0, len(groups)))
    weights = np.vstack([np.ones(len(groups)), resamples])  # The first row is the sample itself.
    totals = [side.totals(groups, classes) for side in sides]
    with np.errstate(invalid="ignore"):  # A resample that misses a class is dropped.
        shares = [((right.T @ weights.T) / (size.T @ weights.T)).mean(axis=0) for right, size in totals]
    values = shares[0] if minus is None else shares[0] - shares[1]
    _, size = totals[0]
    class_sizes = size.sum(axis=0)
    estimate = percentile_estimate(values[0], values[1:], int(class_sizes.sum()))
    if minus is not None or np.isnan(estimate.low):
        return estimate
    # Groups that all agree would claim certainty. The rarest class limits how many trials this is worth.
    effective_trials = round(len(classes) ** 2 / (1 / class_sizes).sum())
    widest = wilson(np.full(effective_trials, estimate.value))
    return replace(estimate, low=min(estimate.low, widest.low), high=max(estimate.high, widest.high))
