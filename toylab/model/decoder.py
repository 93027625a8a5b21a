"""A pre-LayerNorm decoder. This file is the whole model: what is changed here holds in training and in every study.

Studies are fastest if tokens meet only in `hook.attend` or `hook.recur`, and take their place only from `positions`.
A block that does otherwise is run whole for each token that it writes. No token may see a later one.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from toylab.model.attention_rule import AttentionRule
from toylab.model.hook import Hook
from toylab.model.positions import Alibi, Positions, looking_back, rotary_angles, rotate
from toylab.model.recurrence import RECURRENCES, Stream
from toylab.model.registry import PARTS, part_named
from toylab.model.settings import STANDARD, ModelSettings
from toylab.model.shortcuts import Linear, Shortcuts, gelu
from toylab.model.stored_names import use_stored_names

Tokens = Int[Tensor, "batch token"]


class Attention(nn.Module):
    """Multi-head causal attention. Replace its `rule` to give it a window, another scale or a bias.

    Args:
        layer: Its block's number, from 1.
        config: The model's settings.

    >>> attention = Attention(1, ModelSettings(heads=2, width=8))
    >>> attention(torch.ones(1, 5, 8), torch.arange(5)[None], Hook()).shape
    torch.Size([1, 5, 8])
    """

    def __init__(self, layer: int, config: ModelSettings) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        self.query = Linear(config.width, config.width)
        self.key = Linear(config.width, config.width)
        self.value = Linear(config.width, config.width)
        self.query_norm = nn.LayerNorm(config.head_dim) if config.qk_norm else nn.Identity()
        self.key_norm = nn.LayerNorm(config.head_dim) if config.qk_norm else nn.Identity()
        self.out = Linear(config.width, config.width)
        bias = Alibi(config.heads) if config.positions == "alibi" else None
        self.rule = AttentionRule(scale=1 / math.sqrt(config.head_dim), bias=bias)

    def forward(self, x: Stream, positions: Positions, hook: Hook) -> Stream:
        layer, heads = self.layer, (self.config.heads, self.config.head_dim)
        q = self.query(hook.wanted(layer, x)).unflatten(-1, heads)
        k = self.key(x).unflatten(-1, heads)
        v = self.value(x).unflatten(-1, heads)
        q = hook.visit("q_unrotated", layer, self.query_norm(q))
        k = hook.visit("k_unrotated", layer, self.key_norm(k))
        if self.config.positions == "rope":
            angles = rotary_angles(positions, self.config)
            q, k = rotate(q, hook.wanted(layer, angles)), rotate(k, angles)
        q, k, v = hook.visit("q", layer, q), hook.visit("k", layer, k), hook.visit("v", layer, v)
        z = hook.visit("z", layer, hook.attend(layer, q, k, v, self.rule))
        return hook.visit("attn_out", layer, self.out(z.flatten(-2)))


class MLP(nn.Module):
    """Two linear maps with a GELU between them.

    Args:
        layer: Its block's number, from 1.
        config: The model's settings.

    >>> MLP(1, ModelSettings(heads=2, width=8))(torch.ones(1, 5, 8), Hook()).shape
    torch.Size([1, 5, 8])
    """

    def __init__(self, layer: int, config: ModelSettings) -> None:
        super().__init__()
        self.layer = layer
        self.up = Linear(config.width, config.mlp_ratio * config.width)
        self.down = Linear(config.mlp_ratio * config.width, config.width)

    def forward(self, x: Stream, hook: Hook) -> Stream:
        neurons = hook.visit("neurons", self.layer, gelu(self.up(x), self.training))
        return hook.visit("mlp_out", self.layer, self.down(neurons))


class Block(nn.Module):
    """Attention or a recurrence, then an MLP unless `config.mlp_ratio` is 0.

    Each reads a normalised stream and adds to it. Register a subclass, and `model.block=NAME` uses it in every layer.

    Args:
        layer: The block's number, from 1.
        config: The model's settings.

    >>> block = Block(1, ModelSettings(heads=2, width=8))
    >>> block(torch.ones(1, 5, 8), torch.arange(5)[None], Hook()).shape
    torch.Size([1, 5, 8])
    """

    part = "block"

    def __init__(self, layer: int, config: ModelSettings) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        # Stored optimizer state follows the order of the parameters, so new ones go last.
        self.attn_norm = nn.LayerNorm(config.width)
        self.mixer = config.mixer_of(layer)
        if self.mixer == "attention":
            self.attn = Attention(layer, config)
        else:
            self.recurrence = RECURRENCES[self.mixer](config)
        if config.mlp_ratio:
            self.mlp_norm = nn.LayerNorm(config.width)
            self.mlp = MLP(layer, config)
        use_stored_names(self)

    def forward(self, x: Stream, positions: Positions, hook: Hook) -> Stream:
        layer = self.layer
        if self.mixer == "attention":
            x = hook.wanted(layer, x) + self.attn(self.attn_norm(hook.visit("attn_input", layer, x)), positions, hook)
        else:
            x = hook.wanted(layer, x + hook.recur(layer, self.recurrence, self.attn_norm(x)))
        x = hook.visit("resid_mid", layer, x)
        if self.config.mlp_ratio:
            x = x + self.mlp(self.mlp_norm(hook.visit("mlp_input", layer, x)), hook)
        return x

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the weights of every linear map."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                module.weight.normal_(0, self.config.init_std, generator=generator)
                if module.bias is not None:
                    module.bias.zero_()
            elif isinstance(module, nn.LayerNorm) and name.endswith(("query_norm", "key_norm")):
                module.weight.fill_(math.sqrt(2))  # Doubles the logits, so a head can be sharp from the start.
        if self.mixer != "attention":
            self.recurrence.initialise(generator)
        for head in range(self.config.lookback_heads if self.layer == 1 else 0):
            query, key = looking_back(head + 1, self.config)
            self.attn.query.bias.view(self.config.heads, -1)[head] = query
            self.attn.key.bias.view(self.config.heads, -1)[head] = key


class Decoder(nn.Module):
    """Embeddings, the blocks, a last LayerNorm and the logits.

    Register a subclass, and `model.decoder=NAME` uses it.

    Args:
        config: The model's settings.
        vocabulary_size: The number of tokens.
        untied: The tokens that have output vectors of their own. Every other token's is its embedding.
        seed: Decides the initial weights.

    >>> model = Decoder(ModelSettings(layers=2, heads=2, width=8), vocabulary_size=10, untied=[])
    >>> model(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 3, 10])
    """

    part = "decoder"
    untied: Tensor

    def __init__(self, config: ModelSettings, vocabulary_size: int, untied: Sequence[int], seed: int = 0) -> None:
        super().__init__()
        self.config = self.shape = config
        block = part_named("block", config.block)
        self.register_buffer("untied", torch.tensor(untied, dtype=torch.long), persistent=False)
        self.embedding = nn.Embedding(vocabulary_size, config.width)
        self.blocks = nn.ModuleList(block(layer, config) for layer in range(1, config.layers + 1))
        self.final_norm = nn.LayerNorm(config.width)
        self.untied_output = nn.Parameter(torch.empty(len(untied), config.width))
        if config.positions == "learned":
            self.position_embedding = nn.Embedding(config.max_positions, config.width)
        self._initialise(torch.Generator().manual_seed(seed))

    def embed(self, tokens: Tokens, positions: Positions, hook: Hook) -> Stream:
        """The stream before the first block."""
        x = hook.visit("token_embed", 0, self.embedding(tokens))
        if self.config.positions == "learned":
            x = x + self.position_embedding(positions)
        return x

    def run(self, tokens: Tokens, positions: Positions, hook: Hook) -> Stream:
        """The stream after the last block."""
        x = hook.visit("embed", 0, self.embed(tokens, positions, hook))
        for layer, block in enumerate(self.blocks, start=1):
            x = hook.visit("resid_post", layer, block(x, positions, hook))
        return x

    def unembed(self, x: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        """The logits of states after the last block."""
        return F.linear(self.final_norm(x), self.unembedding())

    def unembedding(self) -> Float[Tensor, "vocabulary width"]:
        return self.embedding.weight.index_copy(0, self.untied, self.untied_output)

    def forward(
        self, tokens: Tokens, *, positions: Positions | None = None, keep_from: int = 0, hook: Hook | None = None
    ) -> Float[Tensor, "batch kept vocabulary"]:
        """Logits for the tokens from index `keep_from` on. To continue a `KVCache`, give the `positions`."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if hook is None and self.config.is_standard:
            hook = Shortcuts(tokens, self.embedding.weight, self.config.layers, keep_from)
        x = self.run(tokens, positions, hook or Hook())
        return self.unembed(x[:, keep_from - tokens.shape[1] :])

    @torch.no_grad()
    def _initialise(self, generator: torch.Generator) -> None:
        for block in self.blocks:
            assert isinstance(block, Block)
            block.initialise(generator)
        # Drawn last, so that traces with a larger vocabulary start from the same blocks.
        self.embedding.weight.normal_(0, self.config.init_std, generator=generator)
        self.untied_output.copy_(self.embedding.weight[self.untied])
        if self.config.positions == "learned":
            self.position_embedding.weight.normal_(0, self.config.init_std, generator=generator)


PARTS["block"][STANDARD], PARTS["decoder"][STANDARD] = Block, Decoder


def build_decoder(config: ModelSettings, vocabulary_size: int, untied: Sequence[int], seed: int = 0) -> Decoder:
    """The untrained decoder that `config.decoder` names, in evaluation mode, which only a training step leaves.

    The seed also decides any weights that a subclass adds.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return part_named("decoder", config.decoder)(config, vocabulary_size, untied, seed).eval()
