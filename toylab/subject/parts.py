"""A model as the parts that read and write its residual stream, so that each can be run on an input of its own.

A hook changes the stream for everything that follows. Patching one edge of a circuit changes it for one reader only:
a head's queries, say, and not its keys, nor any other head.

A model's weights may lie on several devices. So each part works where its weights are, and gives its result on the
device of its input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads, View

StreamMap = Callable[[Float[Tensor, "*token width"]], Float[Tensor, "*token width"]]
"""A function of each token's own state. It takes and gives float32, whatever the model's precision."""


@dataclass(frozen=True)
class Projection:
    """The queries, the keys or the values of one layer: `finish(weight @ normalised stream + bias, positions)`.

    Where a group of heads shares keys and values, `weight` has a row for each group. `finish` is any normalisation
    within a head and the rotation. It takes float32 and any number of heads, and treats them all alike.
    """

    weight: Float[Tensor, "head dim width"]
    bias: Float[Tensor, "head dim"] | None
    finish: Callable[[Float[Tensor, "token head dim"], Int[Tensor, " token"]], Float[Tensor, "token head dim"]]

    def of_stream(
        self, normalised: Float[Tensor, "token width"], positions: Int[Tensor, " token"], rows: slice = slice(None)
    ) -> Float[Tensor, "token head dim"]:
        """Some rows of `weight`, which all read one stream."""
        weight = self.weight[rows]
        raw = (normalised.to(weight) @ weight.flatten(0, 1).T).unflatten(1, weight.shape[:2]).float()
        if self.bias is not None:
            raw = raw + self.bias[rows]
        return self.finish(raw.to(normalised.device), positions)

    def of_streams(
        self, normalised: Float[Tensor, "head token width"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token head dim"]:
        """Every head, each from a stream of its own."""
        rows, dim, width = self.weight.shape
        raw = normalised.to(self.weight).reshape(rows, -1, width) @ self.weight.transpose(1, 2)
        raw = raw.float() if self.bias is None else raw.float() + self.bias[:, None]
        by_token = raw.reshape(len(normalised), -1, dim).transpose(0, 1).contiguous()
        return self.finish(by_token.to(normalised.device), positions)


@dataclass(frozen=True)
class BlockParts:
    """`mlp` includes its norms, and is None in a block without one. If `parallel`, it reads what attention reads.

    `output_norm` is for families that normalise the sum of the heads' outputs before it joins the stream.
    """

    attention_norm: StreamMap
    projections: Mapping[str, Projection]
    """By site: `q`, `k` and `v`."""
    output_weight: Float[Tensor, "head dim width"]
    output_bias: Float[Tensor, " width"] | None
    mlp: StreamMap | None
    parallel: bool = False
    output_norm: StreamMap | None = None

    @property
    def heads(self) -> int:
        return len(self.output_weight)

    def project(
        self, site: str, normalised: Float[Tensor, "token width"], positions: Int[Tensor, " token"], head: int = 0
    ) -> Float[Tensor, "token head dim"]:
        """The queries, keys or values of one head, counting from 1, or by default of every head."""
        projection = self.projections[site]
        group = self.heads // len(projection.weight)
        if head:
            row = (head - 1) // group
            return projection.of_stream(normalised, positions, slice(row, row + 1))
        shared = projection.of_stream(normalised, positions)
        return shared.repeat_interleave(group, dim=1) if group > 1 else shared

    def attention_output(self, z: Float[Tensor, "token head dim"]) -> Float[Tensor, "token width"]:
        total = self._sum(z)
        return total if self.output_norm is None else self.output_norm(total)

    def output_gain(self, z: Float[Tensor, "token head dim"]) -> Float[Tensor, "token width"] | None:
        """What `output_norm` multiplies each coordinate by. With it, the heads' outputs add up to the layer's."""
        if self.output_norm is None:
            return None
        total = self._sum(z)
        return (self.output_norm(total) / total).nan_to_num(0, 0, 0)

    def head_outputs(self, z: Float[Tensor, "token head dim"]) -> Float[Tensor, "head token width"]:
        """What each head adds to the stream."""
        outputs = z.transpose(0, 1).to(self.output_weight) @ self.output_weight
        outputs, gain = outputs.to(z.device, torch.float32), self.output_gain(z)
        return outputs if gain is None else outputs * gain

    def output_of_head(self, z: Float[Tensor, "token dim"], head: int) -> Float[Tensor, "token width"]:
        """What one head, counting from 1, adds to the stream before any `output_norm`."""
        weight = self.output_weight[head - 1]
        return (z.to(weight) @ weight).to(z.device, torch.float32)

    def _sum(self, z: Float[Tensor, "token head dim"]) -> Float[Tensor, "token width"]:
        total = (z.flatten(1).to(self.output_weight) @ self.output_weight.flatten(0, 1)).float()
        if self.output_bias is not None:
            total = total + self.output_bias
        return total.to(z.device)


@dataclass(frozen=True)
class Parts:
    """The model's own weights. Layers count from 1.

    Nothing here proves that a model is no more than these parts. Whoever uses them compares them with a real pass.
    """

    blocks: Mapping[int, BlockParts]
    final_norm: StreamMap
    unembedding: Float[Tensor, "vocabulary width"]
    unembedding_bias: Float[Tensor, " vocabulary"] | None = None
    softcap: float | None = None
    own_unembed: Callable[[Tensor], Tensor] | None = None
    """The model's own readout, if it has turned out not to be `final_norm` and `unembedding`."""

    @property
    def tolerance(self) -> float:
        """The relative error that rounding can explain, between the parts and a real pass."""
        return 1e-3 if self.unembedding.dtype == torch.float32 else 0.1

    def logits(
        self, states: Float[Tensor, "example width"], tokens: Int[Tensor, "example token"]
    ) -> Float[Tensor, "example token"]:
        """The logits of a few tokens, without the cost of the whole vocabulary."""
        if self.own_unembed is not None:
            return self.own_unembed(states).to(states).gather(1, tokens)
        logits = self.uncapped_logits(states, tokens)
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()

    def uncapped_logits(
        self, states: Float[Tensor, "example width"], tokens: Int[Tensor, "example token"]
    ) -> Float[Tensor, "example token"]:
        return (self.output_vectors(tokens) * self.final_norm(states)[:, None]).sum(dim=2) + self.output_biases(tokens)

    def output_vectors(self, tokens: Int[Tensor, "*token"]) -> Float[Tensor, "*token width"]:
        return self.unembedding[tokens.to(self.unembedding.device)].to(tokens.device, torch.float32)

    def output_biases(self, tokens: Int[Tensor, "*token"]) -> Float[Tensor, "*token"]:
        if self.unembedding_bias is None:
            return torch.zeros_like(tokens, dtype=torch.float32)
        return self.unembedding_bias[tokens.to(self.unembedding_bias.device)].to(tokens.device, torch.float32)

    def normalised_within(
        self, part: Float[Tensor, "*part example width"], whole: Float[Tensor, "example width"]
    ) -> Float[Tensor, "*part example width"]:
        """A part's share of `final_norm(whole)`, which is linear once its scale is held at that of the whole."""
        offset = self.final_norm(torch.zeros_like(whole))
        if torch.allclose(self.final_norm(torch.ones_like(whole)), offset, atol=1e-3):  # The norm centres.
            part, whole = part - part.mean(dim=-1, keepdim=True), whole - whole.mean(dim=-1, keepdim=True)
        # Stretched to the size of the whole, a part is divided by the same scale.
        share = (part.norm(dim=-1, keepdim=True) / whole.norm(dim=-1, keepdim=True)).clamp(min=1e-20)
        return share * (self.final_norm(part / share) - offset)


