"""Attention worked out in full for the few queries at which it is read or edited. All others use a fused kernel."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.model.attention_rule import QUERIES_AT_ONCE, AttentionRule, Heads, Pattern, View, mix
from toylab.subject.interventions import Edit, Read
from toylab.subject.mask import Mask
from toylab.subject.places import ABSENT
from toylab.subject.stretch import Stretch, marked_first, pick

HIDDEN = {"attention_logits": -math.inf, "attention": 0.0}
"""What each site has for a key that the query cannot see. No edit changes that."""


@dataclass(frozen=True)
class Patterns:
    """One layer's attention in one pass. `edits` has, for each site, pairs of a branch and an edit.

    Inside, keys are in the order of the cache's slots. Reads and edits see them in the order of `length` positions.
    """

    stretch: Stretch
    mask: Mask
    rule: AttentionRule
    q: Heads
    k: Heads
    edits: Mapping[str, Sequence[tuple[int, Edit]]]
    length: int

    def read(self, reads: Mapping[str, Read]) -> Iterator[tuple[str, Float[Tensor, "row query head key"]]]:
        """Each read by its name. Those of one site and place share their pattern."""
        alike: dict[tuple[str, int], dict[str, Read]] = defaultdict(dict)
        for name, read in reads.items():
            alike[read.site, id(self.stretch.places.table(read.where))][name] = read
        for group in alike.values():
            first = next(iter(group.values()))
            values, view = self._at(first.site, self.stretch.columns(first.where))
            for name, read in group.items():
                yield name, self._reading(read, values, view)

    def _reading(self, read: Read, values: Pattern, view: View) -> Float[Tensor, "row query head key"]:
        """The pattern for each key position, or summed within each span of `onto`."""
        positions = view.key_positions[:, None]
        if read.onto is None:
            return self._by_position(read.site, values, positions, view.visible)
        start, stop = self.stretch.places.bounds(read.onto)[:, self.stretch.examples, :, None].to(values.device)
        inside = (start <= positions) & (positions < stop)
        sums = einsum(values, inside.float(), "row query head slot, row span slot -> row query head span")
        is_padding = stop[:, None, None, :, 0] == 0
        return sums.masked_fill(is_padding, math.nan)

    def with_edits(self, z: Heads, v: Heads) -> Heads:
        """The heads' outputs, worked out again wherever attention is edited."""
        edited = torch.zeros(z.shape[:2], dtype=torch.bool)
        for branch, edit in (pair for pairs in self.edits.values() for pair in pairs):
            row, column, _ = self.stretch.locate(edit.where, branch)
            edited[row, column] = True
        if not edited.any():
            return z
        z = z.clone()
        for columns in marked_first(edited).split(QUERIES_AT_ONCE, dim=1):
            z[torch.arange(len(z))[:, None], columns] = mix(self._at("attention", columns)[0], v).to(z.dtype)
        return z

    def _at(self, site: str, columns: Int[Tensor, "row query"]) -> tuple[Pattern, View]:
        """A site's pattern for these columns of each row, with all edits up to that site made."""
        view = self.mask.view(columns, self.rule.window).to(self.q.device)
        values = self._edited("attention_logits", self.rule.logits(pick(self.q, columns), self.k, view), columns, view)
        if site == "attention":
            values = self._edited("attention", self.rule.weights(values), columns, view)
        return values, view

    def _edited(self, site: str, values: Pattern, columns: Int[Tensor, "row query"], view: View) -> Pattern:
        """An edit sees keys by their positions, so they are put in that order for it, and then back in the slots'."""
        if self.edits[site]:
            values = values.clone()
        for branch, edit in self.edits[site]:
            # For each of these queries, its index within the edit's place, if it lies in it.
            indices = torch.full(self.q.shape[:2], ABSENT)
            row, column, index = self.stretch.locate(edit.where, branch)
            indices[row, column] = index
            indices = indices.gather(1, columns)
            row, query = (indices != ABSENT).nonzero(as_tuple=True)
            if not len(row):
                continue
            examples = self.stretch.examples[row]

            old, positions, visible = values[row, query], view.key_positions[row], view.visible[row, query]
            in_order = self._by_position(site, old, positions, visible)
            new = edit.apply(in_order, examples, indices[row, query])
            if edit.keys is not None:
                named = self.stretch.places.covered(edit.keys, self.length)[examples]
                new = new.where(named[:, None].to(new.device), in_order)
            in_slots = new.gather(2, positions.clamp(max=self.length - 1)[:, None].expand_as(old))
            values[row, query] = in_slots.where(visible[:, None], old)
        return values

    def _by_position(
        self,
        site: str,
        values: Float[Tensor, "*query head slot"],
        positions: Int[Tensor, "*#query slot"],
        visible: Bool[Tensor, "*query slot"],
    ) -> Float[Tensor, "*query head position"]:
        spare = self.length  # Hidden slots all go to one more position, which is dropped.
        targets = positions.where(visible, spare).unsqueeze(-2).expand_as(values)
        return values.new_full((*values.shape[:-1], spare + 1), HIDDEN[site]).scatter(-1, targets, values)[..., :spare]
