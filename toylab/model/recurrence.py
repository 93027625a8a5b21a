"""Two layers that carry a state from token to token, which `model.mixer` puts in place of attention.

A study sees each token's state as one flat vector, at the site `state`.
"""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn

from toylab.model.settings import ModelSettings

Stream = Float[Tensor, "batch token width"]
State = Float[Tensor, "batch feature"]
States = Float[Tensor, "batch token feature"]
CHUNK = 24
"""The most tokens that the delta rule takes at once in training."""


class Recurrence(nn.Module, ABC):
    """A block runs one through `hook.recur`, so that a study can read its states, edit them and carry them on."""

    @abstractmethod
    def states(self, x: Stream, before: State | None) -> States:
        """The state after each token. `before` is the state that they start from, or None at the first token."""

    @abstractmethod
    def outputs(self, x: Stream, states: States) -> Stream:
        """What each token adds to the stream, from its own input and its own state."""

    def forward(self, x: Stream, before: State | None = None) -> Stream:
        return self.outputs(x, self.states(x, before))

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the weights that are not those of a linear map, once those have been drawn."""


class GRU(Recurrence):
    """A gated recurrent unit as wide as the stream, and a linear map of its state."""

    def __init__(self, config: ModelSettings) -> None:
        super().__init__()
        self.gru = nn.GRU(config.width, config.width, batch_first=True)
        self.out = nn.Linear(config.width, config.width)

    def states(self, x: Stream, before: State | None) -> States:
        # cuDNN rounds its products, and has no gradient in evaluation mode, in which every study runs.
        with torch.backends.cudnn.flags(enabled=self.training):
            states, _ = self.gru(x, None if before is None else before[None].contiguous())
        return states

    def outputs(self, x: Stream, states: States) -> Stream:
        return self.out(states)

    def initialise(self, generator: torch.Generator) -> None:
        bound = 1 / math.sqrt(self.gru.hidden_size)
        for weight in self.gru.parameters():
            weight.uniform_(-bound, bound, generator=generator)


class Delta(Recurrence):
    """Linear attention with the gated delta rule. Each head keeps a matrix S from keys to values:

        S <- decay * S
        S <- S + rate * key (value - key S)
        output = query S

    The rate goes up to 2, so that a token can reflect the state, which a swap needs ("Unlocking State-Tracking in
    Linear RNNs Through Negative Eigenvalues").
    """

    def __init__(self, config: ModelSettings) -> None:
        super().__init__()
        self.heads, self.head_dim = config.heads, config.head_dim
        self.query = nn.Linear(config.width, config.width)
        self.key = nn.Linear(config.width, config.width)
        self.value = nn.Linear(config.width, config.width)
        self.rate = nn.Linear(config.width, config.heads)
        self.decay = nn.Linear(config.width, config.heads)
        self.norm = nn.RMSNorm(config.head_dim, eps=1e-6)
        self.out = nn.Linear(config.width, config.width)

    def states(self, x: Stream, before: State | None) -> States:
        keys, values, rates, log_decays = self._writes(x)
        state = self._first_state(keys, before)
        states = []
        for token in range(x.shape[1]):
            key = keys[:, :, token, :, None]
            state = log_decays[:, :, token, None].exp() * state
            error = values[:, :, token] - (key * state).sum(dim=2)
            state = state + key * (rates[:, :, token] * error)[:, :, None]
            states.append(state.flatten(1))
        return torch.stack(states, dim=1)

    def outputs(self, x: Stream, states: States) -> Stream:
        matrices = states.unflatten(2, (self.heads, self.head_dim, self.head_dim))
        z = einsum(self._queries(x), matrices, "batch head token key, batch token head key dim -> batch head token dim")
        return self._projected(z)

    def forward(self, x: Stream, before: State | None = None) -> Stream:
        """The same, a chunk of tokens at a time. What a chunk's tokens write solves one triangular system, so only
        the state between chunks needs a loop."""
        queries, keys, values, rates, log_decays = map(_in_chunks, (self._queries(x), *self._writes(x)))
        with torch.autocast(x.device.type, enabled=False):
            total = log_decays.cumsum(dim=3)
            surviving = (total - total.mT).tril().exp().tril()  # Of what an earlier token of the chunk wrote.
            kept = total.exp()  # Of the state that the chunk began with.
            overwritten = rates * surviving * (keys @ keys.mT)
            wanted = rates * torch.cat([values, kept * keys], dim=4)
            solved = torch.linalg.solve_triangular(overwritten, wanted, upper=False, unitriangular=True)
            fresh, erased = solved.chunk(2, dim=4)
            lasting_keys = surviving[..., -1:, :] * keys.mT

            state = self._first_state(keys, before)
            states, written = [], []
            for chunk in range(keys.shape[2]):
                states.append(state)
                written.append(fresh[:, :, chunk] - erased[:, :, chunk] @ state)
                state = kept[:, :, chunk, -1:] * state + lasting_keys[:, :, chunk] @ written[-1]
            z = (kept * queries) @ torch.stack(states, dim=2)
            z = z + (surviving * (queries @ keys.mT)) @ torch.stack(written, dim=2)
        return self._projected(z.flatten(2, 3)[:, :, : x.shape[1]])

    def initialise(self, generator: torch.Generator) -> None:
        self.decay.bias.copy_(torch.linspace(2, 6, self.heads))  # Heads forget in about 8 to 400 tokens.

    def _first_state(self, keys: Tensor, before: State | None) -> Float[Tensor, "batch head key dim"]:
        shape = len(keys), self.heads, self.head_dim, self.head_dim
        return keys.new_zeros(shape) if before is None else before.reshape(shape)

    def _queries(self, x: Stream) -> Float[Tensor, "batch head token dim"]:
        return F.normalize(self._by_head(self.query(x)), dim=3)

    def _writes(self, x: Stream) -> tuple[Float[Tensor, "batch head token #dim"], ...]:
        """The keys, the values, the rates and the logarithms of the decays."""
        keys = F.normalize(self._by_head(self.key(x)), dim=3)
        values = self._by_head(self.value(x))
        rates = 2 * self._by_head(self.rate(x)).sigmoid()
        log_decays = F.logsigmoid(self._by_head(self.decay(x)))
        return keys, values, rates, log_decays

    def _by_head(self, x: Float[Tensor, "batch token feature"]) -> Float[Tensor, "batch head token dim"]:
        # In half precision the rounding would add up along the tokens.
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return rearrange(x, "batch token (head dim) -> batch head token dim", head=self.heads)

    def _projected(self, z: Float[Tensor, "batch head token dim"]) -> Stream:
        return self.out(rearrange(self.norm(z), "batch head token dim -> batch token (head dim)"))


def _in_chunks(x: Float[Tensor, "batch head token dim"]) -> Float[Tensor, "batch head chunk token dim"]:
    """Equal chunks, as short as can be. The last is padded with zeros, which write nothing."""
    tokens = x.shape[2]
    chunks = math.ceil(tokens / CHUNK)
    return F.pad(x, (0, 0, 0, -tokens % chunks)).unflatten(2, (chunks, -1))


RECURRENCES: dict[str, type[GRU | Delta]] = {"gru": GRU, "delta": Delta}
