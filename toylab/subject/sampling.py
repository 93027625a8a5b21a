"""Chooses the next token."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.tasks.task import Sampling


def choose_tokens(
    logits: Float[Tensor, "row branch vocabulary"], sampling: Sampling, examples: Sequence[int], step: int
) -> Int[Tensor, "row branch"]:
    """Gumbel-max sampling. The noise depends on the example and the step, not on the batch or the condition."""
    if not sampling.temperature:
        return logits.argmax(dim=2)
    logits = logits.float().cpu() / sampling.temperature
    if sampling.top_k is not None:
        logits = _at_least(logits, logits.topk(min(sampling.top_k, logits.shape[2])).values[:, :, -1:])
    if sampling.top_p < 1:
        ranked = logits.sort(descending=True).values
        last = (ranked.softmax(dim=2).cumsum(dim=2)[:, :, :-1] < sampling.top_p).sum(dim=2, keepdim=True)
        logits = _at_least(logits, ranked.gather(2, last))
    noise = [np.random.default_rng([sampling.seed, row, step]).gumbel(size=logits.shape[2]) for row in examples]
    return (logits + torch.from_numpy(np.stack(noise))[:, None]).argmax(dim=2)


def _at_least(logits: Tensor, lowest: Tensor) -> Tensor:
    return logits.masked_fill(logits < lowest, -math.inf)
