"""Which slots of a cache with several branches each query sees, in memory that is linear in the cache's length."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads, View

SHARED = -1
"""The branch of slots that every branch sees."""
NEVER = torch.iinfo(torch.int32).max
"""The position of a slot that nothing may attend to."""
QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Mask:
    """A pass's queries see the slots of their own branch or of `SHARED`, up to their own position.

    The queries belong to the last slots. `causal` says that there is one branch and no earlier slot.
    """

    slot_positions: Int[Tensor, "#row slot"]
    slot_branches: Int[Tensor, " slot"]
    query_positions: Int[Tensor, "#row query"]
    causal: bool
    _short: dict[tuple[int | None, torch.device], tuple[slice, View]] = field(default_factory=dict)

    @classmethod
    def of_sequence(cls, length: int, cached: int = 0) -> "Mask":
        positions = torch.arange(length)[None]
        return cls(positions, torch.full((length,), SHARED), positions[:, cached:], causal=not cached)

    def attend(self, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        if self.causal and not rule.needs_mask(k.shape[1]):
            return rule.attend_causally(q, k, v)
        parts = [
            rule.attend(q[:, queries], k[:, slots], v[:, slots], view)
            for queries, slots, view in self._tiles(rule.window, q.device)
        ]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def view(self, queries: Int[Tensor, "#row query"], window: int | None, slots: slice = slice(None)) -> View:
        """What the queries with these indices see of a run of slots."""
        own_branch = self.slot_branches[queries - self.query_positions.shape[1]][:, :, None]
        rows = max(len(queries), len(self.query_positions))
        own_positions = self.query_positions.expand(rows, -1).gather(1, queries.expand(rows, -1))
        branches, positions = self.slot_branches[slots], self.slot_positions[:, slots]
        visible = ((branches == SHARED) | (branches == own_branch)) & (positions[:, None] <= own_positions[:, :, None])
        if window is not None:
            visible &= positions[:, None] > own_positions[:, :, None] - window
        return View(own_positions, positions, visible)

    def _tiles(self, window: int | None, device: torch.device) -> Iterator[tuple[slice, slice, View]]:
        """A few queries at a time, with the run of slots that they can reach."""
        count = self.query_positions.shape[1]
        if count <= QUERIES_AT_ONCE:  # Every layer would work out the same.
            if (window, device) not in self._short:
                slots, view = self._tile(0, count, window)
                self._short[window, device] = slots, view.to(device)
            yield slice(None), *self._short[window, device]
            return
        # The views are large, so they are made where they are used.
        moved = Mask(
            self.slot_positions.to(device), self.slot_branches.to(device), self.query_positions.to(device), self.causal
        )
        for first in range(0, count, QUERIES_AT_ONCE):
            stop = min(first + QUERIES_AT_ONCE, count)
            yield slice(first, stop), *moved._tile(first, stop, window)

    def _tile(self, first: int, stop: int, window: int | None) -> tuple[slice, View]:
        earlier = len(self.slot_branches) - self.query_positions.shape[1]
        start = 0
        if window is not None:
            oldest = self.query_positions[:, first:stop].amin(dim=1, keepdim=True) - window
            reached = (self.slot_positions > oldest) & (self.slot_positions != NEVER)
            start = min(int(reached.any(dim=0).byte().argmax()), earlier + first)
        slots = slice(start, earlier + stop)
        return slots, self.view(torch.arange(first, stop, device=self.slot_branches.device)[None], window, slots)
