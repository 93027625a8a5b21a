"""Chooses the next token, on the device that has the logits."""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.tasks.example import Example
from toylab.tasks.task import Sampling

Logits = Float[Tensor, "row branch token"]
SCRAMBLERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
"""The shifts and multipliers of the SplitMix64 generator, as signed integers."""


def noise_names(examples: Sequence[Example]) -> list[str]:
    """A name for each example's noise. It follows from the tokens, but an example that comes twice gets new noise."""
    seen: Counter[tuple[int, ...]] = Counter()
    names = []
    for example in examples:
        seen[example.tokens] += 1
        digest = hashlib.sha256(array("q", example.tokens)).hexdigest()
        names.append(f"{digest} {seen[example.tokens]}")
    return names


def choose_tokens(logits: Logits, sampling: Sampling, draws: Sequence[tuple[str, int]]) -> Int[Tensor, "row branch"]:
    """Gumbel-max sampling. `draws` has each row's name from `noise_names`, and how many tokens it has written.

    The noise depends on those and on the seed, and not on the batch, the condition or the device.
    """
    if not sampling.temperature:
        return logits.argmax(dim=2)
    logits, tokens = logits.float(), torch.arange(logits.shape[2], device=logits.device)
    if sampling.top_k is not None:
        lowest = logits.topk(min(sampling.top_k, logits.shape[2]), sorted=False).values.amin(dim=2, keepdim=True)
        tokens = tokens[(logits >= lowest).flatten(0, 1).any(dim=0)]
        logits = logits[:, :, tokens]
        logits = logits.masked_fill(logits < lowest, -math.inf)
    logits = logits / sampling.temperature
    scores = logits + _gumbel(tokens, [f"{sampling.seed} {name} {step}" for name, step in draws])[:, None]
    return tokens[_best_in_nucleus(scores, logits, sampling.top_p) if sampling.top_p < 1 else scores.argmax(dim=2)]


def _best_in_nucleus(scores: Logits, logits: Logits, top_p: float) -> Int[Tensor, "row branch"]:
    """A token is in the nucleus if the likelier ones together have less than `top_p`, which takes no sorting to test.

    A winner that fails rules out all tokens that are no likelier, so few rounds are needed.
    """
    probabilities = logits.softmax(dim=2)
    while True:
        winners = scores.argmax(dim=2, keepdim=True)
        likelier = logits > logits.gather(2, winners)
        mass = (probabilities * likelier).sum(dim=2, keepdim=True)
        outside = (mass >= top_p) & (mass > 0)
        if not outside.any():
            return winners[:, :, 0]
        scores = scores.masked_fill(outside & ~likelier, -math.inf)


def _gumbel(tokens: Int[Tensor, " token"], seeds: Sequence[str]) -> Float[Tensor, "row token"]:
    """Noise that is a hash of a row's seed and a token, so that it is drawn only for the tokens that can win."""
    keys = [int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], signed=True) for seed in seeds]
    bits = torch.tensor(keys, device=tokens.device)[:, None] + tokens * (0x9E3779B97F4A7C15 - 2**64)
    for shift, multiplier in SCRAMBLERS:
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= multiplier
    # The winners come from numbers near zero, where float32 is finest.
    uniform = (bits.float().abs() * 2.0**-63).clamp(1e-30, 1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))
