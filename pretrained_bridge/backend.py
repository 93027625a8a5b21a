"""The back end over a stock transformers decoder: torch hooks for the sites, and a `Hook` in place of its attention."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pretrained_bridge.parts import parts_of
from toylab.model import AttentionRule, Hook
from toylab.subject.backend import skipping
from toylab.subject.parts import Parts
from toylab.subject.sites import SITES, Site

IMPLEMENTATION = "toylab"
# Each is the first of these names that a family has. Some normalise an output before it joins the stream.
BLOCKS = ("layers", "h")
FINAL_NORM = ("norm", "ln_f", "final_layer_norm", "final_layernorm")
ATTENTION = ("post_self_attn_layernorm", "self_attn", "attn", "attention")
MLP = ("post_feedforward_layernorm", "post_mlp_layernorm", "mlp")
ATTENTION_NORM = ("input_layernorm", "ln_1")
DOWN_PROJECTION = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out")

ENTERING = ("attn_input", "mlp_input", "neurons")
"""The sites that are a module's input. Each of the others is a module's output."""
LEAVING = ("attn_out", "mlp_out", "resid_post")


class Unsupported(Exception):
    """Why a model's activations cannot be read faithfully."""


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    toylab_attend: Callable[..., Tensor],
    **options: Any,
) -> tuple[Tensor, None]:
    return toylab_attend(module, *(x.transpose(1, 2) for x in (q, k, v)), options), None


# No mask function goes with it, so transformers builds no mask: padding and windows are the subject's business.
transformers.AttentionInterface.register(IMPLEMENTATION, _attention)


@contextmanager
def attention_implementation(config: transformers.PreTrainedConfig, name: str) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


