"""Runs several conditions as branches of one cached prefix.

A row holds one example. Its untouched prefix is computed once. Each condition then recomputes only the rest,
and the conditions' tokens lie side by side in the same row: a mask lets each see the prefix and its own
branch. So the prefix's keys and values are never copied.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import QUERIES_AT_ONCE, AttentionRule, Heads
from toylab.model.cache import with_spare
from toylab.model.hook import Hook
from toylab.subject.interventions import Edit, Read
from toylab.subject.mask import NEVER, Mask, Slots
from toylab.subject.patterns import Patterns
from toylab.subject.places import ABSENT
from toylab.subject.prefix import Finished, Prefix
from toylab.subject.sites import PATTERN_SITES, stream_after
from toylab.subject.stretch import Stretch, marked_first, pick

LastStates = Float[Tensor, "row branch width"]
NEVER_NARROWED = {"attn_input", "k", "v", "resid_post"}
"""The sites that have every token, even when a block works out only those whose output is used."""
MOST_UNUSED_SHARE = 0.125
"""Slots that only finished rows had used are cut off once they are this share of a cache."""


class _AllRead(Exception):
    """Ends a pass that was run only for its reads."""


class Branches(Hook):
    """Some conditions, continuing a prefix. `examples` has each row's index among the plan's examples."""

    _last: Int[Tensor, "row branch"]
    _final: Float[Tensor, "row token width"]
    _owns_cache = False
    _only_reads = False

    def __init__(self, prefix: Prefix, conditions: Sequence[int]) -> None:
        self.plan = plan = prefix.plan
        self.count = len(conditions)
        self.examples = prefix.rows.clone()
        self.readings: dict[str, Tensor] = {}
        self.edits: dict[tuple[str, int], list[tuple[int, Edit]]] = defaultdict(list)
        for branch, condition in enumerate(conditions):
            for edit in plan.conditions[condition]:
                self.edits[edit.site, edit.layer].append((branch, edit))
        self._reads: dict[tuple[str, int], dict[str, Read]] = defaultdict(dict)
        for name, read in plan.reads.items():
            self._reads[plan.site_of(read)][name] = read

        self.cache = prefix.restart()
        self._caches = bool(prefix.length or plan.new_tokens)
        self._skip = min(plan.skips[condition] for condition in conditions)
        self._clean_stream = prefix.stream if self._skip else None
        self._piece = prefix.piece
        self._next = plan.starts[list(conditions)][:, prefix.rows].amin(dim=0)
        """Each row's next position."""
        self.slots = Slots.of_prefixes(self._next, prefix.length)

    def run_examples(self) -> LastStates:
        """Run the rest of the examples' own tokens, and return the last state of each branch."""
        ends = self.plan.lengths[self.examples]
        whole = int((ends - self._next).max())
        # A read needs all its tokens in one pass.
        piece = max(1, self._piece // self.count) if self.plan.new_tokens and not self._reads else whole
        states = self._run_examples_until(torch.minimum(ends, self._next + piece))
        while (unfinished := self._next < ends).any():
            later = self._run_examples_until(torch.minimum(ends, self._next + piece))
            states = later.where(unfinished[:, None, None].to(later.device), states)
        return states

    def read_examples(self) -> dict[str, Tensor]:
        """Run the rest of the examples as far as the last of the plan's reads, and return those."""
        self._only_reads = True
        with suppress(_AllRead):
            self.run_examples()
        return self.readings

    def _run_examples_until(self, ends: Int[Tensor, " row"]) -> LastStates:
        tokens, lengths = self.plan.tokens[self.examples], ends - self._next
        positions = self._next[:, None] + torch.arange(-1, int(lengths.max()))
        rest = tokens.gather(1, positions.clamp(0, tokens.shape[1] - 1)).where(positions >= 0, ABSENT)
        self._queue(rest[:, None].expand(-1, self.count, -1), lengths)
        return self.run_queued()

    def run_next(self, tokens: Int[Tensor, "row branch"]) -> LastStates:
        """Run one more token in each branch."""
        self.queue_next(tokens)
        return self.run_queued()

    def queue_next(self, tokens: Int[Tensor, "row branch"]) -> None:
        """Give one more token in each branch its position and its slot. It is yet to be run."""
        self._queue(torch.stack([self._last, tokens], dim=2), torch.ones_like(self._next))

    def run_more(self, tokens: Int[Tensor, "row token"]) -> LastStates:
        """Run the same further tokens, padded with `ABSENT`, in each branch. A row with none gets no useful state."""
        more = tokens.clamp(min=0)[:, None].expand(-1, self.count, -1)
        self._queue(torch.cat([self._last[:, :, None], more], dim=2), (tokens != ABSENT).sum(dim=1))
        return self.run_queued()

    @contextmanager
    def detour(self) -> Iterator[None]:
        """Afterwards, forget the tokens that were run inside."""
        before = self._next, self._last, self.slots
        yield
        self._next, self._last, self.slots = before
        self.cache.set_length(len(self.slots))

    def keep_rows(self, rows: Int[Tensor, " row"], least_slots: int = 0) -> None:
        """Go on with these rows, in a cache of their own, without the first slots if none of them uses those."""
        self.examples, self._next, self._last = self.examples[rows], self._next[rows], self._last[rows]
        slots = self.slots.of_rows(rows)
        self.slots = slots.last(max(least_slots, len(slots) - slots.first_in_use()))
        self._rebuild_cache(rows, len(self.slots), with_spare(len(self.slots)))

    def reserve(self, capacity: int) -> None:
        """Give the cache room for so many slots."""
        self._rebuild_cache(torch.arange(len(self.examples)), self.cache.length, capacity)

    def _rebuild_cache(self, rows: Int[Tensor, " row"], length: int, capacity: int) -> None:
        self.cache = self.cache.fork()  # Other conditions may need the prefix's.
        self.cache.rebuild(rows, length, capacity)
        self._owns_cache = True

    def can_take(self, other: "Branches", busy: Int[Tensor, " row"]) -> bool:
        """Whether `take` may be called as things are, when these rows are still in use."""
        unused = self.slots.of_rows(busy).first_in_use()
        return (
            self._owns_cache and len(other.slots) <= len(self.slots) and unused <= MOST_UNUSED_SHARE * len(self.slots)
        )

    def take(self, other: "Branches", rows: Int[Tensor, " row"]) -> None:
        """Put another's rows in place of these. All rows end at the last slot, so that the next token has one slot."""
        self.examples[rows], self._next[rows], self._last[rows] = other.examples, other._next, other._last
        arriving = other.slots.last(len(self.slots))
        self.slots.positions[rows] = arriving.positions
        self.slots.branches[rows] = arriving.branches
        self.cache.overwrite(rows, other.cache)

    def _queue(self, tokens: Int[Tensor, "row branch 1+token"], lengths: Int[Tensor, " row"]) -> None:
        """`tokens` begins with the token before the new ones, which `Onward.after` needs."""
        self.stretch = stretch = Stretch(self.plan.places, self.examples, self._next, lengths, tokens[:, :, :-1])
        self.queued_tokens = tokens[:, :, 1:].flatten(1)
        self._next = self._next + lengths
        self._last = tokens[torch.arange(len(tokens)), :, lengths]

        causal = self.count == 1 and bool((self.slots.positions != NEVER).all())
        positions = stretch.positions.repeat(1, self.count)
        branches = torch.arange(self.count).repeat_interleave(stretch.width)
        self.slots = self.slots.extended(positions.where(stretch.real.repeat(1, self.count), NEVER), branches)
        self.mask = Mask(self.slots, positions, causal)

    def run_queued(self, writing: Sequence[Collection[int]] | None = None) -> LastStates:
        """If given, `writing` has each row's branches that are still wanted. An edit may have no value for others."""
        if writing is not None and self.edits:
            self.stretch.wanted = torch.tensor([[branch in own for branch in range(self.count)] for own in writing])
        backend, lengths = self.plan.backend, self.stretch.lengths
        # Padding and finished rows may run past the end of a table of positions.
        positions = self.mask.query_positions.clamp(max=backend.max_positions - 1)
        if (positions == positions[0]).all():
            positions = positions[:1]
        self._used = self._columns_used(lengths)
        tokens = self.queued_tokens.to(backend.device)
        with suppress(Finished):
            backend.forward(tokens, positions.to(backend.device), self, self.plan.sites, self._skip)
        states = self._final.unflatten(1, (self.count, self.stretch.width))
        del self._final
        if self.stretch.width == 1:
            return states[:, :, 0]
        return states[torch.arange(len(states)), :, lengths - 1]

    def _columns_used(self, lengths: Int[Tensor, " row"]) -> Int[Tensor, "row column"] | None:
        """The tokens whose output from the last block is used, if they are few and nothing looks inside that block."""
        stretch, depth = self.stretch, self.plan.depth
        inside = {site for site, layer in (*self.edits, *self._reads) if layer == depth}
        can_narrow = self.plan.backend.can_skip and self.plan.backend.mixing == "attention"
        if stretch.width < 3 or not can_narrow or inside - NEVER_NARROWED:
            return None
        last = (lengths[:, None] - 1).clamp(min=0) + stretch.width * torch.arange(self.count)
        read = [stretch.columns(read.where) for read in self._reads.get(stream_after(depth), {}).values()]
        used = torch.zeros_like(self.mask.query_positions, dtype=torch.bool)
        columns = marked_first(used.scatter(1, torch.cat([last, *read], dim=1), True))
        return columns if columns.shape[1] <= min(used.shape[1] // 2, QUERIES_AT_ONCE) else None

    def wanted(self, layer: int, per_token: Tensor) -> Tensor:
        if self._used is None or layer != self.plan.depth:
            return per_token
        return pick(per_token.expand(len(self._used), *per_token.shape[1:]), self._used)

    def _is_narrowed(self, per_token: Tensor) -> bool:
        """A pretrained model never asks what is wanted."""
        return per_token.shape[1] < self.mask.query_positions.shape[1]

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if site == "resid_post" and self._used is not None and self._is_narrowed(activation):
            whole = activation.new_zeros(*self.mask.query_positions.shape, activation.shape[2])
            whole[torch.arange(len(whole))[:, None], self._used] = activation
            activation = whole
        if site == "embed" and self._clean_stream:
            return self._clean_stream(self._skip, self.mask.query_positions)
        if edits := self.edits.get((site, layer)):
            activation = activation.clone()
            for branch, edit in edits:
                row, column, index = self.stretch.locate(edit.where, branch)
                activation[row, column] = edit.apply(activation[row, column], self.examples[row], index)
        self.read(site, layer, activation)
        if (site, layer) == stream_after(self.plan.depth):
            self._final = activation
            raise Finished
        return activation

    def read(self, site: str, layer: int, activation: Tensor) -> None:
        for name, read in self._reads.get((site, layer), {}).items():
            picked = pick(activation, self.stretch.columns(read.where))
            self._keep(name, self.plan.backend.unembed(picked) if read.site == "logits" else picked)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        if self._caches:
            k, v = self.cache.extend(layer, k, v)
        if self._used is not None and self._is_narrowed(q):
            return rule.attend(q, k, v, self.mask.view(self._used, rule.window).to(q.device))
        edits = {site: self.edits.get((site, layer), []) for site in PATTERN_SITES}
        reads = {name: read for site in PATTERN_SITES for name, read in self._reads.get((site, layer), {}).items()}
        if not reads and not any(edits.values()):
            return self.mask.attend(q, k, v, rule)
        length = max(self.plan.tokens.shape[1], int(self._next.max()))
        patterns = Patterns(self.stretch, self.mask, rule, q, k, edits, length)
        for name, reading in patterns.read(reads):
            self._keep(name, reading)
        return patterns.with_edits(self.mask.attend(q, k, v, rule), v)

    def _keep(self, name: str, picked: Tensor) -> None:
        reading = picked.float().cpu().unflatten(1, (self.count, -1)).transpose(0, 1)
        absent = self.plan.places.table(self.plan.reads[name].where)[self.examples] == ABSENT
        if absent.any():
            reading = reading.masked_fill(absent.view(1, *absent.shape, *[1] * (reading.ndim - 3)), math.nan)
        self.readings[name] = reading
        if self._only_reads and len(self.readings) == len(self.plan.reads):
            raise _AllRead
