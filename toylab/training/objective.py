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

from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, UNSUPERVISED, Batch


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


def teacher_force(
    model: nn.Module,
    tokens: Int[Tensor, "batch token"],
    weights: Float[Tensor, "batch target term"],
    first_target: int,
) -> tuple[Float[Tensor, " term"], Float[Tensor, "batch target vocabulary"]]:
    """These rows' share of the loss and of its components, and the logits."""
    logits = model(tokens[:, :-1], keep_from=first_target - 1)
    entropies = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, first_target:].flatten(), reduction="none")
    return (weights.flatten(0, 1) * entropies[:, None]).sum(dim=0), logits.detach()


def count_outputs(batch: Batch, predicted: Int[Tensor, "batch target"], modes: int = 1) -> Float[Tensor, "2 mode"]:
    """For each mode, how many outputs are wholly right, and how many there are. A row may hold several.

    `predicted` are the teacher-forced choices for the rows' last tokens. If all of an output's are right, greedy
    decoding would write that output.
    """
    first = batch.tokens.shape[1] - predicted.shape[1]
    tokens, roles = batch.tokens[:, first:], batch.roles[:, first:]
    right = predicted == tokens
    if batch.lookahead is not None:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        ahead = places - places[:, None]
        allowed = (ahead >= 0) & (ahead <= batch.lookahead[:, first:, None])
        right = (allowed & (predicted[:, :, None] == tokens[:, None, :])).any(dim=2)
    supervised = roles >= FIRST_COMPONENT
    # The tokens of one output have equally many prompt tokens before them.
    output_id = (roles == PROMPT).cumsum(dim=1)
    slots = tokens.new_zeros(len(tokens), tokens.shape[1] + 1)
    exists = slots.scatter_add(1, output_id, supervised.long()) > 0
    has_error = slots.scatter_add(1, output_id, (supervised & ~right).long()) > 0
    per_row = torch.stack([exists & ~has_error, exists]).sum(dim=2).float()
    mode_of_row = torch.zeros_like(tokens[:, 0]) if batch.modes is None else batch.modes
    return per_row.new_zeros(2, modes).index_add(1, mode_of_row, per_row)