class TransformersBackend:
    """Hooks last for one pass. Building one proves nothing about an unknown family: `self_check` does.

    It also fills `refused` with the sites that this model lacks, each with the reason.
    """

    def __init__(self, model: transformers.PreTrainedModel, max_positions: int) -> None:
        self.model, self.max_positions = model, max_positions
        self.decoder = model.get_decoder()
        self.config = config = self.decoder.config
        self.blocks = list(_part(self.decoder, BLOCKS).children())
        self.layers, self.heads, self.width = len(self.blocks), config.num_attention_heads, config.hidden_size
        self.vocabulary_size = config.vocab_size
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        self._layer_of = {module: layer for layer, block in enumerate(self.blocks, 1) for module in block.modules()}
        shared = {layer for module, layer in self._layer_of.items() if getattr(module, "is_kv_shared_layer", False)}
        self.last_writer = min(shared, default=self.layers + 1) - 1
        self.can_skip = not shared
        self.sites: Mapping[str, Site] = SITES
        self.refused: dict[str, str] = {}
        self.keys: dict[int, Tensor] = {}
        self.rules: Mapping[int, AttentionRule] = self._find_rules()
        self._modules = {layer: _site_modules(block) for layer, block in enumerate(self.blocks, start=1)}
        self._final_norm = _part(self.decoder, FINAL_NORM)

    @torch.no_grad()
    def _find_rules(self) -> dict[int, AttentionRule]:
        """From what each layer hands to its attention function, in a pass over two tokens."""
        rules = {}

        def note(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Tensor:
            if options.get("s_aux") is not None or q.shape[2] != self.heads or k.shape != v.shape:
                raise Unsupported("its attention has sinks, or heads that differ in number or size")
            scale = options.get("scaling") or q.shape[-1] ** -0.5
            rules[self._layer_of[module]] = AttentionRule(scale, options.get("sliding_window"), options.get("softcap"))
            self.keys[self._layer_of[module]] = k[0, 0]
            return q

        positions = torch.arange(2, device=self.device)[None]
        self._run(positions, positions, note)
        if len(rules) < self.layers:
            raise Unsupported(f"only {len(rules)} of its {self.layers} layers have attention that can be replaced")
        return rules

    def why_not(self, site: str, layer: int) -> str | None:
        if site in ENTERING and site not in self._modules[layer]:
            return "its block has no single module that takes this as its input"
        return self.refused.get(site)

    def forward(
        self, tokens: Tensor, positions: Tensor, hook: Hook, sites: Container[tuple[str, int]], skip: int = 0
    ) -> None:
        with ExitStack() as hooks:
            hooks.enter_context(skipping(self.blocks[:skip]))
            if ("embed", 0) in sites:
                hooks.enter_context(_before(self.blocks[0], partial(hook.visit, "embed", 0)))
            for layer, modules in self._modules.items():
                for handle in _hook_block(modules, layer, hook, sites):
                    hooks.enter_context(handle)
            self._run(tokens, positions, partial(self._attend, hook, sites))

    def parts(self) -> Parts:
        return parts_of(self, self._final_norm)

    def _run(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> None:
        with attention_implementation(self.config, IMPLEMENTATION):
            self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, toylab_attend=attend)

    def _attend(
        self,
        hook: Hook,
        sites: Container[tuple[str, int]],
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        _: object,
    ) -> Tensor:
        layer = self._layer_of[module]
        if ("k", layer) in sites or ("v", layer) in sites:
            k, v = (x.repeat_interleave(self.heads // x.shape[2], dim=2) for x in (k, v))
            k, v = hook.visit("k", layer, k), hook.visit("v", layer, v)
        return hook.visit("z", layer, hook.attend(layer, hook.visit("q", layer, q), k, v, self.rules[layer]))

    def unembed(self, states: Tensor) -> Tensor:
        output = self.model.get_output_embeddings()
        logits = output(self._final_norm(states.to(self.model.dtype))).float()
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else cap * (logits / cap).tanh()


def _site_modules(block: nn.Module) -> dict[str, nn.Module]:
    """For each site, the module whose input or output it is."""
    if hasattr(block, "post_feedforward_layernorm"):
        attention, mlp_norm = ("post_attention_layernorm",), ("pre_feedforward_layernorm", "mlp")
        modules = {"attn_out": _part(block, attention), "mlp_input": _find(block, mlp_norm)}
    else:
        modules = {"attn_out": _part(block, ATTENTION), "mlp_input": _find(block, ("post_attention_layernorm", "ln_2"))}
    modules["attn_input"] = _find(block, ATTENTION_NORM)
    modules["neurons"] = _find(_find(block, ("mlp",)), DOWN_PROJECTION)
    modules |= {"mlp_out": _part(block, MLP), "resid_post": block}
    return {site: module for site, module in modules.items() if module is not None}


def _hook_block(
    modules: Mapping[str, nn.Module], layer: int, hook: Hook, sites: Container[tuple[str, int]]
) -> Iterator[RemovableHandle]:
    for attach, names in ((_before, ENTERING), (_after, LEAVING)):
        for site in names:
            if (site, layer) in sites:
                yield attach(modules[site], partial(hook.visit, site, layer))
    if ("resid_mid", layer) in sites:
        # No module returns this sum, so an edit reaches it through what attention adds.
        stream: list[Tensor] = []
        yield modules["resid_post"].register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0]))

        def through_sum(update: Tensor) -> Tensor:
            total = stream.pop().to(update) + update
            return update + (hook.visit("resid_mid", layer, total) - total)

        yield _after(modules["attn_out"], through_sum)


def _before(module: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))


def _after(module: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    return module.register_forward_hook(
        lambda _, __, out: (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)
    )


def _find(module: nn.Module | None, names: tuple[str, ...]) -> nn.Module | None:
    parts = (getattr(module, name, None) for name in names)
    return next((part for part in parts if isinstance(part, nn.Module)), None)


def _part(module: nn.Module, names: tuple[str, ...]) -> nn.Module:
    if (part := _find(module, names)) is None:
        raise Unsupported(f"its {type(module).__name__} has no part named {' or '.join(names)}")
    return part
