"""The back end over this lab's own decoder."""

import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise

import torch
from torch import Tensor, nn

from toylab.errors import NotMeasurable, UserError
from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.cache import KVCache
from toylab.model.decoder import Block, Decoder
from toylab.model.hook import Hook
from toylab.model.positions import as_turns, rotary_angles, turn
from toylab.model.recurrence import Recurrence
from toylab.subject.backend import Mixing, skipping
from toylab.subject.parts import BlockParts, Parts, Projection, StreamMap
from toylab.subject.sites import ATTENTION_SITES, PATTERN_SITES, SITES, Site, stream_after
from toylab.subject.stretch import pick

TOLERANCE = 1e-3
CHECKED_TOKENS, CHECKED_TOKENS_OF_OWN_PARTS = 40, 2048
"""The standard decoder is checked only against a slip in editing it, and at every checkpoint, so briefly."""


class _Survey(Hook):
    """Notes which sites one pass over so many tokens has, and how each layer attends."""

    def __init__(self, tokens: int, heads: int) -> None:
        self._tokens, self._heads = tokens, heads
        self._layer = 0  # The one that is under way.
        self.stream: Tensor | None = None
        self.sites = dict(SITES)
        self.rules: dict[int, AttentionRule] = {}
        self.keys: dict[int, Tensor] = {}
        self.state_size = 0
        self.faults: dict[tuple[str, int], str | None] = {}
        """For each site and layer that was visited, why it cannot be used, if it cannot."""

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        self.faults[site, layer] = self._fault(site, layer, activation)
        if site not in self.sites:
            has_heads = activation.ndim == 4 and activation.shape[2] == self._heads
            axes = ("head", "dim") if has_heads else ("feature",) * (activation.ndim - 2)
            self.sites[site] = Site(axes, in_blocks=layer > 0)
        # A block of one's own may have its parts in another order. Only a query is sure to stay with its token.
        if layer and layer not in self.rules and site != "q":
            self.sites[site] = replace(self.sites[site], feeds_attention=True)
        if (site, layer) == stream_after(layer):
            self._layer, self.stream = layer + 1, activation.clone()
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        self.faults.update({(site, layer): self._fault(site, layer, q) for site in PATTERN_SITES})
        self.rules[layer] = rule
        self.keys[layer] = k[0, 0]
        return super().attend(layer, q, k, v, rule)

    def recur(self, layer: int, recurrence: Recurrence, x: Tensor) -> Tensor:
        states = self.visit("state", layer, recurrence.states(x, None))
        self.state_size = max(self.state_size, states.shape[2])
        return recurrence.outputs(x, states)

    def _fault(self, site: str, layer: int, activation: Tensor) -> str | None:
        if (site, layer) in self.faults:
            return "its code visits that site more than once there, so give each visit a name of its own"
        if layer != self._layer:
            return f"its code visits that site outside that layer, after {stream_after(max(0, self._layer - 1))}"
        if activation.shape[:2] != (1, self._tokens):
            return "what its code visits there is not [batch, token, ...]"
        return None


class _Shuffled(Hook):
    """For rows whose tokens stand in any order. It lets them meet in the order of their `positions`."""

    def __init__(self, positions: Tensor) -> None:
        self._positions, self._columns = positions, positions.argsort(dim=1)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        q, k, v = (pick(each, self._columns) for each in (q, k, v))
        return pick(rule.attend_causally(q, k, v), self._positions)

    def recur(self, layer: int, recurrence: Recurrence, x: Tensor) -> Tensor:
        return pick(recurrence(pick(x, self._columns)), self._positions)


