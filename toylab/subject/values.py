"""Works out which part of an edit's value goes to which token, or refuses the value.

For a site whose activation is `[...]`, a value may be:

1. a number or `[...]`, for every token;
2. `[example, position, ...]` as a read of the edit's own place returns it;
3. `[example, position, ...]` as `read_all` returns it, from which the place's positions are taken;
4. either of those with an axis of size 1, which stands for every example, or for every position;
5. `[example, ...]` if the place has one token in each example, or `[position, ...]` if there is one example.

A read pads with NaN, so a value shows how many positions it has for each example. That tells 2 from 3. All come out
as 1, or as 2 with any axes of size 1 kept.
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from toylab.subject.errors import BadRequest
from toylab.subject.interventions import EVERYWHERE, Edit, Onward
from toylab.subject.places import ABSENT, Places
from toylab.subject.sites import Site

PerToken = Float[Tensor, "#example #position *activation"]
Counts = Int[Tensor, " example"]

PADDING_HINT = "A read pads with NaN where an example has fewer positions, so average one with nanmean."


class Values:
    """Fits edits' values to some examples."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._lengths = torch.tensor([len(example.tokens) for example in places.examples])
        self._paddings: dict[tuple[int, int, str], Tensor] = {}  # Many edits may share a value.

    def fitted(self, edit: Edit, site: Site) -> Tensor | float:
        """The edit's value, in a form that `Edit.apply` takes."""
        value = edit.value
        if not isinstance(value, Tensor):
            _check_extremes(edit, value, value)
            if math.isnan(value):
                raise _misfit(edit, f"is NaN. {PADDING_HINT}")
            return value
        token_axes = max(0, value.ndim - len(site.axes))
        if token_axes > 2:
            raise _misfit(edit, f"has too many axes for [example, position, {', '.join(site.axes)}].")
        if token_axes == 1 and site.has_heads:
            self._check_second_axis_is_heads(edit, value)
        if value.shape[:token_axes].numel() == 1:
            if self._padding(edit, 0).any():
                raise _misfit(edit, f"holds NaN. {PADDING_HINT}")
            return value.reshape(value.shape[token_axes:])

        table, padding = self._places.reached(edit.where), self._padding(edit, token_axes)
        if token_axes == 1:
            missing_axis = self._missing_axis(edit, len(value), table)
            value, padding = value.unsqueeze(missing_axis), padding.unsqueeze(missing_axis)
        if len(value) not in (1, len(table)):
            raise _misfit(edit, f"has values for {len(value)} examples, and there are {len(table)}.")
        filled = (~padding).cumprod(dim=1).sum(dim=1).expand(len(table))
        if value.shape[1] == 1:
            if (table[filled == 0] != ABSENT).any():
                raise _misfit(edit, f"holds NaN for an example that is to be edited. {PADDING_HINT}")
            return value
        value = self._in_place_order(edit, value, filled, table)
        self._check_repeats(edit, value, table)
        return value

    def _padding(self, edit: Edit, token_axes: int) -> Tensor:
        """Which of the value's activations hold NaN."""
        value, key = torch.as_tensor(edit.value), (id(edit.value), token_axes, edit.site)
        if not value.numel():
            raise _misfit(edit, "is empty.")
        if key not in self._paddings:
            flat = value.detach().reshape(*value.shape[:token_axes], -1)
            least, most = flat.amin(dim=-1).cpu().float(), flat.amax(dim=-1).cpu().float()
            padding = self._paddings[key] = most.isnan()
            _check_extremes(edit, float(least.masked_fill(padding, 0).min()), float(most.masked_fill(padding, 0).max()))
        return self._paddings[key]

    def _check_second_axis_is_heads(self, edit: Edit, value: Tensor) -> None:
        """`read[:, :, head]` has positions where `[example, head, ...]` has heads."""
        if value.shape[1] > 1 and value.shape[1] == self._places.reached(edit.where).shape[1]:
            raise _misfit(
                edit,
                "could lack the axis of the positions, or that of the heads. Keep both, as in read[:, :, [head - 1]].",
            )

    def _missing_axis(self, edit: Edit, rows: int, table: Tensor) -> int:
        """For a value with one axis before the activation's: 0 if it lacks the examples, and 1 if the positions."""
        if len(table) == 1:
            return 0
        if rows == len(table) and table.shape[1] == 1:
            return 1
        raise _misfit(
            edit,
            "has one axis more than an activation, which could be the examples or the positions. "
            "Give value[:, None] for one value to each example, or value[None] for one to each position.",
        )

    def _in_place_order(self, edit: Edit, value: PerToken, filled: Counts, table: Tensor) -> PerToken:
        """`filled` is how many positions the value has for each example, before its padding."""
        present = table != ABSENT
        counts, edited = present.sum(dim=1), present.any(dim=1)
        covers_examples = bool((filled >= self._lengths).all())
        if edit.where == EVERYWHERE and covers_examples:
            return value
        of_place = _matches(filled, counts)
        of_every_position = _matches(filled, self._lengths)
        if of_place and of_every_position:
            same_either_way = ((table == torch.arange(table.shape[1])) | ~present).all()
            if not same_either_way and (filled != counts)[edited].any():
                raise _misfit(edit, "could be for the tokens of its place, or for every position. Read at that place.")
        if of_place and getattr(edit.where, "after", None) is None:
            return value
        if of_every_position:
            # One more column keeps a place of one token from passing for "every position", once tokens are generated.
            return taken_at(value, F.pad(table, (0, 1), value=ABSENT))
        if self._may_grow(edit, table) and (filled >= counts).all() and not covers_examples:
            return value
        first = int(((filled != counts) & edited).byte().argmax())
        raise _misfit(
            edit,
            f"has {filled[first]} positions for example {first}, whose place has {counts[first]} of its "
            f"{self._lengths[first]} tokens. Read the value at the same place, or give one activation. {PADDING_HINT}",
        )

    def _may_grow(self, edit: Edit, table: Tensor) -> bool:
        """Whether the place can take in tokens that are not there yet."""
        if isinstance(edit.where, Onward):
            return self._places.growing and edit.where.after is None
        last_of_prompt = torch.tensor([[example.prompt_length - 1] for example in self._places.examples])
        in_output = ((table >= last_of_prompt) | (table == ABSENT)).all()
        return self._places.is_awaited(edit.where) and bool(in_output)

    def _check_repeats(self, edit: Edit, value: PerToken, table: Tensor) -> None:
        """A token that its place names twice is edited once, so its two values must agree."""
        if isinstance(edit.where, Onward):
            return
        for example, repeat in (self._places.distinct(edit.where) != table).nonzero().tolist():
            row, position = value[example % len(value)], int(table[example, repeat])
            if not torch.equal(row[repeat], row[table[example].tolist().index(position)]):
                raise _misfit(edit, f"has two values for position {position}, which its place names twice.")


def _check_extremes(edit: Edit, least: float, most: float) -> None:
    """Infinity would soon become NaN."""
    if most == math.inf or (least == -math.inf and edit.site != "attention_logits"):
        raise _misfit(edit, "holds infinity. Only attention_logits takes that, and only -inf.")


def _matches(filled: Counts, counts: Counts) -> bool:
    """Whether a value has as many positions as each example needs; or, if it is not padded, as the one with most."""
    needed = counts > 0
    return bool(needed.any() and ((filled == counts)[needed].all() or (filled == counts.max()).all()))


def taken_at(value: PerToken, table: Int[Tensor, "example position"]) -> PerToken:
    """The values at a place's positions, padded as a read would be."""
    table = table.where(table < value.shape[1], ABSENT).to(value.device)
    rows = torch.arange(len(table), device=value.device)[:, None] % len(value)
    absent = (table == ABSENT).view(*table.shape, *[1] * (value.ndim - 2))
    return value[rows, table].float().masked_fill(absent, math.nan)


def _misfit(edit: Edit, fault: str) -> BadRequest:
    shape = f", of shape {list(edit.value.shape)}," if isinstance(edit.value, Tensor) else ""
    return BadRequest(f"The value of the edit of '{edit.site}'{shape} {fault}")
