"""A subject with no weights, which counts the work that a real one would do.

1. Requests are checked, planned and scheduled as ever, for a model of the real depth, heads and cache.
2. Each pass is set up as ever too, with a cache of one byte for a key. It is then counted, and not run.
3. A study gets narrow random readings, and as outputs the tokens that were cut off its examples.
"""

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from toylab.budget import SHARE_OF_FREE, Budget
from toylab.errors import NotMeasurable
from toylab.model import AttentionRule, Hook
from toylab.model.cache import KVCache
from toylab.subject.backend import Mixing, cached_bytes
from toylab.subject.branches import Branches
from toylab.subject.generation import Writer
from toylab.subject.interventions import Read
from toylab.subject.journal import LARGEST_ENTRY, Journal, Tensors
from toylab.subject.places import ABSENT, padded
from toylab.subject.plan import Plan
from toylab.subject.prefix import CleanPass, Prefixes, PromptMemory
from toylab.subject.runner import Runner, Work
from toylab.subject.schedule import WORKINGS, is_large, schedule, tokens_at_once
from toylab.subject.sites import SITES, Site, stream_after
from toylab.subject.subject import Continuations, Subject
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding

CPU = torch.device("cpu")
NARROW = 32
"""The width of the states that a study is given."""
NARROW_HEAD = 4
RIGHT_LOGIT = 10.0
HOLLOW_TOKEN_BYTES = 2
"""A key and a value."""


@dataclass(frozen=True)
class Shape:
    """All that the cost of a model's passes depends on."""

    width: int
    heads: int
    neurons: int
    vocabulary_size: int
    max_positions: int
    keys: Mapping[int, Tensor]
    """For each layer, a tensor with the size and the precision of one token's keys."""
    windows: Mapping[int, int | None]
    last_writer: int
    block_parameters: int
    """In all the blocks together."""
    weight_bytes: float
    device: torch.device
    free_bytes: float
    """On the device, before the weights are loaded."""

    @cached_property
    def cached_bytes(self) -> int:
        """Of one token, in all layers."""
        return cached_bytes(self.keys)


@dataclass(frozen=True)
class Pass:
    """One forward pass, as a clock sees it."""

    blocks: int
    operations: float
    bytes_read: float
    is_step: bool
    """Whether it is a step of generation."""


@dataclass
class Tally:
    """The work since the last `restart`. `time_of` gives a pass's seconds."""

    time_of: Callable[[Pass], float]
    passes: int = 0
    tokens_read: int = 0
    tokens_written: int = 0
    longest_output: int = 0
    seconds: float = 0
    device_bytes: float = 0
    """The most that the caches and a pass's workings took at once."""
    host_bytes: float = 0
    """The most that readings and the values of edits took at once."""
    _on_host: dict[int, float] = field(default_factory=dict)

    def restart(self) -> None:
        self.passes = self.tokens_read = self.tokens_written = self.longest_output = 0
        self.seconds = self.device_bytes = self.host_bytes = 0

    def hold(self, narrow: Tensor, widening: float) -> None:
        """Count a tensor at its real size, for as long as it or any view of it lives."""
        storage = narrow.untyped_storage()
        if (address := storage.data_ptr()) not in self._on_host:
            self._on_host[address] = storage.nbytes() * widening
            weakref.finalize(storage, self._on_host.pop, address, None)

    def note_host(self) -> None:
        self.host_bytes = max(self.host_bytes, sum(list(self._on_host.values())))


