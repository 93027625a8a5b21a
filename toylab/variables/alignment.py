"""Distributed alignment search: the subspace whose swap makes a model do what a hypothesis expects.

1. Read each source's state at every spot: a site, a place and a layer.
2. At each spot, take from one gradient the directions whose swap does most for the expected tokens, to first order.
3. Screen the spots. Each learns one basis by gradient descent, with the model frozen, whose first rows serve as the
   lower ranks. What comes before an edit is computed once, so a step runs only later layers at later tokens.
4. Score them on other pairs. Learn the best further, and each that might yet beat it, now every rank by itself.
5. On those pairs, keep the smallest rank that does as well as the best, at its earliest layer. A subspace that only
   wakes a dormant pathway is passed over, if another works without.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.circuits.pairs import Unpatchable
from toylab.subject import Add, Condition, Read, Replace, Swap
from toylab.subject.interventions import SAME_DIRECTION
from toylab.subject.places import ABSENT, padded
from toylab.subject.resuming import ALL_STATES, Change, CleanRuns, Logits
from toylab.tasks.example import Example

RANKS = (1, 2, 3, 4, 8, 16)
STEPS, BATCH, RATE = 60, 32, 0.1
"""Adam's rate is for rows whose entries are of about size 1. It falls to zero over the second half of the steps."""
SCREENING_SHARE = 0.4
"""Of the steps."""
PROMISING_SHARE = 0.75
"""A spot stays in the search if some rank there has this share of the chosen subspace's accuracy."""
BATCHES_TO_GUESS = 6
AS_WELL = 0.02
"""An accuracy so near the best counts as equal to it."""
WORKS = 0.5
"""A swap works if it gives what is expected in over this share of pairs."""
NATURAL_SHARE = 1 / 3
"""A pathway is dormant if the natural change has no more of the swap's accuracy. In Makelov et al., the difference of
means has 0.7 of a real subspace's, and the part of an illusory one that the model reads has 0.16."""
SIMILAR_TAILS = 4
"""Pairs share a batch if they have about as many tokens after the edit, to within so many."""

Basis = Float[Tensor, "rank feature"]
States = Float[Tensor, "pair position *activation"]
Tokens = Int[Tensor, "pair token"]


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


class Subspace(NamedTuple):
    spot: Spot
    basis: Basis


@dataclass(frozen=True)
class Sample:
    """Some pairs in one model, with both inputs' states at some spots."""

    runs: CleanRuns
    pairs: Sequence[Interchange]
    places: dict[str, list[Sequence[int]]]
    """The positions in each base."""
    bases: dict[Spot, States]
    sources: dict[Spot, States]

    @classmethod
    def read(cls, runs: CleanRuns, pairs: Sequence[Interchange], spots: Sequence[Spot]) -> "Sample":
        in_bases = {spot.place: [pair.in_base[spot.place] for pair in pairs] for spot in spots}
        in_sources = {spot.place: [pair.in_source[spot.place] for pair in pairs] for spot in spots}
        reads = [Read(site, in_bases[place] + in_sources[place], layer) for site, place, layer in spots]
        both = runs.read([*(pair.base for pair in pairs), *(pair.source for pair in pairs)], reads)
        bases, sources = {}, {}
        for spot, states in zip(spots, both, strict=True):
            _require_finite(states)
            bases[spot], sources[spot] = states.chunk(2)
        return cls(runs, pairs, in_bases, bases, sources)

    def differences(self, spot: Spot) -> States:
        return self.sources[spot] - self.bases[spot]

    def both(self, spot: Spot) -> States:
        """The bases' states, and then the sources'."""
        return torch.cat([self.bases[spot], self.sources[spot]])

    def where(self, spot: Spot) -> list[Sequence[int]]:
        return self.places[spot.place]

    def swap(self, subspace: Subspace) -> Swap:
        """The edit that gives each base its source's part in the subspace."""
        spot, basis = subspace
        return Swap(spot.site, self.where(spot), spot.layer, self.sources[spot], basis)

    def as_condition(self, subspace: Subspace) -> Condition:
        """`swap`, as a subject takes it."""
        spot, swap = subspace.spot, self.swap(subspace)
        if spot.site != ALL_STATES:
            return [swap]
        new = swap.combine(self.bases[spot].flatten(0, 1), self.sources[spot].flatten(0, 1)).view_as(self.bases[spot])
        return [Replace("state", self.where(spot), layer, own) for layer, own in self.runs.by_layer(new).items()]

    def no_swap(self, spot: Spot) -> Add:
        return Add(spot.site, self.where(spot), spot.layer, 0.0)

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

    def passes(
        self, edits: Sequence[Change], batch: list[int]
    ) -> Iterator[tuple[list[int], list[int], Logits, Tokens]]:
        """For each pass over some pairs: its edits, its pairs, their logits and the tokens that are expected."""
        bases, following = [pair.base for pair in self.pairs], [pair.expected[:-1] for pair in self.pairs]
        for group, rows, logits in self.runs.resume(bases, following, edits, batch):
            yield group, rows, logits, padded([self.pairs[row].expected for row in rows], ABSENT).to(logits.device)


