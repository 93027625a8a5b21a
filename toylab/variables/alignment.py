"""Distributed alignment search: the subspace whose swap makes a model do what a hypothesis expects.

1. Read each source's state at every spot: a site, a place and a layer.
2. At each spot, take from one gradient the directions whose swap does most for the expected tokens, to first order.
3. For each rank, improve so many of those by gradient descent, with the model frozen. All are learnt side by side.
   What comes before an edit is computed once, so a step runs only later layers at later tokens.
4. On other pairs, keep the smallest rank that does as well as the best, at its earliest layer. A subspace that only
   wakes a dormant pathway is passed over, if another works without.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random
from typing import NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.circuits.pairs import Unpatchable
from toylab.subject import Add, Condition, Edit, Read, Subject, Swap
from toylab.subject.interventions import SAME_DIRECTION
from toylab.subject.places import ABSENT, padded
from toylab.tasks.example import Example

RANKS = (1, 2, 3, 4, 8, 16)
STEPS, BATCH, RATE = 60, 32, 0.1
"""Adam's rate is for rows whose entries are of about size 1. It falls to zero over the second half of the steps."""
AS_WELL = 0.02
"""An accuracy so near the best counts as equal to it."""
WORKS = 0.5
"""A swap works if it gives what is expected in over this share of pairs."""
NATURAL_SHARE = 1 / 3
"""A pathway is dormant if the natural change has no more of the swap's accuracy. In Makelov et al., the difference of
means has 0.7 of a real subspace's, and the part of an illusory one that the model reads has 0.16."""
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


@dataclass(frozen=True)
class Sample:
    """Some pairs, with both inputs' states at some spots."""

    pairs: Sequence[Interchange]
    bases: dict[Spot, States]
    sources: dict[Spot, States]

    @classmethod
    def read(cls, subject: Subject, pairs: Sequence[Interchange], spots: Sequence[Spot]) -> "Sample":
        bases = _states(subject, [pair.base for pair in pairs], [pair.in_base for pair in pairs], spots)
        sources = _states(subject, [pair.source for pair in pairs], [pair.in_source for pair in pairs], spots)
        return cls(pairs, bases, sources)

    def differences(self, spot: Spot) -> States:
        return self.sources[spot] - self.bases[spot]

    def both(self, spot: Spot) -> States:
        """The bases' states, and then the sources'."""
        return torch.cat([self.bases[spot], self.sources[spot]])

    def where(self, spot: Spot) -> list[Sequence[int]]:
        return [pair.in_base[spot.place] for pair in self.pairs]

    def swap(self, subspace: Subspace) -> Swap:
        """The edit that gives each base its source's part in the subspace."""
        spot, basis = subspace
        return Swap(spot.site, self.where(spot), spot.layer, self.sources[spot], basis)

    def natural_change(self, subspace: Subspace, seen: "Sample") -> Add:
        """Like `swap`, but each state moves as the states `seen` do with those coordinates, by least squares.

        A subspace can read a direction that the model ignores, and write to one along which no real state moves
        (Makelov et al., "Is This the Subspace You Are Looking For?"). This leaves such a pathway asleep.
        """
        spot, basis = subspace.spot, subspace.basis.double()
        states = seen.both(spot).flatten(0, 1).flatten(1).double()
        states = states - states.mean(dim=0)
        directions = torch.linalg.pinv(states @ basis.T, rtol=SAME_DIRECTION) @ states
        change = self.differences(spot).flatten(2).double() @ basis.T @ directions
        return Add(spot.site, self.where(spot), spot.layer, change.float().view_as(self.bases[spot]))

    def mismatched(self) -> "Sample":
        """Each pair with another's source. What is expected still suits the base, but labels the source at random."""
        others = Random(0).sample(range(len(self.pairs)), len(self.pairs))
        return replace(self, sources={spot: states[others] for spot, states in self.sources.items()})


def search(
    subject: Subject, training: Sample, selection: Sample, ranks: Sequence[int]
) -> tuple[Subspace, pd.DataFrame]:
    """The chosen subspace, and a row for each spot and rank with its accuracy on the selection pairs."""
    subspaces = learn(subject, training, list(training.bases), ranks)
    swaps = [[selection.swap(subspace)] for subspace in subspaces]
    changes = [[selection.natural_change(subspace, training)] for subspace in subspaces]
    accuracies = gives_expected(subject, selection.pairs, [*swaps, *changes]).double().mean(dim=1).numpy()
    tried = pd.DataFrame([{**spot._asdict(), "rank": len(basis)} for spot, basis in subspaces])
    tried["accuracy"], tried["natural_change"] = accuracies.reshape(2, -1)

    sound = tried[(tried["accuracy"] > WORKS) & (tried["natural_change"] > NATURAL_SHARE * tried["accuracy"])]
    candidates = sound if len(sound) else tried
    as_good = candidates[(candidates["accuracy"].max() - candidates["accuracy"]).round(9) <= AS_WELL]
    chosen = as_good.sort_values(["rank", "layer", "accuracy"], ascending=[True, True, False]).index[0]
    return subspaces[chosen], tried.assign(pairs=len(selection.pairs), chosen=tried.index == chosen)


