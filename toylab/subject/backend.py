"""The little that a model must offer. Caching, masking, reading and editing are written once, above it."""

from collections.abc import Container, Mapping, Sequence
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.decoder import Hook
from toylab.subject.attention import AttentionRule
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding


class Generator(Protocol):
    """The part of a subject that only generates: all that a remote server could offer."""

    @property
    def max_positions(self) -> int: ...

    @property
    def limit(self) -> str:
        """Why its activations cannot be read."""

    def generate(self, examples: Sequence[Example], decoding: Decoding) -> list[tuple[int, ...]]:
        """The tokens that follow each example, up to and including a stop token."""


class Backend(Protocol):
    layers: int
    heads: int
    width: int
    max_positions: int
    device: torch.device
    rules: Mapping[int, AttentionRule]
    last_writer: int
    """The last layer that computes keys and values of its own."""

    def forward(
        self,
        tokens: Int[Tensor, "batch token"],
        positions: Int[Tensor, "#batch token"],
        hook: Hook,
        sites: Container[tuple[str, int]],
    ) -> None:
        """Run the blocks, calling the hook for all attention, and at least at these sites. It may raise to end early.

        Tokens must meet in `hook.attend` alone: a row may hold several branches of one example side by side. Keys
        and values may be shared by groups of heads, but in a layer whose `k` or `v` is named, each head has its own.
        """

    def unembed(self, states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        """Logits from states after the last block."""
