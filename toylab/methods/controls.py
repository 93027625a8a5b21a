"""What an intervention is compared with."""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from toylab.subject.interventions import Head, by_layer


def control_heads(
    selected: Sequence[Head], heads: Sequence[Head], spared: Collection[Head] = (), most: int = 20
) -> list[list[Head]]:
    """Sets with as many heads in each layer as `selected`, and the least possible overlap with it.

    All such sets, or a fixed random sample if there are over `most`. `spared` heads are in none of them.
    The list is empty if the selected set is the only one there is.
    """
    options: list[tuple[list[Head], list[Head], int]] = []
    # For each layer: the heads that every set has, those to choose among, and how many to choose.
    for layer, taken in by_layer(selected).items():
        usable = [head for head in heads if head.layer == layer and head not in spared]
        others = [head for head in usable if head not in selected]
        if len(others) >= len(taken):
            options.append(([], others, len(taken)))
        else:
            options.append((others, [head for head in usable if head in selected], len(taken) - len(others)))

    if math.prod(math.comb(len(pool), size) for _, pool, size in options) <= most:
        picks = set(itertools.product(*(itertools.combinations(pool, size) for _, pool, size in options)))
    else:
        rng = np.random.default_rng(0)
        picks = set()
        while len(picks) < most:
            picks.add(tuple(_some(pool, size, rng) for _, pool, size in options))
    always = [head for fixed, _, _ in options for head in fixed]
    sets = sorted(sorted(itertools.chain(always, *pick)) for pick in picks)
    return [control for control in sets if control != sorted(selected)]


def _some(heads: Sequence[Head], count: int, rng: np.random.Generator) -> tuple[Head, ...]:
    return tuple(heads[index] for index in sorted(rng.permutation(len(heads))[:count]))


def control_positions(candidates: Sequence[int], size: int, seed: Sequence[int]) -> list[int]:
    """As many of the candidates as an intervention touches, or all if there are fewer."""
    return sorted(np.random.default_rng(seed).permutation(candidates)[:size].tolist())


def matched_runs(candidates: Sequence[int], sizes: Sequence[int], seed: Sequence[int]) -> list[int]:
    """Separate runs of neighbouring candidates, one of each size, at random places and in order."""
    gaps = np.sort(np.random.default_rng(seed).integers(len(candidates) - sum(sizes), size=len(sizes), endpoint=True))
    return [candidates[index] for index in np.arange(sum(sizes)) + np.repeat(gaps, sizes)]


def class_mean_directions(
    states: Float[Tensor, "state width"], labels: Tensor, count: int = 3
) -> Float[Tensor, "direction width"]:
    """The leading principal directions of the class means, as orthonormal rows."""
    means = torch.stack([states[labels == label].mean(dim=0) for label in labels.unique()])
    return torch.linalg.svd(means - means.mean(dim=0), full_matrices=False).Vh[: min(count, len(means) - 1)]


def orthogonal_noise(
    change: Float[Tensor, "*state width"],
    directions: Float[Tensor, "direction width"],
    generator: torch.Generator,
) -> Float[Tensor, "*state width"]:
    """Random vectors with the norms of `change`, orthogonal to the orthonormal `directions`."""
    noise = torch.randn(change.shape, generator=generator)
    noise -= noise @ directions.T @ directions
    return noise * (change.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True))
