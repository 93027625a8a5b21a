"""Reads and edits, as immutable values. Layers, heads and neurons count from 1; `embed` is layer 0.

A place is a span's name, for all of its tokens; or a list of positions for each example; or `EVERYWHERE`; or,
for an edit, a rule that also reaches tokens not generated yet (`Onward`).
"""

import copy
import functools
import math
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from toylab.subject.arguments import is_many, listed, whole_number, whole_numbers
from toylab.subject.errors import BadRequest

EVERYWHERE = "*"
"""The place that is every token, generated ones included."""

Positions = str | Sequence[Sequence[int]]

SAME_DIRECTION = 1e-4
"""A row of a basis that is this close to the span of the others differs from it by rounding, and adds nothing."""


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

    def __post_init__(self) -> None:
        if isinstance(self.start, Onward):
            raise BadRequest("An Onward starts from a span's name or from positions, and not from another Onward.")
        _set(self, start=_place(self.start))
        if self.after is not None:
            _set(self, after=whole_number(self.after, "after, a token's id,"))


@dataclass(frozen=True)
class Read:
    """Asks for `[example, position, ...]`, with NaN where an example has fewer positions than another.

    Args:
        site: What to read. `attention` and `attention_logits` give `[head, key position]` for each position.
        where: A span's name, positions for each example, or `EVERYWHERE`.
        layer: Counts from 1. `embed` and `logits` take none.
        onto: A span's name. `attention` then gives `[head, span]`, the sum within each span of that name.
            It has NaN where an example has fewer of those spans than another.

    >>> Read("attention", "answer_query", 2, onto="needle").layer
    2
    """

    site: str
    where: Positions
    layer: int = 0
    onto: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _set(self, where=_place(self.where), layer=whole_number(self.layer, "layer"))


