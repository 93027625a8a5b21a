"""Scores of where attention heads look, defined on named spans."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from scipy.special import entr

from toylab.subject import Condition, Head, Read, Subject, Unreachable
from toylab.subject.checks import edit_list
from toylab.subject.interventions import by_layer
from toylab.tasks.example import Example

Masses = Float[np.ndarray, "query head span"]
MassesBySpans = dict[tuple[str, str], list[Masses | None]]
"""For each pair of a query span and a target span, the masses of each example that has both."""
TIE = 1e-5
"""Masses this close, as a share of the larger, may differ by rounding alone."""


class HeadScore(Protocol):
    """A function of the attention that the last token of each `query` span pays to each `target` span.

    It scores each head alone.
    """

    @property
    def query(self) -> str: ...

    @property
    def target(self) -> str: ...

    def __call__(self, masses: Masses) -> Float[np.ndarray, " head"]: ...


@dataclass(frozen=True)
class Broad:
    """The mass on all targets, times the share of them that it effectively covers: M exp(H) / N."""

    query: str
    target: str

    def __call__(self, masses: Masses) -> Float[np.ndarray, " head"]:
        total = masses.sum(axis=2, keepdims=True)
        shares = np.divide(masses, total, out=np.zeros_like(masses), where=total > 0)
        return (total[:, :, 0] * np.exp(entr(shares).sum(axis=2)) / masses.shape[2]).mean(axis=0)


@dataclass(frozen=True)
class Paired:
    """The mean attention from the k-th query to the k-th target."""

    query: str
    target: str

    def __call__(self, masses: Masses) -> Float[np.ndarray, " head"]:
        return masses.diagonal(axis1=0, axis2=2).mean(axis=1)


@dataclass(frozen=True)
class Total:
    """The mass on all targets together, averaged over the queries."""

    query: str
    target: str

    def __call__(self, masses: Masses) -> Float[np.ndarray, " head"]:
        return masses.sum(axis=2).mean(axis=0)


@dataclass(frozen=True)
class Scores:
    """`chance` is the score of a head that attends evenly to all tokens so far. NaN and None mark missing spans."""

    values: Float[np.ndarray, "example head"]
    chance: Float[np.ndarray, " example"]
    masses: Sequence[Masses | None]


def favours(masses: Masses, right: Sequence[int]) -> Float[np.ndarray, " head"]:
    """The share of queries whose `right` target gets the most attention. Targets that tie share the credit."""
    favourite = masses >= masses.max(axis=2, keepdims=True) * (1 - TIE)
    credit = favourite / np.maximum(favourite.sum(axis=2, keepdims=True), 1)
    return credit[np.arange(len(right)), :, right].mean(axis=0)


def attention_rows(
    subject: Subject, examples: Sequence[Example], queries: Sequence[Sequence[int]], heads: Sequence[Head]
) -> Float[np.ndarray, "example query head position"]:
    reads = {str(layer): Read("attention", queries, layer) for layer in by_layer(heads)}
    layers = subject.run(examples, reads)
    return torch.stack([layers[str(layer)][:, :, head - 1] for layer, head in heads], dim=2).numpy()


def score_heads(
    subject: Subject, examples: Sequence[Example], scores: Mapping[str, HeadScore], edits: Condition = ()
) -> dict[str, Scores]:
    """Each score of each head on each example, from one pass that keeps only the mass on each target."""
    return score_heads_each(subject, examples, scores, [edit_list(edits)])[0]


def score_heads_each(
    subject: Subject, examples: Sequence[Example], scores: Mapping[str, HeadScore], conditions: Sequence[Condition]
) -> list[dict[str, Scores]]:
    """`score_heads` under many conditions. What they share is computed once."""
    pairs = dict.fromkeys((score.query, score.target) for score in scores.values())
    return [_scores(subject, examples, scores, found) for found in _masses(subject, examples, list(pairs), conditions)]


def _scores(
    subject: Subject, examples: Sequence[Example], scores: Mapping[str, HeadScore], found: MassesBySpans
) -> dict[str, Scores]:
    results = {}
    for name, score in scores.items():
        masses = found[score.query, score.target]
        values = np.full((len(examples), len(subject.heads) + 1), np.nan)
        for indices, alike in _by_shape(masses):
            even = _even_masses([examples[index] for index in indices], score)
            # A score takes each head alone, so these examples' heads can stand side by side in one call.
            side_by_side = rearrange(
                np.concatenate([alike, even], axis=2), "example query head span -> query (example head) span"
            )
            values[indices] = score(side_by_side).reshape(len(indices), -1)
        results[name] = Scores(values[:, :-1], values[:, -1], masses)
    return results


def _by_shape(masses: Sequence[Masses | None]) -> list[tuple[list[int], Float[np.ndarray, "example query head span"]]]:
    """The examples that have equally many queries and targets, with their masses."""
    alike: dict[tuple[int, ...], dict[int, Masses]] = defaultdict(dict)
    for index, own in enumerate(masses):
        if own is not None:
            alike[own.shape][index] = own
    return [(list(group), np.array(list(group.values()))) for group in alike.values()]


def _masses(
    subject: Subject, examples: Sequence[Example], pairs: Sequence[tuple[str, str]], conditions: Sequence[Condition]
) -> list[MassesBySpans]:
    layers = subject.attention_layers
    if not layers:
        raise Unreachable("This model has no attention heads to score.")
    queries = {query: [example.ends(query) for example in examples] for query, _ in pairs}
    present = [(q, t) for q, t in pairs if any(e.spans.get(q) and e.spans.get(t) for e in examples)]
    reads = {
        f"{query} {target} {layer}": Read("attention", queries[query], layer, onto=target)
        for query, target in present
        for layer in layers
    }
    readings = subject.run_each(examples, reads, conditions) if reads else {}
    found: list[MassesBySpans] = [{pair: [None] * len(examples) for pair in pairs} for _ in conditions]
    for query, target in present:
        padded = torch.cat([readings[f"{query} {target} {layer}"] for layer in layers], dim=3).detach().numpy()
        for index, (example, ends) in enumerate(zip(examples, queries[query], strict=True)):
            if ends and (targets := example.spans.get(target)):
                for of_condition, masses in zip(found, padded[:, index], strict=True):
                    of_condition[query, target][index] = masses[: len(ends), :, : len(targets)]
    return found


def _even_masses(examples: Sequence[Example], score: HeadScore) -> Float[np.ndarray, "example query 1 span"]:
    seen = np.array([example.ends(score.query) for example in examples])[:, :, None, None] + 1
    bounds = np.array([[(span.start, span.stop) for span in example.spans[score.target]] for example in examples])
    starts, stops = rearrange(bounds, "example span end -> end example 1 1 span")
    return (np.minimum(stops, seen) - np.minimum(starts, seen)) / seen
