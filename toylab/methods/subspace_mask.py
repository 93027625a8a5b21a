"""Desiderata-based component masking (DCM): the few directions that are enough to patch in a wanted answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.methods.readout import last_tokens
from toylab.subject import Edit, Read, Subject
from toylab.tasks.example import Example

RATE = 0.02
MOST_STEPS = 300
SETTLED_STEPS = 60
"""More than an entry needs to travel from 1 to 0."""


@dataclass(frozen=True, eq=False)
class Swap(Edit):
    """Moves a state towards its donor along each direction of `basis`, as far as the mask `value` says."""

    basis: Float[Tensor, "direction width"]
    donors: Float[Tensor, "example width"]

    def apply(self, old: Tensor, example: Tensor, slot: Tensor) -> Tensor:
        basis = self.basis.to(old.device)
        difference = (self.donors[example].to(old.device) - old.float()) @ basis.T
        return self.combine(old, (difference * torch.as_tensor(self.value).to(basis) @ basis).to(old))

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return old + value


def principal_directions(states: Float[Tensor, "state width"]) -> Float[Tensor, "direction width"]:
    return torch.linalg.svd(states - states.mean(dim=0), full_matrices=False).Vh[: len(states) - 1]


def learn_masks(
    subject: Subject,
    examples: Sequence[Example],
    layer: int,
    basis: Float[Tensor, "direction width"],
    donors: Float[Tensor, "example width"],
    targets: Int[Tensor, "example mask"],
    sparsity: float,
) -> Bool[Tensor, "mask direction"]:
    """For each column of targets, minimise `sparsity` times the mask's sum less the target's mean logit.

    Masks start at 1, are clamped to [0, 1], and are trained until their rounded values stand still.
    """
    masks, where = [torch.ones(len(basis), requires_grad=True) for _ in targets.T], last_tokens(examples)
    conditions = [[Swap("resid_post", where, layer, mask, basis, donors)] for mask in masks]
    passes = subject.repeatable(examples, {"logits": Read("logits", where)}, conditions)
    optimizer, rounded, unchanged = torch.optim.Adam(masks, RATE), torch.stack(masks) > 0.5, 0
    for _ in range(MOST_STEPS):
        with torch.enable_grad():
            (sparsity * torch.stack(masks).sum()).backward()
            for chosen, rows, run in passes:
                logits = run()["logits"][:, :, 0].gather(2, targets.T[chosen, rows, None])
                (-logits.sum() / len(examples)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for mask in masks:
            mask.detach().clamp_(0, 1)
        before, rounded = rounded, torch.stack(masks) > 0.5
        unchanged = unchanged + 1 if rounded.equal(before) else 0
        if unchanged == SETTLED_STEPS:
            break
    return rounded