class ToyBackend:
    """Refuses a decoder that was changed in such a way that studies would not see the model that was trained."""

    def __init__(self, model: Decoder) -> None:
        self.model, config = model, model.config
        self.layers, self.heads, self.width = config.layers, config.heads, config.width
        self.vocabulary_size, self.max_positions = model.embedding.num_embeddings, config.max_positions
        self.device = model.embedding.weight.device
        self.last_writer = self.layers
        self._module_states = [vars(module) for module in model.modules()]
        runs_in_parts = self._runs_in_parts()
        survey = self._survey()
        self.state_size = survey.state_size
        self.mixing: Mixing = "states" if survey.state_size else "attention"
        if not runs_in_parts:
            self.mixing = "anywhere"
            _say_that_it_is_slower(config.block, config.decoder)
        self.can_skip = config.is_standard and self.mixing != "anywhere"
        self.rules: Mapping[int, AttentionRule] = survey.rules
        self.keys = survey.keys
        self.sites: Mapping[str, Site] = survey.sites
        self._faults = survey.faults

    def why_not(self, site: str, layer: int) -> str | None:
        if (site, layer) in self._faults:
            return self._faults[site, layer]
        if layer and layer not in self.rules and site in ATTENTION_SITES:
            return "that layer has no attention"
        if not self.model.config.mlp_ratio and site in ("mlp_input", "neurons", "mlp_out"):
            return "it has attention only"
        return f"its code never calls hook.visit('{site}', ...) there"

    def forward(
        self, tokens: Tensor, positions: Tensor, hook: Hook, sites: Container[tuple[str, int]], skip: int = 0
    ) -> None:
        with self._without_dropout(), skipping(islice(self.model.blocks, skip)):
            self.model.run(tokens, positions, hook)

    def unembed(self, states: Tensor) -> Tensor:
        with self._without_dropout():
            return self.model.unembed(states)

    def parts(self) -> Parts:
        if self.mixing != "attention":
            raise NotMeasurable("its tokens also meet outside attention")
        try:
            blocks = {block.layer: _block_parts(block) for block in self.model.blocks if isinstance(block, Block)}
            return Parts(blocks, *self._readout())
        except (AttributeError, RuntimeError) as error:
            raise NotMeasurable(f"This model does not have the parts of the standard decoder: {error}.") from None

    @torch.no_grad()
    def _readout(self) -> tuple[StreamMap, Tensor, Tensor]:
        """The last norm, and the weight and the bias after it, as `unembed` itself shows them.

        An `unembed` of one's own may scale the logits, or have weights of its own. So the norm is made to give each
        unit vector, and zero.
        """
        inputs = torch.eye(self.width + 1, self.width, device=self.device)[None]
        calls = []

        def give_inputs(*_: object) -> Tensor:
            calls.append(True)
            return inputs

        with self.model.final_norm.register_forward_hook(give_inputs):
            (logits,) = self.unembed(inputs)
        bias = logits[-1]
        weight = (logits[:-1] - bias).nan_to_num(0).T.contiguous()  # A token may be ruled out by a bias of -inf.
        return self.model.final_norm if calls else nn.Identity(), weight, bias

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
        positions = torch.arange(min(3, self.max_positions), device=self.device)[None]
        survey = _Survey(positions.shape[1], self.heads)
        with self._without_dropout():
            final = self.model.run(positions % self.vocabulary_size, positions, survey)
        if survey.stream is None or not torch.allclose(final, survey.stream, equal_nan=True):
            raise UserError(
                "This decoder's `run` does not return what it visits as the last resid_post, so studies would see "
                "other logits than training did. Put what follows the last block into `unembed`."
            )
        if fault := survey.faults.get(stream_after(self.layers), "its code never visits that site there"):
            raise UserError(
                f"Studies take the logits from resid_post of layer {self.layers}, and {fault}. "
                "If this decoder runs its blocks several times, visit resid_post only the last time."
            )
        return survey

    @torch.no_grad()
    def _runs_in_parts(self) -> bool:
        """Run two rows as training does, and then one of them in parts with a cache, as a study would like to.

        A token that reads another at any distance, or reads its own index, gets something else in a part by itself.
        One that reads another's position gets something else when rows are shuffled, as branches and padding do.
        Such a model is run whole. One whose tokens depend on later tokens, or on other rows, is refused.
        """
        most = CHECKED_TOKENS if self.model.config.is_standard else CHECKED_TOKENS_OF_OWN_PARTS
        length = min(self.max_positions, most)
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.vocabulary_size, (2, length), generator=generator).to(self.device)
        positions = torch.arange(length, device=self.device)[None]
        ends = sorted({length // 2 + 1, length - 1, length} - {0})

        def run(start: int, stop: int, hook: Hook) -> Tensor:
            states = self.model.run(tokens[1:, start:stop], positions[:, start:stop], hook)
            return self.model.unembed(states.transpose(0, 1))[:, 0]  # Studies unembed each state by itself.

        def shuffled() -> Tensor:
            order = torch.rand(2, length, generator=generator).argsort(dim=1).to(self.device)
            states = self.model.run(pick(tokens, order), order, _Shuffled(order))
            return self.model.unembed(pick(states, order.argsort(dim=1)))[1]

        with self._without_dropout():
            trained = self.model(tokens)[1]
            kept = KVCache()
            in_parts = torch.cat([run(start, stop, kept) for start, stop in pairwise([0, *ends])])
            with suppress(RuntimeError):  # A block may take one row of positions for granted.
                if not (_error(in_parts, trained) > TOLERANCE or _error(shuffled(), trained) > TOLERANCE):
                    return True
            error = max(_error(run(0, stop, Hook()), trained[:stop]) for stop in ends)
        if error > TOLERANCE:
            raise UserError(
                f"This decoder's logits change by {error:.1%} when a sequence is run alone or cut short, so generation "
                "and studies would be wrong. Let no token see later ones or other rows, change no tensor in place, "
                "and let `forward` be `run` and then `unembed`, which takes each state by itself."
            )
        return False


def _error(logits: Tensor, truth: Tensor) -> float:
    """The largest relative error of any token."""
    return float(((logits - truth).norm(dim=1) / truth.norm(dim=1)).max())


@cache
def _say_that_it_is_slower(block: str, decoder: str) -> None:
    print(
        f"Note: with model.block={block} and model.decoder={decoder}, tokens meet outside hook.attend or ignore "
        "`positions`. So the whole sequence is run again for each token that is written, which is slower.",
        file=sys.stderr,
    )


def _block_parts(block: Block) -> BlockParts:
    attn, config = block.attn, block.config
    heads = (config.heads, config.head_dim)

    @cache
    def turns() -> Tensor:
        """Of every position, since a search for a circuit turns the same tokens thousands of times."""
        positions = torch.arange(config.max_positions, device=attn.out.weight.device)
        return as_turns(rotary_angles(positions[None], config)[0])

    def projection(linear: nn.Linear, norm: nn.Module | None = None) -> Projection:
        def finish(x: Tensor, positions: Tensor) -> Tensor:
            if norm is None:
                return x
            x = norm(x)
            return turn(x, turns()[positions]) if config.positions == "rope" else x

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
