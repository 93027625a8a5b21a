"""Random requests, written in any way that a user might, against a plain loop over single examples.

A request is drawn as what it means: which token of which example gets which value. It is then written down in one of
several ways. The subject must give what the loop gives, and may refuse only a way that has no one meaning.
"""

import functools
import math
from dataclasses import dataclass
from random import Random

import numpy as np
import pandas as pd
import pytest
import torch

from toylab import (
    EVERYWHERE,
    Add,
    Decoder,
    Decoding,
    Edit,
    Example,
    Hook,
    ModelSettings,
    Onward,
    Read,
    Remove,
    Replace,
    Subject,
    UserError,
)
from toylab.subject.toy import ToyBackend

VOCABULARY, LAYERS, HEADS, DIM, WIDTH, CONTEXT = 7, 3, 2, 4, 8, 28
PATTERNS = ("attention_logits", "attention")
SHAPES = {
    **dict.fromkeys(("embed", "attn_input", "attn_out", "resid_mid", "mlp_input", "mlp_out", "resid_post"), (WIDTH,)),
    **dict.fromkeys(("q", "k", "v", "z"), (HEADS, DIM)),
    **dict.fromkeys(PATTERNS, (HEADS, 1)),
    "neurons": (2 * WIDTH,),
}
VALUES = ("number", "activation", "array", "read", "cache", "for each example")
VALUES += ("no position axis", "mean", "read elsewhere")
DRAWS = 100


@functools.cache
def backend(positions):
    settings = ModelSettings(
        layers=LAYERS, heads=HEADS, width=WIDTH, mlp_ratio=2, max_positions=CONTEXT, positions=positions
    )
    model, generator = Decoder(settings, VOCABULARY, []).requires_grad_(False), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.4 * torch.randn(parameter.shape, generator=generator)
    return ToyBackend(model)


class Scale(Edit):
    def combine(self, old, value):
        return old * value


class NoMeaning(Exception):
    """The request has no right result, so it must be refused."""


@dataclass
class Place:
    written: object
    positions: object
    """Takes an example's number and its tokens so far, and gives positions."""


@dataclass
class Change:
    """What an edit means. `values` is `[example, position, ...]`, with NaN where it has none."""

    kind: type
    site: str
    layer: int
    place: Place
    values: torch.Tensor
    units: list | None = None
    keys: Place | None = None
    basis: torch.Tensor | None = None

    def make(self, number, tokens, x):
        for position in self.place.positions(number, tokens):
            old, value = x[position].clone(), self.values[number, position]
            if value.isnan().any():
                raise NoMeaning
            if self.kind is Remove:
                axes = torch.linalg.qr(self.basis.T).Q
                new = old - (axes @ (axes.T @ (old - value).flatten())).view_as(old)
            else:
                new = {Replace: value.expand_as(old), Add: old + value, Scale: old * value}[self.kind]
            for unit in range(len(old)) if self.units is None else [unit - 1 for unit in self.units]:
                columns = ... if self.keys is None else self.keys.positions(number, tokens)
                x[position, unit][columns] = new[unit][columns]


class Loop(Hook):
    """One example, one whole pass, attention in full, and each change made token by token."""

    def __init__(self, model, number, tokens, changes):
        self.number, self.tokens, self.changes, self.seen = number, tuple(tokens), changes, {}
        final = model.run(torch.tensor([tokens]), torch.arange(len(tokens))[None], self)
        self.seen["logits", 0] = model.unembed(final)[0]

    def visit(self, site, layer, activation):
        x = activation[0].clone()
        for change in self.changes:
            if (change.site, change.layer) == (site, layer):
                change.make(self.number, self.tokens, x)
        self.seen[site, layer] = x
        return x[None]

    def attend(self, layer, q, k, v, rule):
        future = torch.ones(len(self.tokens), len(self.tokens), dtype=torch.bool).triu(1)[:, None]
        logits = (torch.einsum("qhd,khd->qhk", q[0], k[0]) / math.sqrt(DIM)).masked_fill(future, -math.inf)
        logits = self.visit("attention_logits", layer, logits[None])[0].masked_fill_(future, -math.inf)
        weights = self.visit("attention", layer, logits.softmax(dim=2)[None])[0].masked_fill_(future, 0)
        return torch.einsum("qhk,khd->qhd", weights, v[0])[None]