@dataclass(frozen=True)
class _Learner:
    """A swap whose rows are being learnt. Pairs take turns among the ranks, each of which swaps so many first rows."""

    site: str
    layer: int
    where: list[Sequence[int]]
    sources: States
    rows: Basis
    ranks: Int[Tensor, " rank"]

    def apply(self, old: Tensor, example: Int[Tensor, " token"], slot: Int[Tensor, " token"]) -> Tensor:
        basis = _orthonormal(self.rows)
        is_swapped = torch.arange(len(basis)) < self.ranks[example % len(self.ranks), None]
        differences = (self.sources[example, slot].to(old.device) - old).flatten(1)
        return old + ((differences @ basis.T * is_swapped.to(old.device)) @ basis).view_as(old).to(old)


def search(training: Sample, selection: Sample, ranks: Sequence[int], steps: int) -> tuple[Subspace, pd.DataFrame]:
    """The chosen subspace, and a row for each spot and rank with its accuracy on the selection pairs."""
    guesses = _first_guesses(training, list(selection.bases), max(ranks))
    screening = math.ceil(SCREENING_SHARE * steps) if len(guesses) * len(ranks) > 1 else steps
    fitting = [[rank for rank in ranks if rank <= len(guess.basis)] for guess in guesses]
    nested = zip(_descend(training, guesses, fitting, screening), fitting, strict=True)
    screened = [Subspace(spot, basis[:rank]) for (spot, basis), own in nested for rank in own]
    tried = _tried(screened, training, selection).assign(steps=screening)

    subspaces = dict(enumerate(screened))
    while finalists := [row for row in _finalists(tried) if tried.loc[row, "steps"] != steps]:
        starts = [subspaces[row] for row in finalists]
        learnt = _descend(training, starts, [[len(start.basis)] for start in starts], steps - screening)
        tried.loc[finalists, "steps"] = steps
        scores = _tried(learnt, training, selection)[["accuracy", "natural_change"]].to_numpy()
        for row, subspace, (accuracy, natural) in zip(finalists, learnt, scores, strict=True):
            if accuracy >= tried.loc[row, "accuracy"]:
                subspaces[row] = subspace
                tried.loc[row, ["accuracy", "natural_change"]] = [accuracy, natural]
    chosen = _chosen(tried)
    return subspaces[chosen], tried.assign(pairs=len(selection.pairs), chosen=tried.index == chosen)


def earliest(chosen: Subspace, tried: pd.DataFrame, training: Sample, steps: int) -> Subspace:
    """The best subspace in the first layer of the stream at which a swap works, if that is before the chosen one's.

    Later tokens see a swap only through the layers above it, so a late swap would miss a value that is carried below.
    """
    spot = chosen.spot
    is_earlier = (tried["site"] == "resid_post") & (tried["layer"] < spot.layer)
    working = tried[is_earlier & _is_sound(tried)]
    if spot.site != "resid_post" or working.empty:
        return chosen
    best = working.sort_values(["layer", "accuracy"], ascending=[True, False]).iloc[0]
    return learn(training, Spot(spot.site, best["place"], int(best["layer"])), int(best["rank"]), steps)


def learn(training: Sample, spot: Spot, rank: int, steps: int) -> Subspace:
    """One subspace, with no search."""
    (subspace,) = _descend(training, _first_guesses(training, [spot], rank), [[rank]], steps)
    return subspace


@torch.no_grad()
def gives_expected(sample: Sample, edits: Sequence[Change]) -> Bool[Tensor, "edit pair"]:
    """Whether each expected token is the likeliest of the whole vocabulary, after those before it."""
    right = torch.zeros(len(edits), len(sample.pairs), dtype=torch.bool)
    for batch in _batches(sample.pairs):
        for group, rows, logits, due in sample.passes(edits, batch):
            _require_finite(logits.amax(dim=3))
            is_right = (logits.argmax(dim=3) == due) | (due == ABSENT)
            right[torch.tensor(group)[:, None], rows] = is_right.all(dim=2).cpu()
    return right


def _tried(subspaces: Sequence[Subspace], training: Sample, selection: Sample) -> pd.DataFrame:
    """A row for each subspace. The natural change matters only where the swap works, and is NaN elsewhere."""
    tried = pd.DataFrame([{**spot._asdict(), "rank": len(basis)} for spot, basis in subspaces])
    tried["accuracy"] = gives_expected(selection, list(map(selection.swap, subspaces))).double().mean(dim=1).numpy()
    tried["natural_change"] = math.nan
    if working := list(tried.index[tried["accuracy"] > WORKS]):
        changes = [selection.natural_change(subspaces[row], training) for row in working]
        tried.loc[working, "natural_change"] = gives_expected(selection, changes).double().mean(dim=1).numpy()
    return tried


def _is_sound(tried: pd.DataFrame) -> pd.Series:
    """Whether each swap works, and not only by waking a dormant pathway."""
    return tried["natural_change"] > NATURAL_SHARE * tried["accuracy"]


