"""The one definition of attention. Training, generation and every study use it, on toy and pretrained models."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Heads = Float[Tensor, "batch token head dim"]
Pattern = Float[Tensor, "batch query head key"]
Distance = Int[Tensor, "#batch query key"]


@dataclass(frozen=True)
class View:
    """Where some queries and keys are, and which keys each query may see."""

    query_positions: Int[Tensor, "#batch query"]
    key_positions: Int[Tensor, "#batch key"]
    visible: Bool[Tensor, "#batch query key"]

    @classmethod
    def causal(cls, queries: int, keys: int, window: int | None, device: torch.device) -> "View":
        """One sequence, in which the queries belong to the last tokens."""
        positions = torch.arange(keys, device=device)[None]
        visible = torch.ones(1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
        if window is not None:
            visible = visible.triu(keys - queries - window + 1)
        return cls(positions[:, keys - queries :], positions, visible)

    @property
    def distance(self) -> Distance:
        """How many tokens each key lies before each query; 0 for a key that is hidden."""
        return (self.query_positions[:, :, None] - self.key_positions[:, None]) * self.visible

    def to(self, device: torch.device) -> "View":
        return View(self.query_positions.to(device), self.key_positions.to(device), self.visible.to(device))


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns queries and keys into attention. There may be fewer key heads, each for a group of heads.

    Args:
        scale: Multiplies the product of a query and a key.
        window: If given, a token sees only that many, itself included.
        softcap: If given, logits are squashed by a tanh to stay within it.
        bias: If given, takes the distances `[batch, query, key]` back from each query to each key, and returns what
            to add to the logits, as `[batch, query, head, key]`. It may have weights that are trained.

    >>> x = torch.zeros(1, 3, 1, 4)
    >>> AttentionRule(scale=0.5, window=2).logits(x, x, View.causal(3, 3, 2, x.device))[0, 2, 0].tolist()
    [-inf, 0.0, 0.0]
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    bias: Callable[[Distance], Pattern] | None = None

    def logits(self, q: Heads, k: Heads, view: View) -> Pattern:
        """The input of the softmax, in float32, with minus infinity for keys that are hidden."""
        grouped = q.float().unflatten(2, (k.shape[2], -1))
        products = einsum(grouped, k.float(), "batch q kv group dim, batch k kv dim -> batch q kv group k")
        logits = self.scale * products.flatten(2, 3)
        if self.softcap is not None:
            logits = self.softcap * (logits / self.softcap).tanh()
        if self.bias is not None:
            logits = logits + self.bias(view.distance)
        return logits.masked_fill(~view.visible[:, :, None], -math.inf)

    def attend(self, q: Heads, k: Heads, v: Heads, view: View) -> Heads:
        """`mix(softmax(logits), v)`, by a fused kernel if there is one for this rule."""
        if self.softcap is not None:
            return mix(softmax(self.logits(q, k, view)), v)
        group = q.shape[2] // k.shape[2]
        # A group's heads become more queries of one head, so its keys and values are not copied.
        fold = "batch query (kv group) last -> batch kv (group query) last"
        if self.bias is None:
            mask = repeat(view.visible, "batch query key -> batch 1 (group query) key", group=group)
        else:
            offsets = self.bias(view.distance).to(q.dtype).where(view.visible[:, :, None], -math.inf)
            mask = rearrange(offsets.expand(-1, -1, q.shape[2], -1), fold, group=group)
        z = self._fused(rearrange(q, fold, group=group), k.transpose(1, 2), v.transpose(1, 2), mask)
        return rearrange(z, "batch kv (group query) dim -> batch query (kv group) dim", group=group)

    def needs_mask(self, tokens: int) -> bool:
        """Whether a sequence of this length needs more than the causal mask that kernels have built in."""
        return self.softcap is not None or self.bias is not None or (self.window or tokens) < tokens

    def attend_causally(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """Attention over one sequence, in which the queries belong to the last of the keys' tokens."""
        queries, keys = q.shape[1], k.shape[1]
        # The built-in mask would align fewer queries with the first tokens.
        if queries < keys or self.needs_mask(keys):
            return self.attend(q, k, v, View.causal(queries, keys, self.window, q.device))
        if (group := q.shape[2] // k.shape[2]) > 1:
            # With enable_gqa, a GPU may fall back on the kernel that forms the whole matrix.
            k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
        return self._fused(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None).transpose(1, 2)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        with without_replanning() if q.is_cuda and not torch.compiler.is_compiling() else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=self.scale)


def softmax(logits: Pattern) -> Pattern:
    """Attention weights. A query that sees no key at all gets zeros, where torch would give NaN."""
    blind = logits.isneginf().all(dim=-1, keepdim=True)
    return logits.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0)


def mix(weights: Pattern, v: Heads) -> Heads:
    """Each head's weighted sum of its values."""
    grouped = weights.to(v.dtype).unflatten(2, (v.shape[2], -1))
    return einsum(grouped, v, "batch q kv group k, batch k kv dim -> batch q kv group dim").flatten(2, 3)


def without_replanning() -> AbstractContextManager:
    """Keeps attention off cuDNN, which builds a plan for each new length, and so for each generated token."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
