"""Replays a step of generation as a CUDA graph.

A step of a large model is thousands of small kernels, and Python takes several times longer to launch them than the GPU
takes to run them. A graph launches them all at once, but it always does the same thing to the same memory. So:

1. The step attends over the cache's spare slots too, behind a mask, and is told at which slot to write.
2. Its edits are fixed to their rows. A graph serves only the steps at which the same rows are edited.
3. The first step runs without a graph, and shows whether the model ever waits for the GPU. If so, none is made.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache

import torch
from jaxtyping import Int
from torch import Tensor

from toylab.devices import waiting_forbidden
from toylab.model.attention_rule import AttentionRule, Heads, View
from toylab.model.hook import Hook
from toylab.subject.branches import Branches, LastStates
from toylab.subject.interventions import Add, Edit, Replace
from toylab.subject.mask import Slots
from toylab.subject.prefix import Finished
from toylab.subject.sites import PATTERN_SITES, stream_after

FEWEST_STEPS = 8
"""Making a graph costs about three steps, so it is made only if so many more may follow."""
REPEATS_BEFORE_A_GRAPH = 2
SPARE_SLOTS = 256
SPARE_STEPS = 64
ALIGNMENT = 16
"""A kernel copies a mask whose length is not a multiple of this."""
MOST_GRAPHS = 4

Writing = Sequence[Collection[int]]
"""For each row, the branches whose outputs have not ended."""


class Stepper:
    """Runs the steps of one pool: from a graph where that is possible and pays, and otherwise as any other pass."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, FixedStep] = {}
        self._repeats: Counter[Hashable] = Counter()
        self._model_waits = False

    def step(self, pool: Branches, tokens: Int[Tensor, "row branch"], writing: Writing, steps_left: int) -> LastStates:
        pool.queue_next(tokens)
        if self._model_waits or pool.plan.backend.mixing != "attention" or not on_one_gpu(pool):
            return pool.run_queued(writing)
        if not all(graph.fits(pool) for graph in self._graphs.values()):
            self.close()
        edited = _edited_rows(pool)
        if edited in self._graphs:
            return self._graphs[edited].replay(pool)
        self._repeats[edited] += 1
        pays = self._repeats[edited] >= REPEATS_BEFORE_A_GRAPH and steps_left >= FEWEST_STEPS
        if not pays or len(self._graphs) >= MOST_GRAPHS or not all(_is_fixed(pool, e) for e, _ in _acting(pool)):
            return pool.run_queued(writing)

        _make_room(pool, steps_left)
        graph = FixedStep(pool)
        try:
            states = graph.record(pool)
        except ModelWaits:
            self._model_waits = True
            return pool.run_queued(writing)
        self._graphs[edited] = graph
        return states

    def close(self) -> None:
        """Free all graphs together: one that is freed takes with it a workspace of cuBLAS that the others use."""
        for graph in self._graphs.values():
            graph.free()
        self._graphs = {}


class ModelWaits(Exception):
    """The model asks the GPU for a result within a pass, as a mixture of experts may."""


def on_one_gpu(pool: Branches) -> bool:
    device = pool.plan.backend.device
    return device.type == "cuda" and all(buffer.device == device for buffer in pool.cache.buffers.values())


def _edited_rows(pool: Branches) -> Hashable:
    """Which rows each place reaches in the queued step. A sweep has thousands of edits, and few places."""
    places = {(id(edit.where), branch): edit.where for edits in pool.edits.values() for branch, edit in edits}
    return tuple(tuple(pool.stretch.locate(where, branch)[0].tolist()) for (_, branch), where in places.items())


def _acting(pool: Branches) -> Iterator[tuple[Edit, Int[Tensor, " token"]]]:
    """The edits that reach the queued step, each with its tokens, which are numbered row by row."""
    for edits in pool.edits.values():
        for branch, edit in edits:
            row, column, _ = pool.stretch.locate(edit.where, branch)
            if len(row):
                yield edit, row * pool.count + column


def _is_fixed(pool: Branches, edit: Edit) -> bool:
    """Whether it does the same to every token. A user's subclass may not, as it may count its calls."""
    axes = 2 if pool.plan.backend.sites[edit.site].has_heads else 1
    return type(edit) in (Replace, Add) and edit.site not in PATTERN_SITES and torch.as_tensor(edit.value).ndim <= axes


def _on_device(edit: Edit, tokens: Int[Tensor, " token"], device: torch.device) -> Callable[[Tensor], object]:
    """The edit as a change in place to `[token, ...]`, which copies nothing from the host."""
    tokens = tokens.to(device)
    value = torch.as_tensor(edit.value).to(device)
    named = edit.neurons if edit.heads is None else edit.heads
    units = None if named is None else torch.tensor(named, dtype=torch.long, device=device) - 1

    def change(activations: Tensor) -> None:
        old = activations.index_select(0, tokens)
        new = edit.combine(old, value.to(old))
        if units is not None:
            new = old.index_copy_(1, units, new.index_select(1, units))
        activations.index_copy_(0, tokens, new)

    return change


