"""The back end over this lab's own decoder."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor

from toylab.errors import UserError
from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.cache import KVCache
from toylab.model.decoder import Decoder
from toylab.model.hook import Hook
from toylab.subject.backend import skipping
from toylab.subject.interventions import PATTERN_SITES

TOLERANCE = 1e-3


class _Survey(KVCache):
    """A cache that notes which sites a pass has."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: set[tuple[str, int]] = set()

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        self.sites.add((site, layer))
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        self.sites.update((site, layer) for site in PATTERN_SITES)
        return super().attend(layer, q, k, v, rule)


class ToyBackend:
    """Refuses a decoder that was changed in such a way that studies would not see the model that was trained."""

    def __init__(self, model: Decoder) -> None:
        self.model, config = model, model.config
        self.layers, self.heads, self.width = config.layers, config.heads, config.width
        self.vocabulary_size, self.max_positions = model.embedding.num_embeddings, config.max_positions
        self.device = model.embedding.weight.device
        self.last_writer, self.can_skip = self.layers, config.is_standard
        self._sites = self._survey()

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

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        training = self.model.training
        try:
            self.model.eval()
            yield
        finally:
            self.model.train(training)

    @torch.no_grad()
    def _survey(self) -> set[tuple[str, int]]:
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
        return survey.sites
