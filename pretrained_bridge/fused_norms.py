"""On a GPU, runs a model's RMS norms as one kernel each.

transformers spells a norm out in eight, which take a fifth of a step of generation. A norm is replaced only if it is
seen to compute what the fused kernel does, and only within our own passes.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = (10.0, 1.0, 1e-3)
"""Of the inputs that a norm is tried on. The smallest shows its epsilon."""


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """For each norm that can be fused, what to call in place of its `forward`."""
    norms = [module for module in model.modules() if _looks_like_a_norm(module)]
    return {norm: partial(_fused, norm) for norm in norms if _agrees(norm)}


def _looks_like_a_norm(module: nn.Module) -> bool:
    is_plain = "forward" not in vars(module)  # accelerate gives its own to a module that it moves between devices.
    weight = getattr(module, "weight", None)
    named = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    return named and is_plain and isinstance(weight, Tensor) and weight.is_cuda and weight.ndim == 1


def _fused(norm: nn.Module, x: Tensor) -> Tensor:
    weight, epsilon = norm.get_parameter("weight"), vars(norm)["variance_epsilon"]
    return F.rms_norm(x, weight.shape, weight, epsilon)


@torch.no_grad()
def _agrees(norm: nn.Module) -> bool:
    weight = norm.get_parameter("weight")
    noise = torch.randn(len(SIZES), len(weight), generator=torch.Generator().manual_seed(0))
    x = (torch.tensor(SIZES)[:, None] * (noise + 1)).to(weight)
    own = norm(x).float()
    errors = (_fused(norm, x).float() - own).norm(dim=1) / own.norm(dim=1)
    return bool(errors.max() <= 4 * torch.finfo(weight.dtype).eps)