def _make_room(pool: Branches, steps_left: int) -> None:
    """Give the cache spare slots that hold zeros: a mask cannot hide a NaN."""
    needed = len(pool.slots) + pool.count * min(steps_left, SPARE_STEPS // 2)
    if _capacity(pool) < needed:
        spare = min(pool.count * steps_left, max(SPARE_SLOTS, pool.count * SPARE_STEPS))
        pool.reserve(_aligned(len(pool.slots) + spare + ALIGNMENT))
    else:
        for buffer in pool.cache.buffers.values():
            buffer[:, :, :, pool.cache.length :].zero_()


def _capacity(pool: Branches) -> int:
    return _aligned(min(buffer.shape[3] for buffer in pool.cache.buffers.values()))


def _aligned(slots: int) -> int:
    return slots // ALIGNMENT * ALIGNMENT


class FixedStep(Hook):
    """A step whose every tensor has a fixed shape and a fixed place on the device."""

    _states: LastStates
    _replay: Callable[[], object]

    def __init__(self, pool: Branches) -> None:
        self._backend, self._sites = pool.plan.backend, pool.plan.sites
        self._shape = len(pool.examples), pool.count
        self._capacity = _capacity(pool)
        self._cache = weakref.proxy(pool.cache)  # A cache that the pool gives up must be freed at once.
        self._memory = _memory_of(pool)
        windows = {rule.window for rule in self._backend.rules.values()}
        self._starts = {window: _aligned(_first_slot(pool, window)) for window in windows}
        self._views: dict[int | None, View] = {}

        device = self._backend.device
        self._inputs = torch.zeros(3, *self._shape, dtype=torch.long, device=device)
        """Each new token, its position and its slot."""
        self._slots = Slots.of_prefixes(torch.zeros(self._shape[0]), self._capacity).to(device)
        self._edits: dict[tuple[str, int], list[Callable[[Tensor], object]]] = defaultdict(list)
        for edit, tokens in _acting(pool):
            self._edits[edit.site, edit.layer].append(_on_device(edit, tokens, device))

    def fits(self, pool: Branches) -> bool:
        """Whether it reaches all that the queued step needs of the pool's cache."""
        same_memory = _memory_of(pool) == self._memory
        reaches = all(start <= _first_slot(pool, window) for window, start in self._starts.items())
        return same_memory and reaches and len(pool.slots) <= self._capacity

    def record(self, pool: Branches) -> LastStates:
        """Run the queued step, and make a graph of it."""
        self._load(pool)
        try:
            with waiting_forbidden():
                self._run()
        except RuntimeError as error:  # Any other fault comes again when the step is run without a graph.
            raise ModelWaits from error
        states = self._states
        self._replay = _graph_of(self._run, self._backend.device)
        pool.cache.set_length(len(pool.slots))
        return states

    def replay(self, pool: Branches) -> LastStates:
        """Run the queued step. The states last until the next one."""
        self._load(pool)
        self._replay()
        pool.cache.set_length(len(pool.slots))
        return self._states

    def free(self) -> None:
        del self._replay

    def _load(self, pool: Branches) -> None:
        end = len(pool.slots)
        slots = torch.arange(end - pool.count, end).expand(self._shape)
        self._inputs.copy_(torch.stack([pool.queued_tokens, pool.mask.query_positions, slots]))
        self._slots.positions[:, :end].copy_(pool.slots.positions)
        self._slots.branches[:, :end].copy_(pool.slots.branches)

    def _run(self) -> None:
        tokens, positions, _ = self._inputs
        branches = torch.arange(self._shape[1], device=tokens.device)[None]
        self._views = {
            window: self._slots.view(positions, branches, window, slice(start, None))
            for window, start in self._starts.items()
        }
        with suppress(Finished):
            self._backend.forward(tokens, positions.clamp(max=self._backend.max_positions - 1), self, self._sites)

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if edits := self._edits.get((site, layer)):
            flat = activation.flatten(0, 1).clone()
            for change in edits:
                change(flat)
            activation = flat.unflatten(0, self._shape)
        if (site, layer) == stream_after(self._backend.layers):
            self._states = activation
            raise Finished
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        keys, values = self._cache.buffers[layer].transpose(2, 3)
        slots = self._inputs[2, 0]
        keys.index_copy_(1, slots, k)
        values.index_copy_(1, slots, v)
        reach = slice(self._starts[rule.window], self._capacity)
        return rule.attend(q, keys[:, reach], values[:, reach], self._views[rule.window])


def _memory_of(pool: Branches) -> object:
    return weakref.ref(pool.cache), [buffer.data_ptr() for buffer in pool.cache.buffers.values()]


def _first_slot(pool: Branches, window: int | None) -> int:
    return pool.slots.first_within(window, pool.mask.query_positions)


def _graph_of(run: Callable[[], None], device: torch.device) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local"):
        run()
    return graph.replay


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own stream for recording belongs to whichever GPU was used first."""
    return torch.cuda.Stream(device)
