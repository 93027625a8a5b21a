"""A model as the parts that read and write its residual stream, so that each can be run on an input of its own.

A hook changes the stream for everything that follows. Patching one edge of a circuit changes it for one reader only:
a head's queries, say, and not its keys, nor any other head.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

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
