"""Keys and values that are kept from one pass to the next."""

from collections.abc import Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.hook import Hook

KeysAndValues = Float[Tensor, "2 batch head slot dim"]


class KVCache(Hook):
    """Keeps keys and values, so that each pass continues the one before it. It takes over any `contents` given."""

    def __init__(self, contents: Mapping[int, KeysAndValues] | None = None) -> None:
        self._buffers = dict(contents or {})
        self._lengths = {layer: buffer.shape[3] for layer, buffer in self._buffers.items()}

    @property
    def length(self) -> int:
        """How many tokens the first layer has seen."""
        return self._lengths.get(1, 0)

    def contents(self) -> dict[int, KeysAndValues]:
        return {layer: buffer[:, :, :, : self._lengths[layer]] for layer, buffer in self._buffers.items()}

    def select(self, rows: Int[Tensor, " row"]) -> "KVCache":
        """A new cache, with copies of these rows."""
        return KVCache({layer: buffer[:, rows] for layer, buffer in self.contents().items()})

    def extend(self, layer: int, k: Heads, v: Heads) -> tuple[Heads, Heads]:
        """Append the new tokens' keys and values, and return all of the layer's."""
        batch, tokens, heads, dim = k.shape
        start = self._lengths.get(layer, 0)
        end = start + tokens
        buffer = self._buffers.get(layer)
        # Spare slots save a copy for each token, but autograd needs earlier contents left untouched.
        if buffer is None or end > buffer.shape[3] or torch.is_grad_enabled():
            earlier, buffer = buffer, k.new_empty(2, batch, heads, end + min(end // 4, 512), dim)
            if earlier is not None:
                buffer[:, :, :, :start] = earlier[:, :, :, :start]
        buffer[0, :, :, start:end] = k.transpose(1, 2)
        buffer[1, :, :, start:end] = v.transpose(1, 2)
        self._buffers[layer], self._lengths[layer] = buffer, end
        k, v = buffer[:, :, :, :end].transpose(2, 3)
        return k, v

    def rewind(self, length: int) -> None:
        """Forget all but the first tokens."""
        self._lengths = dict.fromkeys(self._lengths, length)

    def detach(self) -> None:
        """Forget how the contents were computed."""
        self._buffers = {layer: buffer.detach() for layer, buffer in self._buffers.items()}

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        return rule.attend_causally(q, *self.extend(layer, k, v))
