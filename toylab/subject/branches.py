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
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.hook import Hook
from toylab.subject.interventions import Edit, Read
from toylab.subject.mask import NEVER, QUERIES_AT_ONCE, SHARED, Mask
from toylab.subject.patterns import Patterns
from toylab.subject.places import ABSENT
from toylab.subject.prefix import Finished, Prefix
from toylab.subject.sites import PATTERN_SITES, stream_after
from toylab.subject.stretch import Stretch, marked_first, pick

LastStates = Float[Tensor, "row branch width"]
NEVER_NARROWED = {"attn_input", "k", "v", "resid_post"}
"""The sites that have every token, even when a block works out only those whose output is used."""


class Branches(Hook):
    """Some conditions, continuing a prefix. `examples` has each row's index among the plan's examples."""

    _last: Int[Tensor, "row branch"]
    _final: Float[Tensor, "row token width"]

    def __init__(self, prefix: Prefix, conditions: Sequence[int]) -> None:
        self.plan = plan = prefix.plan
        self.count, self.examples = len(conditions), torch.arange(len(plan.examples))[prefix.rows]
        self.readings: dict[str, Tensor] = {}
        self._edits: dict[tuple[str, int], list[tuple[int, Edit]]] = defaultdict(list)
        for branch, condition in enumerate(conditions):
            for edit in plan.conditions[condition]:
                self._edits[edit.site, edit.layer].append((branch, edit))
        self._reads: dict[tuple[str, int], dict[str, Read]] = defaultdict(dict)
        for name, read in plan.reads.items():
            self._reads[plan.site_of(read)][name] = read

        self._prefix, self._cache = prefix, prefix.restart()
        self._skip = min(plan.skips[condition] for condition in conditions)
        self._next = plan.starts[list(conditions), prefix.rows].amin(dim=0)
        slots = torch.arange(prefix.length)
        self._slot_positions = slots.where(slots < self._next[:, None], NEVER)
        self._slot_branches = torch.full_like(slots, SHARED)

    def run_examples(self) -> LastStates:
        """Run the rest of the examples' own tokens, and return the last state of each branch."""
        tokens, lengths = self.plan.tokens[self.examples], self.plan.lengths[self.examples] - self._next
        positions = self._next[:, None] + torch.arange(-1, int(lengths.max()))
        rest = tokens.gather(1, positions.clamp(0, tokens.shape[1] - 1)).where(positions >= 0, ABSENT)
        return self._run(rest[:, None].expand(-1, self.count, -1), lengths)

    def run_next(self, tokens: Int[Tensor, "row branch"]) -> LastStates:
        """Run one more token in each branch."""
        return self._run(torch.stack([self._last, tokens], dim=2), torch.ones_like(self._next))

    def run_more(self, tokens: Int[Tensor, "row token"]) -> LastStates:
        """Run the same further tokens, padded with `ABSENT`, in each branch. A row with none gets no useful state."""
        more = tokens.clamp(min=0)[:, None].expand(-1, self.count, -1)
        return self._run(torch.cat([self._last[:, :, None], more], dim=2), (tokens != ABSENT).sum(dim=1))

    @contextmanager
    def detour(self) -> Iterator[None]:
        """Afterwards, forget the tokens that were run inside."""
        before = self._next, self._last, self._slot_positions, self._slot_branches
        yield
        self._next, self._last, self._slot_positions, self._slot_branches = before
        self._cache.rewind(len(self._slot_branches))

    def keep_rows(self, rows: Int[Tensor, " row"]) -> None:
        """Go on with these rows alone."""
        self.examples, self._next, self._last = self.examples[rows], self._next[rows], self._last[rows]
        self._slot_positions, self._cache = self._slot_positions[rows], self._cache.select(rows)

    def _run(self, tokens: Int[Tensor, "row branch 1+token"], lengths: Int[Tensor, " row"]) -> LastStates:
        """`tokens` begins with the token before the new ones, which `Onward.after` needs."""
        backend, rows = self.plan.backend, torch.arange(len(tokens))
        self._stretch = stretch = Stretch(self.plan.places, self.examples, self._next, lengths, tokens[:, :, :-1])
        self._next, self._last = self._next + lengths, tokens[rows, :, lengths]

        causal = self.count == 1 and not len(self._slot_branches)
        positions = stretch.positions.repeat(1, self.count)
        slots = positions.where(stretch.real.repeat(1, self.count), NEVER)
        branches = torch.arange(self.count).repeat_interleave(stretch.width)
        self._slot_positions = torch.cat([self._slot_positions, slots], dim=1)
        self._slot_branches = torch.cat([self._slot_branches, branches])
        self._mask = Mask(self._slot_positions, self._slot_branches, positions, causal)

        # Padding and finished rows may run past the end of a table of positions.
        positions = positions.clamp(max=backend.max_positions - 1)
        if (positions == positions[0]).all():
            positions = positions[:1]
        self._used = self._columns_used(lengths)
        new, sites = tokens[:, :, 1:].flatten(1), self.plan.sites
        with suppress(Finished):
            backend.forward(new.to(backend.device), positions.to(backend.device), self, sites, self._skip)
        return self._final.unflatten(1, (self.count, stretch.width))[rows, :, lengths - 1]

    def _columns_used(self, lengths: Int[Tensor, " row"]) -> Int[Tensor, "row column"] | None:
        """The tokens whose output from the last block is used, if they are few and nothing looks inside that block."""
        stretch, depth = self._stretch, self.plan.depth
        inside = {site for site, layer in (*self._edits, *self._reads) if layer == depth}
        if stretch.width < 3 or not self.plan.backend.can_skip or inside - NEVER_NARROWED:
            return None
        last = (lengths[:, None] - 1).clamp(min=0) + stretch.width * torch.arange(self.count)
        read = [stretch.columns(read.where) for read in self._reads.get(stream_after(depth), {}).values()]
        used = torch.zeros_like(self._mask.query_positions, dtype=torch.bool)
        columns = marked_first(used.scatter(1, torch.cat([last, *read], dim=1), True))
        return columns if columns.shape[1] <= min(used.shape[1] // 2, QUERIES_AT_ONCE) else None

    def wanted(self, layer: int, per_token: Tensor) -> Tensor:
        if self._used is None or layer != self.plan.depth:
            return per_token
        return pick(per_token.expand(len(self._used), *per_token.shape[1:]), self._used)

    def _is_narrowed(self, per_token: Tensor) -> bool:
        """A pretrained model never asks what is wanted."""
        return per_token.shape[1] < self._mask.query_positions.shape[1]

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if site == "resid_post" and self._used is not None and self._is_narrowed(activation):
            whole = activation.new_zeros(*self._mask.query_positions.shape, activation.shape[2])
            whole[torch.arange(len(whole))[:, None], self._used] = activation
            activation = whole
        if site == "embed" and self._skip:
            return self._prefix.stream(self._skip, self._mask.query_positions)
        if edits := self._edits.get((site, layer)):
            activation = activation.clone()
            for branch, edit in edits:
                row, column, index = self._stretch.locate(edit.where, branch)
                activation[row, column] = edit.apply(activation[row, column], self.examples[row], index)
        for name, read in self._reads.get((site, layer), {}).items():
            picked = pick(activation, self._stretch.columns(read.where))
            self._keep(name, self.plan.backend.unembed(picked) if read.site == "logits" else picked)
        if (site, layer) == stream_after(self.plan.depth):
            self._final = activation
            raise Finished
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        if self._prefix.length or self.plan.new_tokens:
            k, v = self._cache.extend(layer, k, v)
        if self._used is not None and self._is_narrowed(q):
            return rule.attend(q, k, v, self._mask.view(self._used, rule.window).to(q.device))
        z = self._mask.attend(q, k, v, rule)
        edits = {site: self._edits.get((site, layer), []) for site in PATTERN_SITES}
        reads = [pair for site in PATTERN_SITES for pair in self._reads.get((site, layer), {}).items()]
        if not reads and not any(edits.values()):
            return z
        length = max(self.plan.tokens.shape[1], int(self._next.max()))
        patterns = Patterns(self._stretch, self._mask, rule, q, k, edits, length)
        for name, read in reads:
            self._keep(name, patterns.read(read))
        return patterns.with_edits(z, v)

    def _keep(self, name: str, picked: Tensor) -> None:
        reading = picked.float().cpu().unflatten(1, (self.count, -1)).transpose(0, 1)
        absent = self.plan.places.table(self.plan.reads[name].where)[self.examples] == ABSENT
        if absent.any():
            reading = reading.masked_fill(absent.view(1, *absent.shape, *[1] * (reading.ndim - 3)), math.nan)
        self.readings[name] = reading
