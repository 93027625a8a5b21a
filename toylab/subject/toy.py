"""The back end over this lab's own decoder."""

from collections.abc import Container, Mapping

from torch import Tensor

from toylab.model.decoder import Decoder, Hook
from toylab.subject.attention import AttentionRule


class ToyBackend:
    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.layers, self.heads, self.width = model.shape.layers, model.shape.heads, model.shape.width
        self.max_positions = model.shape.max_positions
        self.device = model.embedding.weight.device
        rule = AttentionRule(scale=model.shape.head_dim**-0.5)
        self.rules: Mapping[int, AttentionRule] = dict.fromkeys(range(1, self.layers + 1), rule)
        self.last_writer = self.layers

    def forward(self, tokens: Tensor, positions: Tensor, hook: Hook, sites: Container[tuple[str, int]]) -> None:
        self.model(tokens, positions=positions, keep_from=tokens.shape[1] - 1, hook=hook)

    def unembed(self, states: Tensor) -> Tensor:
        return self.model.unembed(states)
