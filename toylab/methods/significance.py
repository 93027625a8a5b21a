"""Tests, for the few places where a paper asks for them and not for intervals."""

import math

import numpy as np
import scipy  # It loads `stats`, which takes a second, on first use.
from numpy.typing import ArrayLike


def mean_is_zero(values: ArrayLike) -> float:
    """The two-sided p-value of Student's t. Values that are all alike have no spread, and get the sign test's."""
    values = np.asarray(values, dtype=float)
    if len(values) < 2:
        return math.nan
    if np.ptp(values) < 1e-12:
        return 1.0 if abs(values[0]) < 1e-12 else 2.0 ** (1 - len(values))
    return float(scipy.stats.ttest_1samp(values, 0).pvalue)


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's step-down adjustment. A missing p-value stays missing, and still counts as a test."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)))
    return adjusted


def same_distribution(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided p-value of Mann and Whitney's test."""
    return float(scipy.stats.mannwhitneyu(first, second).pvalue) if np.size(first) and np.size(second) else math.nan
