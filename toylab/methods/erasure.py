"""Taking a probe's direction out of a state, and what to hold that against."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Vectors = Float[Tensor, "example width"]


def along(states: Vectors, directions: Vectors) -> Vectors:
    unit = F.normalize(directions, dim=1)
    return (states * unit).sum(dim=1, keepdim=True) * unit


def nulled(states: Vectors, directions: Vectors) -> Vectors:
    """The projection onto each direction's null space: h - (h.w) w / |w|^2."""
    return states - along(states, directions)


def pushed_at_random(states: Vectors, directions: Vectors, seed: int) -> Vectors:
    """Moved as far as `nulled` moves them, but at right angles to the direction."""
    noise = nulled(torch.randn(states.shape, generator=torch.Generator().manual_seed(seed)), directions)
    return states + F.normalize(noise, dim=1) * along(states, directions).norm(dim=1, keepdim=True)
