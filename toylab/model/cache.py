"""Keys and values that are kept from one pass to the next."""

import copy
from collections.abc import Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.hook import Hook
from toylab.model.recurrence import Recurrence, State, Stream

KeysAndValues = Float[Tensor, "2 batch head slot dim"]
MOST_SPARE_SLOTS = 512


class KVCache(Hook):
    """Keeps keys and values, so that each pass continues the one before it. It takes over any `contents` given."""

    def __init__(self, contents: Mapping[int, KeysAndValues] | None = None) -> None:
        self.buffers = dict(contents or {})
        """Each layer's contents, and then its spare slots."""
        self._lengths = {layer: buffer.shape[3] for layer, buffer in self.buffers.items()}
        self._states: dict[int, State] = {}

    @property
    def length(self) -> int:
        """How many tokens the first layer with attention has seen."""
        return next(iter(self._lengths.values()), 0)

    def contents(self) -> dict[int, KeysAndValues]:
        return {layer: buffer[:, :, :, : self._lengths[layer]] for layer, buffer in self.buffers.items()}

    def select(self, rows: Int[Tensor, " row"]) -> "KVCache":
        """A new cache, with copies of these rows."""
        return KVCache({layer: buffer[:, rows] for layer, buffer in self.contents().items()})

    def extend(self, layer: int, k: Heads, v: Heads) -> tuple[Heads, Heads]:
        """Append the new tokens' keys and values, and return all of the layer's."""
        batch, tokens, heads, dim = k.shape
        start = self._lengths.get(layer, 0)
        end = start + tokens
        buffer = self.buffers.get(layer)
        # Spare slots save a copy for each token, but autograd needs earlier contents left untouched.
        if buffer is None or end > buffer.shape[3] or torch.is_grad_enabled():
            earlier = buffer
            buffer = k.new_empty(2, batch, heads, with_spare(end), dim)
            if earlier is not None:
                buffer[:, :, :, :start] = earlier[:, :, :, :start]
        buffer[0, :, :, start:end] = k.transpose(1, 2)
        buffer[1, :, :, start:end] = v.transpose(1, 2)
        self.buffers[layer] = buffer
        self._lengths[layer] = end
        k, v = buffer[:, :, :, :end].transpose(2, 3)
        return k, v

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        return rule.attend_causally(q, *self.extend(layer, k, v))

    def recur(self, layer: int, recurrence: Recurrence, x: Stream) -> Stream:
        states = recurrence.states(x, self._states.get(layer))
        self._states[layer] = states[:, -1]
        return recurrence.outputs(x, states)

    def set_length(self, length: int) -> None:
        """Forget all but the first slots, or count slots that were written straight into `buffers`."""
        self._lengths = dict.fromkeys(self._lengths, length)

    def detach(self) -> None:
        """Forget how the contents were computed."""
        self.buffers = {layer: buffer.detach() for layer, buffer in self.buffers.items()}

    def fork(self) -> "KVCache":
        """A cache on the same buffers, which `rebuild` can change while this one stays whole."""
        other = copy.copy(self)
        other.buffers = dict(self.buffers)
        other._lengths = dict(self._lengths)
        return other

    def rebuild(self, rows: Int[Tensor, " row"], length: int, capacity: int) -> None:
        """Keep these rows and their last `length` slots, in new buffers of `capacity` slots. All other slots are zero.

        It goes layer by layer, so that a large cache is never held twice.
        """
        end = self.length
        kept = min(length, end)
        for layer, old in self.buffers.items():
            new = old.new_zeros(2, len(rows), old.shape[2], capacity, old.shape[4])
            new[:, :, :, length - kept : length] = old[:, rows.to(old.device), :, end - kept : end]
            self.buffers[layer] = new
        self.set_length(length)

    def overwrite(self, rows: Int[Tensor, " row"], other: "KVCache") -> None:
        """Put another cache's contents in the last slots of these rows."""
        slots = slice(self.length - other.length, self.length)
        for layer, contents in other.contents().items():
            self.buffers[layer][:, rows.to(contents.device), :, slots] = contents


def with_spare(slots: int) -> int:
    """The size of a buffer that holds so many slots, and has room to grow."""
    return slots + min(slots // 4, MOST_SPARE_SLOTS)
