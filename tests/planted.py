"""Decoders whose weights are written by hand, so that what each study should find is known.

The targets are always a, b and c. Each feature has its own coordinate of the residual stream, and two large
constant coordinates make LayerNorm almost linear.
"""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
import yaml
from support import ROOT, STUDIES, TRACKING, lost_since_release

from toylab.model.decoder import Decoder, ModelSettings
from toylab.papers.counting.task.layout import CountingVocabulary
from toylab.papers.counting.task.settings import CountingSettings
from toylab.papers.counting.task.task import CountingTask
from toylab.study.results import Results, RunLabel, as_estimate
from toylab.study.study import Context, StudySettings
from toylab.study.tables import matching
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend

RELEASED = yaml.safe_load((ROOT / "tests" / "api" / "released_planted.yaml").read_text(encoding="utf-8"))
TASK = CountingSettings(window=14, max_count=5)
VOCABULARY = CountingVocabulary.build("abcxyz", TASK)
SHAPE = ModelSettings(layers=3, heads=4, width=96, mlp_ratio=1, rope_base=1e30)
ANCHOR, SINK = 300.0, 1000.0
STILL = 8  # From here on, a head's coordinates turn too slowly to matter.


def planted_task(mode, task=TASK):
    rng, rows = np.random.default_rng(0), []
    for block in range(30):
        for count in TASK.counts:
            window = [*rng.choice(list("abc"), count), *rng.choice(list("xyz"), TASK.window - count)]
            rows.append({"block": block, "query": "abc", "window": "".join(rng.permutation(window)), "gaps": [0] * 6})
    if task.trace == "jittered":
        rows = [row | {"gaps": rng.integers(4, size=6).tolist()} for row in rows]
    tokens = CountingVocabulary.build("abcxyz", task).tokens
    return CountingTask({"vocabulary": tokens, "selection": rows[:50], "evaluation": rows[50:]}, task, mode)


def untrained_subject(vocabulary=VOCABULARY, seed=0):
    return Subject(ToyBackend(Decoder(SHAPE, len(vocabulary), vocabulary.untied, seed)))


class Circuit:
    def __init__(self, shape=SHAPE, vocabulary=VOCABULARY):
        self.shape = shape
        self.model = Decoder(self.shape, len(vocabulary), vocabulary.untied).requires_grad_(False)
        self.features, self.neurons = {"zero": 0, "one": 1, "+": 2, "-": 3}, [0] * self.shape.layers
        gain = ANCHOR * math.sqrt(2 / self.shape.width)
        for name, parameter in self.model.named_parameters():
            parameter.fill_(gain if name.endswith("norm.weight") and "final" not in name else 0)
        for index, token in enumerate(vocabulary.tokens):
            self.model.embedding.weight[index] = self.write({"one": 1, "+": ANCHOR, "-": -ANCHOR, token: 1})
            said = self.write({f"say {token}": 1})
            self.model.final_norm.weight += gain * said
            if index in vocabulary.untied:
                self.model.untied_output[vocabulary.untied.index(index)] = said
            else:
                self.model.embedding.weight[index] += said

    def write(self, amounts):
        vector = torch.zeros(self.shape.width)
        for name, amount in amounts.items():
            vector[self.features.setdefault(name, len(self.features))] += amount
        return vector

    def read(self, amounts):
        """Measured against a coordinate that stays zero, which undoes LayerNorm's centring."""
        return self.write(amounts) - self.write({"zero": sum(amounts.values())})

    def head(self, layer, head, matches, moves):
        """`matches` are (query, key) pairs that add up to the logit, and `moves` are (from, to) pairs."""
        block, first = self.model.blocks[layer - 1], (head - 1) * self.shape.head_dim
        for row, (query, key) in enumerate(matches, first + STILL):
            block.attn.query.weight[row], block.attn.key.weight[row] = (
                self.read(query) * self.shape.head_dim**0.5,
                self.read(key),
            )
        for row, (source, target) in enumerate(moves, first):
            block.attn.value.weight[row], block.attn.out.weight[:, row] = self.read(source), self.write(target)

    def counter(self, layer, head, tokens, feature, offset=0):
        """Counts tokens: next to a heavy sink on <BOS>, their share of attention is almost linear in their number."""
        logits = {"<BOS>": 40 + math.log(SINK), **dict.fromkeys(tokens, 40)}
        moves = [(dict.fromkeys(tokens, 1), {feature: SINK}), ({"one": 1}, {feature: offset})]
        self.head(layer, head, [({"one": 1}, logits)], moves)

    def previous_token(self, layer, head, moves, back=1):
        """The first rotary pair turns one radian a token, so a query turned back by one matches the token before."""
        self.head(layer, head, [], moves)
        block, first = self.model.blocks[layer - 1], (head - 1) * self.shape.head_dim
        block.attn.query.bias[first : first + 2] = (
            2000 * self.shape.head_dim**0.5 * torch.tensor([math.cos(back), -math.sin(back)])
        )
        block.attn.key.bias[first] = 1

    def relu(self, layer, source, target):
        block, neuron = self.model.blocks[layer - 1], self.neurons[layer - 1]
        block.mlp.up.weight[neuron], block.mlp.down.weight[:, neuron] = 50 * self.read(source), self.write(target) / 50
        self.neurons[layer - 1] += 1

    def equals(self, layer, feature, value, target, only):
        """Writes `target` where the feature is about `value`, at the tokens named."""
        for corner, slope in ((-0.75, 2), (-0.25, -2), (0.25, -2), (0.75, 2)):
            source = {feature: 1, "one": -value - corner - 30, **dict.fromkeys(only, 30)}
            self.relu(layer, source, {name: slope * amount for name, amount in target.items()})

    def context(self, mode, settings=TASK):
        task = planted_task(mode, settings)
        untrained = functools.partial(untrained_subject, task.vocabulary)
        return Context(Subject(ToyBackend(self.model)), task, StudySettings(), untrained=untrained)


