"""The precision in which a pretrained model runs, and the two places where stock arithmetic would spoil a study.

1. In bfloat16, logits near 100 come in steps of 0.5, so the last product is made in float32.
2. bitsandbytes' int8 rounds each token by the outliers of the whole batch, so only the weights are kept in 8 bits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

MOST_PARAMETERS_IN_FLOAT32 = 1.6e9
"""GPT-2 XL, at 6.2 GB."""
NUMBERS_AT_ONCE = 2**18
"""So much of an unembedding is turned into float32 at a time on a CPU. It stays in the processor's cache."""


def automatic_dtype(device: torch.device, parameters: int, quantized: bool) -> torch.dtype:
    """It depends on the kind of device and never on what is free there, so that a job resumes in its precision."""
    # On a CPU, bfloat16 can be 40 times slower than float32.
    if device.type != "cuda" or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float32
    _, device_bytes = torch.cuda.mem_get_info(device)
    small = parameters <= MOST_PARAMETERS_IN_FLOAT32 and parameters * torch.float32.itemsize <= device_bytes / 2
    return torch.float32 if small and not quantized else torch.bfloat16


def float32_logits(
    states: Float[Tensor, "*token width"],
    weight: Float[Tensor, "vocabulary width"],
    bias: Float[Tensor, " vocabulary"] | None,
) -> Float[Tensor, "*token vocabulary"]:
    """A linear map in half precision whose result is not rounded. It makes no float32 copy of the whole weight."""
    rows = states.to(weight).reshape(-1, states.shape[-1])
    logits = _Float32Product.apply(rows, weight).reshape(*states.shape[:-1], len(weight))
    return logits if bias is None else logits + bias


class _Float32Product(torch.autograd.Function):
    """`rows @ weight.T`. torch has no gradient for `out_dtype`, and on a CPU it would keep every float32 piece."""

    @staticmethod
    def forward(rows: Tensor, weight: Tensor) -> Tensor:
        if weight.is_cuda:
            return torch.mm(rows, weight.T, out_dtype=torch.float32)
        rows = rows.float()
        pieces = weight.split(max(1, NUMBERS_AT_ONCE // weight.shape[1]))
        return torch.cat([F.linear(rows, piece.float()) for piece in pieces], dim=1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ rows if ctx.needs_input_grad[1] else None


class Int8Linear(nn.Module):
    """A linear map that keeps its weights in 8 bits, and computes in the precision of its input."""

    weight: Tensor
    scales: Tensor

    def __init__(self, quantized: Any) -> None:
        """`quantized` is bitsandbytes' `Linear8bitLt`, which has the largest weight of each row in `SCB`."""
        super().__init__()
        self.register_buffer("weight", quantized.weight.data)
        self.register_buffer("scales", quantized.weight.SCB[:, None] / 127)
        self.bias = quantized.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.scales.to(x.dtype), self.bias)


def keep_int8_rows_apart(model: nn.Module) -> None:
    """Replace bitsandbytes' int8 layers, through which the conditions of one pass would change each other."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Linear8bitLt":
            model.set_submodule(name, Int8Linear(module))
