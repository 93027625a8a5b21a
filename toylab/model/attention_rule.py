"""The one definition of attention. Training, generation and every study use it, on toy and pretrained models."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Heads = Float[Tensor, "batch token head dim"]
Pattern = Float[Tensor, "batch query head key"]
Distance = Int[Tensor, "#batch query key"]

QUERIES_AT_ONCE = 256
"""Where a mask is needed, it is made for so many queries at a time."""
FEW_QUERIES = 16
"""A GPU's masked kernel leaves most of it idle with no more queries than this, and two plain products do not."""


@dataclass(frozen=True)
class View:
    """Where some queries and keys are, and which keys each query may see."""

    query_positions: Int[Tensor, "#batch query"]
    key_positions: Int[Tensor, "#batch key"]
    visible: Bool[Tensor, "#batch query key"]
    _offsets: dict[object, Tensor] = field(default_factory=dict, repr=False, compare=False)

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

    def offsets(
        self, dtype: torch.dtype, group: int, hidden: float = -math.inf
    ) -> Float[Tensor, "#batch 1 #group_query key"]:
        """What is added to the logits, with the queries repeated for a group of heads. Layers share it."""
        key = dtype, group, hidden
        if key not in self._offsets:
            offsets = torch.zeros_like(self.visible, dtype=dtype).masked_fill_(~self.visible, hidden)
            copies = group if self.visible.shape[1] > 1 else 1
            self._offsets[key] = repeat(offsets, "batch query key -> batch 1 (group query) key", group=copies)
        return self._offsets[key]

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
        sinks: If given, one more logit for each head. It takes its share of the softmax, and has no value.

    >>> x = torch.zeros(1, 3, 1, 4)
    >>> AttentionRule(scale=0.5, window=2).logits(x, x, View.causal(3, 3, 2, x.device))[0, 2, 0].tolist()
    [-inf, 0.0, 0.0]
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    bias: Callable[[Distance], Pattern] | None = None
    sinks: Float[Tensor, " head"] | None = None

    @property
    def has_kernel(self) -> bool:
        """Whether a fused kernel can apply this rule."""
        return self.softcap is None and self.sinks is None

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

    def weights(self, logits: Pattern) -> Pattern:
        """Attention from its logits. With sinks, a row sums to less than 1."""
        if self.sinks is None:
            return softmax(logits)
        sinks = self.sinks.to(logits)[:, None].expand(*logits.shape[:-1], 1)
        return torch.cat([logits, sinks], dim=-1).softmax(dim=-1)[..., :-1]

    def attend(self, q: Heads, k: Heads, v: Heads, view: View) -> Heads:
        """`mix(weights(logits), v)`, by a fused kernel if there is one for this rule."""
        plain = self.bias is None and self.sinks is None
        if q.is_cuda and q.shape[1] <= FEW_QUERIES and plain and not torch.is_grad_enabled():
            return self._attend_by_products(q, k, v, view)
        if not self.has_kernel:
            return mix(self.weights(self.logits(q, k, view)), v)
        group = q.shape[2] // k.shape[2]
        if self.bias is None:
            return self._attend_in_groups(q, k, v, view.offsets(q.dtype, group))
        offsets = self.bias(view.distance).to(q.dtype).where(view.visible[:, :, None], -math.inf)
        return self._attend_in_groups(q, k, v, _fold(offsets.expand(-1, -1, q.shape[2], -1), group))

    def needs_mask(self, q: Heads, k: Heads) -> bool:
        """Whether the last tokens of a sequence need more than what kernels have built in."""
        queries, keys = q.shape[1], k.shape[1]
        windowed = self.window is not None and self.window < keys
        # Only a GPU's kernels can align several queries with the last keys, which is worth it for many.
        aligned = queries in (1, keys) or (q.is_cuda and queries > QUERIES_AT_ONCE)
        return not self.has_kernel or self.bias is not None or windowed or not aligned

    def attend_causally(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """Attention over one sequence, in which the queries belong to the last of the keys' tokens."""
        queries, keys = q.shape[1], k.shape[1]
        if self.needs_mask(q, k):
            return self.attend(q, k, v, View.causal(queries, keys, self.window, q.device))
        if queries == 1:
            return self._attend_in_groups(q, k, v, None)
        if (group := q.shape[2] // k.shape[2]) > 1:
            # With enable_gqa, a GPU may fall back on the kernel that forms the whole matrix.
            k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if queries == keys:
            return self._fused(q, k, v, is_causal=True).transpose(1, 2)
        from torch.nn.attention.bias import causal_lower_right  # It loads the compiler, which takes seconds.

        return self._fused(q, k, v, causal_lower_right(queries, keys)).transpose(1, 2)

    def _attend_in_groups(self, q: Heads, k: Heads, v: Heads, offsets: Tensor | None) -> Heads:
        group = q.shape[2] // k.shape[2]
        z = self._fused(_fold(q, group), k.transpose(1, 2), v.transpose(1, 2), offsets)
        return _unfold(z, group)

    def _attend_by_products(self, q: Heads, k: Heads, v: Heads, view: View) -> Heads:
        """The logits are in float32, and yet the keys are never copied to that precision."""
        group = q.shape[2] // k.shape[2]
        queries, keys = _fold(q, group).flatten(0, 1), k.permute(0, 2, 3, 1).flatten(0, 1)
        products = queries @ keys if q.dtype == torch.float32 else torch.bmm(queries, keys, out_dtype=torch.float32)
        products, scale = products.unflatten(0, (len(q), -1)), self.scale
        if self.softcap is not None:
            products, scale = (products * (scale / self.softcap)).tanh(), self.softcap
        # A finite offset, since padding may see no key at all, and its NaN would get into the cache.
        logits = view.offsets(torch.float32, group, hidden=-1e30).add(products, alpha=scale)
        return _unfold(logits.softmax(dim=-1).to(v.dtype) @ v.transpose(1, 2), group)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        with without_replanning() if q.is_cuda and not torch.compiler.is_compiling() else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=self.scale)


def _fold(per_head: Float[Tensor, "batch query head last"], group: int) -> Float[Tensor, "batch kv group_query last"]:
    """A group's heads become more queries of one head, so that its keys and values are not copied."""
    return rearrange(per_head, "batch query (kv group) last -> batch kv (group query) last", group=group)


def _unfold(z: Float[Tensor, "batch kv group_query dim"], group: int) -> Heads:
    return rearrange(z, "batch kv (group query) dim -> batch query (kv group) dim", group=group)


def softmax(logits: Pattern) -> Pattern:
    """Attention weights. A query that sees no key at all gets zeros, where torch would give NaN."""
    blind = logits.amax(dim=-1, keepdim=True).isneginf()
    if logits.is_cpu and not blind.any():  # A GPU would have to be waited for.
        return logits.softmax(dim=-1)
    return logits.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0)


def mix(weights: Pattern, v: Heads) -> Heads:
    """Each head's weighted sum of its values."""
    grouped = weights.to(v.dtype).unflatten(2, (v.shape[2], -1))
    return einsum(grouped, v, "batch q kv group k, batch k kv dim -> batch q kv group dim").flatten(2, 3)


def without_replanning() -> AbstractContextManager:
    """Keeps attention off cuDNN, which builds a plan for each new length, and so for each generated token."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
