"""Distributed alignment search: the subspace whose swap makes a model do what a hypothesis expects.

1. Read each source's state at every spot: a site, a place and a layer.
2. For each spot and rank, learn a subspace by gradient descent on the expected tokens, with the model frozen. All are
   learnt side by side. What comes before an edit is computed once, so a step runs only later layers at later tokens.
3. On other pairs, keep the smallest rank that does as well as the best, at its earliest layer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from random import Random
from typing import NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.circuits.pairs import Unpatchable
from toylab.subject import Condition, Read, Subject, Swap
from toylab.subject.places import ABSENT, padded
from toylab.tasks.example import Example

RANKS = (1, 2, 3, 4, 8, 16)
STEPS, BATCH, RATE = 100, 32, 0.1
"""Adam's rate is for rows whose entries are of about size 1. It falls to zero over the second half of the steps."""
AS_WELL = 0.02
"""An accuracy so near the best counts as equal to it."""
SIMILAR_TAILS = 8
"""Pairs share a batch if they have about as many tokens after the edit, to within so many."""

Basis = Float[Tensor, "rank feature"]
States = Float[Tensor, "pair position *activation"]
Logits = Float[Tensor, "condition pair token vocabulary"]
Part = tuple[list[int], list[int], Callable[[], Logits]]
"""Some conditions, some pairs, and what runs them."""


@dataclass(frozen=True)
class Interchange:
    """A pair of inputs, each cut where it makes its prediction, and what base should give with source's value."""

    base: Example
    source: Example
    expected: tuple[int, ...]
    in_base: Mapping[str, Sequence[int]]
    """The positions of each place."""
    in_source: Mapping[str, Sequence[int]]
    block: int


class Spot(NamedTuple):
    site: str
    place: str
    layer: int

    def __str__(self) -> str:
        return f"{self.site} of L{self.layer} at {self.place}"


class Subspace(NamedTuple):
    spot: Spot
    basis: Basis

    def swap(self, pairs: Sequence[Interchange], states: States) -> Swap:
        """The edit that gives each base its part of these states."""
        return Swap(self.spot.site, places_in_bases(pairs, self.spot), self.spot.layer, states, self.basis)


def search(
    subject: Subject,
    training: Sequence[Interchange],
    selection: Sequence[Interchange],
    spots: Sequence[Spot],
    ranks: Sequence[int],
) -> tuple[Subspace, pd.DataFrame]:
    """The chosen subspace, and a row for each spot and rank with its accuracy on the selection pairs."""
    subspaces = learn(subject, training, spots, ranks)
    states = source_states(subject, selection, spots)
    swaps = [[subspace.swap(selection, states[subspace.spot])] for subspace in subspaces]
    tried = pd.DataFrame([{**spot._asdict(), "rank": len(basis)} for spot, basis in subspaces])
    tried["accuracy"] = gives_expected(subject, selection, swaps).double().mean(dim=1).numpy()

    as_good = tried[tried["accuracy"] >= tried["accuracy"].max() - AS_WELL - 1e-9]
    chosen = as_good.sort_values(["rank", "layer", "accuracy"], ascending=[True, True, False]).index[0]
    return subspaces[chosen], tried.assign(pairs=len(selection), chosen=tried.index == chosen)


def learn(
    subject: Subject, pairs: Sequence[Interchange], spots: Sequence[Spot], ranks: Sequence[int]
) -> list[Subspace]:
    """A subspace, as orthonormal rows, for each spot and each rank that its activation has room for."""
    generator = torch.Generator().manual_seed(0)
    sources, bases = source_states(subject, pairs, spots), base_states(subject, pairs, spots)
    subspaces = [
        Subspace(spot, _first_guess(sources[spot] - bases[spot], rank, generator).to(subject.device).requires_grad_())
        for spot in spots
        for rank in ranks
        if rank <= sources[spot][0, 0].numel()
    ]
    if not subspaces:
        raise Unpatchable(f"The activations have fewer than {min(ranks)} numbers, so no subspace has that rank.")
    # A swap projects onto the span of its rows, so they need not be kept orthonormal while they are learnt.
    swaps = [[subspace.swap(pairs, sources[subspace.spot])] for subspace in subspaces]
    _descend(subject, pairs, swaps, [basis for _, basis in subspaces])
    return [Subspace(spot, torch.linalg.qr(basis.detach().cpu().T).Q.T.contiguous()) for spot, basis in subspaces]


@torch.no_grad()
def gives_expected(
    subject: Subject, pairs: Sequence[Interchange], conditions: Sequence[Condition]
) -> Bool[Tensor, "condition pair"]:
    """Whether each expected token is the likeliest of the whole vocabulary, after those before it."""
    right = torch.zeros(len(conditions), len(pairs), dtype=torch.bool)
    for batch in _batches(pairs):
        for group, rows, run in _parts(subject, pairs, conditions, batch):
            logits = run()
            due = _expected(pairs, rows, logits)
            _require_finite(logits[:, due != ABSENT].amax(dim=2))
            right[torch.tensor(group)[:, None], rows] = ((logits.argmax(dim=3) == due) | (due == ABSENT)).all(dim=2)
    return right


