"""How hidden states are laid out: their principal components, the noise between adjacent labels, and CKA.

Where an array has an axis of `samples`, the first is the data as they are, and the others are bootstrap draws.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from toylab.methods.intervals import FEWEST_GROUPS, NO_DATA, Estimate, percentile_estimate, resampling_counts
from toylab.methods.probes import ROUNDING, Projection, States

FIT_DRAWS, HELD_OUT_DRAWS = slice(0, 1_000), slice(1_000, 2_000)
"""Each split has draws of its own, or two with equally many groups would be resampled in step."""


def principal_components(
    fit_features: Float[np.ndarray, "n d"], features: Float[np.ndarray, "m d"], components: int = 3
) -> tuple[Float[np.ndarray, "m components"], float]:
    """The coordinates of `features`, and the share of the fit variance that the components explain together.

    Standardisation and unwhitened PCA are fitted on `fit_features` alone, as in Appendix G.3 of "Targeted
    Retrieval, Compact Representations". Coordinates beyond the rank of the fit are zero.
    """
    if not len(fit_features) or not np.isfinite(fit_features).all():
        return np.full((len(features), components), np.nan), math.nan
    projection = Projection.fit(fit_features, components)
    rank = len(projection.variances)
    coordinates = np.pad(projection.coordinates(features), [(0, 0), (0, components - rank)])
    return coordinates, float(projection.variances.sum() / projection.total_variance) if rank else math.nan


def along_class_means(fit: States, features: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m 2"]:
    """The coordinates of `features` in the plane in which the class means of `fit`, standardised, differ most."""
    if not len(fit.labels) or not np.isfinite(fit.features).all():
        return np.full((len(features), 2), np.nan)
    centre = fit.features.mean(axis=0, dtype=float)
    spread = fit.features.std(axis=0, dtype=float)
    varies = spread > ROUNDING * np.hypot(centre, spread)
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    means = np.array([fit.features[fit.labels == label].mean(axis=0, dtype=float) for label in np.unique(fit.labels)])
    coordinates = Projection.fit(means * scale, 2, standardise=False).coordinates(features * scale)
    return np.pad(coordinates, [(0, 0), (0, 2 - coordinates.shape[1])])


@dataclass(frozen=True)
class PairNoise:
    """Two adjacent labels along the line through their means. Their noise is Eq. 1, and equals 1 / |d'|."""

    spread: Float[np.ndarray, " samples"]
    separation: Float[np.ndarray, " samples"]
    n: int

    @property
    @np.errstate(divide="ignore", invalid="ignore")
    def noise(self) -> Float[np.ndarray, " samples"]:
        return self.spread / self.separation

    def estimate(self, part: str = "noise") -> Estimate:
        values = getattr(self, part)
        return percentile_estimate(values[0], values[1:], self.n)


def adjacent_noise(fit: States, held_out: States) -> dict[int, PairNoise]:
    """The parts of Eq. 1 of "Targeted Retrieval, Compact Representations", for each label and the next that occurs.

    Held-out states are projected onto the line through the two fitted class means. The spread is their pooled
    standard deviation, and the separation is the distance between their means. The bootstrap resamples groups
    independently in the two splits and refits the line. A pair is keyed by its lower label, and is NaN unless
    each label has a fitted state and two held-out states.
    """
    labels = np.union1d(fit.labels, held_out.labels)
    if not len(fit.labels) or not len(held_out.labels):
        return {int(label): PairNoise(np.full(1, np.nan), np.full(1, np.nan), 0) for label in labels[:-1]}
    fit_weights = _row_weights(fit.groups, FIT_DRAWS)
    held_weights = _row_weights(held_out.groups, HELD_OUT_DRAWS)
    pairs = {}
    for pair in pairwise(labels):
        in_fit, in_held = np.isin(fit.labels, pair), np.isin(held_out.labels, pair)
        fit_pair, held_pair = fit[in_fit], held_out[in_held]
        samples = _usable_samples(fit_pair, held_pair)
        parts = _pair_noise(pair, fit_pair, fit_weights[samples, in_fit], held_pair, held_weights[samples, in_held])
        pairs[int(pair[0])] = PairNoise(*parts, n=len(held_pair.labels))
    return pairs


