"""What Appendix D's tests of counting with no trace share: `restoration`, `steering`, `removal` and `serial`.

They measure the expected count E against the true count N, and corrupt a prompt by putting ordinary text in the place
of its needles.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from toylab.methods import matched_runs
from toylab.methods.probes import States
from toylab.papers.counting.counts import as_haystack
from toylab.papers.counting.methods.states import FINAL_COUNT, read_samples
from toylab.papers.counting.methods.subspaces import LabelSubspace
from toylab.study import Context, NotMeasurable, Study, identify, outcomes, stack, sweep
from toylab.subject import Condition, Positions, Read, Replace
from toylab.tasks import Example, Span, background

ORDINARY = "ordinary"
"""The span of a corrupted example that is the control for its needles: as many runs of background, as long."""
TRIAL = ["block", "input"]
LEAST_ERROR = 0.05
"""The paper takes a smaller change of |E - N| / N for none."""
SCREENED_INPUTS = 10
"""Where work is saved, layers are chosen on so many inputs."""
STATE_BYTES = 2**30
"""How much of the clean run's states may be held at once."""


class PathwayStudy(Study):
    """A study that needs several counts, and a model that answers with no trace."""

    spans = (Span.PASSAGE, Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True

    def check(self, context: Context) -> None:
        super().check(context)
        if context.has(Span.ITEM):
            raise NotMeasurable("It is a test of counting with no trace. Use mode=nonthinking.")
        if len(possible_counts(context)) < 2:
            raise NotMeasurable("It needs at least two counts.")


def possible_counts(context: Context) -> list[int]:
    return sorted({example.labels["count"] for example in context.task.examples("selection")})


def with_count(examples: Sequence[Example], count: int) -> list[Example]:
    return [example for example in examples if example.labels["count"] == count]


def expected_counts(
    context: Context, prefixes: Sequence[Example], conditions: Sequence[Condition]
) -> list[pd.DataFrame]:
    """An outcome for `sweep`: the `expected` count E, and its `error`, |E - N| / N.

    E is the mean of the task's counts, weighted by the probability of each whole answer.
    """
    scores = context.subject.score_each(prefixes, _possible_answers(context, prefixes), conditions)
    labels = identify(prefixes)
    return [
        labels.assign(expected=own, error=abs(own - labels["count"]) / labels["count"])
        for own in _expected(context, scores)
    ]


def answers_and_expected(
    context: Context, prefixes: Sequence[Example], conditions: Sequence[Condition]
) -> list[pd.DataFrame]:
    """An outcome for `sweep`: the model's `answers`, and from the same passes the `expected` count."""
    task = context.task
    decoding = replace(task.decoding, max_tokens=task.answer_budget(prefixes))
    options = _possible_answers(context, prefixes)
    generated, scores = context.subject.generate_and_score(prefixes, decoding, options, conditions)
    answers = outcomes.judge_answers(task, prefixes, generated)
    return [rows.assign(expected=own) for rows, own in zip(answers, _expected(context, scores), strict=True)]


def _possible_answers(context: Context, prefixes: Sequence[Example]) -> list[list[tuple[int, ...]]]:
    return [[as_haystack(context.task).answer_tokens(count) for count in possible_counts(context)]] * len(prefixes)


def _expected(context: Context, scores: Float[Tensor, "condition example count"]) -> np.ndarray:
    return (scores.softmax(dim=2) * torch.tensor(possible_counts(context))).sum(dim=2).double().numpy()


def corrupted(example: Example) -> Example:
    """The example with ordinary text in the place of each needle, and with the span `ORDINARY`."""
    sizes = [len(needle) for needle in example.spans[Span.NEEDLE]]
    spare = background(example)
    if len(spare) < sum(sizes):
        raise NotMeasurable("A passage has less background than needles, so there is no matched control.")
    donors = matched_runs(spare, sizes, seed=[0, example.labels["input"]])
    controls = matched_runs(spare, sizes, seed=[1, example.labels["input"]])

    tokens = list(example.tokens)
    for position, donor in zip(example.positions(Span.NEEDLE), donors, strict=True):
        tokens[position] = example.tokens[donor]
    spans = {**example.spans, ORDINARY: [range(position, position + 1) for position in controls]}
    return replace(example, tokens=tuple(tokens), spans=spans)


def in_parts(context: Context, examples: Sequence[Example], layers: int) -> Iterator[Sequence[Example]]:
    """So few examples at a time that the states of their needles and controls, in so many layers, fit in memory."""
    tokens = 2 * max(len(example.positions(Span.NEEDLE)) for example in examples)
    bytes_of_example = torch.float32.itemsize * tokens * layers * context.subject.backend.width
    size = max(1, STATE_BYTES // bytes_of_example)
    return (examples[first : first + size] for first in range(0, len(examples), size))


def patches(
    context: Context, sources: Sequence[Example], places: Mapping[tuple[str, int], Positions]
) -> dict[tuple[str, int], Replace]:
    """For each name and layer, the edit that puts in the sources' states at its place. One pass reads them all."""
    reads = {str(key): Read("resid_post", where, key[1]) for key, where in places.items()}
    states = context.subject.run(sources, reads)
    return {key: Replace("resid_post", where, key[1], states[str(key)]) for key, where in places.items()}


def fullest_inputs(context: Context) -> list[Example]:
    """Those of the selection split with the most needles, up to the answer query."""
    return outcomes.through_answer_query(with_count(context.examples("selection"), possible_counts(context)[-1]))


def error_removed(context: Context, prefixes: Sequence[Example], layers: Sequence[int]) -> pd.Series:
    """By layer, the summed error that goes when the needles' states are put back into the corrupted prompts."""
    parts = []
    for clean in in_parts(context, prefixes, len(layers)):
        where = [example.positions(Span.NEEDLE) for example in clean]
        restoring = patches(context, clean, {(Span.NEEDLE, layer): where for layer in layers})
        rows = sweep(
            context,
            [corrupted(example) for example in clean],
            [({"layer": layer}, [edit]) for (_, layer), edit in restoring.items()],
            outcome=expected_counts,
            against_clean=lambda rows, unpatched: {"removed": unpatched["error"] - rows["error"]},
        )
        parts.append(rows)
    return stack(parts).groupby("layer")["removed"].sum()


def answer_subspaces(context: Context, layers: Sequence[int]) -> dict[int, LabelSubspace]:
    """In each layer, the count's subspace at the answer query, fitted on the selection split."""
    states = answer_states(context)
    return {
        layer: LabelSubspace.fit(torch.tensor(states[layer].features), torch.tensor(states[layer].labels))
        for layer in layers
    }


def answer_states(context: Context) -> dict[int, States]:
    """The selection split's, in every layer. `geometry` asks for just the same, so a journal has them already."""
    return read_samples(context.subject, context.examples("selection"), Span.NEEDLE)[FINAL_COUNT].layers
