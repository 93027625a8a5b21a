"""Checks a request against the model and the examples, and turns its places into tables of positions."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields

import torch
from jaxtyping import Int
from torch import Tensor

from toylab.subject.backend import Backend
from toylab.subject.interventions import (
    HEAD_SITES,
    READ_ONLY_SITES,
    SITES,
    Condition,
    Edit,
    Onward,
    Positions,
    Read,
)
from toylab.tasks.example import Example

ABSENT = -1


def padded(rows: Sequence[Sequence[int]], fill: int) -> Int[Tensor, "row column"]:
    width = max(1, *(len(row) for row in rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])


def unpadded(rows: Int[Tensor, "row column"]) -> list[tuple[int, ...]]:
    return [tuple(token for token in row if token != ABSENT) for row in rows.tolist()]


def site_of(request: Read | Edit, backend: Backend) -> tuple[str, int]:
    return ("resid_post", backend.layers) if request.site == "logits" else (request.site, request.layer)


class Plan:
    """`new_tokens` is about how many tokens will follow the examples; none if they are only read."""

    def __init__(
        self,
        backend: Backend,
        examples: Sequence[Example],
        conditions: Sequence[Condition],
        reads: Mapping[str, Read],
        new_tokens: int = 0,
    ) -> None:
        if not examples or not conditions:
            raise ValueError("A run needs at least one example and one condition.")
        self.examples, self.conditions, self.reads, self.new_tokens = examples, conditions, reads, new_tokens
        self.tokens = padded([example.tokens for example in examples], 0)
        self.lengths = torch.tensor([len(example.tokens) for example in examples])
        if self.lengths.max() > backend.max_positions:
            raise ValueError(f"An example has {self.lengths.max()} tokens, and the model {backend.max_positions}.")
        self._tables: dict[str | int, Tensor] = {}
        self._bounds: dict[str, Tensor] = {}
        requests: list[Read | Edit] = [*reads.values(), *self.edits()]
        for request in requests:
            _check(request, backend)
        self.depth = max((site_of(read, backend)[1] for read in reads.values()), default=backend.layers)
        """The last layer that must run."""
        last = ("resid_post" if self.depth else "embed", self.depth)
        self.sites = {last, *(site_of(request, backend) for request in requests)}
        read_from = self._first([read.where for read in reads.values()], self.lengths - 1)
        if not new_tokens and not any(conditions):
            read_from = torch.zeros_like(read_from)  # Nothing shares a prefix, so one pass with no cache does.
        self.starts = torch.stack([self._first([edit.where for edit in edits], read_from) for edits in conditions])
        """For each condition and example, the first position that must be recomputed."""

    def edits(self) -> Iterator[Edit]:
        return (edit for condition in self.conditions for edit in condition)

    def table(self, where: Positions | Onward) -> Int[Tensor, "example position"]:
        """Each example's positions, padded with `ABSENT`. For a rule, those that it starts from."""
        place = where.start if isinstance(where, Onward) else where
        key = place if isinstance(place, str) else id(place)
        if key not in self._tables:
            self._tables[key] = padded(self._positions(place), ABSENT)
        return self._tables[key]

    def bounds(self, name: str) -> Int[Tensor, "2 example span"]:
        """Where each span of this name starts and stops; padded with empty spans."""
        if name not in self._bounds:
            spans = [example.spans.get(name, ()) for example in self.examples]
            ends = [padded([[getattr(span, end) for span in row] for row in spans], 0) for end in ("start", "stop")]
            self._bounds[name] = torch.stack(ends)
        return self._bounds[name]

    def digest(self) -> str:
        """A hash of all that the results depend on."""
        digest = hashlib.sha256()
        hashed: dict[int, tuple[Tensor, bytes]] = {}  # Many edits may share a value.

        def add(value: object) -> None:
            if isinstance(value, Tensor):
                if id(value) not in hashed:
                    data = value.cpu().contiguous().flatten().view(torch.uint8).numpy().data
                    hashed[id(value)] = value, hashlib.sha256(data).digest()
                add((value.shape, value.dtype, hashed[id(value)][1]))
            else:
                digest.update(repr(value).encode())

        for value in (self.tokens, self.lengths, list(self.reads), [len(edits) for edits in self.conditions]):
            add(value)
        requests: list[Read | Edit] = [*self.reads.values(), *self.edits()]
        for request in requests:
            add((type(request).__name__, isinstance(request.where, Onward) and ["after", request.where.after]))
            add(self.table(request.where))
            add(isinstance(request, Read) and request.onto is not None and self.bounds(request.onto))
            for field in fields(request):
                add(field.name == "where" or getattr(request, field.name))
        return digest.hexdigest()

    def _positions(self, place: Positions) -> Sequence[Sequence[int]]:
        if isinstance(place, str):
            if not any(place in example.spans for example in self.examples):
                raise ValueError(f"No example has a span '{place}'. They have: {', '.join(self.examples[0].spans)}.")
            return [example.positions(place) for example in self.examples]
        if len(place) != len(self.examples):
            raise ValueError(f"There are {len(self.examples)} examples, and positions for {len(place)}.")
        for positions, example in zip(place, self.examples, strict=True):
            if not all(0 <= position < len(example.tokens) for position in positions):
                raise ValueError(f"Positions {list(positions)} are not all inside {len(example.tokens)} tokens.")
        return place

    def first(self, where: Positions | Onward) -> Int[Tensor, " example"]:
        """Each example's earliest position; if it has none, one that is never reached."""
        table = self.table(where)
        return table.where(table != ABSENT, torch.iinfo(torch.int32).max).amin(dim=1)

    def _first(self, places: Sequence[Positions | Onward], latest: Tensor) -> Int[Tensor, " example"]:
        return torch.stack([latest, *(self.first(place) for place in places)]).amin(dim=0)


def _check(request: Read | Edit, backend: Backend) -> None:
    sites = SITES + READ_ONLY_SITES if isinstance(request, Read) else SITES
    if request.site not in sites:
        raise ValueError(f"There is no site '{request.site}' for this. Choose from: {', '.join(sites)}.")
    layers = range(1) if request.site in ("embed", "logits") else range(1, backend.layers + 1)
    if request.layer not in layers:
        raise ValueError(f"The site '{request.site}' has the layers {layers[0]} to {layers[-1]}, not {request.layer}.")
    if isinstance(request, Read) and isinstance(request.where, Onward):
        raise ValueError("A read needs a span's name or positions, not a rule.")
    if isinstance(request, Read) and request.onto is not None and request.site != "attention":
        raise ValueError("Only attention can be summed onto spans.")
    if isinstance(request, Edit) and request.heads is not None:
        if request.site not in HEAD_SITES:
            raise ValueError(f"The site '{request.site}' has no heads. Choose from: {', '.join(HEAD_SITES)}.")
        if not all(1 <= head <= backend.heads for head in request.heads):
            raise ValueError(f"Heads count from 1 to {backend.heads}, so {list(request.heads)} cannot be edited.")