@np.errstate(divide="ignore", invalid="ignore")
def noise_ratios(pairs: Sequence[PairNoise]) -> dict[str, Estimate]:
    """Appendix C.2: each part's root mean square over the two highest pairs, over that of the two lowest.

    Noise can rise because the means close in or because the states spread. `closing over spreading` is above 1 if
    the first does more. Of two or three pairs, only the highest and the lowest are compared.
    """
    if len(pairs) < 2:
        return {}
    ends = min(2, len(pairs) // 2)
    low, high = pairs[:ends], pairs[-ends:]
    samples = min(len(pair.spread) for pair in (*low, *high))

    def root_sum_of_squares(some: Sequence[PairNoise], part: str) -> np.ndarray:
        return np.sqrt(sum(getattr(pair, part)[:samples] ** 2 for pair in some))

    ratios = {
        part: root_sum_of_squares(high, part) / root_sum_of_squares(low, part)
        for part in ("noise", "separation", "spread")
    }
    ratios["closing over spreading"] = 1 / (ratios["separation"] * ratios["spread"])
    n = sum(pair.n for pair in (*low, *high))
    return {part: percentile_estimate(values[0], values[1:], n) for part, values in ratios.items()}


def centroid_cka(first: States, second: States) -> Estimate:
    """Linear CKA between the class means of two sets of states, whose groups are resampled independently.

    It is `NO_DATA` with fewer than three labels in common: any two points are laid out alike.
    """
    labels = np.intersect1d(first.labels, second.labels)
    if len(labels) < 3:
        return NO_DATA
    products = _gram_of_means(first, labels, FIT_DRAWS) * _gram_of_means(second, labels, HELD_OUT_DRAWS)
    values = products.sum(axis=(1, 2))[_usable_samples(first, second)]
    return percentile_estimate(values[0], values[1:], len(second.labels))


@np.errstate(divide="ignore", invalid="ignore")
def _gram_of_means(states: States, labels: np.ndarray, draws: slice) -> Float[np.ndarray, "samples label label"]:
    """The inner products of the centred class means, scaled to a norm of one."""
    in_class = states.labels == labels[:, None]
    weights = _row_weights(states.groups, draws)[:, None] * in_class
    weights /= weights.sum(axis=2, keepdims=True)  # Now they give the class means,
    weights -= weights.mean(axis=1, keepdims=True)  # and now the centred ones.
    centred = states.features - states.features.mean(axis=0, dtype=float)
    gram = weights @ (centred @ centred.T) @ weights.transpose(0, 2, 1)
    return gram / np.linalg.norm(gram, axis=(1, 2), keepdims=True)


def _usable_samples(*splits: States) -> slice:
    """All of them; or only the data as they are, if a split has too few groups for an interval."""
    has_enough = all(len(np.unique(states.groups)) >= FEWEST_GROUPS for states in splits)
    return slice(None) if has_enough else slice(1)


def _row_weights(groups: np.ndarray, draws: slice) -> Float[np.ndarray, "samples n"]:
    """How often each row occurs: first in the data as they are, then in each bootstrap draw."""
    names, index = np.unique(groups, return_inverse=True)
    return np.vstack([np.ones(len(names)), resampling_counts(len(names))[draws]])[:, index]


@np.errstate(divide="ignore", invalid="ignore")
def _pair_noise(
    pair: tuple[float, float],
    fit: States,
    fit_weights: Float[np.ndarray, "samples n"],
    held_out: States,
    held_weights: Float[np.ndarray, "samples m"],
) -> tuple[np.ndarray, np.ndarray]:
    """The spread and the separation under each weighting of the rows; NaN where a label has too few states."""
    if not np.isin(pair, fit.labels).all():
        return np.full(len(fit_weights), np.nan), np.full(len(fit_weights), np.nan)
    lower, upper = (fit_weights * (fit.labels == label) for label in pair)
    contrast = upper / upper.sum(axis=1, keepdims=True) - lower / lower.sum(axis=1, keepdims=True)
    # Measuring from one of the states makes identical states exactly zero, not rounding error.
    origin = fit.features[0].astype(float)
    direction = contrast @ (fit.features - origin)
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    projected = direction @ (held_out.features - origin).T
    means, variances = [], []
    for label in pair:
        member = held_out.labels == label
        values, weights = projected[:, member], held_weights[:, member]
        size = weights.sum(axis=1)
        mean = (weights * values).sum(axis=1) / size
        means.append(mean)
        squares = (weights * (values - mean[:, None]) ** 2).sum(axis=1)
        variances.append(np.where(size > 1, squares / (size - 1), np.nan))
    spread = np.sqrt((variances[0] + variances[1]) / 2)
    return spread, np.abs(means[1] - means[0])
