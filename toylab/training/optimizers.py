"""AdamW, optionally with Muon on the blocks' matrices. The defaults are the paper's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from jaxtyping import Float
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from toylab.model.decoder import Decoder
from toylab.settings import settings

Fraction = Annotated[float, Field(ge=0, lt=1)]


@settings
class OptimSettings:
    lr: PositiveFloat = 3e-4
    """AdamW's peak learning rate."""
    muon_lr: PositiveFloat | None = None
    """Muon's peak rate, for the blocks' matrices. With null, AdamW trains those too."""
    beta1: Fraction = 0.9
    """AdamW's momentum."""
    beta2: Fraction = 0.999
    """AdamW's decay of squared gradients."""
    eps: PositiveFloat = 1e-8
    """AdamW's floor under the denominator."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled decay, on all parameters."""
    clip: PositiveFloat = 1.0
    """The largest norm of the whole gradient."""
    warmup_steps: NonNegativeInt = 500
    """The rate rises linearly over these steps."""
    schedule: Literal["cosine", "constant", "wsd"] = "cosine"
    """After the warm-up: a cosine down to zero, a constant rate, or a constant rate and then a short linear decay."""
    decay_steps: PositiveInt = 1000
    """The length of `wsd`'s decay. It ends the run; with `task.curriculum=mastery` it begins on mastery."""
    decay_at_cap: bool = False
    """With a gate, decay before `train.steps` even if the task is not mastered. That is fair to a model which never
    will master it, but such a run cannot be given more steps afterwards."""


def orthogonalise(matrices: Float[Tensor, "matrix row column"]) -> Float[Tensor, "matrix row column"]:
    """Push all singular values towards one, by five quintic Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, but in float32, as bfloat16 is very slow on many CPUs, and batched by shape."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.95) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
            if not matrices:  # A block may leave a weight unused, or freeze it.
                continue
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["velocity"] = torch.zeros_like(matrix)
            gradients = [matrix.grad for matrix in matrices]
            velocities = [self.state[matrix]["velocity"] for matrix in matrices]
            momentum = group["momentum"]
            torch._foreach_lerp_(velocities, gradients, 1 - momentum)
            updates = orthogonalise(torch.stack(gradients).lerp_(torch.stack(velocities), momentum))
            rows, columns = matrices[0].shape
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            rate = group["lr"] * math.sqrt(max(1, rows / columns))
            if isinstance(rate, Tensor):  # As in a CUDA graph. `alpha` takes only a number.
                torch._foreach_sub_(matrices, (rate * updates).contiguous().unbind())
            else:
                torch._foreach_sub_(matrices, updates.unbind(), alpha=rate)


class Optimizers:
    def __init__(self, model: Decoder, optim: OptimSettings) -> None:
        self._optim = optim
        self._parameters = list(model.parameters())
        matrices = [p for p in model.blocks.parameters() if p.ndim == 2] if optim.muon_lr else []
        rest = [p for p in self._parameters if not any(p is matrix for matrix in matrices)]
        betas = (optim.beta1, optim.beta2)
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "adamw": torch.optim.AdamW(rest, optim.lr, betas, optim.eps, optim.weight_decay, fused=True)
        }
        if optim.muon_lr:
            self._optimizers["muon"] = Muon(matrices, optim.muon_lr, optim.weight_decay)

    def rates(self, share: float) -> dict[str, float]:
        """The learning rates at this share of their peaks."""
        keys = {"adamw": "lr", "muon": "muon_lr"}
        return {keys[name]: optimizer.defaults["lr"] * share for name, optimizer in self._optimizers.items()}

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, share: float | Float[Tensor, ""]) -> Float[Tensor, ""]:
        """Clip, and update at this share of the peak rates. Returns the gradient's norm before clipping."""
        recording = isinstance(share, Tensor) and torch.cuda.is_current_stream_capturing()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._optim.clip, foreach=True)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * share
                group["capturable"] = recording  # AdamW raises or warns otherwise; its fused kernel is the same.
            optimizer.step()
        return norm

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}.{key}": tensor
            for name, optimizer in self._optimizers.items()
            for index, state in optimizer.state_dict()["state"].items()
            for key, tensor in state.items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, optimizer in self._optimizers.items():
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for full_key, tensor in tensors.items():
                owner, index, key = full_key.split(".")
                if owner == name:
                    state[int(index)][key] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