@functools.cache
def broad_counter(backup=False, decoy=False):
    """Non-thinking. L2H2 attends evenly to the needles and to <BOS>, and the answer is read off <BOS>'s share.

    L1H1 marks the passage, L1H2 is a linear counter that the answer does not use, and L2H4 adds a constant
    without which <Ans> is repeated. The `backup`, L3H1, turns to the needles once L2H2 is silent. The
    `decoy`, L3H2, gives the needles all its attention, and writes their letters where nothing reads them.
    """
    circuit = Circuit()
    circuit.head(1, 1, [({"one": 1}, {"<BOS>": 20, "<Sep>": 40})], [({"<Sep>": 1}, {"in passage": 1})])
    circuit.counter(1, 2, "abc", "index", offset=-3)
    circuit.relu(1, {"a": 1, "b": 1, "c": 1, "in passage": 1, "one": -1}, {"needle": 1})
    circuit.head(2, 2, [({"one": 1}, {"needle": 20, "<BOS>": 20})], [({"<BOS>": 1}, {"share": 1})])
    circuit.head(2, 4, [({"one": 1}, {"<BOS>": 20})], [({"one": 1}, {"ready": 1})])
    if decoy:
        circuit.head(3, 2, [({"one": 1}, {"needle": 20})], [({"a": 1}, {"unread": 1})])
    if backup:
        circuit.head(3, 1, [({"one": 1}, {"<BOS>": 10}), ({"one": 1, "share": -12}, {"needle": 30})], [])
    for count in TASK.counts:
        share = 1 / (count + 1)  # The nearest share wins: -(s - share)^2, without the s^2 that all have in common.
        nearness = {"share": 2 * share, "one": -(share**2) - 18, "ready": 10, "<Ans>": 10}
        circuit.relu(3, nearness, {f"say <{count}>": 3000})
        circuit.relu(1, {f"<{count}>": 1}, {"say <EOS>": 50})
    return circuit.context("nonthinking")


@functools.cache
def last_needle_counter():
    """Non-thinking. Layer 1 writes the running index, and L2H1 copies that of the last needle to the answer."""
    circuit = Circuit()
    circuit.counter(1, 1, "abc", "index", offset=-3)
    circuit.relu(1, dict.fromkeys("abc", 1), {"needle": 20})
    for layer, head, letter in ((1, 2, "x"), (1, 3, "y"), (1, 4, "a"), (2, 2, "b")):  # Variation that nothing reads.
        circuit.counter(layer, head, letter, f"number of {letter}")
    circuit.head(2, 1, [({"one": 1}, {"index": 8, "needle": 2})], [({"index": 1}, {"total": 1})])
    for count in TASK.counts:
        circuit.relu(3, {"total": 2 * count, "one": -(count**2) - 70, "<Ans>": 100}, {f"say <{count}>": 30})
    return circuit.context("nonthinking")


