"""Reads the residual stream where the paper probes it, and labels each state.

There are two targets. The running index, 1, 2, 3 and so on, is read at the end of each item of the trace, or of each
needle if there is no trace. The final count is read at the answer query.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from toylab.methods import probes, read_layers
from toylab.methods.probes import Probe, States
from toylab.study import Context, identify
from toylab.subject import Subject
from toylab.tasks import Example, Span, Split

RUNNING_INDEX = "running index"
FINAL_COUNT = "final count"
TARGETS = (RUNNING_INDEX, FINAL_COUNT)
LENGTHS_FOR_A_NEEDLE = 4
"""An item takes two tokens, so mixed lengths move the answer query twice as far as the count does."""
MORE_BLOCKS = 3


@dataclass(frozen=True)
class Sample:
    """The states of one target on one split: a row of `tokens` for each, and their features in each layer."""

    tokens: pd.DataFrame
    layers: dict[int, States]

    @property
    def features(self) -> dict[int, np.ndarray]:
        return {layer: states.features for layer, states in self.layers.items()}


def counted_span(context: Context) -> Span:
    """The span at whose ends the running index is read."""
    return Span.ITEM if context.has(Span.ITEM) else Span.NEEDLE


def mixes_lengths(context: Context) -> bool:
    return context.task.resizable and context.settings.mixed_lengths


def probed_examples(context: Context, split: Split) -> list[Example]:
    """Each passage loses a random amount of background, whatever its count, so that position says little of a label.

    It keeps at least half its length. An input has the same length in every mode and at every checkpoint.
    """
    examples = context.examples(split)
    if not mixes_lengths(context):
        return examples
    most_needles = max(example.labels["count"] for example in examples)

    def shortened(example: Example) -> Example:
        length = len(example.positions(Span.PASSAGE))
        most_lost = min(LENGTHS_FOR_A_NEEDLE * most_needles, length // 2, length - most_needles)
        lost = int(np.random.default_rng(example.labels["input"]).integers(most_lost + 1))
        return context.task.with_length(example, length - lost) if lost else example

    return [shortened(example) for example in examples]


def with_more_blocks(context: Context) -> Context:
    """For a quantity that takes one pass over each input, and whose interval would be too wide to decide a claim.

    Only a toy model's passes are so cheap.
    """
    if not context.task.trainable:
        return context
    blocks = min(MORE_BLOCKS * context.settings.blocks, len(context.task.examples("evaluation")))
    return replace(context, settings=replace(context.settings, blocks=blocks))


def labelled_tokens(examples: Sequence[Example], counted: str) -> dict[str, pd.DataFrame]:
    """For each target, a row for each of its tokens, with the `position` and the `label`.

    The rows' index numbers the tokens of both targets, through all examples.
    """
    positions = _positions(examples, counted)
    sizes = [len(own) for own in positions]
    tokens = identify(examples).loc[np.repeat(range(len(examples)), sizes)].reset_index(drop=True)
    tokens["position"] = np.concatenate(positions)

    index = np.concatenate([np.arange(1, size + 1) for size in sizes])
    is_answer_query = index == np.repeat(sizes, sizes)
    tokens["label"] = np.where(is_answer_query, tokens["count"], index)
    # A trace that repeats itself runs to indices that no correct one has.
    is_counted = ~is_answer_query & (index <= tokens["count"].max())
    return {RUNNING_INDEX: tokens[is_counted], FINAL_COUNT: tokens[is_answer_query]}


def read_samples(
    subject: Subject, examples: Sequence[Example], counted: str, layers: Sequence[int] | None = None
) -> dict[str, Sample]:
    """For each target, the states at its tokens."""
    positions = _positions(examples, counted)
    sizes = np.array([len(own) for own in positions])
    is_token = np.arange(sizes.max()) < sizes[:, None]
    padded = read_layers(subject, examples, "resid_post", positions, layers)
    samples = {target: Sample(tokens, {}) for target, tokens in labelled_tokens(examples, counted).items()}
    for layer in list(padded):
        features = padded.pop(layer).numpy()[is_token]  # Let go layer by layer, so that none is held twice.
        for sample in samples.values():
            labels, blocks = sample.tokens["label"].to_numpy(), sample.tokens["block"].to_numpy()
            sample.layers[layer] = States(features[sample.tokens.index], labels, blocks)
    return samples


def sample_size(context: Context, split: Split) -> int:
    """How many tokens of a split `read_samples` reads."""
    return sum(map(len, _positions(context.examples(split), counted_span(context))))


def position_only(probe: Probe, fit: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """The labels of the held-out tokens, guessed from their positions alone."""
    return probes.position_baseline(probe, fit["position"], fit["label"], held_out["position"])


def _positions(examples: Sequence[Example], counted: str) -> list[list[int]]:
    return [example.ends(counted) + example.ends(Span.ANSWER_QUERY) for example in examples]
