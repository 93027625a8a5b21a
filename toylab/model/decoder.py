"""A pre-LayerNorm decoder with rotary positions: Table 10 of "Targeted Retrieval, Compact Representations"."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from toylab.errors import UserError
from toylab.settings import settings

Stream = Float[Tensor, "batch token width"]
Heads = Float[Tensor, "batch token head dim"]


@settings
class ModelSettings:
    layers: PositiveInt = 4
    heads: PositiveInt = 8
    width: PositiveInt = 512
    mlp_ratio: PositiveInt = 4
    rope_base: PositiveFloat = 10_000.0
    max_positions: PositiveInt = 384
    qk_norm: bool = False
    init_std: PositiveFloat = 0.02
    lookback_heads: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UserError(
                f"model.heads={self.heads} does not divide model.width={self.width} into heads of an even "
                f"size, which rotary positions need. Make model.width a multiple of {2 * self.heads}."
            )
        if self.lookback_heads > self.heads:
            raise UserError(f"model.lookback_heads={self.lookback_heads} is above model.heads={self.heads}. Lower it.")

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


class Hook:
    """What a forward pass calls at each named site, and for attention. This one changes nothing.

    A hook is an argument of one pass, so nothing ever stays attached to the model. Layers count from 1.
    """

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
        """Causal attention, in which the queries belong to the last of the keys' tokens."""
        queries, keys = q.shape[1], k.shape[1]
        # is_causal would align fewer queries with the first tokens.
        mask = None if queries == keys else q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


