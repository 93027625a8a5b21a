"""Turns the places of reads and edits into tables of positions, and refuses a place that holds no token."""

from collections.abc import Collection, Iterable, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.errors import did_you_mean
from toylab.subject.errors import BadRequest, Unreachable
from toylab.subject.interventions import EVERYWHERE, Onward, Positions
from toylab.subject.mask import NEVER
from toylab.tasks.example import Example

ABSENT = -1


def padded(rows: Sequence[Sequence[int]], fill: int) -> Int[Tensor, "row column"]:
    width = max(1, *(len(row) for row in rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])


def unpadded(rows: Int[Tensor, "row column"]) -> list[tuple[int, ...]]:
    return [tuple(token for token in row if token != ABSENT) for row in rows.tolist()]


class Places:
    """The places of some examples. Only a span that is `awaited` among generated tokens may be empty."""

    def __init__(self, examples: Sequence[Example], awaited: Collection[str] = ()) -> None:
        self._examples, self._awaited = examples, awaited
        self._tables: dict[str | int, Tensor] = {}
        self._bounds: dict[str, Tensor] = {}

    def table(self, where: Positions | Onward) -> Int[Tensor, "example position"]:
        """Each example's positions, padded with `ABSENT`. For a rule, those that it starts from."""
        place = where.start if isinstance(where, Onward) else where
        key = place if isinstance(place, str) else id(place)
        if key not in self._tables:
            self._tables[key] = padded(self._positions(place), ABSENT)
        return self._tables[key]

    def first(self, where: Positions | Onward) -> Int[Tensor, " example"]:
        """Each example's earliest position; if it has none, one that is never reached."""
        table = self.table(where)
        return table.where(table != ABSENT, NEVER).amin(dim=1)

    def covered(self, place: Positions, length: int) -> Bool[Tensor, "example position"]:
        """Which of the first so many positions are in a place."""
        table = self.table(place)
        inside = torch.full((len(table), length + 1), isinstance(place, str) and place == EVERYWHERE)
        return inside.scatter(1, table.where((table != ABSENT) & (table < length), length), True)[:, :length]

    def bounds(self, name: str) -> Int[Tensor, "2 example span"]:
        """Where each span of this name starts and stops; padded with empty spans."""
        if name not in self._bounds:
            spans = [example.spans.get(name, ()) for example in self._examples]
            ends = [padded([[getattr(span, end) for span in row] for row in spans], 0) for end in ("start", "stop")]
            self._bounds[name] = torch.stack(ends)
        return self._bounds[name]

    def check_rule(self, rule: Onward, following: Iterable[Iterable[Sequence[int]]]) -> None:
        """Refuse a rule whose `after` matched nothing. `following` has the runs of tokens put after each example."""
        if (self.first(rule) == NEVER).all():  # An awaited span, which is checked once it can be known.
            return
        for example, first, runs in zip(self._examples, self.first(rule).tolist(), following, strict=True):
            if any(rule.after in (*example.tokens, *run)[max(first - 1, 0) : -1] for run in runs):
                return
        raise Unreachable(f"No token follows the token {rule.after} in that place, so the edit changed nothing.")

    def _positions(self, place: Positions) -> Sequence[Sequence[int]]:
        if isinstance(place, str):
            return self._named(place)
        if len(place) != len(self._examples):
            raise BadRequest(f"There are {len(self._examples)} examples, and positions for {len(place)}.")
        for positions, example in zip(place, self._examples, strict=True):
            if not all(0 <= position < len(example.tokens) for position in positions):
                raise BadRequest(f"Positions {list(positions)} are not all inside {len(example.tokens)} tokens.")
        if not any(map(len, place)):
            raise Unreachable("Every example's list of positions is empty, so no token would be reached.")
        return place

    def _named(self, name: str) -> Sequence[Sequence[int]]:
        if name == EVERYWHERE:
            return [range(len(example.tokens)) for example in self._examples]
        positions = [example.positions(name) for example in self._examples]
        if not any(positions) and name not in self._awaited:
            raise no_such_span(
                name, self._examples, "A prompt has none of the output's spans: to reach those, give generate task=."
            )
        return positions


def no_such_span(name: str, examples: Sequence[Example], remark: str) -> Unreachable:
    known = sorted({str(other) for example in examples for other, spans in example.spans.items() if spans})
    return Unreachable(
        f"No example has a span '{name}', so no token would be reached.{did_you_mean(name, known)} "
        f"They have: {', '.join(known) or 'none'}. {remark}"
    )
