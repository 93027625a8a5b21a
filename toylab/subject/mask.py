"""Which slots of a cache with several branches each query sees, in memory that is linear in the cache's length."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from toylab.model.attention_rule import QUERIES_AT_ONCE, AttentionRule, Heads, View

SHARED = -1
"""The branch of slots that every branch sees."""
NEVER = torch.iinfo(torch.int32).max
"""The position of a slot that nothing may attend to."""
SMALL_TILE, KERNEL_BLOCK = 32, 512
"""Within a block of keys, a CPU's kernel also works out the later ones. Small tiles of queries leave out most."""
FEWEST_TOKENS_FOR_SMALL_TILES = 2048


@dataclass(frozen=True)
class Slots:
    """The position and the branch of the token in each slot of a cache."""

    positions: Int[Tensor, "#row slot"]
    branches: Int[Tensor, "#row slot"]

    @classmethod
    def of_prefixes(cls, lengths: Int[Tensor, " row"], slots: int) -> "Slots":
        """Each row's first tokens, which all branches share, and then padding."""
        positions = torch.arange(slots, dtype=torch.int32)
        positions = positions.where(positions < lengths[:, None], NEVER)
        return cls(positions, torch.full_like(positions, SHARED, dtype=torch.int16))

    def __len__(self) -> int:
        return self.positions.shape[1]

    def extended(self, positions: Int[Tensor, "row new"], branches: Int[Tensor, " new"]) -> "Slots":
        return Slots(
            torch.cat([self.positions, positions.to(self.positions.dtype)], dim=1),
            torch.cat([self.branches, branches.to(self.branches.dtype).expand_as(positions)], dim=1),
        )

    def of_rows(self, rows: Int[Tensor, " row"]) -> "Slots":
        return Slots(self.positions[rows], self.branches[rows])

    def last(self, count: int) -> "Slots":
        """The last so many slots. If there are fewer, padding comes before them."""
        before = (count - len(self), 0)
        return Slots(F.pad(self.positions, before, value=NEVER), F.pad(self.branches, before, value=SHARED))

    def first_in_use(self) -> int:
        return int((self.positions.amin(dim=0) != NEVER).byte().argmax())

    def first_within(self, window: int | None, query_positions: Int[Tensor, "#row query"]) -> int:
        """The first slot that lies in the window of one of these queries, or of a later one."""
        if window is None:
            return 0
        oldest = query_positions.amin(dim=1, keepdim=True) - window
        reached = (self.positions > oldest) & (self.positions != NEVER)
        return int(reached.any(dim=0).byte().argmax())

    def view(
        self,
        query_positions: Int[Tensor, "#row query"],
        query_branches: Int[Tensor, "#row query"],
        window: int | None,
        slots: slice = slice(None),
    ) -> View:
        """A query sees the slots of its own branch or of `SHARED`, up to its own position."""
        positions = self.positions[:, None, slots]
        branches = self.branches[:, None, slots]
        visible = (branches == SHARED) | (branches == query_branches[:, :, None])
        visible = visible & (positions <= query_positions[:, :, None])
        if window is not None:
            visible &= positions > query_positions[:, :, None] - window
        return View(query_positions, positions[:, 0].long(), visible)

    def to(self, device: torch.device) -> "Slots":
        return Slots(self.positions.to(device), self.branches.to(device))


@dataclass(frozen=True)
class Mask:
    """What the queries of one pass see. They belong to the last of the slots.

    `causal` says that there is one branch and no padding before the queries, so a kernel may do without a mask.
    """

    slots: Slots
    query_positions: Int[Tensor, "#row query"]
    causal: bool
    _short: dict[tuple[int | None, torch.device], tuple[slice, View]] = field(default_factory=dict)

    @classmethod
    def of_sequence(cls, length: int, cached: int = 0) -> "Mask":
        return cls(Slots.of_prefixes(torch.tensor([length]), length), torch.arange(cached, length)[None], causal=True)

    def attend(self, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        if self.causal and _small_tiles_pay(q):
            return _attend_in_small_tiles(q, k, v, rule)
        if self.causal and not rule.needs_mask(q, k):
            return rule.attend_causally(q, k, v)
        parts = [
            rule.attend(q[:, queries], k[:, slots], v[:, slots], view)
            for queries, slots, view in self._tiles(rule.window, q.device)
        ]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def view(self, queries: Int[Tensor, "#row query"], window: int | None, slots: slice = slice(None)) -> View:
        """What the queries with these indices see of a run of slots."""
        branches = self.slots.branches[0, queries - self.query_positions.shape[1]]
        rows = max(len(queries), len(self.query_positions))
        positions = self.query_positions.expand(rows, -1).gather(1, queries.expand(rows, -1))
        return self.slots.view(positions, branches, window, slots)

    def _tiles(self, window: int | None, device: torch.device) -> Iterator[tuple[slice, slice, View]]:
        """A few queries at a time, with the run of slots that they can reach."""
        count = self.query_positions.shape[1]
        if count <= QUERIES_AT_ONCE:  # Every layer would work out the same.
            if (window, device) not in self._short:
                slots = self._reach(0, count, window)
                self._short[window, device] = slots, self._to(device)._view_of_run(0, count, window, slots)
            yield slice(None), *self._short[window, device]
            return
        moved = self._to(device)  # The views are large, so they are made where they are used.
        for first in range(0, count, QUERIES_AT_ONCE):
            stop = min(first + QUERIES_AT_ONCE, count)
            slots = self._reach(first, stop, window)
            yield slice(first, stop), slots, moved._view_of_run(first, stop, window, slots)

    def _reach(self, first: int, stop: int, window: int | None) -> slice:
        earlier = len(self.slots) - self.query_positions.shape[1]
        start = self.slots.first_within(window, self.query_positions[:, first:stop])
        return slice(min(start, earlier + first), earlier + stop)

    def _view_of_run(self, first: int, stop: int, window: int | None, slots: slice) -> View:
        return self.view(torch.arange(first, stop, device=self.query_positions.device)[None], window, slots)

    def _to(self, device: torch.device) -> "Mask":
        return Mask(self.slots.to(device), self.query_positions.to(device), self.causal)


def _small_tiles_pay(q: Heads) -> bool:
    rows, count = q.shape[:2]
    suits = SMALL_TILE < count <= KERNEL_BLOCK and rows * count >= FEWEST_TOKENS_FOR_SMALL_TILES
    return suits and q.is_cpu and not torch.is_grad_enabled()


def _attend_in_small_tiles(q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
    """`rule.attend_causally`. A tile's keys come to a round number, which suits the kernel."""
    earlier = k.shape[1] - q.shape[1]
    ends = [0, *range(SMALL_TILE - earlier % SMALL_TILE, q.shape[1], SMALL_TILE), q.shape[1]]
    parts = [
        rule.attend_causally(q[:, first:stop], k[:, : earlier + stop], v[:, : earlier + stop])
        for first, stop in pairwise(ends)
    ]
    return torch.cat(parts, dim=1)