class KVCache(Hook):
    """Keeps keys and values, so that each pass continues the one before it."""

    def __init__(self) -> None:
        self._buffers: dict[int, Float[Tensor, "2 batch head slot dim"]] = {}
        self._lengths: dict[int, int] = {}

    def extend(self, layer: int, k: Heads, v: Heads) -> tuple[Heads, Heads]:
        """Append the new tokens' keys and values, and return all of the layer's."""
        new = rearrange([k, v], "kv batch token head dim -> kv batch head token dim")
        start = self._lengths.get(layer, 0)
        end = start + new.shape[3]
        buffer = self._buffers.get(layer, new[:, :, :, :0])
        # Spare slots save a copy for each token, but autograd needs earlier contents left untouched.
        if end > buffer.shape[3] or torch.is_grad_enabled():
            spare = new.new_empty(*new.shape[:3], end - start + min(end // 4, 512), new.shape[4])
            buffer = torch.cat([buffer[:, :, :, :start], spare], dim=3)
        buffer[:, :, :, start:end] = new
        self._buffers[layer], self._lengths[layer] = buffer, end
        k, v = buffer[:, :, :, :end].transpose(2, 3)
        return k, v

    def rewind(self, length: int) -> None:
        """Forget all but the first tokens."""
        self._lengths = dict.fromkeys(self._lengths, length)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
        return super().attend(layer, q, *self.extend(layer, k, v))


def rotary_angles(positions: Int[Tensor, "#batch token"], shape: ModelSettings) -> Tensor:
    # Always float32: bfloat16 cannot tell positions beyond 256 apart.
    exponents = torch.arange(0, shape.head_dim, 2, device=positions.device) / shape.head_dim
    return positions[:, :, None, None].float() * shape.rope_base**-exponents


def rotate(x: Heads, angles: Float[Tensor, "#batch token 1 pair"]) -> Heads:
    """Turn each pair of neighbouring coordinates by its angle."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # The compiler fuses real arithmetic only.
        (a, b), cos, sin = pairs.unbind(-1), angles.cos(), angles.sin()
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.polar(angles.new_ones(()), angles))
    return turned.flatten(-2).type_as(x)


class Linear(nn.Linear):
    """In training on a CPU, a large product runs as a 1 x 1 convolution. Given 16 rows or two threads, torch sends
    that to oneDNN, and a plain product to MKL, which leaves AVX-512 unused on AMD's processors."""

    # Only AMD's have SSE4a. On Intel's, and with AVX2 alone, MKL is the faster.
    convolves = all(torch.cpu.get_capabilities().get(feature) for feature in ("sse4a", "avx512_f"))

    def forward(self, x: Stream) -> Stream:
        large = x.is_cpu and x.requires_grad and not torch.compiler.is_compiling() and x.shape[:-1].numel() >= 1024
        if not (large and self.convolves):
            return super().forward(x)
        image = x.unsqueeze(2).permute(0, 3, 1, 2)
        return F.conv2d(image, self.weight[:, :, None, None], self.bias).permute(0, 2, 3, 1).squeeze(2)


class Block(nn.Module):
    def __init__(self, layer: int, shape: ModelSettings) -> None:
        super().__init__()
        self.layer, self.heads = layer, shape.heads
        self.attn_norm = nn.LayerNorm(shape.width)
        self.query = Linear(shape.width, shape.width)
        self.key = Linear(shape.width, shape.width)
        self.value = Linear(shape.width, shape.width)
        self.query_norm = nn.LayerNorm(shape.head_dim) if shape.qk_norm else nn.Identity()
        self.key_norm = nn.LayerNorm(shape.head_dim) if shape.qk_norm else nn.Identity()
        self.attn_out = Linear(shape.width, shape.width)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp_in = Linear(shape.width, shape.mlp_ratio * shape.width)
        self.mlp_out = Linear(shape.mlp_ratio * shape.width, shape.width)

    def look_back(self, head: int, distance: int, shape: ModelSettings) -> None:
        """Start a head off on the token so far back: its query is its key turned back, in the pairs that turn fast."""
        angles = rotary_angles(torch.tensor([[1]]), shape)
        # Alternating signs keep the mean near zero, which QK-norm would take out.
        amounts = 2.0 * (angles > 0.05) * (-1) ** torch.arange(shape.head_dim // 2)
        key = torch.stack([amounts, torch.zeros_like(amounts)], dim=-1).flatten(-2)
        self.key.bias.view(self.heads, -1)[head] = key.flatten()
        self.query.bias.view(self.heads, -1)[head] = rotate(key, -distance * angles).flatten()

    def project(self, x: Stream, keep_from: int = 0) -> tuple[Heads, Heads, Heads]:
        """Queries, keys and values before rotation."""
        x = self.attn_norm(x)
        q, k, v = self.query(x[:, keep_from:]), self.key(x), self.value(x)
        q, k, v = (y.unflatten(-1, (self.heads, -1)) for y in (q, k, v))
        return self.query_norm(q), self.key_norm(k), v

    def forward(self, x: Stream, q: Heads, k: Heads, v: Heads, angles: Tensor, hook: Hook) -> Stream:
        """The stream after this block, at the tokens that have a query."""
        first = x.shape[1] - q.shape[1]
        q = hook.visit("q", self.layer, rotate(q, angles[:, first:]))
        k = hook.visit("k", self.layer, rotate(k, angles))
        v = hook.visit("v", self.layer, v)
        z = hook.visit("z", self.layer, hook.attend(self.layer, q, k, v))
        x = x[:, first:] + hook.visit("attn_out", self.layer, self.attn_out(z.flatten(-2)))
        x = hook.visit("resid_mid", self.layer, x)
        hidden = F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        x = x + hook.visit("mlp_out", self.layer, self.mlp_out(hidden))
        return hook.visit("resid_post", self.layer, x)


def _look_up(tokens: Int[Tensor, "batch token"], table: Float[Tensor, "vocabulary head dim"]) -> Heads:
    # A CPU would add up the gradients of a bfloat16 table in bfloat16, and lose most of them.
    rows = table.flatten(1).to(torch.promote_types(table.dtype, torch.float32))
    return F.embedding(tokens, rows).type_as(table).unflatten(-1, table.shape[1:])


class Decoder(nn.Module):
    """Input and output embeddings are tied, but for the tokens in `untied` (the counts)."""

    untied: Tensor

    def __init__(self, shape: ModelSettings, vocabulary_size: int, untied: Sequence[int], seed: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("untied", torch.tensor(untied, dtype=torch.long), persistent=False)
        self.embedding = nn.Embedding(vocabulary_size, shape.width)
        self.blocks = nn.ModuleList(Block(layer, shape) for layer in range(1, shape.layers + 1))
        self.final_norm = nn.LayerNorm(shape.width)
        self.untied_output = nn.Parameter(torch.empty(len(untied), shape.width))
        self._initialise(torch.Generator().manual_seed(seed))

    @torch.no_grad()
    def _initialise(self, generator: torch.Generator) -> None:
        for name, module in self.blocks.named_modules():
            if isinstance(module, nn.Linear):
                module.weight.normal_(0, self.shape.init_std, generator=generator)
                module.bias.zero_()
            elif isinstance(module, nn.LayerNorm) and name.endswith(("query_norm", "key_norm")):
                module.weight.fill_(math.sqrt(2))  # Doubles the logits, so a head can be sharp from the start.
        first = self.blocks[0]
        assert isinstance(first, Block)
        for head in range(self.shape.lookback_heads):
            first.look_back(head, distance=head + 1, shape=self.shape)
        # Drawn last, so that traces with a larger vocabulary start from the same blocks.
        self.embedding.weight.normal_(0, self.shape.init_std, generator=generator)
        self.untied_output.copy_(self.embedding.weight[self.untied])

    def unembedding(self) -> Float[Tensor, "vocabulary width"]:
        return self.embedding.weight.index_copy(0, self.untied, self.untied_output)

    def unembed(self, x: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        return F.linear(self.final_norm(x), self.unembedding())

    def forward(
        self,
        tokens: Int[Tensor, "batch token"],
        *,
        positions: Int[Tensor, "#batch token"] | None = None,
        keep_from: int = 0,
        hook: Hook | None = None,
    ) -> Float[Tensor, "batch kept vocabulary"]:
        """Logits for the tokens from index `keep_from` on. To continue a `KVCache`, give the `positions`.

        Without a hook nobody looks inside, which allows two exact savings. The first block's projections
        depend on the token alone, so they are a table over the vocabulary. And the last block needs queries
        and an MLP only where logits are kept.
        """
        shortcuts, hook = hook is None, hook or Hook()
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        angles = rotary_angles(positions, self.shape)
        x = hook.visit("embed", 0, self.embedding(tokens))
        for block in self.blocks:
            assert isinstance(block, Block)
            first = keep_from if shortcuts and block.layer == self.shape.layers else 0
            if shortcuts and block.layer == 1:
                tables = block.project(self.embedding.weight[None])
                q, k, v = (_look_up(tokens, table[0]) for table in tables)
                q = q[:, first:]
            else:
                q, k, v = block.project(x, first)
            x = block(x, q, k, v, angles, hook)
        return self.unembed(x[:, keep_from - tokens.shape[1] :])
