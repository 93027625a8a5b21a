"""A stock transformers decoder as the parts that read and write its residual stream."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from toylab.errors import NotMeasurable
from toylab.subject.parts import BlockParts, Parts, Projection, StreamMap

if TYPE_CHECKING:
    from pretrained_bridge.backend import TransformersBackend

# Each is the first of these names that a family has.
ATTENTION = ("self_attn", "attn", "attention")
ATTENTION_NORM = ("input_layernorm", "ln_1")
MLP_NORM = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")
MLP_OUTPUT_NORM = ("post_feedforward_layernorm", "post_mlp_layernorm")
OUTPUT = ("o_proj", "c_proj", "dense", "out_proj")
SITES = ("q", "k", "v")

Linear = tuple[Tensor, Tensor | None]
"""A weight with a row for each output, and a bias."""


def parts_of(backend: "TransformersBackend", final_norm: nn.Module) -> Parts:
    if backend.last_writer < backend.layers or getattr(backend.config, "hidden_size_per_layer_input", None):
        raise NotMeasurable("its layers share keys and values, or have embeddings of their own")
    weight, bias = _linear(backend.model.get_output_embeddings())
    return Parts(
        {layer: _block(backend, layer, block) for layer, block in enumerate(backend.blocks, start=1)},
        _in_float32(backend.model.dtype, final_norm),
        weight,
        bias,
        getattr(backend.config, "final_logit_softcapping", None),
    )


def _block(backend: "TransformersBackend", layer: int, block: nn.Module) -> BlockParts:
    attention, norm, dtype = _needed(block, *ATTENTION), _needed(block, *ATTENTION_NORM), backend.model.dtype
    weight, bias = _linear(_needed(attention, *OUTPUT))
    output_weight = weight.T.unflatten(0, (backend.heads, -1))
    # Where an MLP's output is normalised, this name means the norm of attention's output, and not the MLP's input.
    sandwiched = hasattr(block, "post_feedforward_layernorm")
    output_norm = _found(block, "post_attention_layernorm" if sandwiched else "post_self_attn_layernorm")
    if output_norm is not None and bias is not None:
        raise NotMeasurable("its attention has both an output bias and an output norm")
    mlp_norm = _found(block, *MLP_NORM)
    rotation = _rotation(backend, layer, attention)
    projections = {}
    for site, (weight, offsets) in zip(SITES, _qkv(attention, *output_weight.shape[:2]), strict=True):
        head_norm = _found(attention, f"{site}_norm", f"{site}_layernorm")
        if head_norm is not None and any(len(gain) != weight.shape[1] for gain in head_norm.parameters()):
            raise NotMeasurable("it normalises its queries and keys across heads")
        finish = _finish(_in_float32(dtype, head_norm) if head_norm else None, None if site == "v" else rotation)
        projections[site] = Projection(weight, offsets, finish)
    return BlockParts(
        _in_float32(dtype, norm),
        projections,
        output_weight,
        bias,
        mlp=_in_float32(dtype, mlp_norm or norm, _needed(block, "mlp"), _found(block, *MLP_OUTPUT_NORM)),
        parallel=mlp_norm is None or getattr(block, "use_parallel_residual", False),
        output_norm=_in_float32(dtype, output_norm) if output_norm else None,
    )


def _qkv(attention: nn.Module, heads: int, dim: int) -> list[Linear]:
    """The rows of the three projections, as `[head, dim, ...]`."""

    def each(module: nn.Module, split: Callable[[Tensor], tuple[Tensor, ...]]) -> list[Linear]:
        weight, bias = _linear(module)
        weights = split(weight.unflatten(0, (-1, dim)))
        return list(zip(weights, [None] * len(weights) if bias is None else split(bias.view(-1, dim)), strict=True))

    if by_head := _found(attention, "query_key_value"):
        return each(by_head, lambda rows: rows.unflatten(0, (heads, 3)).unbind(1))
    if by_site := _found(attention, "c_attn", "qkv_proj"):
        return each(by_site, lambda rows: (rows[:heads], *rows[heads:].chunk(2)))
    return [each(_needed(attention, f"{site}_proj"), lambda rows: (rows,))[0] for site in SITES]


def _rotation(
    backend: "TransformersBackend", layer: int, attention: nn.Module
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The family's own rotary function, on `[token, head, dim]`."""
    angles: Any = _found(backend.decoder, "rotary_emb")
    apply: Any = getattr(inspect.getmodule(attention), "apply_rotary_pos_emb", None)
    if angles is None or apply is None or not getattr(attention, "use_rope", True):
        return None
    by_kind = "layer_type" in inspect.signature(angles.forward).parameters
    kind = [backend.config.layer_types[layer - 1]] if by_kind else []
    # Most turn queries and keys together, and some hide their signature behind a kernel's wrapper.
    takes_keys = "x" not in inspect.signature(apply).parameters

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = angles(x, positions[None], *kind)
        turning, still = x.transpose(0, 1)[None].tensor_split([cos.shape[-1]], dim=3)
        turned = apply(turning, turning[:, :1], cos, sin)[0] if takes_keys else apply(turning, cos, sin)
        return torch.cat([turned, still], dim=3)[0].transpose(0, 1)

    return rotate


def _finish(
    norm: StreamMap | None, rotate: Callable[[Tensor, Tensor], Tensor] | None
) -> Callable[[Tensor, Tensor], Tensor]:
    def finish(x: Tensor, positions: Tensor) -> Tensor:
        x = norm(x) if norm else x
        return rotate(x, positions) if rotate else x

    return finish


def _in_float32(dtype: torch.dtype, *modules: nn.Module | None) -> StreamMap:
    """Modules in a row, each of which may expect `[batch, token, width]` in the model's precision."""

    def run(states: Tensor) -> Tensor:
        x = states.to(dtype).reshape(1, -1, states.shape[-1])
        for module in filter(None, modules):
            x = x[0] if isinstance(x := module(x), tuple) else x
        return x.float().reshape(states.shape)

    return run


def _linear(module: Any) -> Linear:
    if type(module) not in (nn.Linear, Conv1D) or module.weight.is_meta:
        raise NotMeasurable("its weights are quantized or offloaded")
    return module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias


def _found(module: nn.Module, *names: str) -> nn.Module | None:
    return next((part for name in names if isinstance(part := getattr(module, name, None), nn.Module)), None)


def _needed(module: nn.Module, *names: str) -> nn.Module:
    if (part := _found(module, *names)) is None:
        raise NotMeasurable(f"its {type(module).__name__} has no part named {' or '.join(names)}")
    return part
