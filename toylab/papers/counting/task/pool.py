"""The fixed pool of target sets, spread evenly over the frequencies that the counts allow."""

import itertools
import math

import numpy as np
from jaxtyping import Int

from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks import UserError

BINS = 20
MOST_CANDIDATES = 700_000
"""Enough for every set of four of 65 characters. Beyond it, the candidates are a random sample."""


def choose_pool(text: Int[np.ndarray, " character"], task: CountingSettings) -> Int[np.ndarray, "set member"]:
    """Draw equally many sets from each of 20 frequency bins; a short bin borrows the nearest sets left."""
    rng = np.random.default_rng(task.seed)
    frequency = np.bincount(text) / len(text)
    floor, cap = (task.min_count - 1) / task.window, task.max_count / task.window
    candidates = _candidates(np.flatnonzero((frequency > 0) & (frequency <= cap)), task.set_size, rng)
    total = frequency[candidates].sum(axis=1)
    allowed = rng.permutation(np.flatnonzero((total > floor) & (total <= cap)))
    if len(allowed) < task.pool_size:
        raise UserError(
            f"The corpus has only {len(allowed)} sets of {task.set_size} characters that occur at most "
            f"{task.max_count} times in {task.window} on average, and task.pool_size is {task.pool_size}. "
            + (
                "Lower task.pool_size or task.window, or raise task.max_count."
                if len(allowed)
                else "Its characters are too few or too common: lower task.set_size, task.pool_size and task.window."
            )
        )
    bins = np.ceil((total[allowed] - floor) / (cap - floor) * BINS).clip(1, BINS) - 1
    # The bin in which each of `pool_size` evenly spaced points falls.
    quotas = np.bincount((2 * np.arange(task.pool_size) + 1) * BINS // (2 * task.pool_size), minlength=BINS)

    taken = np.zeros(len(allowed), dtype=bool)
    for index, quota in enumerate(quotas):
        own = np.flatnonzero(bins == index)[:quota]
        taken[own] = True
        quotas[index] -= len(own)
    for index in np.flatnonzero(quotas).tolist():
        distance = np.where(taken, np.inf, np.abs(bins - index))
        taken[np.argsort(distance, kind="stable")[: quotas[index]]] = True
    chosen = allowed[taken]
    return candidates[chosen[np.argsort(total[chosen], kind="stable")]]


def _candidates(characters: np.ndarray, size: int, rng: np.random.Generator) -> Int[np.ndarray, "set member"]:
    if math.comb(len(characters), size) <= MOST_CANDIDATES:
        return np.array(list(itertools.combinations(characters, size)), dtype=int).reshape(-1, size)
    draws = np.sort(rng.choice(characters, (MOST_CANDIDATES, size)), axis=1)
    return np.unique(draws[(np.diff(draws, axis=1) > 0).all(axis=1)], axis=0)
