"""Checks a request against the model and the examples, and turns its places into tables of positions."""

from collections.abc import Iterator, Mapping, Sequence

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


class Plan:
    def __init__(
        self,
        backend: Backend,
        examples: Sequence[Example],
        conditions: Sequence[Condition],
        reads: Mapping[str, Read],
    ) -> None:
        if not examples or not conditions:
            raise ValueError("A run needs at least one example and one condition.")
        self.examples, self.conditions, self.reads = examples, conditions, reads
        self.tokens = padded([example.tokens for example in examples], 0)
        self.lengths = torch.tensor([len(example.tokens) for example in examples])
        self._tables: dict[str | int, Tensor] = {}
        requests: list[Read | Edit] = [*reads.values(), *self.edits()]
        for request in requests:
            _check(request, backend)
        read_from = self._first([read.where for read in reads.values()], self.lengths - 1)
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
    if isinstance(request, Edit) and request.heads is not None:
        if request.site not in HEAD_SITES:
            raise ValueError(f"The site '{request.site}' has no heads. Choose from: {', '.join(HEAD_SITES)}.")
        if not all(1 <= head <= backend.heads for head in request.heads):
            raise ValueError(f"Heads count from 1 to {backend.heads}, so {list(request.heads)} cannot be edited.")
