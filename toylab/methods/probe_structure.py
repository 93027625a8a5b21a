"""How the weights of a bank's classes lie to one another: Appendix H.8 of the entity-tracking paper."""

import torch
from jaxtyping import Float
from torch import Tensor

Weights = Float[Tensor, "probe feature"]
VARIANCE_KEPT = 0.5


def leading_directions(weights: Weights) -> Float[Tensor, "direction feature"]:
    """The fewest principal components that hold half of the variance."""
    _, spreads, directions = torch.linalg.svd(weights - weights.mean(dim=0), full_matrices=False)
    variances = spreads.square()
    short = variances.cumsum(dim=0) < VARIANCE_KEPT * variances.sum()
    return directions[: int(short.sum()) + 1]


def norm_kept(weights: Weights, directions: Float[Tensor, "direction feature"]) -> Float[Tensor, " probe"]:
    """The length of each probe's projection onto orthonormal directions, as a share of its own."""
    return (weights @ directions.T).norm(dim=1) / weights.norm(dim=1)
