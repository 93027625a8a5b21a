"""The little that a model must offer. Caching, masking, reading and editing are written once, above it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.decoder import Tap
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding


class Generator(Protocol):
    """The part of a subject that only generates: all that a remote server could offer."""

    @property
    def max_positions(self) -> int: ...

    def generate(self, examples: Sequence[Example], decoding: Decoding) -> list[tuple[int, ...]]:
        """The tokens that follow each example, up to and including a stop token."""


class Backend(Protocol):
    layers: int
    heads: int
    width: int
    max_positions: int
    device: torch.device

    def forward(self, tokens: Int[Tensor, "batch token"], positions: Int[Tensor, "batch token"], tap: Tap) -> None:
        """Run the blocks, calling the tap at every site and for all attention. The tap may raise to end early.

        Tokens must meet in `tap.attend` alone: a row may hold several branches of one example side by side.
        """

    def unembed(self, states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        """Logits from states after the last block."""
