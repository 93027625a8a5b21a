"""Scores of where attention heads look, defined on named spans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import entr

from toylab.subject import Condition, Head, Read, Subject
from toylab.subject.interventions import by_layer
from toylab.tasks.example import Example

Masses = Float[np.ndarray, "query head span"]


class HeadScore(Protocol):
    """A function of the attention that the last token of each `query` span pays to each `target` span."""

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
class Scores:
    """`chance` is the score of a head that attends evenly to all tokens so far. NaN marks missing spans."""

    values: Float[np.ndarray, "example head"]
    chance: Float[np.ndarray, " example"]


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
    queries = {name: [example.ends(score.query) for example in examples] for name, score in scores.items()}
    reads = {
        f"{name} {layer}": Read("attention", queries[name], layer, onto=score.target)
        for name, score in scores.items()
        for layer in subject.layers
    }
    readings, results = subject.run(examples, reads, edits), {}
    for name, score in scores.items():
        masses = torch.cat([readings[f"{name} {layer}"] for layer in subject.layers], dim=2).numpy()
        values, chance = np.full((len(examples), len(subject.heads)), np.nan), np.full(len(examples), np.nan)
        for index, (example, ends) in enumerate(zip(examples, queries[name], strict=True)):
            if ends and (targets := example.spans.get(score.target)):
                values[index] = score(masses[index, : len(ends), :, : len(targets)].astype(float))
                (chance[index],) = score(_even_masses(ends, targets))
        results[name] = Scores(values, chance)
    return results


def _even_masses(queries: Sequence[int], targets: Sequence[range]) -> Masses:
    seen = np.array(queries)[:, None, None] + 1
    starts, stops = np.array([(span.start, span.stop) for span in targets]).T
    return (np.minimum(stops, seen) - np.minimum(starts, seen)) / seen
