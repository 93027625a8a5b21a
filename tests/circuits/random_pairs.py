"""Random models and ragged random pairs, for tests that hold whatever the weights are."""

from random import Random

import torch

from toylab.circuits.graph import Edge
from toylab.circuits.pairs import Pairs, partition
from toylab.circuits.rebuilding import parts_of
from toylab.circuits.recording import Recording
from toylab.model.decoder import Decoder, ModelSettings
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.example import Example

VOCABULARY = 20


def random_subject(memory_mb=None, **changes):
    """Every parameter is random, so that a forgotten bias or gain shows."""
    config = ModelSettings(**{"layers": 2, "heads": 2, "width": 16, "mlp_ratio": 2, "qk_norm": True} | changes)
    model, generator = Decoder(config, VOCABULARY, [3]).requires_grad_(False), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return Subject(ToyBackend(model), memory_mb)


def random_pairs(count=3, ragged=True):
    """As `find_circuit` takes them. Tokens change in the span `a` and in the rest. The first pair has no `b`."""
    rng, clean, corrupted = Random(0), [], []
    for index in range(count):
        tokens = [rng.randrange(VOCABULARY) for _ in range(8 + ragged * (index % 3))]
        other, start = list(tokens), 1 + index % 2
        for position in (start, 5):
            other[position] = (tokens[position] + 1 + rng.randrange(5)) % VOCABULARY
        spans = {"a": [range(start, 3), range(6, 7)], "b": [range(3, 5)] if index else []}
        clean.append(Example(tuple(tokens), len(tokens), spans, {}, index))
        corrupted.append(Example(tuple(other), len(tokens), {}, {}, index))
    return (
        clean,
        corrupted,
        [[1, 2][: 1 + index % 2] for index in range(count)],
        [3 + index % 9 for index in range(count)],
    )


def recorded(subject, count=3):
    """The pairs, each position's span in each of them, and their recording."""
    pairs = Pairs.checked(subject, *random_pairs(count))
    places = partition(pairs.clean, ["a", "b"])
    owners = [
        [next(span for span, rows in places.items() if position in rows[row]) for position in range(len(e.tokens))]
        for row, e in enumerate(pairs.clean)
    ]
    return pairs, owners, Recording.of(subject, parts_of(subject), pairs, places)


def metric_of(logits, pairs, row):
    return (logits[pairs.metric.tokens[row]] * pairs.metric.weights[row]).sum()


def edges_of(wiring):
    return [
        Edge(sender, receiver, name)
        for receiver, inputs in sorted(wiring.items())
        for (name, _), senders in inputs.items()
        for sender in senders
    ]
