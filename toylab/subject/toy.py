"""The back end over this lab's own decoder."""

from torch import Tensor

from toylab.model.decoder import Decoder, Tap


class ToyBackend:
    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.layers, self.heads, self.width = model.shape.layers, model.shape.heads, model.shape.width
        self.max_positions = model.shape.max_positions
        self.device = model.embedding.weight.device

    def forward(self, tokens: Tensor, positions: Tensor, tap: Tap) -> None:
        self.model(tokens, positions=positions, keep_from=tokens.shape[1] - 1, tap=tap)

    def unembed(self, states: Tensor) -> Tensor:
        return self.model.unembed(states)
