"""Finds places among the tokens of one pass. This bookkeeping stays on the CPU."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.subject.interventions import EVERYWHERE, Onward, Positions
from toylab.subject.places import Places


class Stretch:
    """The new tokens of a pass. A row is an example, and has equally many columns for each branch in turn.

    `examples` numbers the rows. Each has `lengths` real tokens from the position `start` on, and then padding.
    `previous` has the token before each new one.
    """

    def __init__(
        self,
        places: Places,
        examples: Int[Tensor, " row"],
        start: Int[Tensor, " row"],
        lengths: Int[Tensor, " row"],
        previous: Int[Tensor, "row branch token"],
    ) -> None:
        self.places, self.examples, self._start, self.lengths = places, examples, start, lengths
        self._previous = previous
        _, self.branches, self.width = previous.shape
        self.positions = start[:, None] + torch.arange(self.width)
        self.real = self.positions < (start + lengths)[:, None]
        self.wanted: Bool[Tensor, "row branch"] | None = None
        """If set, places are found only in these branches of these rows."""

    def locate(self, where: Positions | Onward, branch: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows and columns of a place's tokens in one branch, and each one's index among its example's."""
        if isinstance(where, Onward):
            since_start = self.positions - self.places.first(where)[self.examples, None]
            named = self.real & (since_start >= 0)
            if where.after is not None:
                named &= self._previous[:, branch] == where.after
            row, column = named.nonzero(as_tuple=True)
            index = since_start[row, column]
        elif isinstance(where, str) and where == EVERYWHERE:
            row, column = self.real.nonzero(as_tuple=True)
            index = self.positions[row, column]
        else:
            columns = self.places.distinct(where)[self.examples] - self._start[:, None]
            row, index = ((columns >= 0) & (columns < self.lengths[:, None])).nonzero(as_tuple=True)
            column = columns[row, index]
        if self.wanted is not None:
            kept = self.wanted[row, branch]
            row, column, index = row[kept], column[kept], index[kept]
        return row, branch * self.width + column, index

    def columns(self, where: Positions) -> Int[Tensor, "row column"]:
        """The columns of a place that lies wholly in this pass, branch by branch. Absent positions get any column."""
        columns = (self.places.table(where)[self.examples] - self._start[:, None]).clamp(min=0)
        offsets = torch.arange(self.branches) * self.width
        return (offsets[:, None] + columns[:, None]).flatten(1)


def marked_first(marked: Bool[Tensor, "row column"]) -> Int[Tensor, "row picked"]:
    """Each row's marked columns. A row with fewer than another is filled up with some of its other columns."""
    return marked.byte().argsort(dim=1, descending=True)[:, : int(marked.sum(dim=1).max())]


def pick(values: Tensor, columns: Int[Tensor, "row column"]) -> Tensor:
    """Each row's own columns of `[row, column, ...]`."""
    return values[torch.arange(len(values))[:, None], columns]
