"""The back end over a stock transformers decoder.

For the length of one pass, the model gets
1. an attention function that hands each layer's queries, keys and values to the `Hook`, and
2. a torch hook on the module whose input or output each wanted site is.

Nothing here waits for the device or copies from the host, so a pass can be captured in a CUDA graph.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pretrained_bridge.cpu_products import cpu_products
from pretrained_bridge.fused_norms import fused_norms
from pretrained_bridge.layout import BlockLayout, Readout, Unsupported, needed_part
from pretrained_bridge.parts import parts_of
from toylab.errors import NotMeasurable
from toylab.model import AttentionRule, Hook
from toylab.subject.backend import Mixing, skipping, with_forwards
from toylab.subject.parts import Parts
from toylab.subject.sites import ATTENTION_SITES, SITES, Site

IMPLEMENTATION = "toylab"
INPUT_SITES = ("attn_input", "mlp_input", "neurons")
"""The sites that are a module's input. Not every family has a module for each."""
MLP_SITES = ("mlp_input", "neurons", "mlp_out")

Change = Callable[[Tensor], Tensor]
Sites = Container[tuple[str, int]]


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
    """transformers has heads before tokens, and toylab tokens before heads."""
    return toylab_attend(module, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options), None


# No mask function goes with it, so transformers builds no mask: padding and windows are the subject's business.
transformers.AttentionInterface.register(IMPLEMENTATION, _attention)


@contextmanager
def attention_implementation(config: transformers.PreTrainedConfig, name: str) -> Iterator[None]:
    before = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


