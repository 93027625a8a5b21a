"""The clean part of a computation, which examples, conditions and calls can share."""

from collections import OrderedDict
from collections.abc import Collection, Hashable
from contextlib import suppress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.cache import KVCache
from toylab.subject.mask import Mask
from toylab.subject.places import ABSENT
from toylab.subject.plan import Plan, same_first_tokens
from toylab.subject.stretch import Stretch

SHORTEST_PIECE = 256
"""However small the budget, a prompt is read at least so many tokens at a time."""


class Finished(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


class CleanPass(KVCache):
    """Runs tokens after those in a cache, as far as the keys and values of the layer `depth`."""

    def __init__(self, start: KVCache, depth: int, stream_layers: Collection[int] = (), first: int = 0) -> None:
        super().__init__(start.contents())
        self.streams: dict[int, Float[Tensor, "row token width"]] = {}
        """The stream after each of `stream_layers`, from the position `first` on."""
        self.depth, self._stream_layers, self._first = depth, stream_layers, first

    def run(self, plan: Plan, tokens: Int[Tensor, "row token"], at_once: int) -> None:
        """`tokens` begins with those that are cached. The others are read in pieces of `at_once` tokens in all."""
        backend = plan.backend
        piece = _piece(len(tokens), at_once)
        for start in range(self.length, tokens.shape[1] if self.depth else 0, piece):
            stop = min(start + piece, tokens.shape[1])
            self._begin_piece(start, stop)
            self._mask = Mask.of_sequence(stop, start)
            positions = self._mask.query_positions.to(backend.device)
            with torch.no_grad(), suppress(Finished):
                backend.forward(tokens[:, start:stop].to(backend.device), positions, self, plan.sites)

    def _begin_piece(self, start: int, stop: int) -> None:
        self._start = start

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if site == "resid_post" and layer in self._stream_layers:
            earlier = self.streams.get(layer, activation[:, :0])
            self.streams[layer] = torch.cat([earlier, activation[:, max(0, self._first - self._start) :]], dim=1)
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        k, v = self.extend(layer, k, v)
        if layer == self.depth:
            raise Finished
        return self._mask.attend(q, k, v, rule)


class CommonPass(CleanPass):
    """The same for these rows of a plan, under the edits that all its conditions begin with."""

    def __init__(self, plan: Plan, rows: Int[Tensor, " row"]) -> None:
        super().__init__(KVCache(), plan.depth)
        self._plan, self._rows = plan, rows

    def _begin_piece(self, start: int, stop: int) -> None:
        rows = self._rows
        lengths = (self._plan.lengths[rows] - start).clamp(0, stop - start)
        previous = torch.full((len(rows), 1, stop - start), ABSENT)  # Only a rule asks for these.
        self._stretch = Stretch(self._plan.places, rows, torch.full_like(rows, start), lengths, previous)

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        for edit in self._plan.common:
            if (edit.site, edit.layer) == (site, layer):
                row, column, index = self._stretch.locate(edit.where, 0)
                activation = activation.clone()
                activation[row, column] = edit.apply(activation[row, column], self._rows[row], index)
        return activation


def _piece(rows: int, at_once: int) -> int:
    return max(SHORTEST_PIECE, at_once // rows)


def _cache_of(plan: Plan, tokens: Int[Tensor, "row token"], depth: int, at_once: int) -> KVCache:
    clean = CleanPass(KVCache(), depth)
    clean.run(plan, tokens, at_once)
    return clean


class PromptMemory:
    """The keys and values of prompts, kept between calls. Beyond `budget` numbers, the least recently used go."""

    def __init__(self, budget: int) -> None:
        self._budget, self._held = budget, 0
        self._prompts: OrderedDict[Hashable, dict[int, Tensor]] = OrderedDict()

    def recall(self, plan: Plan, tokens: Int[Tensor, "row token"], at_once: int) -> KVCache:
        depth = plan.backend.layers
        # Where k or v is named, heads that share their keys get copies of their own.
        unshared = frozenset(layer for site, layer in plan.sites if site in ("k", "v"))
        names = [(unshared, *row) for row in tokens.tolist()]
        if new := {name: row for row, name in enumerate(names) if name not in self._prompts}:
            opening = _cache_of(plan, tokens[:1, : plan.shared if len(new) > 1 else 0], depth, at_once)
            clean = CleanPass(opening.select(torch.zeros(len(new), dtype=torch.long)), depth)
            clean.run(plan, tokens[list(new.values())], at_once)
            computed = clean.contents()
            for row, name in enumerate(new):
                self._prompts[name] = {layer: cached[:, row].clone() for layer, cached in computed.items()}
                self._held += _size(self._prompts[name])
        layers = self._prompts[names[0]]
        found = {layer: torch.stack([self._prompts[name][layer] for name in names], dim=1) for layer in layers}
        for name in names:
            self._prompts.move_to_end(name)
        while self._held > self._budget:
            self._held -= _size(self._prompts.popitem(last=False)[1])
        return KVCache(found)


def _size(layers: dict[int, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in layers.values()) // 4


class Prefix:
    """The clean keys and values of some examples, as far as any condition leaves them untouched.

    It also has the clean streams from which conditions start that skip blocks.
    """

    def __init__(self, plan: Plan, rows: Int[Tensor, " row"], opening: KVCache, at_once: int) -> None:
        self.plan, self.rows = plan, rows
        self.length, self._first = int(plan.starts[:, rows].max()), int(plan.starts[:, rows].min())
        self.piece = _piece(len(rows), at_once)
        """How many tokens of a row may be run in one pass."""
        skips = set(plan.skips) - {0}
        clean = CommonPass(plan, rows) if plan.common else CleanPass(opening, plan.depth, skips, self._first)
        clean.set_length(min(clean.length, self._first if skips else self.length))
        end = int(plan.lengths[rows].max()) if skips else self.length
        clean.run(plan, plan.tokens[rows, :end], at_once)
        self._cache, self._streams = clean, clean.streams

    def restart(self) -> KVCache:
        """The cache, without earlier branches and their gradients."""
        self._cache.set_length(self.length)
        self._cache.detach()
        return self._cache

    def stream(self, layer: int, positions: Int[Tensor, "row token"]) -> Float[Tensor, "row token width"]:
        stream = self._streams[layer]
        columns = (positions - self._first).clamp(max=stream.shape[1] - 1)
        return stream[torch.arange(len(stream))[:, None], columns]


class Prefixes:
    """Makes each batch's prefix: from remembered prompts, from the batch before, or from what all examples begin with.

    Long prompts often come in series that differ only from some point on, as a passage with one more needle does.
    """

    def __init__(self, plan: Plan, memory: PromptMemory | None, at_once: int) -> None:
        self._plan, self._memory, self._at_once = plan, memory, at_once
        self._shared: KVCache | None = None
        self._latest: tuple[int, KVCache] | None = None
        """The last example of the batch before, and the keys and values that it hands on."""

    def of(self, batch: slice | list[int]) -> Prefix:
        plan, at_once = self._plan, self._at_once
        rows = torch.arange(len(plan.examples))[batch]
        clean = int(plan.starts[:, rows].max())
        examples = [plan.examples[row] for row in rows.tolist()]
        prompt = min(min(example.prompt_length, len(example.tokens)) for example in examples) - 1
        if self._memory is not None and not plan.common and plan.shared < prompt // 2 <= clean:
            return Prefix(plan, rows, self._memory.recall(plan, plan.tokens[rows, :prompt], at_once), at_once)
        prefix = Prefix(plan, rows, self._opening(rows).select(torch.zeros_like(rows)), at_once)
        last = int(rows[-1])
        # A piece's keys and values take about as much memory as its workings, so no more than that is kept.
        if length := min(int(plan.handed_on[last]), prefix.length, at_once):
            contents = prefix.restart().contents()
            self._latest = last, KVCache({layer: own[:, -1:, :, :length].clone() for layer, own in contents.items()})
        return prefix

    def _opening(self, rows: Int[Tensor, " row"]) -> KVCache:
        """One row with the keys and values of as many of these examples' first tokens as are at hand."""
        plan = self._plan
        if self._latest:
            (earlier, cache), self._latest = self._latest, None
            alike = int(same_first_tokens(plan.tokens[rows], plan.tokens[earlier]).min())
            cache.set_length(min(cache.length, alike))
            if cache.length > plan.shared:
                return cache
        if self._shared is None:
            shared = min(plan.shared, int(plan.starts.max()))
            self._shared = _cache_of(plan, plan.tokens[:1, :shared], plan.depth, self._at_once)
        return self._shared
