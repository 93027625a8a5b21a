"""Reads and edits, as immutable values. Layers, heads and neurons count from 1; `embed` is layer 0.

A place is a span's name, for all of its tokens; or a list of positions for each example; or `EVERYWHERE`; or,
for an edit, a rule that also reaches tokens not generated yet (`Onward`).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

HEAD_SITES = ("q", "k", "v", "z")
"""Sites with a vector for each head. Queries and keys are taken after normalisation and rotation."""
PATTERN_SITES = ("attention_logits", "attention")
"""Sites with a number for each head and key: before the softmax, and after it."""
SITES = ("embed", "attn_input", *HEAD_SITES, "attn_out", "resid_mid", "mlp_input", "neurons", "mlp_out", "resid_post")
"""Sites with an activation for each token. An edit of an `_input` changes the stream for that reader alone."""

EVERYWHERE = "*"
"""The place that is every token, generated ones included."""

Positions = str | Sequence[Sequence[int]]


class Head(NamedTuple):
    """An attention head. Both numbers count from 1.

    >>> print(Head(layer=3, head=1))
    L3H1
    """

    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


@dataclass(frozen=True)
class Onward:
    """The place of an edit that holds from some token on, for generated tokens too.

    Args:
        start: A span's name, or positions for each example. The edit begins at the first of them.
        after: A token's id. If given, only the tokens that directly follow that token are edited.

    >>> zero_heads([Head(2, 1)], Onward("trace"))[0].where
    Onward(start='trace', after=None)
    """

    start: Positions
    after: int | None = None


@dataclass(frozen=True)
class Read:
    """Asks for `[example, position, ...]`, with NaN where an example has fewer positions than another.

    Args:
        site: What to read. `attention` and `attention_logits` give `[head, key position]` for each position.
        where: A span's name, positions for each example, or `EVERYWHERE`.
        layer: Counts from 1. `embed` and `logits` take none.
        onto: A span's name. `attention` then gives `[head, span]`, the sum within each span of that name.

    >>> Read("attention", "answer_query", 2, onto="needle").layer
    2
    """

    site: str
    where: Positions
    layer: int = 0
    onto: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Edit(ABC):
    """A change to the activations at a site. A subclass says in `combine` what the change is.

    Args:
        site: What to change. Edited `attention` is used as it is, and not normalised again.
        where: A span's name, positions for each example, `EVERYWHERE`, or an `Onward`.
        layer: Counts from 1; `embed` is layer 0.
        value: A number, one activation for all tokens, or `[example, position, ...]` as a `Read` returns it.
            Results are differentiable in it.
        heads: If given, only these heads are changed.
        neurons: If given, only these of the site `neurons` are changed. They count from 1.
        keys: If given, attention is changed only towards the tokens of this place.

    >>> class Scale(Edit):
    ...     def combine(self, old, value):
    ...         return old * value
    >>> halve = Scale("z", "needle", 1, 0.5, heads=[2])
    """

    site: str
    where: Positions | Onward
    layer: int
    value: Tensor | float
    heads: Sequence[int] | None = field(default=None, kw_only=True)
    neurons: Sequence[int] | None = field(default=None, kw_only=True)
    keys: Positions | None = field(default=None, kw_only=True)

    @abstractmethod
    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        """The new activations `[token, ...]`."""

    def apply(self, old: Tensor, example: Int[Tensor, " token"], slot: Int[Tensor, " token"]) -> Tensor:
        """New activations for some tokens, given each one's example and its index among that example's positions."""
        value = torch.as_tensor(self.value)
        if value.ndim == old.ndim + 1:
            value = value[example.to(value.device), slot.to(value.device)]
        new = self.combine(old, value.to(old))
        units = self.neurons if self.heads is None else self.heads
        if units is None:
            return new
        named = torch.isin(torch.arange(1, old.shape[1] + 1), torch.tensor(list(units), dtype=torch.long))
        return new.where(named.view(-1, *[1] * (old.ndim - 2)).to(old.device), old)


class Replace(Edit):
    """Puts `value` in place of the activations. The arguments are those of `Edit`.

    >>> silence = Replace("neurons", "needle", 1, 0.0, neurons=[3, 7])
    """

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return value.expand_as(old)


class Add(Edit):
    """Adds `value` to the activations. The arguments are those of `Edit`.

    >>> look_harder = Add("attention_logits", "answer_query", 2, 3.0, heads=[1], keys="needle")
    """

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return old + value


@dataclass(frozen=True, eq=False)
class Remove(Edit):
    """Takes out the part of `activation - value` that lies in a subspace: h - U U^T (h - mean).

    Args:
        basis: Orthonormal rows over the flattened activation. It follows the arguments of `Edit`.
        instead: If given, the part in this other subspace is taken out, rescaled to the same norm: a control.

    >>> Remove("resid_post", "needle", 1, 0.0, torch.eye(3)[:1]).combine(torch.ones(1, 3), torch.zeros(3))
    tensor([[0., 1., 1.]])
    """

    basis: Float[Tensor, "direction feature"]
    instead: Float[Tensor, "direction feature"] | None = None

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        centred = (old - value).flatten(1).float()

        def part(basis: Tensor) -> Tensor:
            return centred @ basis.to(centred).T @ basis.to(centred)

        removed = part(self.basis)
        if self.instead is not None:
            removed = F.normalize(part(self.instead), dim=1) * removed.norm(dim=1, keepdim=True)
        return old - removed.view_as(old).to(old)


Condition = Sequence[Edit]
"""Edits that are applied together, in order. No edits is the clean run."""


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for layer, head in heads:
        grouped.setdefault(layer, []).append(head)
    return grouped


def zero_heads(heads: Iterable[Head], where: Positions | Onward) -> list[Edit]:
    """Zero some heads' outputs, before the output projection.

    Args:
        heads: Pairs of a layer and a head.
        where: The tokens at which they are silent.

    Returns:
        One edit for each layer.

    >>> [edit.heads for edit in zero_heads([Head(1, 2), Head(1, 3), Head(2, 1)], "answer_query")]
    [[2, 3], [1]]
    """
    return [Replace("z", where, layer, 0.0, heads=named) for layer, named in by_layer(heads).items()]


def knock_out(heads: Iterable[Head], where: Positions | Onward, keys: Positions) -> list[Edit]:
    """Stop some heads attending from one place to another. The keys that are left share out all the attention.

    Args:
        heads: Pairs of a layer and a head.
        where: The tokens whose queries are blocked.
        keys: The tokens that they no longer see. A head that is left with none gives zero.

    Returns:
        One edit for each layer.

    >>> [(edit.site, edit.value) for edit in knock_out([Head(2, 1)], "answer_query", keys="needle")]
    [('attention_logits', -inf)]
    """
    return [
        Replace("attention_logits", where, layer, -math.inf, heads=named, keys=keys)
        for layer, named in by_layer(heads).items()
    ]