class Request:
    """`forms` says how it was written. `doubtful` forms may be refused, and `meaningless` ones must be."""

    def __init__(self, seed):
        self.rng, self.generator = Random(seed), torch.Generator().manual_seed(seed)
        self.forms, self.doubtful, self.meaningless = [], False, False
        self.backend = backend(self.rng.choice(["rope", "learned"]))
        self.subject = Subject(self.backend, self.rng.choice([None, 0.02, 0.0001]))
        opening = self.tokens(self.rng.choice([0, 0, 17]))
        lengths = self.rng.choice([[6], range(3, 10)])
        self.examples = [self.example(opening, self.rng.choice(lengths)) for _ in range(self.rng.randint(1, 4))]
        self.lengths = [len(example.tokens) for example in self.examples]

    def pick(self, what, *options):
        """One of the options, most often the first."""
        option = options[0] if self.rng.random() < 0.4 else self.rng.choice(options)
        self.forms += [] if option == options[0] else [f"{what}: {option}"]
        return option

    def tokens(self, count):
        return tuple(self.rng.randrange(VOCABULARY) for _ in range(count))

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def example(self, opening, length):
        tokens = opening + self.tokens(length)
        marked = sorted(self.rng.sample(range(len(opening), len(tokens)), self.rng.randint(0, 3)))
        start = self.rng.randrange(len(tokens) - 2)
        spans = {"marks": [range(p, p + 1) for p in marked], "run": [range(start, start + self.rng.randint(1, 2))]}
        return Example(tokens, len(tokens), spans | {"end": [range(len(tokens) - 1, len(tokens))]}, {}, 0)

    def container(self, what, things):
        form = self.pick(what, "list", "tuple", "generator", "array", "column", "bare")
        if form == "bare" and len(things) == 1:
            return things[0]
        if form in ("array", "column"):
            column = pd.Series(things, index=range(5, 5 + len(things)), dtype=object).infer_objects()
            return column if form == "column" else column.to_numpy()
        return (thing for thing in things) if form == "generator" else tuple(things) if form == "tuple" else things

    def place(self, what, *more):
        form = self.pick(what, "span", "lists", "tensor", "everywhere", *more)
        if form == "everywhere":
            return Place(EVERYWHERE, lambda _, tokens: list(range(len(tokens))))
        if form in ("lists", "tensor"):
            counts = [2 if form == "tensor" else self.rng.randint(0, 2) for _ in self.lengths]
            counts[0] = 2
            rows = [self.rng.sample(range(length), count) for length, count in zip(self.lengths, counts, strict=True)]
            return Place(torch.tensor(rows) if form == "tensor" else rows, lambda number, _: rows[number])
        name = self.rng.choice(["marks", "run", "end"])
        rows = [[position for run in example.spans[name] for position in run] for example in self.examples]
        self.meaningless |= not any(rows)
        if form == "span":
            return Place(name, lambda number, _: rows[number])
        after = self.rng.randrange(VOCABULARY) if form == "onward after" else None
        self.doubtful |= after is not None  # That token may never come.

        def onward(number, tokens):
            later = range(min(rows[number], default=len(tokens)), len(tokens))
            return [position for position in later if after is None or (position and tokens[position - 1] == after)]

        return Place(Onward(name, after), onward)

    def value(self, shape, place):
        """The value as it is written, and as `[example, position, ...]` over the whole context."""
        count = len(self.examples)
        rows = [place.positions(number, example.tokens) for number, example in enumerate(self.examples)]
        widest = max(map(len, rows))
        every = self.random(count, CONTEXT, *shape)
        form = self.pick(
            "value",
            "number",
            "activation",
            "array",
            "read",
            "cache",
            "for each example",
            "no position axis",
            "mean",
            "read elsewhere",
        )
        if form == "number":
            return 0.5, torch.full_like(every, 0.5)
        if form in ("activation", "array"):
            return every[0, 0].numpy() if form == "array" else every[0, 0], every[:1, :1].expand_as(every)
        if form in ("for each example", "no position axis"):
            self.doubtful |= form == "no position axis" and widest > 1
            self.doubtful |= form == "no position axis" and isinstance(place.written, Onward)
            return every[:, :1] if form == "for each example" else every[:, 0], every[:, :1].expand_as(every)

        for number, length in enumerate(self.lengths):
            every[number, length:] = math.nan
        read = torch.full((count, max(widest, 1), *shape), math.nan)
        for number, row in enumerate(rows):
            read[number, : len(row)] = every[number, row]
        if form == "mean":
            self.meaningless |= bool(read.isnan().any())
            return read.mean((0, 1)), read.mean((0, 1)).expand_as(every)
        if form == "read elsewhere" and 0 < widest < min(self.lengths) - 1 and not isinstance(place.written, Onward):
            self.meaningless = True
            return self.random(count, widest + 1, *shape), every
        if form == "read" and getattr(place.written, "after", None) is None:
            # An axis of size 1 stands for every position.
            return read, read.expand_as(every) if widest == 1 else every
        return every[:, : max(self.lengths)], every

    def edit(self):
        site = self.rng.choice(list(SHAPES))
        layer, shape = 0 if site == "embed" else self.rng.randint(1, LAYERS), SHAPES[site]
        kind = self.rng.choice([Replace, Add] if site in PATTERNS else [Replace, Add, Scale, Remove])
        place = self.place("where", "onward", "onward after")
        written, values = self.value(shape, place)
        change, more, options = Change(kind, site, layer, place, values), [], {}
        if kind is Remove:
            change.basis = self.random(self.rng.randint(1, 2), math.prod(shape))
            orthonormal = self.pick("basis", "orthonormal", "any") == "orthonormal"
            more = [torch.linalg.qr(change.basis.T).Q.T if orthonormal else change.basis]
        if (len(shape) == 2 or site == "neurons") and self.rng.random() < 0.6:
            name = "neurons" if site == "neurons" else "heads"
            change.units = self.rng.sample(range(1, shape[0] + 1), self.rng.randint(1, 2))
            options[name] = self.container(name, change.units)
        if site in PATTERNS and self.rng.random() < 0.7:
            change.keys = self.place("keys", "onward")
            options["keys"] = change.keys.written
        return kind(site, place.written, layer, written, *more, **options), change

    def conditions(self, count):
        """The conditions as they are written, and as they are meant."""
        drawn = [[self.edit() for _ in range(self.rng.choice([0, 1, 1, 1, 2]))] for _ in range(count)]
        written = [self.container("edits", [edit for edit, _ in pairs]) for pairs in drawn]
        # Among several conditions, a bare edit could as well be one of a single list.
        self.doubtful |= count > 1 and any(isinstance(edits, Edit) for edits in written)
        return written, [[change for _, change in pairs] for pairs in drawn]

    def loop(self, number, changes, more=()):
        return Loop(self.backend.model, number, (*self.examples[number].tokens, *more), changes).seen

    def given_examples(self):
        return self.container("examples", self.examples)


