"""Scores given continuations, once the examples' own tokens have run."""

import itertools

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.subject.branches import Branches, LastStates
from toylab.subject.places import ABSENT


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
