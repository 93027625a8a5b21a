"""The edit that takes a probe's direction out of a state, and its control: a random push that is as large."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from toylab.subject import Edit

Vectors = Float[Tensor, "example width"]


def along(states: Vectors, directions: Vectors) -> Vectors:
    """The projection of each state onto its direction."""
    unit = F.normalize(directions, dim=1)
    return (states * unit).sum(dim=1, keepdim=True) * unit


def nulled(states: Vectors, directions: Vectors) -> Vectors:
    """The projection onto each direction's null space: h - (h.w) w / |w|^2."""
    return states - along(states, directions)


def pushed(states: Vectors, directions: Vectors, strength: float) -> Vectors:
    """Nulled, and then put `strength` times as far along the direction as they were from its null space.

    This is AlterRep, of "Counterfactual Interventions Reveal the Causal Effect of Relative Clause Representations".
    """
    distances = along(states, directions).norm(dim=1, keepdim=True)
    return nulled(states, directions) + strength * distances * F.normalize(directions, dim=1)


def pushed_aside(states: Vectors, directions: Vectors, noise: Vectors, strength: float = 0.0) -> Vectors:
    """Moved as far as `pushed` moves them, but along the part of the noise that is at right angles to the direction."""
    distances = (pushed(states, directions, strength) - states).norm(dim=1, keepdim=True)
    return states + distances * F.normalize(nulled(noise, directions), dim=1)


@dataclass(frozen=True, eq=False)
class Erasure(Edit):
    """`value` has a direction for each example. It works on the state that it meets, so it can be in several layers.

    By default it nulls the direction. Otherwise it is `pushed` with a `strength`, or `pushed_aside` as far by noise
    from a `seed`, or keeps the direction `alone`.
    """

    strength: float = 0.0
    seed: int | None = None
    alone: bool = False

    def apply(self, old: Tensor, example: Tensor, slot: Tensor) -> Tensor:
        states = old.float()
        of_all_examples = torch.as_tensor(self.value)
        directions = of_all_examples[example.to(of_all_examples.device)].to(states)
        if self.seed is not None:
            # Drawn for all examples, so that each gets the same noise in any batch.
            noise = torch.randn(of_all_examples.shape, generator=torch.Generator().manual_seed(self.seed))
            return pushed_aside(states, directions, noise[example.cpu()].to(states), self.strength).to(old)
        return self.combine(states, directions).to(old)

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return along(old, value) if self.alone else pushed(old, value, self.strength)
