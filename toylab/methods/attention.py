"""Scores of where attention heads look, defined on named spans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import entr

from toylab.subject import Condition, Read, Subject
from toylab.tasks.example import Example

ROW_BUDGET = 2**24
"""How many attention weights may be held at once."""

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
    """`chance` is the score of a head that attends evenly to all it can see. NaN marks missing spans."""

    values: Float[np.ndarray, "example head"]
    chance: Float[np.ndarray, " example"]


def attention_rows(
    subject: Subject, examples: Sequence[Example], queries: Sequence[Sequence[int]], edits: Condition = ()
) -> Float[np.ndarray, "example query head position"]:
    """The attention of every head, in the order of `subject.heads`."""
    reads = {str(layer): Read("attention", queries, layer) for layer in subject.layers}
    return torch.cat(list(subject.run(examples, reads, edits).values()), dim=2).numpy()


def score_heads(
    subject: Subject, examples: Sequence[Example], scores: Mapping[str, HeadScore], edits: Condition = ()
) -> dict[str, Scores]:
    """Each score of each head on each example. Any `edits` must name spans, as examples run in parts."""
    queries = [sorted({end for score in scores.values() for end in example.ends(score.query)}) for example in examples]
    weights = max(len(ends) * len(example.tokens) for ends, example in zip(queries, examples, strict=True))
    part = max(1, ROW_BUDGET // (len(subject.heads) * max(weights, 1)))
    # The last column is the even head.
    results = {name: np.full((len(examples), len(subject.heads) + 1), np.nan) for name in scores}
    for first in range(0, len(examples), part):
        chosen = slice(first, first + part)
        for index, rows in enumerate(attention_rows(subject, examples[chosen], queries[chosen], edits), first):
            example, ends = examples[index], np.array(queries[index], dtype=int)
            even = (np.arange(rows.shape[2]) <= ends[:, None]) / (ends[:, None] + 1)
            rows = np.concatenate([rows[: len(ends)], even[:, None]], axis=1)
            for name, score in scores.items():
                asked, targets = (
                    rows[np.searchsorted(ends, example.ends(score.query))],
                    example.spans.get(score.target),
                )
                if len(asked) and targets:
                    masses = np.stack([asked[:, :, span.start : span.stop].sum(axis=2) for span in targets], axis=2)
                    results[name][index] = score(masses)
    return {name: Scores(values[:, :-1], values[:, -1]) for name, values in results.items()}