@dataclass(frozen=True, eq=False)
class Edit(ABC):
    """A change to the activations at a site. A subclass says in `combine` what the change is.

    Args:
        site: What to change. Edited `attention` is used as it is, and not normalised again.
        where: A span's name, positions for each example, `EVERYWHERE`, or an `Onward`.
        layer: Counts from 1; `embed` is layer 0.
        value: A number, one activation for all tokens, or `[example, position, ...]`: as a `Read` of this place
            returns it, or as `read_all` does. An axis of size 1 stands for every example, or every position.
            Results are differentiable in it, and in any other tensor or module that the edit holds.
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
    keys: Positions | Onward | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _set(self, where=_place(self.where), layer=whole_number(self.layer, "layer"))
        if not isinstance(self.value, int | float):
            _set(self, value=_tensor(self.value, "value"))
        if self.heads is not None:
            _set(self, heads=_heads_of_layer(self.heads, self.layer))
        if self.neurons is not None:
            _set(self, neurons=whole_numbers(self.neurons, "neurons"))
        if self.keys is not None:
            _set(self, keys=_place(self.keys))

    @abstractmethod
    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        """The new activations `[token, ...]`, each from its own old one: tokens come in batches of any examples."""

    def apply(self, old: Tensor, example: Int[Tensor, " token"], slot: Int[Tensor, " token"]) -> Tensor:
        """New activations for some tokens, given each one's example and its index among that example's positions."""
        value = torch.as_tensor(self.value)
        if value.ndim == old.ndim + 1:
            value = self._values_of_tokens(value, example, slot)
        if any(size not in (1, wanted) for size, wanted in zip(value.shape[::-1], old.shape[:0:-1], strict=False)):
            raise BadRequest(
                f"The value of the edit of '{self.site}' has the shape {list(torch.as_tensor(self.value).shape)}, "
                f"which does not end as an activation there does: {list(old.shape[1:])}."
            )
        new = self.combine(old, value.to(old))
        units = self.neurons if self.heads is None else self.heads
        if units is not None:
            # Only the activation shows how many neurons a layer has.
            if not all(1 <= unit <= old.shape[1] for unit in units):
                raise BadRequest(f"Neurons count from 1 to {old.shape[1]}, so {list(units)} cannot be edited.")
            named = torch.isin(torch.arange(1, old.shape[1] + 1), torch.tensor(units, dtype=torch.long))
            new = new.where(named.view(-1, *[1] * (old.ndim - 2)).to(old.device), old)
        if type(self) not in (Replace, Add, Remove, Swap):
            self._check_result(old, new)
        return new

    def changed(self, **fields: Any) -> Self:
        """A copy with other fields. Unlike `dataclasses.replace`, it suits a subclass with its own `__init__`."""
        other = copy.copy(self)
        _set(other, **fields)
        return other

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor that it holds is being optimised."""
        held = [value for name, value in vars(self).items() if name not in ("where", "keys")]
        return any(tensor.requires_grad for tensor in _tensors_in(held))

    def _values_of_tokens(self, value: Tensor, example: Tensor, slot: Tensor) -> Tensor:
        examples, positions = value.shape[:2]
        if positions == 1 or (slot < positions).all():
            picked = value[(example % examples).to(value.device), (slot % positions).to(value.device)]
            if not picked.isnan().any():
                return picked
        raise BadRequest(
            f"The edit of '{self.site}' reaches a new token for which it has no value. To edit every token that "
            "follows, give one activation, or one for each example as [example, 1, ...]."
        )

    def _check_result(self, old: Tensor, new: Tensor) -> None:
        """What a user's own `combine` gives would otherwise be broadcast, or be scored as a wrong answer."""
        name = f"{type(self).__name__}.combine"
        if not isinstance(new, Tensor) or new.shape[1:] != old.shape[1:] or len(new) not in (1, len(old)):
            raise BadRequest(f"{name} must return a tensor of the shape that it was given, {list(old.shape)}.")
        if (new.isnan() & old.isfinite()).any():
            raise BadRequest(f"{name} gave NaN at the site '{self.site}'.")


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
    """Takes out the part of `activation - value` that lies in a subspace: h - P (h - mean), where P projects onto it.

    Args:
        basis: Rows over the flattened activation that span the subspace, of any lengths and at any angles; or one
            direction. It follows the arguments of `Edit`.
        instead: If given, the part in this other subspace is taken out, rescaled to the same norm: a control.

    >>> Remove("resid_post", "needle", 1, 0.0, torch.eye(3)[:1]).combine(torch.ones(1, 3), torch.zeros(3))
    tensor([[0., 1., 1.]])
    """

    basis: Float[Tensor, "direction feature"]
    instead: Float[Tensor, "direction feature"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.site == "attention_logits":
            raise BadRequest("Hidden keys have logits of -inf, which cannot be projected. Use the site 'attention'.")
        _set(self, basis=_directions(self.basis, "basis"))
        if self.instead is not None:
            _set(self, instead=_directions(self.instead, "instead"))

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        centred = (old - value).flatten(1).float()

        def part(rows: Tensor, dual: Tensor) -> Tensor:
            if rows.shape[1] != centred.shape[1]:
                raise BadRequest(
                    f"The basis has the shape {list(rows.shape)}, and a direction at '{self.site}' is a row of "
                    f"{centred.shape[1]} numbers."
                )
            return centred @ dual.to(centred) @ rows.to(centred)

        own, *control = self._projections() if self.requires_grad else self._fixed_projections
        removed = part(*own)
        if control:
            removed = F.normalize(part(*control[0]), dim=1) * removed.norm(dim=1, keepdim=True)
        return old - removed.view_as(old).to(old)

    def _projections(self) -> list[tuple[Tensor, Tensor]]:
        return [_projection(rows) for rows in (self.basis, self.instead) if rows is not None]

    @functools.cached_property
    def _fixed_projections(self) -> list[tuple[Tensor, Tensor]]:
        """Each call of a subject works on a copy of the edit, so these last for one call."""
        return self._projections()


@dataclass(frozen=True, eq=False)
class Swap(Remove):
    """Takes the part in a subspace from `value`, and keeps the rest: h + P (value - h), an interchange intervention.

    Args:
        basis: Rows over the flattened activation that span the subspace, of any lengths and at any angles; or one
            direction. It follows the arguments of `Edit`.

    >>> Swap("resid_post", "needle", 1, 7.0, torch.eye(3)[:1]).combine(torch.ones(1, 3), torch.full((3,), 7.0))
    tensor([[7., 1., 1.]])
    """

    instead: None = field(default=None, init=False, repr=False)


def _projection(rows: Float[Tensor, "direction feature"]) -> tuple[Tensor, Float[Tensor, "feature direction"]]:
    """Unit rows and their dual. `x @ dual @ unit` is the part of x in the span of the rows."""
    unit = F.normalize(rows.double(), dim=1, eps=1e-30)
    return unit.float(), torch.linalg.pinv(unit, rtol=SAME_DIRECTION).float()


Condition = Sequence[Edit]
"""Edits that are applied together, in order. No edits is the clean run."""


def head_list(heads: Any, name: str = "heads") -> list[Head]:
    """Heads from pairs of a layer and a head, from names such as "L2H1", or from one of either."""
    found = []
    for head in [heads] if isinstance(heads, Head) else listed(heads, name):
        named = re.fullmatch(r"L(\d+)H(\d+)", head) if isinstance(head, str) else None
        numbers = [int(number) for number in named.groups()] if named else whole_numbers(head, name)
        if len(numbers) != 2:
            raise BadRequest(f"{name} takes a layer and a head for each, as in [Head(2, 1)], and not {head!r}.")
        found.append(Head(*numbers))
    return found


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for layer, head in head_list(heads):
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
    where = _place(where)
    return [Replace("z", where, layer, 0.0, heads=named) for layer, named in by_layer(heads).items()]


def knock_out(heads: Iterable[Head], where: Positions | Onward, keys: Positions | Onward) -> list[Edit]:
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
    where, keys = _place(where), _place(keys)
    return [
        Replace("attention_logits", where, layer, -math.inf, heads=named, keys=keys)
        for layer, named in by_layer(heads).items()
    ]


def _set(frozen: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def _place(where: Any) -> Any:
    """A list of lists is kept as it is, so that the edits that share it also share the work of checking it."""
    if isinstance(where, str | Onward):
        return where
    rows = where if isinstance(where, list | tuple) else listed(where, "A place")
    if all(isinstance(row, list | tuple | range) for row in rows):
        return rows
    if not all(map(is_many, rows)):
        raise BadRequest(
            f"A place is one span's name, or a list of positions for each example, and not {reprlib.repr(where)}. "
            "For position 3 of two examples, give [[3], [3]]."
        )
    return [listed(row, "A place") for row in rows]


def _heads_of_layer(heads: Any, layer: int) -> list[int]:
    """A `Head` is a pair of numbers, so it must not be read as two heads."""
    given = [heads] if isinstance(heads, Head) else listed(heads, "heads")
    if strangers := [head for head in given if isinstance(head, Head) and head.layer != layer]:
        raise BadRequest(f"The edit is of layer {layer}, and {strangers[0]} is not in it. Make one for each layer.")
    return [whole_number(head.head if isinstance(head, Head) else head, "heads") for head in given]


def _tensor(value: Any, name: str) -> Tensor:
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(each, Tensor) for each in value):
            return torch.stack(list(value))
        return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise BadRequest(f"{name} takes a number or one tensor, and not {reprlib.repr(value)}.") from None


def _directions(rows: Any, name: str) -> Float[Tensor, "direction feature"]:
    tensor = _tensor(rows, name)
    if not tensor.isfinite().all():
        raise BadRequest(f"{name} holds NaN or infinity. A read pads with NaN, so average one with nanmean.")
    return torch.atleast_2d(tensor).flatten(1)


def _tensors_in(thing: object) -> Iterator[Tensor]:
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, nn.Module):
        yield from thing.parameters()
    elif isinstance(thing, list | tuple | dict):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors_in(part)
