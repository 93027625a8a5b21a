"""Attention over a cache that holds several branches, in memory that is linear in its length."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.model.decoder import Heads

SHARED = -1
"""The branch of slots that every branch sees."""
NEVER = torch.iinfo(torch.int32).max
"""The position of a slot that nothing may attend to."""
QUERIES_AT_ONCE = 256

Visible = Bool[Tensor, "#row query slot"]


@dataclass(frozen=True)
class AttentionRule:
    """How one layer attends. With a `window`, a token sees that many, itself included."""

    scale: float
    window: int | None = None
    softcap: float | None = None


@dataclass(frozen=True)
class Mask:
    """Which slots of the cache a pass's queries see: those of their branch or `SHARED`, up to their own position.

    The queries belong to the last slots. `causal` says that there is one branch and no earlier slot.
    """

    slot_positions: Int[Tensor, "#row slot"]
    slot_branches: Int[Tensor, " slot"]
    query_positions: Int[Tensor, "#row query"]
    causal: bool
    _short: dict[int | None, tuple[slice, Visible]] = field(default_factory=dict)

    @classmethod
    def of_sequence(cls, length: int) -> "Mask":
        positions = torch.arange(length)[None]
        return cls(positions, torch.full((length,), SHARED), positions, causal=True)

    def visible(self, queries: Int[Tensor, "#row query"], window: int | None, slots: slice = slice(None)) -> Visible:
        own_branch = self.slot_branches[queries - self.query_positions.shape[1]][:, :, None]
        position = self.query_positions.expand(max(len(queries), len(self.query_positions)), -1)
        position = position.gather(1, queries.expand(len(position), -1))[:, :, None]
        branches, positions = self.slot_branches[slots], self.slot_positions[:, None, slots]
        seen = ((branches == SHARED) | (branches == own_branch)) & (positions <= position)
        return seen if window is None else seen & (positions > position - window)

    def blocks(self, window: int | None, device: torch.device) -> Iterator[tuple[slice, slice, Visible]]:
        """A few queries at a time, with the run of slots that they can reach and the mask between them."""
        count = self.query_positions.shape[1]
        if count <= QUERIES_AT_ONCE:  # Every layer would work out the same.
            if window not in self._short:
                self._short[window] = self._block(0, count, window)
            yield slice(None), *self._short[window]
            return
        # The masks are large, so they are made where they are used.
        moved = Mask(
            self.slot_positions.to(device), self.slot_branches.to(device), self.query_positions.to(device), self.causal
        )
        for first in range(0, count, QUERIES_AT_ONCE):
            stop = min(first + QUERIES_AT_ONCE, count)
            yield slice(first, stop), *moved._block(first, stop, window)

    def _block(self, first: int, stop: int, window: int | None) -> tuple[slice, Visible]:
        earlier = len(self.slot_branches) - self.query_positions.shape[1]
        start = 0
        if window is not None:
            oldest = self.query_positions[:, first:stop].amin(dim=1, keepdim=True) - window
            reached = (self.slot_positions > oldest) & (self.slot_positions != NEVER)
            start = min(int(reached.any(dim=0).byte().argmax()), earlier + first)
        slots = slice(start, earlier + stop)
        return slots, self.visible(torch.arange(first, stop, device=self.slot_branches.device)[None], window, slots)


def attend(q: Heads, k: Heads, v: Heads, sight: Mask, rule: AttentionRule) -> Heads:
    """Keys and values may have fewer heads than the queries, each for a group of neighbours."""
    group = q.shape[2] // k.shape[2]
    if sight.causal and rule.softcap is None and (rule.window or NEVER) >= k.shape[1]:
        # With enable_gqa, a GPU may fall back on the kernel that forms the whole matrix.
        k, v = (x.repeat_interleave(group, dim=2) if group > 1 else x for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=rule.scale).transpose(1, 2)
    parts = []
    for queries, slots, visible in sight.blocks(rule.window, q.device):
        parts.append(_attend_block(q[:, queries], k[:, slots], v[:, slots], visible.to(q.device), rule, group))
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def attention_weights(
    q: Heads, k: Heads, visible: Visible, rule: AttentionRule
) -> Float[Tensor, "row query head slot"]:
    grouped = q.float().unflatten(2, (k.shape[2], -1))
    logits = rule.scale * einsum(grouped, k.float(), "row q kv group dim, row slot kv dim -> row q kv group slot")
    if rule.softcap is not None:
        logits = rule.softcap * (logits / rule.softcap).tanh()
    # Padding may see no slot at all, and minus infinity would make its row NaN.
    hidden = ~visible[:, :, None].to(q.device)
    return logits.flatten(2, 3).masked_fill(hidden, -1e38).softmax(dim=-1)


def _attend_block(q: Heads, k: Heads, v: Heads, visible: Visible, rule: AttentionRule, group: int) -> Heads:
    if rule.softcap is not None:
        weights = attention_weights(q, k, visible, rule).to(v.dtype).unflatten(2, (-1, group))
        return einsum(weights, v, "row q kv group slot, row slot kv dim -> row q kv group dim").flatten(2, 3)
    # A group's heads become more queries of one head, so its keys and values are not copied.
    q = rearrange(q, "row query (kv group) dim -> row kv (group query) dim", group=group)
    mask = repeat(visible, "row query slot -> row 1 (group query) slot", group=group)
    z = F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), mask, scale=rule.scale)
    return rearrange(z, "row kv (group query) dim -> row query (kv group) dim", group=group)