class TransformersBackend:
    """Building one proves nothing about an unknown family: `self_check` does.

    That also fills `refused` with the sites that this model lacks, each with the reason.
    """

    def __init__(self, model: transformers.PreTrainedModel, max_positions: int) -> None:
        self.model = model
        self.decoder = model.get_decoder()
        self.config = self.decoder.config
        self.blocks = list(needed_part(self.decoder, "layers", "h").children())
        self.layers = len(self.blocks)
        self.heads = getattr(self.config, "num_attention_heads", 0)
        self.width = self.config.hidden_size
        self.vocabulary_size = self.config.vocab_size
        self.max_positions = max_positions
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        self.sites: Mapping[str, Site] = SITES
        self.refused: dict[str, str] = {}
        self.state_size = 0

        self._layer_of = {module: layer for layer, block in enumerate(self.blocks, 1) for module in block.modules()}
        sharing = {layer for module, layer in self._layer_of.items() if getattr(module, "is_kv_shared_layer", False)}
        self.last_writer = min(sharing, default=self.layers + 1) - 1
        self.keys: dict[int, Tensor] = {}
        self.rules: Mapping[int, AttentionRule] = self._find_rules()
        self.mixing: Mixing = "attention" if len(self.rules) == self.layers else "anywhere"
        self.can_skip = self.mixing == "attention" and not sharing
        self._layouts = {layer: BlockLayout.of(block) for layer, block in enumerate(self.blocks, start=1)}
        self._modules = {layer: layout.site_modules() for layer, layout in self._layouts.items()}
        for layer, layout in self._layouts.items():
            if (layout.attention is None) == (layer in self.rules):
                raise Unsupported(f"the attention of its layer {layer} cannot be found, or cannot be replaced")
        self._readout = Readout.of(model)
        self._faster = fused_norms(self.decoder) | cpu_products(self.decoder)

    @torch.no_grad()
    def _find_rules(self) -> dict[int, AttentionRule]:
        """From what each layer hands to its attention function, in a pass over two tokens."""
        rules = {}

        def note_rule(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> Tensor:
            if q.shape[2] != self.heads or k.shape != v.shape:
                raise Unsupported("its attention has heads that differ in number or size")
            layer = self._layer_of[module]
            rules[layer] = AttentionRule(
                scale=options.get("scaling") or q.shape[-1] ** -0.5,
                window=options.get("sliding_window"),
                softcap=options.get("softcap"),
                sinks=options.get("s_aux"),
            )
            self.keys[layer] = k[0, 0]
            return q

        positions = torch.arange(2, device=self.device)[None]
        self._run(positions, positions, note_rule)
        return rules

    def why_not(self, site: str, layer: int) -> str | None:
        if site in ATTENTION_SITES and layer not in self.rules:
            return "that layer has no attention"
        if site in MLP_SITES and self._layouts[layer].mlp is None:
            return "that layer has no MLP"
        if site == "resid_mid" and self._layouts[layer].before_mlp is None:
            return "that layer has only one part"
        if site in INPUT_SITES and site not in self._modules[layer]:
            return "its block has no single module that takes this as its input"
        return self.refused.get(site)

    def forward(self, tokens: Tensor, positions: Tensor, hook: Hook, sites: Sites, skip: int = 0) -> None:
        with ExitStack() as attached:
            attached.enter_context(skipping(self.blocks[:skip]))
            attached.enter_context(with_forwards(self._faster))
            if ("embed", 0) in sites:
                attached.enter_context(_before(self.blocks[0], partial(hook.visit, "embed", 0)))
            for layer in self._layouts:
                for handle in self._hook_block(layer, hook, sites):
                    attached.enter_context(handle)
            self._run(tokens, positions, partial(self._attend, hook, sites))

    def unembed(self, states: Tensor) -> Tensor:
        return self._readout.logits(states)

    def parts(self) -> Parts:
        if self.mixing != "attention":
            raise NotMeasurable("its tokens also meet outside attention")
        if self.last_writer < self.layers or getattr(self.config, "hidden_size_per_layer_input", None):
            raise NotMeasurable("its layers share keys and values, or have embeddings of their own")
        try:
            return parts_of(self.decoder, self._layouts, self._readout)
        except Unsupported as reason:
            raise NotMeasurable(str(reason)) from None

    def _run(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> None:
        with attention_implementation(self.config, IMPLEMENTATION):
            self.decoder(input_ids=tokens, position_ids=positions, use_cache=False, toylab_attend=attend)

    def _attend(
        self, hook: Hook, sites: Sites, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _: object
    ) -> Tensor:
        layer = self._layer_of[module]
        if ("k", layer) in sites or ("v", layer) in sites:
            group = self.heads // k.shape[2]
            k = hook.visit("k", layer, k.repeat_interleave(group, dim=2))
            v = hook.visit("v", layer, v.repeat_interleave(group, dim=2))
        q = hook.visit("q", layer, q)
        z = hook.attend(layer, q, k, v, self.rules[layer])
        return hook.visit("z", layer, z)

    def _hook_block(self, layer: int, hook: Hook, sites: Sites) -> Iterator[RemovableHandle]:
        layout, modules = self._layouts[layer], self._modules[layer]
        for site, module in modules.items():
            if (site, layer) not in sites:
                continue
            visit = partial(hook.visit, site, layer)
            if site == "mlp_input" and layout.expert_inputs:
                yield from _before_mlp_and_experts(module, layout.expert_inputs, visit)
            elif site in INPUT_SITES:
                yield _before(module, visit)
            elif site == "resid_post":
                yield _after(module, visit)
            else:
                yield _after(module, _as_added(visit, layout.residual_scale))
        if ("resid_mid", layer) in sites and layout.before_mlp is not None:
            yield from _after_attention_is_added(layout, layout.before_mlp, partial(hook.visit, "resid_mid", layer))


def _before(module: nn.Module, change: Change) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))


def _after(module: nn.Module, change: Change) -> RemovableHandle:
    return module.register_forward_hook(
        lambda _, __, out: (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)
    )


def _as_added(change: Change, scale: float) -> Change:
    """Lets `change` see a module's output as it joins the stream, which is after the block has scaled it."""
    if scale == 1:
        return change
    return lambda output: (change(output.float() * scale) / scale).to(output.dtype)


def _before_mlp_and_experts(
    mlp_norm: nn.Module, expert_inputs: tuple[nn.Module, ...], change: Change
) -> Iterator[RemovableHandle]:
    """The MLP runs first. The experts and their router then read what it read."""
    read: list[Tensor] = []

    def change_and_keep(stream: Tensor) -> Tensor:
        read.append(change(stream))
        return read[-1]

    yield _before(mlp_norm, change_and_keep)
    for module in expert_inputs:
        yield _before(module, lambda flat: read[-1].reshape(flat.shape))


def _after_attention_is_added(layout: BlockLayout, attention: nn.Module, change: Change) -> Iterator[RemovableHandle]:
    """No module returns this sum, so a change reaches it through what attention adds."""
    stream: list[Tensor] = []

    def through_the_sum(update: Tensor) -> Tensor:
        total = stream.pop().to(update) + update
        return update + (change(total) - total)

    yield layout.block.register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0]))
    yield _after(attention, _as_added(through_the_sum, layout.residual_scale))
