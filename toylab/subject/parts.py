"""A model as the parts that read and write its residual stream, so that each can be run on an input of its own.

A hook changes the stream for everything that follows. Patching one edge of a circuit changes it for one reader only:
a head's queries, say, and not its keys, nor any other head.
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
        return self.finish(raw if self.bias is None else raw + self.bias[rows], positions)

    def of_streams(
        self, normalised: Float[Tensor, "head token width"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token head dim"]:
        """Every head, each from a stream of its own."""
        rows, dim, width = self.weight.shape
        raw = normalised.to(self.weight).reshape(rows, -1, width) @ self.weight.transpose(1, 2)
        raw = raw.float() if self.bias is None else raw.float() + self.bias[:, None]
        return self.finish(raw.reshape(len(normalised), -1, dim).transpose(0, 1).contiguous(), positions)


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
        outputs, gain = (z.transpose(0, 1).to(self.output_weight) @ self.output_weight).float(), self.output_gain(z)
        return outputs if gain is None else outputs * gain

    def _sum(self, z: Float[Tensor, "token head dim"]) -> Float[Tensor, "token width"]:
        total = (z.flatten(1).to(self.output_weight) @ self.output_weight.flatten(0, 1)).float()
        return total if self.output_bias is None else total + self.output_bias


@dataclass(frozen=True)
class Parts:
    """Views of the model's own weights, never copies. Layers count from 1.

    Nothing here proves that a model is no more than these parts. Whoever uses them compares them with a real pass.
    """

    blocks: Mapping[int, BlockParts]
    final_norm: StreamMap
    unembedding: Float[Tensor, "vocabulary width"]
    unembedding_bias: Float[Tensor, " vocabulary"] | None = None
    softcap: float | None = None

    @property
    def tolerance(self) -> float:
        """The relative error that rounding can explain, between the parts and a real pass."""
        return 1e-3 if self.unembedding.dtype == torch.float32 else 0.1

    def logits(
        self, states: Float[Tensor, "example width"], tokens: Int[Tensor, "example token"]
    ) -> Float[Tensor, "example token"]:
        """The logits of a few tokens, without the cost of the whole vocabulary."""
        logits = (self.unembedding[tokens].to(states) * self.final_norm(states)[:, None]).sum(dim=2)
        if self.unembedding_bias is not None:
            logits = logits + self.unembedding_bias[tokens].to(states)
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()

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
        if head and rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks[head - 1 : head])
        return rule.attend(q, k, v, self._views[rule.window])


def _of_head(bias: Float[Tensor, "batch query #head key"], head: int) -> Float[Tensor, "batch query 1 key"]:
    return bias if bias.shape[2] == 1 else bias[:, :, head - 1 : head]