class Queries:
    """Some tokens of each example, which attend over that example's positions 0 to `length - 1`."""

    def __init__(self, positions: Int[Tensor, "example query"], length: int) -> None:
        self._positions, self._keys = positions, torch.arange(length, device=positions.device)[None]
        self._views: dict[int | None, View] = {}

    def attend(self, rule: AttentionRule, q: Heads, k: Heads, v: Heads, head: int = 0) -> Heads:
        """For one head, counting from 1, or by default for every head."""
        if rule.window not in self._views:
            distance = self._positions[:, :, None] - self._keys[:, None]
            visible = (distance >= 0) & (distance < (rule.window or self._keys.shape[1]))
            self._views[rule.window] = View(self._positions, self._keys, visible)
        if head and (bias := rule.bias) is not None:
            rule = replace(rule, bias=lambda distance: _of_head(bias(distance), head))
        if rule.sinks is not None:
            sinks = rule.sinks[head - 1 : head] if head else rule.sinks
            rule = replace(rule, sinks=sinks.to(q.device))
        return rule.attend(q, k, v, self._views[rule.window])


def _of_head(bias: Float[Tensor, "batch query #head key"], head: int) -> Float[Tensor, "batch query 1 key"]:
    return bias if bias.shape[2] == 1 else bias[:, :, head - 1 : head]
