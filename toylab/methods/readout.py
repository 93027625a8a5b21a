"""What a model makes of given candidates for its next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.subject import Condition, Read, Subject
from toylab.tasks.example import Example

COPIES = 3
"""Rating a row of logits takes about so many times its memory."""


@dataclass(frozen=True)
class Readout:
    """A rank counts from 1 over the whole vocabulary, and a tie is a loss unless it is between candidates."""

    logit: Float[Tensor, "condition example candidate"]
    log_probability: Float[Tensor, "condition example candidate"]
    rank: Int[Tensor, "condition example candidate"]


def last_tokens(examples: Sequence[Example]) -> list[list[int]]:
    """Each example's last position, as a place to read or edit."""
    return [[len(example.tokens) - 1] for example in examples]


def read_out(
    subject: Subject,
    examples: Sequence[Example],
    candidates: Int[Tensor, "example candidate"],
    conditions: Sequence[Condition] = ((),),
) -> Readout:
    """How the model rates each example's candidates for the token after its last, under each condition."""
    # Edits are for all examples together, so it is conditions that take turns; without edits, examples do.
    numbers = COPIES * subject.vocabulary_size
    results = torch.empty(3, len(conditions), *candidates.shape)
    for rows in [slice(None)] if any(conditions) else subject.chunks(len(examples), numbers):
        some = examples[rows]
        reads = {"logits": Read("logits", last_tokens(some))}
        for columns in subject.chunks(len(conditions), len(some) * numbers):
            logits = subject.run_each(some, reads, conditions[columns])["logits"][:, :, 0]
            rated = rate_candidates(logits, candidates[rows])
            results[:, columns, rows] = torch.stack([rated.logit, rated.log_probability, rated.rank])
    return Readout(results[0], results[1], results[2].long())


def rate_candidates(
    logits: Float[Tensor, "condition example vocabulary"], candidates: Int[Tensor, "example candidate"]
) -> Readout:
    """`read_out`, from logits that are at hand."""
    index = candidates.expand(len(logits), -1, -1)
    own = logits.gather(2, index)
    # bfloat16 often gives two right answers one logit.
    rivals = logits.scatter(2, index, own.nextafter(torch.tensor(-torch.inf)))
    ranks = torch.stack([1 + (~(rivals < each[:, :, None])).sum(dim=2) for each in own.unbind(2)], dim=2)
    return Readout(own, own - logits.logsumexp(dim=2, keepdim=True), ranks)
