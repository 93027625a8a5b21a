"""Ways to make a pass faster that change a result by rounding at most."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from toylab.model.hook import Hook

SLOPE = math.sqrt(8 / math.pi)
CUBIC = 0.044715 * SLOPE
"""GELU is x times the sigmoid of SLOPE x + CUBIC x³."""


class Shortcuts(Hook):
    """Two savings for a pass that nobody looks into.

    The last block needs queries and an MLP only where logits are kept. And if the first block is handed the token
    embeddings themselves, its projections depend on the token alone: they are worked out once for each token of
    the vocabulary, and looked up.
    """

    def __init__(self, tokens: Int[Tensor, "batch token"], embeddings: Tensor, layers: int, keep_from: int) -> None:
        self._tokens, self._embeddings, self._layers, self._keep_from = tokens, embeddings, layers, keep_from
        self._embedded: Tensor | None = None
        self._tabled = False

    def wanted(self, layer: int, per_token: Tensor) -> Tensor:
        return per_token[:, self._keep_from :] if layer == self._layers else per_token

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if site == "token_embed":
            self._embedded = activation
        elif site == "attn_input":
            self._tabled = activation is self._embedded and layer < self._layers
            if self._tabled:
                return self._embeddings[None]
        elif site in ("q_unrotated", "k_unrotated", "v") and self._tabled:
            return _look_up(self._tokens, activation[0])
        return activation


def _look_up(tokens: Int[Tensor, "batch token"], table: Float[Tensor, "vocabulary head dim"]) -> Tensor:
    # A CPU would add up the gradients of a bfloat16 table in bfloat16, and lose most of them.
    rows = table.flatten(1).to(torch.promote_types(table.dtype, torch.float32))
    return F.embedding(tokens, rows).type_as(table).unflatten(-1, table.shape[1:])


def gelu(x: Tensor, training: bool = False) -> Tensor:
    """GELU in its tanh form. A CPU is two or three times as fast with the same function by a sigmoid."""
    by_sigmoid = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if by_sigmoid and not x.requires_grad:
        return _gate(x).mul_(x)
    if by_sigmoid and training:  # A study may differentiate in ways that only torch's own function allows.
        return _SigmoidGelu.apply(x)
    return F.gelu(x, approximate="tanh")


def _gate(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_tensor(SLOPE), x, x, value=CUBIC).mul_(x).sigmoid_()


class _SigmoidGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = _gate(x)
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, gate = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is to follow.
            return torch.ops.aten.gelu_backward(gradient, x, approximate="tanh")
        steepness = torch.addcmul(x.new_tensor(SLOPE), x, x, value=3 * CUBIC).mul_(x)
        return torch.ops.aten.sigmoid_backward(steepness, gate).add_(gate).mul_(gradient)


class Linear(nn.Linear):
    """In training on a CPU, a large product runs as a 1 x 1 convolution. Given 16 rows or two threads, torch sends
    that to oneDNN, and a plain product to MKL, which leaves AVX-512 unused on AMD's processors."""

    # Only AMD's have SSE4a. On Intel's, and with AVX2 alone, MKL is the faster.
    convolves = all(torch.cpu.get_capabilities().get(feature) for feature in ("sse4a", "avx512_f"))

    def forward(self, x: Tensor) -> Tensor:
        large = x.is_cpu and x.requires_grad and not torch.compiler.is_compiling() and x.shape[:-1].numel() >= 1024
        if not (large and self.convolves and x.ndim == 3 and (len(x) >= 16 or torch.get_num_threads() > 1)):
            return super().forward(x)
        image = x.unsqueeze(2).permute(0, 3, 1, 2)
        return F.conv2d(image, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1).squeeze(2)