def _chosen(tried: pd.DataFrame) -> int:
    sound = tried[_is_sound(tried)]
    candidates = sound if len(sound) else tried
    as_good = candidates[(candidates["accuracy"].max() - candidates["accuracy"]).round(9) <= AS_WELL]
    return int(as_good.sort_values(["rank", "layer", "accuracy"], ascending=[True, True, False]).index[0])


def _finalists(tried: pd.DataFrame) -> list[int]:
    """The best row, and if it works, those that might yet be chosen for their lower rank or their earlier layer."""
    best, chosen = int(tried["accuracy"].idxmax()), tried.loc[_chosen(tried)]
    if tried["accuracy"][best] <= WORKS:
        return [best]
    at_its_spot = tried.groupby(list(Spot._fields))["accuracy"].transform("max")
    is_promising = at_its_spot >= PROMISING_SHARE * chosen["accuracy"]
    is_earlier = (tried["rank"] == chosen["rank"]) & (tried["layer"] <= chosen["layer"])
    return sorted({best, *tried.index[is_promising & (is_earlier | (tried["rank"] < chosen["rank"]))]})


@torch.enable_grad()
def _first_guesses(sample: Sample, spots: Sequence[Spot], rank: int) -> list[Subspace]:
    """For each spot, from the loss's gradient in some bases' states, halfway to their sources'."""
    shifts = [(sample.differences(spot) / 2).requires_grad_() for spot in spots]
    edits = [Add(spot.site, sample.where(spot), spot.layer, shift) for spot, shift in zip(spots, shifts, strict=True)]
    batches = _batches(sample.pairs)[:BATCHES_TO_GUESS]
    for batch in batches:
        _add_gradients(sample, edits, batch, shifts)
    rows = [row for batch in batches for row in batch]
    gradients = [torch.zeros_like(shift) if shift.grad is None else shift.grad for shift in shifts]
    return [
        Subspace(spot, _best_directions(gradient[rows], sample.differences(spot)[rows], rank))
        for spot, gradient in zip(spots, gradients, strict=True)
    ]


def _best_directions(gradients: States, differences: States, rank: int) -> Basis:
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
    return (span @ best_first).T


@torch.enable_grad()
def _descend(sample: Sample, starts: Sequence[Subspace], ranks: Sequence[Sequence[int]], steps: int) -> list[Subspace]:
    """Lower the cross-entropy of the expected tokens under each swap, at each of its ranks."""
    device = sample.runs.backend.device
    bases = [(math.sqrt(basis.shape[1]) * basis.to(device)).requires_grad_() for _, basis in starts]
    learners = [
        _Learner(spot.site, spot.layer, sample.where(spot), sample.sources[spot], basis, torch.tensor(own))
        for (spot, _), basis, own in zip(starts, bases, ranks, strict=True)
    ]
    adam = _Adam(bases)
    for step, batch in enumerate(islice(cycle(_batches(sample.pairs)), steps)):
        turns = [replace(learner, ranks=learner.ranks.roll(step)) for learner in learners]
        _add_gradients(sample, turns, batch, bases)
        adam.step(RATE * min(1, 2 * (1 - step / steps)))
    return [Subspace(spot, _orthonormal(basis.detach().cpu())) for (spot, _), basis in zip(starts, bases, strict=True)]


class _Adam:
    """Making one of torch's optimisers loads its compiler, which takes longer than a toy model's search."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._moments = [(tensor, torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in tensors]
        self._steps = 0

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._steps += 1
        for tensor, mean, square in self._moments:
            if tensor.grad is not None:
                mean.lerp_(tensor.grad, 0.1)
                square.lerp_(tensor.grad**2, 0.01)
                size = (square / (1 - 0.99**self._steps)).sqrt() + 1e-8
                tensor -= rate * mean / (1 - 0.9**self._steps) / size
                tensor.grad = None


def _add_gradients(sample: Sample, edits: Sequence[Change], batch: list[int], tensors: Sequence[Tensor]) -> None:
    """Those of the expected tokens' cross-entropy, summed over the edits, each of which has one of the tensors."""
    for group, _, logits, due in sample.passes(edits, batch):
        labels = due.flatten().repeat(len(group))
        loss = F.cross_entropy(logits.flatten(0, 2), labels, ignore_index=ABSENT, reduction="sum")
        _require_finite(loss)
        loss.backward(inputs=[tensors[index] for index in group])


def _batches(pairs: Sequence[Interchange]) -> list[list[int]]:
    """In a fixed random order."""

    def tail(row: int) -> int:
        first_edited = min(min(positions) for positions in pairs[row].in_base.values())
        return (len(pairs[row].base.tokens) - first_edited) // SIMILAR_TAILS

    order = sorted(Random(0).sample(range(len(pairs)), len(pairs)), key=tail)
    batches = [rows.tolist() for rows in torch.tensor(order).tensor_split(math.ceil(len(pairs) / BATCH))]
    return Random(0).sample(batches, len(batches))


def _orthonormal(rows: Basis) -> Basis:
    """Any number of first rows keep their span."""
    return torch.linalg.qr(rows.T).Q.T.contiguous()


def _require_finite(numbers: Tensor) -> None:
    if not numbers.isfinite().all():
        raise Unpatchable("The model's states or logits are not finite, so no variable can be found in it.")
