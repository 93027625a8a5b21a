"""What the tests of the pathway share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd
import torch

from toylab.methods.controls import matched_runs
from toylab.methods.patching import read_layers
from toylab.methods.subspaces import LabelSubspace
from toylab.papers.counting.counts import as_haystack
from toylab.study import Context, NotMeasurable, Study, identify, outcomes
from toylab.subject import Condition
from toylab.tasks.example import Example
from toylab.tasks.spans import Span, background

STATE_BYTES = 2**30
"""How much of the clean run's states may be held at once."""


class PathwayStudy(Study):
    spans = (Span.PASSAGE, Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True

    def check(self, context: Context) -> None:
        super().check(context)
        if context.has(Span.ITEM):
            raise NotMeasurable("It is a test of counting with no trace. Use mode=nonthinking.")
        if len(counts(context)) < 2:
            raise NotMeasurable("It needs at least two counts.")

    def asked(self, context: Context) -> list[Example]:
        """The evaluation inputs, up to their answer query."""
        return outcomes.through_answer_query(context.examples("evaluation"))


def counts(context: Context) -> list[int]:
    return sorted({example.labels["count"] for example in context.task.examples("selection")})


def expected_counts(context: Context, asked: Sequence[Example], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """For each condition, E: the mean of the task's counts, weighted by the probability of each whole answer."""
    candidates, who = counts(context), identify(asked)
    answers = [as_haystack(context.task).answer_tokens(count) for count in candidates]
    weights = context.subject.score_each(asked, [answers] * len(asked), conditions).softmax(dim=2)
    expected = (weights * torch.tensor(candidates)).sum(dim=2).double().numpy()
    return [who.assign(expected=row, error=abs(row - who["count"]) / who["count"]) for row in expected]


def corrupted(example: Example) -> Example:
    """Ordinary text in place of each needle. The span `ordinary` is as many runs of background, as long."""
    sizes, spare = [len(span) for span in example.spans[Span.NEEDLE]], background(example)
    if len(spare) < sum(sizes):
        raise NotMeasurable("A passage has less background than needles, so there is no matched control.")
    donors, ordinary = (matched_runs(spare, sizes, [use, example.labels["input"]]) for use in range(2))
    tokens = list(example.tokens)
    for position, donor in zip(example.positions(Span.NEEDLE), donors, strict=True):
        tokens[position] = example.tokens[donor]
    spans = {**example.spans, "ordinary": [range(position, position + 1) for position in ordinary]}
    return replace(example, tokens=tuple(tokens), spans=spans)


def in_parts(context: Context, examples: Sequence[Example], layers: int) -> Iterator[Sequence[Example]]:
    """So few examples at a time that their needles' states, and as many again, fit in memory."""
    tokens = 2 * max(len(example.positions(Span.NEEDLE)) for example in examples)
    size = max(1, STATE_BYTES // (4 * tokens * layers * context.subject.backend.width))
    return (examples[first : first + size] for first in range(0, len(examples), size))


def answer_subspaces(context: Context, layers: Sequence[int]) -> dict[int, LabelSubspace]:
    examples = context.examples("selection")
    labels = torch.tensor([example.labels["count"] for example in examples])
    states = read_layers(context.subject, examples, "resid_post", Span.ANSWER_QUERY, layers)
    return {layer: LabelSubspace.fit(values[:, 0], labels) for layer, values in states.items()}
