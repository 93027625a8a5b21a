"""Scores given continuations, once the examples' own tokens have run."""

import itertools
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.subject.branches import Branches, LastStates
from toylab.subject.places import ABSENT, padded


def as_table(
    continuations: Sequence[Sequence[Sequence[int]]],
) -> tuple[Int[Tensor, "example option token"], Bool[Tensor, "example option"]]:
    """Each example's continuations, padded with `ABSENT`, and which of them it has."""
    counts = torch.tensor([len(options) for options in continuations])
    is_given = torch.arange(int(counts.max())) < counts[:, None]
    given = padded([tokens for options in continuations for tokens in options], ABSENT)
    table = given.new_full((*is_given.shape, given.shape[1]), ABSENT)
    table[is_given] = given
    return table, is_given


def score(
    branches: Branches, states: LastStates, options: Int[Tensor, "row option token"]
) -> Float[Tensor, "row branch option"]:
    """The log-probability of each of some continuations, which are padded with `ABSENT`."""

    def log_probabilities(states: LastStates, tokens: Int[Tensor, "row option"]) -> Tensor:
        every = branches.plan.backend.unembed(states).float().log_softmax(dim=2)
        index = tokens[:, None].expand(-1, branches.count, -1).to(every.device)
        return every.gather(2, index.clamp(min=0)).where(index != ABSENT, 0).cpu()

    totals = list(log_probabilities(states, options[:, :, 0]).unbind(2))
    for index, option in enumerate(options.unbind(1)):
        with branches.detour():
            for given, due in itertools.pairwise(option.unbind(1)):
                if (due != ABSENT).any():
                    states = branches.run_next(given.clamp(min=0)[:, None].expand(-1, branches.count))
                    totals[index] = totals[index] + log_probabilities(states, due[:, None])[:, :, 0]
    return torch.stack(totals, dim=2)