@functools.cache
def targeted_counter(
    needs_successor=False, guesses=False, diffuse=False, decoy=False, stutters=False, answers_from="items"
):
    """Thinking. L3H3 attends from the k-th query to the k-th needle.

    Layer 1 counts needles and separators. L2H2 looks one token back, and tells each query which needle is next.
    The answer is the number of separators, so it reads the trace and not the prompt. With
    `needs_successor`, the trace ends at any item to which L2H2 does not bring its separator. A model that `guesses`
    keeps the format when it finds no needle or no count. A `diffuse` L3H3 attends to all needles alike.
    The `decoy`, L3H1, attends just as L3H3 does, and writes nothing. With `answers_from="position"`, the answer is read
    off its own position; L1H4 counts the tokens. One that `stutters` repeats <Sep> unless L3H3 is sure of a letter.
    """
    circuit = Circuit()
    circuit.counter(1, 1, "abc", "index", offset=-3)
    circuit.counter(1, 2, ["<Sep>"], "items", offset=-1)
    circuit.head(1, 3, [({"one": 1}, {"<BOS>": 20, "<Think>": 40})], [({"<Think>": 1}, {"in trace": 1})])
    if answers_from == "position":  # Half the tokens beyond the prompt and the tags.
        tokens = dict.fromkeys(VOCABULARY.tokens[VOCABULARY.ids["<BOS>"] + 1 :], 40)
        moves = [(dict.fromkeys(tokens, 1), {"position": 50 * SINK}), ({"one": 1}, {"position": -11})]
        circuit.head(1, 4, [({"one": 1}, {"<BOS>": 40 + math.log(100 * SINK), **tokens})], moves)
    between_items = ["a", "b", "c", "<Think>"]
    circuit.relu(1, {"index": 1, "items": -2, "one": -30.5, **dict.fromkeys(between_items, 30)}, {"say <Sep>": 100})
    circuit.relu(1, dict.fromkeys(between_items, 1), {"say </Think>": 20})
    circuit.relu(1, {"</Think>": 1}, {"say <Ans>": 50})
    circuit.previous_token(2, 2, [({"items": 1}, {"done": 1}), ({"<Sep>": 1}, {"follows": 1})])
    if needs_successor:
        circuit.relu(2, {**dict.fromkeys("abc", 1), "in trace": 1, "one": -1.5, "follows": -1}, {"say </Think>": 2000})
    matches = [({"one": 1}, {"<BOS>": 15, "in trace": -60})]
    for k in TASK.counts:
        circuit.equals(1, "index", k, {f"needle {k}": 1}, only="abc")
        circuit.equals(1, answers_from, k, {f"say <{k}>": 50}, only=["<Ans>"])
        circuit.relu(1, {f"<{k}>": 1}, {"say <EOS>": 50})
        circuit.equals(2, "done", k - 1, {f"wants {k}": 1}, only=["<Sep>"])
        matches.append(({"<Sep>" if diffuse else f"wants {k}": 1}, {f"needle {k}": 30}))
    if stutters:
        circuit.relu(1, {"<Sep>": 1}, {"say <Sep>": 30})
    if guesses:
        circuit.relu(1, {"<Sep>": 1}, {"say x": 5})
        circuit.relu(1, {"<Ans>": 1}, {"say <1>": 5})
    if decoy:
        circuit.head(3, 1, matches, [])
    circuit.head(3, 3, matches, [({letter: 1}, {f"say {letter}": 50}) for letter in "abc"])
    return circuit.context("thinking")


@functools.cache
def jittered_counter():
    """Thinking, teacher-forced only. L1H1 counts the separators of a trace whose length says nothing."""
    task = replace(TASK, trace="jittered")
    circuit = Circuit(vocabulary=CountingVocabulary.build("abcxyz", task))
    circuit.counter(1, 1, ["<Sep>"], "items", offset=-1)
    return circuit.context("thinking", task)


@functools.cache
def position_counter(mixed_lengths=True):
    """Thinking, teacher-forced only. L1H1 counts every token, so a state knows its position and nothing else."""
    circuit = Circuit()
    circuit.counter(1, 1, [token for token in VOCABULARY.tokens if token != "<BOS>"], "position")
    return replace(circuit.context("thinking"), settings=StudySettings(mixed_lengths=mixed_lengths))


@functools.cache
def untrained_counter(mode):
    """Other random weights than those of its baseline."""
    return Context(untrained_subject(seed=1), planted_task(mode), StudySettings(), untrained=untrained_subject)


class Found:
    def __init__(self, model, study, **options):
        context = model(**options)
        self.tables, self.estimates = (TRACKING if "boxes" in model.__name__ else STUDIES)[study].run(context)
        if (released := RELEASED.get(f"{model.__name__} {study}")) and set(options) <= {"layers", "primed"}:
            assert not lost_since_release(released, self.tables, self.estimates)
        label = RunLabel("run", getattr(context.task, "layout", context.task).mode, 0)
        self.results = Results(
            [label], self.estimates.assign(run="run"), lambda name: self.tables[name].assign(run="run")
        )

    def rows(self, measure, **keys):
        rows = matching(self.estimates, {"measure": measure, **keys})
        assert len(rows)
        return rows

    def value(self, measure, **keys):
        return as_estimate(self.rows(measure, **keys)).value


found = functools.cache(Found)