def places_in_bases(pairs: Sequence[Interchange], spot: Spot) -> list[Sequence[int]]:
    return [pair.in_base[spot.place] for pair in pairs]


def base_states(subject: Subject, pairs: Sequence[Interchange], spots: Sequence[Spot]) -> dict[Spot, States]:
    return _states(subject, [pair.base for pair in pairs], [pair.in_base for pair in pairs], spots)


def source_states(subject: Subject, pairs: Sequence[Interchange], spots: Sequence[Spot]) -> dict[Spot, States]:
    return _states(subject, [pair.source for pair in pairs], [pair.in_source for pair in pairs], spots)


def _states(
    subject: Subject, examples: Sequence[Example], places: Sequence[Mapping[str, Sequence[int]]], spots: Sequence[Spot]
) -> dict[Spot, States]:
    reads = {str(spot): Read(spot.site, [own[spot.place] for own in places], spot.layer) for spot in spots}
    read = subject.without_journal().run(examples, reads)
    for states in read.values():
        _require_finite(states)
    return {spot: read[str(spot)] for spot in spots}


def _first_guess(differences: States, rank: int, generator: torch.Generator) -> Basis:
    """Mostly directions in which the pairs differ: in a wide model, a random one changes too little to learn from."""
    differences = differences.flatten(0, 1).flatten(1)
    count, features = differences.shape
    mixtures = F.normalize(torch.randn(rank, count, generator=generator) @ differences, dim=1)
    return math.sqrt(features) * mixtures + 0.5 * torch.randn(rank, features, generator=generator)


@torch.enable_grad()
def _descend(subject: Subject, pairs: Sequence[Interchange], swaps: Sequence[Condition], bases: list[Basis]) -> None:
    """Lower the cross-entropy of the expected tokens under each swap, by changing the bases in place."""
    batches = [partial(_parts, subject, pairs, swaps, batch) for batch in _batches(pairs)]
    kept = _batches_that_fit(subject, pairs)
    prepared: list[Callable[[], list[Part]]] = [*map(cache, batches[:kept]), *batches[kept:]]
    rng = Random(0)
    epochs = [rng.sample(prepared, len(prepared)) for _ in range(math.ceil(STEPS / len(prepared)))]
    turns = [batch for epoch in epochs for batch in epoch][:STEPS]

    optimizer = torch.optim.Adam(bases, RATE, betas=(0.9, 0.99))
    for step, batch in enumerate(turns):
        for _, rows, run in batch():
            logits = run()
            due = _expected(pairs, rows, logits)
            scores = logits[:, due != ABSENT].flatten(0, 1)
            loss = F.cross_entropy(scores, due[due != ABSENT].repeat(len(logits)), reduction="sum")
            _require_finite(loss)
            if loss.requires_grad:  # An edit after the last layer reaches no later token.
                loss.backward(inputs=bases)
        optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / STEPS))
        optimizer.step()
        optimizer.zero_grad()


def _batches(pairs: Sequence[Interchange]) -> list[list[int]]:
    def tail(row: int) -> int:
        first_edited = min(min(positions) for positions in pairs[row].in_base.values())
        return (len(pairs[row].base.tokens) - first_edited) // SIMILAR_TAILS

    order = sorted(Random(0).sample(range(len(pairs)), len(pairs)), key=tail)
    return [rows.tolist() for rows in torch.tensor(order).tensor_split(math.ceil(len(pairs) / BATCH))]


def _batches_that_fit(subject: Subject, pairs: Sequence[Interchange]) -> int:
    """How many batches can keep their keys and values from step to step. Any others are read again each time."""
    per_token = subject.width + sum(2 * keys.nbytes // 4 for keys in subject.backend.keys.values())
    per_batch = BATCH * max(len(pair.base.tokens) for pair in pairs) * per_token
    return subject.budget.for_caches(subject.device).numbers // (2 * per_batch)


def _parts(
    subject: Subject, pairs: Sequence[Interchange], conditions: Sequence[Condition], batch: list[int]
) -> list[Part]:
    """The passes that give the logits of some pairs' expected tokens. The conditions are for all the pairs."""
    examples, queries = [], []
    for pair in (pairs[row] for row in batch):
        tokens = pair.base.tokens + pair.expected[:-1]
        examples.append(Example(tokens, pair.base.prompt_length, {}, {}, pair.block))
        queries.append(range(len(pair.base.tokens) - 1, len(tokens)))
    own = [
        [edit.changed(where=[edit.where[row] for row in batch], value=edit.value[batch]) for edit in edits]  # type: ignore[index]
        for edits in conditions
    ]
    passes = subject.repeatable(examples, {"logits": Read("logits", queries)}, own)
    return [(group, batch[rows], lambda run=run: run()["logits"]) for group, rows, run in passes]  # type: ignore[misc]


def _expected(pairs: Sequence[Interchange], rows: Sequence[int], logits: Logits) -> Int[Tensor, "pair token"]:
    due = padded([pairs[row].expected for row in rows], ABSENT)
    return F.pad(due, (0, logits.shape[2] - due.shape[1]), value=ABSENT)


def _require_finite(numbers: Tensor) -> None:
    if not numbers.isfinite().all():
        raise Unpatchable("The model's states or logits are not finite, so no variable can be found in it.")
