"""Turns the places of reads and edits into tables of positions, and refuses a place that holds no token."""

import reprlib
from collections.abc import Collection, Iterable, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.errors import did_you_mean
from toylab.subject.arguments import whole_numbers
from toylab.subject.errors import BadRequest, Unreachable
from toylab.subject.interventions import EVERYWHERE, Onward, Positions
from toylab.subject.mask import NEVER
from toylab.tasks.example import Example

ABSENT = -1


def padded(rows: Sequence[Sequence[int]], fill: int) -> Int[Tensor, "row column"]:
    """Rows of any lengths as one tensor, with at least one column."""
    width = max(1, *(len(row) for row in rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])


def unpadded(rows: Int[Tensor, "row column"]) -> list[tuple[int, ...]]:
    return [tuple(token for token in row if token != ABSENT) for row in rows.tolist()]


class Places:
    """The places of some examples.

    With `growing`, tokens will follow them, and a span may lie among those. Only one that is `awaited` may be empty.
    """

    def __init__(self, examples: Sequence[Example], awaited: Collection[str] = (), growing: bool = False) -> None:
        self.examples, self._awaited, self.growing = examples, awaited, growing
        # A list is known by its id, and is held so that the id stays its own.
        self._tables: dict[str | int, tuple[Positions, Tensor]] = {}
        self._distinct: dict[int, Tensor] = {}
        self._bounds: dict[str, Tensor] = {}

    def is_awaited(self, where: Positions) -> bool:
        return isinstance(where, str) and where in self._awaited

    def table(self, where: Positions | Onward) -> Int[Tensor, "example position"]:
        """Each example's positions, padded with `ABSENT`. For a rule, those that it starts from."""
        place = where.start if isinstance(where, Onward) else where
        key = place if isinstance(place, str) else id(place)
        if key not in self._tables:
            self._tables[key] = place, padded(self._positions(place), ABSENT)
        return self._tables[key][1]

    def distinct(self, where: Positions) -> Int[Tensor, "example position"]:
        """`table`, with `ABSENT` for a position that its example has had already. A token is edited only once."""
        table = self.table(where)
        if id(table) not in self._distinct:
            ordered, order = table.sort(dim=1, stable=True)
            repeated = torch.zeros_like(table, dtype=torch.bool).scatter(1, order[:, 1:], ordered.diff(dim=1) == 0)
            self._distinct[id(table)] = table.masked_fill(repeated, ABSENT)
        return self._distinct[id(table)]

    def reached(self, where: Positions | Onward) -> Int[Tensor, "example position"]:
        """`table`, but for a rule it has all of each example's own positions from the start on."""
        if not isinstance(where, Onward):
            return self.table(where)
        starts = zip(self.first(where).tolist(), self.examples, strict=True)
        return padded([range(start, len(example.tokens)) for start, example in starts], ABSENT)

    def first(self, where: Positions | Onward) -> Int[Tensor, " example"]:
        """Each example's earliest position; if it has none, one that is never reached."""
        table = self.table(where)
        return table.where(table != ABSENT, NEVER).amin(dim=1)

    def covered(self, place: Positions | Onward, length: int) -> Bool[Tensor, "example position"]:
        """Which of the first so many positions are in a place."""
        if isinstance(place, Onward):
            return torch.arange(length) >= self.first(place)[:, None]
        table = self.table(place)
        inside = torch.full((len(table), length + 1), place == EVERYWHERE)
        spare = length  # Padding and later positions all go to one more column, which is dropped.
        columns = table.where((table != ABSENT) & (table < length), spare)
        return inside.scatter(1, columns, True)[:, :spare]

    def bounds(self, name: str) -> Int[Tensor, "2 example span"]:
        """Where each span of this name starts and stops; padded with empty spans."""
        if name not in self._bounds:
            spans = [example.spans.get(name, ()) for example in self.examples]
            starts = padded([[span.start for span in row] for row in spans], 0)
            stops = padded([[span.stop for span in row] for row in spans], 0)
            self._bounds[name] = torch.stack([starts, stops])
        return self._bounds[name]

    def check_rule(self, rule: Onward, following: Iterable[Iterable[Sequence[int]]]) -> None:
        """Refuse a rule whose `after` matched nothing. `following` has the runs of tokens put after each example."""
        if (self.first(rule) == NEVER).all():  # An awaited span, which is checked once it can be known.
            return
        for example, first, runs in zip(self.examples, self.first(rule).tolist(), following, strict=True):
            for run in runs:
                # The token before the start counts, and the very last does not: nothing follows it.
                followed = (*example.tokens, *run)[max(first - 1, 0) : -1]
                if rule.after in followed:
                    return
        raise Unreachable(f"No token follows the token {rule.after} in that place, so the edit changed nothing.")

    def _positions(self, place: Positions) -> Sequence[Sequence[int]]:
        if isinstance(place, str):
            return self._named(place)
        if len(place) != len(self.examples):
            raise BadRequest(f"There are {len(self.examples)} examples, and positions for {len(place)}.")
        positions = [whole_numbers(row, "A list of positions") for row in place]
        self._check_inside(positions, "Positions")
        if not any(positions):
            raise Unreachable("Every example's list of positions is empty, so no token would be reached.")
        return positions

    def _check_inside(self, positions: Sequence[Sequence[int]], described: str) -> None:
        for row, example in zip(positions, self.examples, strict=True):
            if row and not 0 <= min(row) <= max(row) < len(example.tokens):
                raise BadRequest(
                    f"{described} {reprlib.repr(row)} are not all inside {len(example.tokens)} tokens, from 0."
                )

    def _named(self, name: str) -> Sequence[Sequence[int]]:
        if name == EVERYWHERE:
            return [range(len(example.tokens)) for example in self.examples]
        positions = [example.positions(name) for example in self.examples]
        if not self.growing:
            self._check_inside(positions, f"In the span '{name}', positions")
        if not any(positions) and name not in self._awaited:
            raise no_such_span(
                name, self.examples, "A prompt has none of the output's spans: to reach those, give generate task=."
            )
        return positions


def no_such_span(name: str, examples: Sequence[Example], remark: str) -> Unreachable:
    known = sorted({str(other) for example in examples for other, spans in example.spans.items() if spans})
    return Unreachable(
        f"No example has a span '{name}', so no token would be reached.{did_you_mean(name, known)} "
        f"They have: {', '.join(known) or 'none'}. {remark}"
    )