def padded_with_nan(rows):
    """Tensors of any shapes, in one."""
    whole = torch.full((len(rows), *np.max([row.shape for row in rows], axis=0).clip(min=1)), math.nan)
    for index, row in enumerate(rows):
        whole[(index, *map(slice, row.shape))] = row
    return whole


def expected_reading(request, runs, site, layer, place, onto=None):
    rows = []
    for number, (example, seen) in enumerate(zip(request.examples, runs, strict=True)):
        row = seen[site, layer][place.positions(number, example.tokens)]
        if onto:
            sums = [row[:, :, run.start : run.stop].sum(dim=2, keepdim=True) for run in example.spans[onto]]
            row = torch.cat([row[:, :, :0], *sums], dim=2)
        elif site in PATTERNS:
            unseen = max(request.lengths) - len(example.tokens)
            row = torch.nn.functional.pad(row, (0, unseen), value=0 if site == "attention" else -math.inf)
        rows.append(row)
    return padded_with_nan(rows)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, equal_nan=True)


# Each of these gives a call, and a check of its result.


def reading(request):
    count = request.rng.choice([1, 1, 2, 4])
    (written, meant), place = request.conditions(count), request.place("read at")
    site = request.rng.choice([*SHAPES, "attention", "logits", "logits", "logits"])
    layer = 0 if site in ("embed", "logits") else request.rng.randint(1, LAYERS)
    onto = request.pick("onto", None, "marks") if site == "attention" else None
    request.meaningless |= bool(onto) and not any(example.spans[onto] for example in request.examples)
    reads, examples = {"x": Read(site, place.written, layer, onto=onto)}, request.given_examples()

    def call():
        if count == 1:
            return request.subject.run(examples, reads, written[0])["x"][None]
        return request.subject.run_each(examples, reads, written)["x"]

    def check(found):
        for readings, changes in zip(found, meant, strict=True):
            runs = [request.loop(number, changes) for number in range(len(request.examples))]
            close(readings, expected_reading(request, runs, site, layer, place, onto))

    return call, check


