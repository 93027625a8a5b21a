"""The back end over this lab's own decoder."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from toylab.errors import NotMeasurable, UserError
from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.cache import KVCache
from toylab.model.decoder import Block, Decoder
from toylab.model.hook import Hook
from toylab.model.positions import rotary_angles, rotate
from toylab.subject.backend import skipping
from toylab.subject.interventions import PATTERN_SITES
from toylab.subject.parts import BlockParts, Parts, Projection

TOLERANCE = 1e-3


class _Survey(KVCache):
    """A cache that notes which sites a pass has, and how each layer attends."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: set[tuple[str, int]] = set()
        self.rules: dict[int, AttentionRule] = {}

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        self.sites.add((site, layer))
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        self.sites.update((site, layer) for site in PATTERN_SITES)
        self.rules[layer] = rule
        return super().attend(layer, q, k, v, rule)


class ToyBackend:
    """Refuses a decoder that was changed in such a way that studies would not see the model that was trained."""

    def __init__(self, model: Decoder) -> None:
        self.model, config = model, model.config
        self.layers, self.heads, self.width = config.layers, config.heads, config.width
        self.vocabulary_size, self.max_positions = model.embedding.num_embeddings, config.max_positions
        self.device = model.embedding.weight.device
        self.last_writer, self.can_skip = self.layers, config.is_standard
        self._module_states = [vars(module) for module in model.modules()]
        survey = self._survey()
        self.rules: Mapping[int, AttentionRule] = survey.rules
        self._sites = survey.sites

    def why_not(self, site: str, layer: int) -> str | None:
        if (site, layer) in self._sites:
            return None
        if not self.model.config.mlp_ratio and site in ("mlp_input", "neurons", "mlp_out"):
            return "it has attention only"
        return f"its code never calls hook.visit('{site}', ...) there"

    def forward(
        self, tokens: Tensor, positions: Tensor, hook: Hook, sites: Container[tuple[str, int]], skip: int = 0
    ) -> None:
        with self._without_dropout(), skipping(islice(self.model.blocks, skip)):
            self.model.run(tokens, positions, hook)

    def unembed(self, states: Tensor) -> Tensor:
        return self.model.unembed(states)

    def parts(self) -> Parts:
        try:
            blocks = {block.layer: _block_parts(block) for block in self.model.blocks if isinstance(block, Block)}
            return Parts(blocks, self.model.final_norm, self.model.unembedding())
        except (AttributeError, RuntimeError) as error:
            raise NotMeasurable(f"This model does not have the parts of the standard decoder: {error}.") from None

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """`eval()` and back, which done in the usual way would take as long as generating a token."""
        training = [state for state in self._module_states if state["training"]]
        try:
            for state in training:
                state["training"] = False
            yield
        finally:
            for state in training:
                state["training"] = True

    @torch.no_grad()
    def _survey(self) -> _Survey:
        """Run a few tokens as training does, and in two parts with a cache as a study does."""
        positions = torch.arange(min(8, self.max_positions), device=self.device)[None]
        tokens, survey = (5 * positions + 1) % self.vocabulary_size, _Survey()
        with self._without_dropout():
            trained = self.model(tokens)
            parts = [self.model.run(tokens[:, part[0]], part, survey) for part in positions.split(5, dim=1)]
            studied = self.model.unembed(torch.cat(parts, dim=1))
        if (error := float((studied - trained).norm() / trained.norm())) > TOLERANCE:
            raise UserError(
                f"This decoder's logits change by {error:.1%} when its input comes in two parts, so generation and "
                "studies would be wrong. Let tokens meet only in hook.attend, take their places only from "
                "`positions`, and change no tensor in place."
            )
        return survey


def _block_parts(block: Block) -> BlockParts:
    attn, config = block.attn, block.config
    heads = (config.heads, config.head_dim)

    def projection(linear: nn.Linear, norm: nn.Module | None = None) -> Projection:
        def finish(x: Tensor, positions: Tensor) -> Tensor:
            if norm is None:
                return x
            x = norm(x)
            return rotate(x, rotary_angles(positions[None], config)[0]) if config.positions == "rope" else x

        bias = None if linear.bias is None else linear.bias.view(heads)
        return Projection(linear.weight.unflatten(0, heads), bias, finish)

    def mlp(x: Tensor) -> Tensor:
        return block.mlp(block.mlp_norm(x), Hook())

    projections = {
        "q": projection(attn.query, attn.query_norm),
        "k": projection(attn.key, attn.key_norm),
        "v": projection(attn.value),
    }
    output_weight = attn.out.weight.T.unflatten(0, heads)
    return BlockParts(block.attn_norm, projections, output_weight, attn.out.bias, mlp if config.mlp_ratio else None)
