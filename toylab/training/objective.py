"""Both phases of the loss, as a weight for each token.

The weights are worked out on the whole batch, so the loss is a plain sum over rows. That makes accumulation
and data parallelism exact, however ragged the parts are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from toylab.tasks.batch import FIRST_COMPONENT, UNSUPERVISED, Batch


@dataclass(frozen=True)
class Objective:
    """`weights[:, :, 0]` gives the loss, and the rest its components, from the tokens' cross-entropies."""

    weights: Float[Tensor, "batch target term"]
    first_target: int


def full_sequence_objective(batch: Batch, components: int) -> Objective:
    """The first phase: the mean over all supervised tokens of the batch."""
    roles = batch.roles[:, 1:]
    supervised = roles != UNSUPERVISED
    loss = supervised / supervised.sum()
    return Objective(torch.cat([loss[:, :, None], _component_means(roles, components)], dim=2), 1)


def task_objective(batch: Batch, weights: Sequence[float]) -> Objective:
    """Eq. 7: the weighted sum of the components. The weights are not divided by their sum."""
    means = _component_means(batch.roles[:, batch.output_from :], len(weights))
    loss = torch.stack([weight * means[:, :, index] for index, weight in enumerate(weights)]).sum(dim=0)
    return Objective(torch.cat([loss[:, :, None], means], dim=2), batch.output_from)


def _component_means(roles: Int[Tensor, "batch target"], components: int) -> Float[Tensor, "batch target term"]:
    """Weights that average each component within an example first, and then across the batch."""
    member = roles[:, :, None] == FIRST_COMPONENT + torch.arange(components, device=roles.device)
    return member / member.sum(dim=1, keepdim=True).clamp(min=1) / len(roles)


def weighted_losses(
    model: nn.Module,
    tokens: Int[Tensor, "batch token"],
    weights: Float[Tensor, "batch target term"],
    first_target: int,
) -> Float[Tensor, " term"]:
    """These rows' share of the loss and of its components."""
    logits = model(tokens[:, :-1], keep_from=first_target - 1)
    entropies = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, first_target:].flatten(), reduction="none")
    return (weights.flatten(0, 1) * entropies[:, None]).sum(dim=0)
