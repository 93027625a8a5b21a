"""Reads and edits, as immutable values. Layers and heads count from 1; `embed` is layer 0.

A place is a span's name, for all of its tokens; or a list of positions for each example; or, for an edit,
a rule that also reaches tokens not generated yet (`Onward`).
"""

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
SITES = ("embed", *HEAD_SITES, "attn_out", "resid_mid", "mlp_out", "resid_post")
READ_ONLY_SITES = ("attention", "logits")

Positions = str | Sequence[Sequence[int]]


class Head(NamedTuple):
    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


@dataclass(frozen=True)
class Onward:
    """Every token from the first of `start` on; with `after`, only those that follow that token."""

    start: Positions
    after: int | None = None


@dataclass(frozen=True)
class Read:
    """Asks for `[example, position, ...]`, with NaN where an example has fewer positions than another.

    `attention` gives `[head, key position]` for each position, or with `onto`, `[head, span]`: the sum
    within each span of that name. `logits` takes no layer.
    """

    site: str
    where: Positions
    layer: int = 0
    onto: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Edit(ABC):
    """A change to the activations at a site, of all heads unless `heads` names some.

    `value` is a number, one activation for all tokens, or `[example, position, ...]` as a `Read` returns it.
    Results are differentiable in it.
    """

    site: str
    where: Positions | Onward
    layer: int
    value: Tensor | float
    heads: Sequence[int] | None = field(default=None, kw_only=True)

    @abstractmethod
    def combine(self, old: Tensor, value: Tensor) -> Tensor: ...

    def apply(self, old: Tensor, example: Int[Tensor, " token"], slot: Int[Tensor, " token"]) -> Tensor:
        """New activations for some tokens, given each one's example and its index among that example's positions."""
        value = torch.as_tensor(self.value)
        if value.ndim == old.ndim + 1:
            value = value[example.to(value.device), slot.to(value.device)]
        new = self.combine(old, value.to(old))
        if self.heads is None:
            return new
        named = torch.tensor([head in self.heads for head in range(1, old.shape[1] + 1)], device=old.device)
        return new.where(named[:, None], old)


class Replace(Edit):
    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return value.expand_as(old)


class Add(Edit):
    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return old + value


@dataclass(frozen=True, eq=False)
class Remove(Edit):
    """Takes out the part of `activation - value` that lies in a subspace: h - U U^T (h - mean).

    `basis` has orthonormal rows over the flattened activation. With `instead`, the part in that other subspace is
    taken out, rescaled to the same norm: a control.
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
    """Zero these heads' outputs before the output projection."""
    return [Replace("z", where, layer, 0.0, heads=named) for layer, named in by_layer(heads).items()]
