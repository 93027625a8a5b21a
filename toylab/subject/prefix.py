"""The clean part of a computation, which examples, conditions and calls can share."""

from collections import OrderedDict
from collections.abc import Collection, Container, Hashable
from contextlib import suppress

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.cache import KVCache
from toylab.subject.backend import Backend
from toylab.subject.mask import Mask
from toylab.subject.plan import Plan


class Finished(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


class _CleanPass(KVCache):
    """Runs tokens after those in a cache, as far as the keys and values of the layer `depth`."""

    def __init__(self, start: KVCache, depth: int, stream_layers: Collection[int] = (), first: int = 0) -> None:
        super().__init__(start.contents())
        self.streams: dict[int, Float[Tensor, "row token width"]] = {}
        """The stream after each of `stream_layers`, from the position `first` on."""
        self._depth, self._stream_layers, self._first = depth, stream_layers, first

    def run(self, backend: Backend, tokens: Int[Tensor, "row token"], sites: Container[tuple[str, int]]) -> None:
        """`tokens` begins with those that are cached."""
        self._cached = cached = self.length
        if self._depth and tokens.shape[1] > cached:
            self._mask = Mask.of_sequence(tokens.shape[1], cached)
            positions = self._mask.query_positions.to(backend.device)
            with torch.no_grad(), suppress(Finished):
                backend.forward(tokens[:, cached:].to(backend.device), positions, self, sites)

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if site == "resid_post" and layer in self._stream_layers:
            self.streams[layer] = activation[:, self._first - self._cached :].clone()
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        k, v = self.extend(layer, k, v)
        if layer == self._depth:
            raise Finished
        return self._mask.attend(q, k, v, rule)


def _cache_of(plan: Plan, tokens: Int[Tensor, "row token"], depth: int) -> KVCache:
    clean = _CleanPass(KVCache(), depth)
    clean.run(plan.backend, tokens, plan.sites)
    return clean


class PromptMemory:
    """The keys and values of prompts, kept between calls. Beyond `budget` numbers, the least recently used go."""

    def __init__(self, budget: int) -> None:
        self._budget, self._held = budget, 0
        self._prompts: OrderedDict[Hashable, dict[int, Tensor]] = OrderedDict()

    def recall(self, plan: Plan, tokens: Int[Tensor, "row token"]) -> KVCache:
        layers = range(1, plan.backend.layers + 1)
        # Where k or v is named, heads that share their keys get copies of their own.
        unshared = frozenset(layer for site, layer in plan.sites if site in ("k", "v"))
        names = [(unshared, *row) for row in tokens.tolist()]
        if new := {name: row for row, name in enumerate(names) if name not in self._prompts}:
            opening = _cache_of(plan, tokens[:1, : plan.shared if len(new) > 1 else 0], layers[-1])
            clean = _CleanPass(opening.select(torch.zeros(len(new), dtype=torch.long)), layers[-1])
            clean.run(plan.backend, tokens[list(new.values())], plan.sites)
            computed = clean.contents()
            for row, name in enumerate(new):
                self._prompts[name] = {layer: computed[layer][:, row].clone() for layer in layers}
                self._held += _size(self._prompts[name])
        found = {layer: torch.stack([self._prompts[name][layer] for name in names], dim=1) for layer in layers}
        for name in names:
            self._prompts.move_to_end(name)
        while self._held > self._budget:
            self._held -= _size(self._prompts.popitem(last=False)[1])
        return KVCache(found)


def _size(layers: dict[int, Tensor]) -> int:
    return sum(tensor.numel() for tensor in layers.values())


class Prefix:
    """The clean keys and values of some examples, as far as any condition leaves them untouched.

    It also has the clean streams from which conditions start that skip blocks.
    """

    def __init__(self, plan: Plan, rows: slice, opening: KVCache) -> None:
        self.plan, self.rows = plan, rows
        self.length, self._first = int(plan.starts[:, rows].max()), int(plan.starts[:, rows].min())
        skips = set(plan.skips) - {0}
        clean = _CleanPass(opening, plan.depth, skips, self._first)
        clean.rewind(min(clean.length, self._first if skips else self.length))
        clean.run(
            plan.backend, plan.tokens[rows, : int(plan.lengths[rows].max()) if skips else self.length], plan.sites
        )
        self._cache, self._streams = clean, clean.streams

    def restart(self) -> KVCache:
        """The cache, without earlier branches and their gradients."""
        self._cache.rewind(self.length)
        self._cache.detach()
        return self._cache

    def stream(self, layer: int, positions: Int[Tensor, "row token"]) -> Float[Tensor, "row token width"]:
        stream = self._streams[layer]
        columns = (positions - self._first).clamp(max=stream.shape[1] - 1)
        return stream[torch.arange(len(stream))[:, None], columns]


class Prefixes:
    """Makes each batch's prefix, from remembered prompts or from the tokens that all examples begin with."""

    def __init__(self, plan: Plan, memory: PromptMemory | None) -> None:
        self._plan, self._memory = plan, memory
        self._shared: KVCache | None = None

    def of(self, rows: slice) -> Prefix:
        plan = self._plan
        clean = int(plan.starts[:, rows].max())
        prompt = min(min(example.prompt_length, len(example.tokens)) for example in plan.examples[rows]) - 1
        if self._memory is not None and plan.shared < prompt // 2 <= clean:
            return Prefix(plan, rows, self._memory.recall(plan, plan.tokens[rows, :prompt]))
        if self._shared is None:
            shared = min(plan.shared, int(plan.starts.max()))
            self._shared = _cache_of(plan, plan.tokens[:1, :shared], plan.depth)
        return Prefix(plan, rows, self._shared.select(torch.zeros_like(plan.lengths[rows])))
