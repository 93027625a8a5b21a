"""On AMD's processors, runs a model's large float32 products through oneDNN, within our own passes.

torch sends them to MKL. With the dozen rows of a step of generation, that takes three times as long there.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Only AMD's have SSE4a.
IS_FASTER = bool(torch.cpu.get_capabilities().get("sse4a")) and torch.backends.mkldnn.is_available()
FEWEST_WEIGHTS = 2**21
MOST_ROWS = 256
"""With fewer weights or more rows, MKL is as fast."""


def cpu_products(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """For each linear layer that gains, what to call in place of its `forward`."""
    # accelerate gives its own `forward` to a module that it moves between devices.
    plain = [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
    return {module: partial(_forward, module) for module in plain if _gains(module.weight)}


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `F.linear` gives. oneDNN's has no gradient."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    has_few_rows = 0 < x.shape[:-1].numel() <= MOST_ROWS
    if needs_gradient or torch.is_autocast_enabled("cpu") or not (has_few_rows and _gains(weight)):
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _forward(module: nn.Linear, x: Tensor) -> Tensor:
    return product(x, module.weight, module.bias)


def _gains(weight: Tensor) -> bool:
    return IS_FASTER and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= FEWEST_WEIGHTS