class HollowBackend:
    """A `Backend` whose passes only leave their mark in a `Tally`."""

    mixing: Mixing = "attention"
    sites: Mapping[str, Site] = SITES
    state_size = 0

    def __init__(self, shape: Shape, tally: Tally) -> None:
        self.shape, self.tally = shape, tally
        self.layers = len(shape.keys)
        self.heads = shape.heads
        self.width = shape.width
        self.vocabulary_size = shape.vocabulary_size
        self.max_positions = shape.max_positions
        self.device = CPU
        self.keys = dict(shape.keys)
        self.rules: Mapping[int, AttentionRule] = {
            layer: AttentionRule(1.0, window) for layer, window in shape.windows.items()
        }
        self.last_writer = shape.last_writer
        self.can_skip = shape.last_writer == self.layers
        self.is_writing = False
        self.noise = torch.Generator().manual_seed(0)
        self._caches: weakref.WeakSet[KVCache] = weakref.WeakSet()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Within this, a pass of one token for each branch is a step of generation."""
        self.is_writing = True
        try:
            yield
        finally:
            self.is_writing = False

    def why_not(self, site: str, layer: int) -> str | None:
        return None

    def forward(
        self, tokens: Tensor, positions: Tensor, hook: Hook, sites: Container[tuple[str, int]], skip: int = 0
    ) -> None:
        if isinstance(hook, CleanPass):
            self._extend(hook, tokens)
            self._count(tokens, hook.length, range(1, hook.depth), hook.depth)
            return
        assert isinstance(hook, Branches)
        depth = hook.plan.depth
        if hook.plan.new_tokens or hook.cache.length:
            self._extend(hook.cache, tokens)
        is_step = self.is_writing and hook.stretch.width == 1
        self._count(tokens, len(hook.slots), range(skip + 1, depth + 1), depth, is_step)
        hook.edits.clear()  # There is nothing for them to change.
        hook.visit(*stream_after(depth), torch.ones(()).expand(*tokens.shape, NARROW))

    def unembed(self, states: Tensor) -> Tensor:
        """For the first few tokens alone."""
        return torch.randn(*states.shape[:-1], NARROW, generator=self.noise)

    def parts(self) -> NoReturn:
        raise NotMeasurable("a dry run has no weights")

    def _extend(self, cache: KVCache, tokens: Tensor) -> None:
        keys = torch.zeros(*tokens.shape, 1, 1, dtype=torch.uint8)
        cache.extend(1, keys, keys)
        self._caches.add(cache)

    def _count(self, tokens: Tensor, slots: int, blocks: range, depth: int, is_step: bool = False) -> None:
        shape, tally = self.shape, self.tally
        rows, new = tokens.shape
        share = len(blocks) / self.layers
        seen = slots - new / 2
        attended = sum(min(seen, shape.windows[layer] or seen) for layer in blocks)
        operations = rows * new * (2 * share * shape.block_parameters + 4 * shape.width * attended)
        bytes_read = share * shape.weight_bytes + rows * attended * shape.cached_bytes / self.layers
        tally.passes += 1
        tally.tokens_read += 0 if is_step else rows * new
        tally.seconds += tally.time_of(Pass(len(blocks), operations, bytes_read, is_step))

        buffers = {buffer.data_ptr(): buffer.nbytes for cache in self._caches for buffer in cache.buffers.values()}
        cached = sum(buffers.values()) / HOLLOW_TOKEN_BYTES * shape.cached_bytes * depth / self.layers
        workings = rows * new * WORKINGS * shape.width * shape.keys[1].itemsize
        tally.device_bytes = max(tally.device_bytes, cached + workings)


class Notebook(Journal):
    """A journal in memory, so that a request that comes again is counted once, as it is run once."""

    def __init__(self) -> None:
        self.on_progress = lambda *_: None
        self._parts: dict[str, list[Tensors]] = defaultdict(list)

    def parts(self, request: str) -> list[Tensors]:
        return [dict(part) for part in self._parts[request]]

    def keep(self, request: str, part: Tensors) -> None:
        self._parts[request].append(part)


@dataclass(frozen=True)
class _BesideWeights(Budget):
    """The budget as it would be with the weights loaded, which leave `free` bytes."""

    free: float = 0

    def for_caches(self, device: torch.device) -> Budget:
        if self.chosen:
            return self
        share = int(SHARE_OF_FREE[device.type] * self.free) // 4
        return Budget(max(share - self.numbers, share // 2))


@dataclass(frozen=True)
class _HollowRunner(Runner):
    """Schedules its `plan` for the real device, and sets up the passes `on_the_host`."""

    on_the_host: Plan
    rightly: Callable[[Decoding], Decoding]

    @cached_property
    def prefixes(self) -> Prefixes:
        return Prefixes(self.on_the_host, self.useful_memory(), tokens_at_once(self.plan.backend, self.budget))

    def _write(self, writer: Writer, *rest: Any) -> Any:
        writer.decoding = self.rightly(writer.decoding)  # Only now, since a journal keeps no output that is forced.
        return super()._write(writer, *rest)


def _narrow(continuations: Continuations) -> Continuations:
    """In tokens that a `HollowBackend` has logits for."""
    return [[[token % NARROW for token in tokens] for tokens in options] for options in continuations]


class HollowSubject(Subject):
    """An output that starts from a prompt is lengthened to `least_output` tokens, by `filler` tokens before it."""

    backend: HollowBackend
    least_output = 0
    filler = 0

    def __init__(self, shape: Shape, tally: Tally, memory_mb: float | None, journal: Notebook | None = None) -> None:
        super().__init__(HollowBackend(shape, tally), memory_mb, journal)
        self.width = NARROW
        budget = Budget.on(shape.device, memory_mb, is_large(self.backend))
        self.budget = _BesideWeights(budget.numbers, budget.chosen, max(0, shape.free_bytes - shape.weight_bytes))

    def score_each(self, examples: Sequence[Example], continuations: Continuations, conditions: Any) -> Tensor:
        return super().score_each(examples, _narrow(continuations), conditions)

    def generate_and_score(self, examples: Any, decoding: Decoding, continuations: Any, conditions: Any) -> Any:
        with self.backend.writing():
            return super().generate_and_score(examples, self._rightly(decoding), _narrow(continuations), conditions)

    def generate_each(self, *arguments: Any, **options: Any) -> Any:
        with self.backend.writing():
            return super().generate_each(*arguments, **options)

    def generate_and_follow(self, examples: Any, decoding: Decoding, continuations: Any) -> Any:
        with self.backend.writing():
            return super().generate_and_follow(examples, self._rightly(decoding), continuations)

    def unembed(self, states: Tensor) -> Tensor:
        return torch.randn(*states.shape[:-1], self.vocabulary_size, generator=self.backend.noise)

    def repeatable(self, *_: Any, **__: Any) -> NoReturn:
        raise NotMeasurable("It trains on the model's gradients, for a number of steps that the weights decide.")

    clean_runs = repeatable

    def remembering(self) -> Subject:
        other = copy.copy(self)
        room = self.budget.numbers * HOLLOW_TOKEN_BYTES // self.backend.shape.cached_bytes
        other._memory = self._memory or PromptMemory(room)
        return other

    def _rightly(self, decoding: Decoding) -> Decoding:
        """The decoding that writes the right outputs, and counts their tokens."""
        tally = self.backend.tally
        stop = min(decoding.stop, default=0)

        def right_token(example: Example, output: Sequence[int]) -> int:
            tally.tokens_written += 1
            tally.longest_output = max(tally.longest_output, len(output) + 1)
            fillers = 0 if example.output else max(0, self.least_output - len(example.cut_off))
            index = len(output) - fillers
            if index < 0:
                return self.filler
            return example.cut_off[index] if index < len(example.cut_off) else stop

        return replace(decoding, force=right_token)

    def _runner(self, plan: Plan) -> Runner:
        for edit in plan.edits():
            if isinstance(edit.value, Tensor):
                self.backend.tally.hold(edit.value, self._widening(edit.site, edit.layer))
        self.backend.tally.note_host()
        on_the_device = copy.copy(plan)
        on_the_device.backend = copy.copy(self.backend)
        on_the_device.backend.device = self.backend.shape.device
        return _HollowRunner(on_the_device, self.budget, self._journal, self._memory, plan, self._rightly)

    def _gather(self, plan: Plan, purpose: str, work: Work) -> Tensors:
        readings = {name: self._reading(plan, read) for name, read in plan.reads.items()}
        runner = self._runner(plan)
        if self._are_too_bulky_to_keep(runner.plan, readings.values()):
            runner = replace(runner, journal=None)
        with torch.no_grad():
            return runner.gather(purpose, work) | readings

    def _are_too_bulky_to_keep(self, plan: Plan, readings: Iterable[Tensor]) -> bool:
        reads = zip(plan.reads.values(), readings, strict=True)
        real_bytes = sum(values[0, 0].nbytes * self._widening(read.site, read.layer) for read, values in reads)
        groups, batches = schedule(plan, self.budget)
        return real_bytes * len(groups[0]) * batches[0].stop > LARGEST_ENTRY

    def _reading(self, plan: Plan, read: Read) -> Tensor:
        """Random numbers, with NaN wherever a real reading is padded."""
        positions = plan.places.table(read.where)
        absent = positions == ABSENT
        keys = plan.places.bounds(read.onto).shape[2] if read.onto else plan.tokens.shape[1]
        sizes = {"head": self.heads_per_layer, "dim": NARROW_HEAD, "key": keys, "vocabulary": self.vocabulary_size}
        axes = [sizes.get(axis, NARROW) for axis in SITES[read.site].axes]
        values = torch.rand(len(plan.conditions), *absent.shape, *axes, generator=self.backend.noise)
        if read.site == "attention":
            values /= keys
        if read.site == "logits":  # The right token wins, since a study may go on only with inputs that are solved.
            following = padded([(*example.tokens[1:], *example.cut_off[:1], 0) for example in plan.examples], 0)
            right = following.gather(1, positions.clamp(min=0))
            values.scatter_(3, right[None, :, :, None].expand(len(values), -1, -1, 1), RIGHT_LOGIT)
        values[:, absent] = math.nan
        self.backend.tally.hold(values, self._widening(read.site, read.layer))
        return values

    def _widening(self, site: str, layer: int) -> float:
        """How many numbers of a real activation each narrow one stands for."""
        shape, last_axis = self.backend.shape, SITES[site].axes[-1]
        if last_axis == "dim":
            return shape.keys[layer].shape[1] / NARROW_HEAD
        return {"width": shape.width, "neuron": shape.neurons}.get(last_axis, NARROW) / NARROW
