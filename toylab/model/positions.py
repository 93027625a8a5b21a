"""The arithmetic of rotary positions and of ALiBi."""

from dataclasses import dataclass

import torch
from jaxtyping import Complex, Float, Int
from torch import Tensor

from toylab.model.attention_rule import Distance, Heads, Pattern
from toylab.model.settings import ModelSettings

Positions = Int[Tensor, "#batch token"]
Angles = Float[Tensor, "#batch token 1 pair"]
Turns = Complex[Tensor, "#batch token 1 pair"]


def rotary_angles(positions: Positions, config: ModelSettings) -> Angles:
    # Always float32: bfloat16 cannot tell positions beyond 256 apart.
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    return positions[:, :, None, None].float() * config.rope_base**-exponents


def rotate(x: Heads, angles: Angles) -> Heads:
    """Turn each pair of neighbouring coordinates by its angle."""
    if not torch.compiler.is_compiling():  # The compiler fuses real arithmetic only.
        return turn(x, as_turns(angles))
    pairs = x.float().unflatten(-1, (-1, 2))
    cos, sin = _cos_and_sin(angles[..., None])
    signs = 2 * torch.arange(2, device=x.device) - 1
    return (pairs * cos + pairs.flip(-1) * (sin * signs)).flatten(-2).type_as(x)


def as_turns(angles: Angles) -> Turns:
    return torch.polar(angles.new_ones(()), angles)


def turn(x: Heads, turns: Turns) -> Heads:
    """`rotate`, with each pair as a complex number."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


@torch.library.custom_op("toylab::cos_and_sin", mutates_args=())
def _cos_and_sin(angles: Tensor) -> tuple[Tensor, Tensor]:
    """Closed to the compiler, which would work both out again for every row and head."""
    return angles.cos(), angles.sin()


_cos_and_sin.register_fake(lambda angles: (torch.empty_like(angles), torch.empty_like(angles)))


def looking_back(distance: int, config: ModelSettings) -> tuple[Float[Tensor, " dim"], Float[Tensor, " dim"]]:
    """A query and a key that match best at this distance: the key turned back, in the pairs that turn fast."""
    angles = rotary_angles(torch.tensor([[1]]), config)
    # Alternating signs keep the mean near zero, which QK-norm would take out.
    amounts = 2.0 * (angles > 0.05) * (-1) ** torch.arange(config.head_dim // 2)
    key = torch.stack([amounts, torch.zeros_like(amounts)], dim=-1).flatten(-2)
    return rotate(key, -distance * angles).flatten(), key.flatten()


@dataclass(frozen=True)
class Alibi:
    """Lowers each head's logits in proportion to distance, with the slopes of "Train Short, Test Long"."""

    heads: int

    def __call__(self, distance: Distance) -> Pattern:
        # The slopes of the largest power of two of heads are geometric. Further heads take those in between.
        regular = 2 ** (self.heads.bit_length() - 1)
        head = torch.arange(1, self.heads + 1, device=distance.device)
        steps = torch.where(head <= regular, head, head - regular - 0.5)
        slopes = 2 ** (-8 * steps / regular)
        return -slopes[:, None] * distance[:, :, None]
