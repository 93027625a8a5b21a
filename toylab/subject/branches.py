"""Runs several conditions as branches of one cached prefix.

A row holds one example. Its untouched prefix is computed once. Each condition then recomputes only the rest,
and the conditions' tokens lie side by side in the same row: a mask lets each see the prefix and its own
branch. So the prefix's keys and values are never copied.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.decoder import Heads, Hook, KVCache
from toylab.subject.attention import NEVER, SHARED, Mask, attend, attention_weights
from toylab.subject.backend import Backend
from toylab.subject.interventions import Edit, Onward, Read
from toylab.subject.plan import ABSENT, Plan, site_of


class _Finished(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


class Prefix(KVCache):
    """The clean keys and values of some examples, as far as any condition leaves them untouched."""

    def __init__(self, backend: Backend, plan: Plan, rows: slice) -> None:
        super().__init__()
        self.backend, self.plan, self.rows = backend, plan, rows
        self.length = int(plan.starts[:, rows].max())
        if self.length and plan.depth:
            self._sight = Mask.of_sequence(self.length)
            tokens, positions = plan.tokens[rows, : self.length], self._sight.query_positions
            with torch.no_grad(), suppress(_Finished):
                backend.forward(tokens.to(backend.device), positions.to(backend.device), self, plan.sites)

    def restart(self) -> None:
        """Forget earlier branches, and their gradients."""
        self.rewind(self.length)
        self._buffers = {layer: buffer.detach() for layer, buffer in self._buffers.items()}

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
        self.extend(layer, k, v)
        if layer == self.plan.depth:
            raise _Finished
        return attend(q, k, v, self._sight, self.backend.rules[layer])


class Branches(Hook):
    """Some conditions, continuing a prefix. The bookkeeping stays on the CPU."""

    _last: Int[Tensor, "row branch"]
    _final: Float[Tensor, "row token width"]

    def __init__(self, prefix: Prefix, conditions: Sequence[int]) -> None:
        self.prefix, self.plan, self.rows, self.backend = prefix, prefix.plan, prefix.rows, prefix.backend
        self.count = len(conditions)
        self.readings: dict[str, Tensor] = {}
        self._edits: dict[tuple[str, int], list[tuple[int, Edit]]] = defaultdict(list)
        for branch, condition in enumerate(conditions):
            for edit in self.plan.conditions[condition]:
                self._edits[edit.site, edit.layer].append((branch, edit))
        self._reads: dict[tuple[str, int], dict[str, Read]] = defaultdict(dict)
        for name, read in self.plan.reads.items():
            self._reads[site_of(read, self.backend)][name] = read

        prefix.restart()
        self._next = self.plan.starts[list(conditions), self.rows].amin(dim=0)
        slots = torch.arange(prefix.length)
        self._slot_positions = slots.where(slots < self._next[:, None], NEVER)
        self._slot_branches = torch.full_like(slots, SHARED)

    def run_examples(self) -> Float[Tensor, "row branch width"]:
        """Run the rest of the examples' own tokens, and return the last state of each branch."""
        tokens, lengths = self.plan.tokens[self.rows], self.plan.lengths[self.rows] - self._next
        positions = self._next[:, None] + torch.arange(-1, int(lengths.max()))
        rest = tokens.gather(1, positions.clamp(0, tokens.shape[1] - 1)).where(positions >= 0, ABSENT)
        return self._run(rest[:, None].expand(-1, self.count, -1), lengths)

    def run_next(self, tokens: Int[Tensor, "row branch"]) -> Float[Tensor, "row branch width"]:
        return self._run(torch.stack([self._last, tokens], dim=2), torch.ones_like(self._next))

    @contextmanager
    def detour(self) -> Iterator[None]:
        """Afterwards, forget the tokens that were run inside."""
        before = self._next, self._last, self._slot_positions, self._slot_branches
        yield
        self._next, self._last, self._slot_positions, self._slot_branches = before
        self.prefix.rewind(len(self._slot_branches))

    def _run(self, tokens: Int[Tensor, "row branch 1+token"], lengths: Int[Tensor, " row"]) -> Tensor:
        """`tokens` begins with the token before the new ones, which `Onward.after` needs."""
        rows, width, device = torch.arange(len(tokens)), tokens.shape[2] - 1, self.backend.device
        self._previous, self._last = tokens[:, :, :-1], tokens[rows, :, lengths]
        self._start, self._lengths = self._next, lengths
        self._next = self._start + lengths
        self._positions = self._start[:, None] + torch.arange(width)
        self._real = self._positions < self._next[:, None]

        causal = self.count == 1 and not len(self._slot_branches)
        positions = self._positions.repeat(1, self.count)
        slots = positions.where(self._real.repeat(1, self.count), NEVER)
        self._slot_positions = torch.cat([self._slot_positions, slots], dim=1)
        self._slot_branches = torch.cat([self._slot_branches, torch.arange(self.count).repeat_interleave(width)])
        self._sight = Mask(self._slot_positions, self._slot_branches, positions, causal)

        # Padding and finished rows may run past the end of a table of positions.
        positions = positions.clamp(max=self.backend.max_positions - 1).to(device)
        with suppress(_Finished):
            self.backend.forward(tokens[:, :, 1:].flatten(1).to(device), positions, self, self.plan.sites)
        return self._final.unflatten(1, (self.count, width))[rows, :, lengths - 1]

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if edits := self._edits.get((site, layer)):
            activation = activation.clone()
            for branch, edit in edits:
                row, column, slot = self._locate(edit, branch)
                tokens = (row, branch * self._positions.shape[1] + column)
                activation[tokens] = edit.apply(activation[tokens], self.rows.start + row, slot)
        for name, read in self._reads.get((site, layer), {}).items():
            picked = self._pick(read, activation)
            self._keep(name, self.backend.unembed(picked) if read.site == "logits" else picked)
        if site in ("embed", "resid_post") and layer == self.plan.depth:
            self._final = activation
            raise _Finished
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
        if self.prefix.length or self.plan.new_tokens:
            k, v = self.prefix.extend(layer, k, v)
        rule = self.backend.rules[layer]
        for name, read in self._reads.get(("attention", layer), {}).items():
            visible = self._sight.visible(self._columns(read), rule.window)
            self._keep(name, self._by_position(attention_weights(self._pick(read, q), k, visible, rule), read))
        return attend(q, k, v, self._sight, rule)

    def _by_position(self, weights: Float[Tensor, "row query head slot"], read: Read) -> Tensor:
        """Attention with its slots put back in the order of positions, or summed within each span."""
        length = self.plan.tokens.shape[1]
        positions = self._slot_positions.clamp(max=length - 1).to(weights.device)
        if read.onto is None:
            index = positions[:, None, None].expand_as(weights)
            return weights.new_zeros(*weights.shape[:3], length).scatter_add(3, index, weights)
        start, stop = self.plan.bounds(read.onto)[:, self.rows, None].to(weights.device)
        inside = (start <= positions[:, :, None]) & (positions[:, :, None] < stop)
        return einsum(weights, inside.float(), "row query head slot, row slot span -> row query head span")

    def _locate(self, edit: Edit, branch: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows and columns of the new tokens that an edit names, and their indices in its table."""
        if isinstance(edit.where, Onward):
            named = self._real & (self._positions >= self.plan.first(edit.where)[self.rows, None])
            if edit.where.after is not None:
                named &= self._previous[:, branch] == edit.where.after
            row, column = named.nonzero(as_tuple=True)
            return row, column, torch.zeros_like(row)
        columns = self.plan.table(edit.where)[self.rows] - self._start[:, None]
        row, slot = ((columns >= 0) & (columns < self._lengths[:, None])).nonzero(as_tuple=True)
        return row, columns[row, slot], slot

    def _columns(self, read: Read) -> Int[Tensor, "row column"]:
        """Where a read's tokens are among the new ones, branch by branch."""
        columns = (self.plan.table(read.where)[self.rows] - self._start[:, None]).clamp(min=0)
        offsets = torch.arange(self.count) * self._positions.shape[1]
        return (offsets[:, None] + columns[:, None]).flatten(1)

    def _pick(self, read: Read, values: Tensor) -> Tensor:
        return values[torch.arange(len(values))[:, None], self._columns(read)]

    def _keep(self, name: str, picked: Tensor) -> None:
        reading = picked.float().cpu().unflatten(1, (self.count, -1)).transpose(0, 1)
        absent = self.plan.table(self.plan.reads[name].where)[self.rows] == ABSENT
        self.readings[name] = reading.masked_fill(absent.view(1, *absent.shape, *[1] * (reading.ndim - 3)), math.nan)