def reading_all(request):
    ((edits,), (changes,)), place = request.conditions(1), request.place("read at")
    sites = request.rng.sample([*SHAPES, "logits"], request.rng.randint(1, 3))
    given = request.given_examples(), edits, request.container("sites", sites), place.written

    def check(found):
        runs = [request.loop(number, changes) for number in range(len(request.examples))]
        assert set(found) == {(site, layer) for site, layer in runs[0] if site in sites}
        for (site, layer), readings in found.items():
            close(readings, expected_reading(request, runs, site, layer, place))

    return lambda: request.subject.read_all(*given), check


def scoring(request):
    written, meant = request.conditions(request.rng.randint(1, 3))
    request.doubtful |= isinstance(written[0], Edit)
    form = request.pick("continuations", "even", "uneven", "uneven", "token -1", "past the context")
    counts = [request.rng.randint(1, 3) if form == "uneven" else 2 for _ in request.examples]
    options = [[request.tokens(request.rng.randint(1, 3)) for _ in range(count)] for count in counts]
    if form in ("token -1", "past the context"):
        options[0][0], request.meaningless = (-1,) if form == "token -1" else request.tokens(CONTEXT), True
    # A value that runs out is refused as soon as any continuation of the call is long enough to need it.
    request.doubtful |= any(change.values.isnan().any() and is_open(change) for changes in meant for change in changes)
    examples = request.given_examples()

    def score(number, changes, option):
        logits = request.loop(number, changes, option[:-1])["logits", 0][-len(option) :]
        return logits.log_softmax(dim=1)[range(len(option)), option].sum()

    def check(found):
        for scores, changes in zip(found, meant, strict=True):
            rows = [torch.stack([score(number, changes, each) for each in row]) for number, row in enumerate(options)]
            close(scores, padded_with_nan(rows))

    return lambda: request.subject.score_each(examples, options, written), check


def generating(request):
    count = request.rng.choice([1, 1, 3])
    written, meant = request.conditions(count)
    decoding = Decoding(request.rng.randint(1, 6), frozenset(request.tokens(request.rng.randint(0, 1))))
    request.doubtful |= any(change.values.isnan().any() and is_open(change) for changes in meant for change in changes)
    examples = request.given_examples()

    def call():
        if count == 1:
            return [request.subject.generate(examples, decoding, written[0])]
        return request.subject.generate_each(examples, decoding, written)

    def check(found):
        for outputs, changes in zip(found, meant, strict=True):
            for number, (output, length) in enumerate(zip(outputs, request.lengths, strict=True)):
                logits = request.loop(number, changes, output[:-1])["logits", 0][-len(output) :]
                close(logits[range(len(output)), output], logits.amax(dim=1))
                assert decoding.stop.isdisjoint(output[:-1])
                room = min(decoding.max_tokens, CONTEXT + 1 - length)
                assert len(output) == room or (len(output) < room and output[-1] in decoding.stop)

    return call, check


def is_open(change):
    """Whether it reaches tokens that follow the examples."""
    return isinstance(change.place.written, Onward) or change.place.written is EVERYWHERE


def outcome(method, request):
    call, check = method(request)
    try:
        found = call()
    except UserError:
        if request.doubtful or request.meaningless:
            return "refused"
        raise
    assert not request.meaningless, "It has no right result, and was not refused."
    check(found)
    return "right"


@pytest.mark.parametrize("method", [reading, reading_all, scoring, generating])
def test_a_request_gives_what_a_plain_loop_gives_or_is_refused_for_a_reason(method):
    outcomes = []
    for seed in range(DRAWS):
        request = Request(seed)
        try:
            outcomes.append(outcome(method, request))
        except Exception as error:
            error.add_note(f"The seed is {seed}, and the request had: {', '.join(request.forms)}.")
            raise
    assert outcomes.count("right") > DRAWS / 3 and outcomes.count("refused") > DRAWS / 20
