"""The `model.*` settings. The defaults are Table 10 of "Targeted Retrieval, Compact Representations"."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from toylab.errors import UserError
from toylab.settings import settings

STANDARD = "standard"
"""The name of the built-in block, and of the built-in decoder."""
MOST_WEIGHTS = 2 * 10**9

Mixer = Literal["attention", "gru", "delta"]


@settings
class ModelSettings:
    """The size and the parts of a decoder. Its blocks may hold at most two billion weights.

    >>> ModelSettings(heads=4, width=64, positions="alibi").head_dim
    16
    """

    layers: Annotated[int, Field(ge=1, le=256)] = 4
    """The number of blocks, at most 256."""
    heads: Annotated[int, Field(ge=1, le=256)] = 8
    """The attention heads of each block, at most 256."""
    width: Annotated[int, Field(ge=1, le=16_384)] = 512
    """The size of the residual stream, at most 16,384. The heads divide it among themselves."""
    mlp_ratio: Annotated[int, Field(ge=0, le=64)] = 4
    """Each MLP has this many times `width` neurons, at most 64 times. With 0 the model has attention only."""
    rope_base: PositiveFloat = 10_000.0
    """The base of the rotary angles, which only `positions=rope` has."""
    max_positions: Annotated[int, Field(ge=1, le=2**20)] = 384
    """The longest sequence, at most 1,048,576 tokens."""
    qk_norm: bool = False
    """Put a LayerNorm on each head's queries and keys, with gains that start at √2."""
    init_std: PositiveFloat = 0.02
    """The standard deviation of the initial weights."""
    lookback_heads: NonNegativeInt = 0
    """So many heads of the first layer start out attending one, two, ... tokens back. It needs `positions=rope`."""
    positions: Literal["rope", "none", "learned", "alibi"] = "rope"
    """How the model learns where a token is: `rope` turns queries and keys, `learned` adds a vector for each
    position, `alibi` lowers attention with distance, and `none` leaves it only the causal mask."""
    block: str = STANDARD
    """The name of a subclass of `Block` that a `code=` file registers, to be used in every layer."""
    decoder: str = STANDARD
    """The name of a subclass of `Decoder` that a `code=` file registers."""
    mixer: Mixer | tuple[Mixer, ...] = "attention"
    """How tokens meet: by `attention`, or through the state of a `gru` or of `delta`, which is linear attention with
    the gated delta rule. A list has one for each layer."""

    def __post_init__(self) -> None:
        rotary = self.positions == "rope"
        if self.width % (multiple := 2 * self.heads if rotary else self.heads):
            raise UserError(
                f"model.heads={self.heads} does not divide model.width={self.width} into heads of "
                f"{'an even size, which rotary positions need' if rotary else 'one size'}. "
                f"Make model.width a multiple of {multiple}."
            )
        if isinstance(self.mixer, tuple) and len(self.mixer) != self.layers:
            raise UserError(
                f"model.mixer lists {len(self.mixer)} mixers, and model.layers={self.layers}. "
                "Give one for each layer, or one name for all."
            )
        if self.lookback_heads and self.mixer_of(1) != "attention":
            raise UserError(
                f"model.lookback_heads={self.lookback_heads} needs attention in the first layer, which has "
                f"{self.mixer_of(1)}. Set model.lookback_heads=0."
            )
        if self.lookback_heads > self.heads:
            raise UserError(f"model.lookback_heads={self.lookback_heads} is above model.heads={self.heads}. Lower it.")
        if self.lookback_heads and not rotary:
            raise UserError(
                f"model.lookback_heads={self.lookback_heads} needs rotary positions, and model.positions is "
                f"{self.positions}. Set model.lookback_heads=0."
            )
        if (weights := self.layers * (4 + 2 * self.mlp_ratio) * self.width**2) > MOST_WEIGHTS:
            raise UserError(
                f"This model would have {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. "
                "Lower model.width or model.layers."
            )

    def mixer_of(self, layer: int) -> Mixer:
        return self.mixer[layer - 1] if isinstance(self.mixer, tuple) else self.mixer

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def is_standard(self) -> bool:
        """Whether both the block and the decoder are the built-in ones."""
        return self.block == self.decoder == STANDARD