def learn(subject: Subject, training: Sample, spots: Sequence[Spot], ranks: Sequence[int]) -> list[Subspace]:
    """A subspace, as orthonormal rows, for each spot and each rank that its activation has room for."""
    subspaces = []
    for spot, gradients in zip(spots, _gradients(subject, training, spots), strict=True):
        guess = _first_guess(gradients, training.differences(spot), max(ranks)).to(subject.device)
        subspaces += [Subspace(spot, guess[:rank].clone().requires_grad_()) for rank in ranks if rank <= len(guess)]
    # A swap projects onto the span of its rows, so they need not be kept orthonormal while they are learnt.
    swaps = [[training.swap(subspace)] for subspace in subspaces]
    _descend(subject, training.pairs, swaps, [basis for _, basis in subspaces])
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


def _states(
    subject: Subject, examples: Sequence[Example], places: Sequence[Mapping[str, Sequence[int]]], spots: Sequence[Spot]
) -> dict[Spot, States]:
    reads = {str(spot): Read(spot.site, [own[spot.place] for own in places], spot.layer) for spot in spots}
    read = subject.without_journal().run(examples, reads)
    for states in read.values():
        _require_finite(states)
    return {spot: read[str(spot)] for spot in spots}


@torch.enable_grad()
def _gradients(subject: Subject, sample: Sample, spots: Sequence[Spot]) -> list[States]:
    """For each spot, the loss's gradient in each base's state, halfway to its source's."""
    shifts = [(sample.differences(spot) / 2).requires_grad_() for spot in spots]
    edits = [[Add(spot.site, sample.where(spot), spot.layer, shift)] for spot, shift in zip(spots, shifts, strict=True)]
    for batch in _batches(sample.pairs):
        for loss in _losses(sample.pairs, _parts(subject, sample.pairs, edits, batch)):
            loss.backward(inputs=shifts, retain_graph=True)  # A batch's passes share its rows of the shifts.
    return [torch.zeros_like(shift) if shift.grad is None else shift.grad for shift in shifts]


def _first_guess(gradients: States, differences: States, rank: int) -> Basis:
    """The directions whose swap lowers the loss most, to first order. From random ones, a low rank often gets stuck.

    A swap along v changes the loss by the sum of (v . gradient)(v . difference), so they are eigenvectors.
    """
    gradients, differences = gradients.flatten(0, 1).flatten(1), differences.flatten(0, 1).flatten(1)
    features = gradients.shape[1]
    spare = torch.randn(rank, features, generator=torch.Generator().manual_seed(0))
    # A site may be far wider than the pairs are many.
    span = torch.linalg.qr(torch.cat([differences, gradients, spare]).T).Q
    change = (gradients @ span).T @ (differences @ span)
    best_first = torch.linalg.eigh(change + change.T).eigenvectors[:, :rank]
    return math.sqrt(features) * (span @ best_first).T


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
        for loss in _losses(pairs, batch()):
            loss.backward(inputs=bases)
        optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / STEPS))
        optimizer.step()
        optimizer.zero_grad()


def _losses(pairs: Sequence[Interchange], parts: Sequence[Part]) -> Iterator[Tensor]:
    """The cross-entropy of the expected tokens in each part, summed over its conditions."""
    for _, rows, run in parts:
        logits = run()
        due = _expected(pairs, rows, logits)
        scores = logits[:, due != ABSENT].flatten(0, 1)
        loss = F.cross_entropy(scores, due[due != ABSENT].repeat(len(logits)), reduction="sum")
        _require_finite(loss)
        if loss.requires_grad:  # An edit after the last layer reaches no later token.
            yield loss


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
    own = [[_for_rows(edit, batch) for edit in edits] for edits in conditions]
    passes = subject.repeatable(examples, {"logits": Read("logits", queries)}, own)
    return [(group, batch[rows], lambda run=run: run()["logits"]) for group, rows, run in passes]  # type: ignore[misc]


def _for_rows(edit: Edit, rows: list[int]) -> Edit:
    """Every edit here has positions and a value for each pair."""
    assert isinstance(edit.where, list) and isinstance(edit.value, Tensor)
    return edit.changed(where=[edit.where[row] for row in rows], value=edit.value[rows])


def _expected(pairs: Sequence[Interchange], rows: Sequence[int], logits: Logits) -> Int[Tensor, "pair token"]:
    due = padded([pairs[row].expected for row in rows], ABSENT)
    return F.pad(due, (0, logits.shape[2] - due.shape[1]), value=ABSENT)


def _require_finite(numbers: Tensor) -> None:
    if not numbers.isfinite().all():
        raise Unpatchable("The model's states or logits are not finite, so no variable can be found in it.")
