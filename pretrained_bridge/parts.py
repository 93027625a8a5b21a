"""A stock transformers decoder as the parts that read and write its residual stream, for patching single edges."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pretrained_bridge.layout import BlockLayout, Readout, Unsupported, find_part, needed_part
from toylab.subject.parts import BlockParts, Parts, Projection, StreamMap

Linear = tuple[Tensor, Tensor | None]
"""A weight with a row for each output, and a bias."""
HeadMap = Callable[[Tensor, Tensor], Tensor]
"""A function of `[token, head, dim]` and of the tokens' positions."""


def parts_of(decoder: nn.Module, layouts: Mapping[int, BlockLayout], readout: Readout) -> Parts:
    """Raises `Unsupported` if a part cannot be found."""
    blocks = {layer: _block(decoder, layer, layout, readout.dtype) for layer, layout in layouts.items()}
    weight, bias = _linear(readout.unembedding)
    # A scale on the logits goes into the norm, since the unembedding is never copied.
    final_norm = _in_float32(readout.dtype, readout.norm, scale=readout.scale)
    return Parts(blocks, final_norm, weight, None if bias is None else readout.scale * bias, readout.softcap)


def _block(decoder: Any, layer: int, layout: BlockLayout, dtype: torch.dtype) -> BlockParts:
    if layout.attention is None or layout.mlp is None:
        raise Unsupported("one of its blocks lacks attention or an MLP")
    if layout.attention_norm is None:
        raise Unsupported("its attention reads the stream without a norm")
    if layout.expert_inputs:
        raise Unsupported("it has experts beside its MLP")
    weight, output_bias = _linear(needed_part(layout.attention, "o_proj", "c_proj", "dense", "out_proj"))
    output_weight = weight.T.unflatten(0, (decoder.config.num_attention_heads, -1))
    heads, dim, _ = output_weight.shape

    output_norm = None
    if layout.attention_output_norm is not None or layout.residual_scale != 1:
        if output_bias is not None:
            raise Unsupported("its attention has both an output bias and an output norm or scale")
        output_norm = _in_float32(dtype, layout.attention_output_norm, scale=layout.residual_scale)

    rotation = _rotation(decoder, layer, layout.attention)
    projections = {}
    for site, (weight, bias) in _qkv(layout.attention, heads, dim).items():
        head_norm = find_part(layout.attention, f"{site}_norm", f"{site}_layernorm")
        if head_norm is not None and any(gain.shape != (dim,) for gain in head_norm.parameters()):
            raise Unsupported("it normalises its queries and keys across heads")
        finish = _finish(_in_float32(dtype, head_norm) if head_norm else None, None if site == "v" else rotation)
        projections[site] = Projection(weight, bias, finish)

    mlp = (layout.mlp_norm or layout.attention_norm, layout.mlp, layout.mlp_output_norm)
    return BlockParts(
        _in_float32(dtype, layout.attention_norm),
        projections,
        output_weight,
        output_bias,
        mlp=_in_float32(dtype, *mlp, scale=layout.residual_scale),
        parallel=layout.mlp_norm is None or getattr(layout.block, "use_parallel_residual", False),
        output_norm=output_norm,
    )


def _qkv(attention: nn.Module, heads: int, dim: int) -> dict[str, Linear]:
    """The three projections, with their rows as `[head, dim, ...]`."""

    def by_head(module: nn.Module) -> Linear:
        weight, bias = _linear(module)
        return weight.unflatten(0, (-1, dim)), None if bias is None else bias.view(-1, dim)

    if fused := find_part(attention, "query_key_value"):  # Each head's query, key and value lie together.
        weight, bias = by_head(fused)
        rows = {"q": slice(0, None, 3), "k": slice(1, None, 3), "v": slice(2, None, 3)}
    elif fused := find_part(attention, "c_attn", "qkv_proj"):  # All queries, then all keys, then all values.
        weight, bias = by_head(fused)
        first_value = heads + (len(weight) - heads) // 2
        rows = {"q": slice(heads), "k": slice(heads, first_value), "v": slice(first_value, None)}
    else:
        return {site: by_head(needed_part(attention, f"{site}_proj")) for site in ("q", "k", "v")}
    return {site: (weight[own], None if bias is None else bias[own]) for site, own in rows.items()}


def _rotation(decoder: Any, layer: int, attention: nn.Module) -> HeadMap | None:
    """The family's own rotary function, if this layer uses one."""
    angles: Any = find_part(decoder, "rotary_emb")
    apply: Any = getattr(inspect.getmodule(attention), "apply_rotary_pos_emb", None)
    if angles is None or apply is None or not getattr(attention, "use_rope", True):
        return None
    has_angles_by_layer_type = "layer_type" in inspect.signature(angles.forward).parameters
    layer_type = [decoder.config.layer_types[layer - 1]] if has_angles_by_layer_type else []
    # Most turn queries and keys together, and some hide their signature behind a kernel's wrapper.
    takes_keys = "x" not in inspect.signature(apply).parameters

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (each.to(x.device) for each in angles(x, positions[None], *layer_type))
        turning, still = x.transpose(0, 1)[None].tensor_split([_turning_width(attention, cos, x)], dim=3)
        if takes_keys:
            turned, _ = apply(turning, turning[:, :1], cos, sin)
        else:
            turned = apply(turning, cos, sin)
        return torch.cat([turned, still], dim=3)[0].transpose(0, 1)

    return rotate


def _turning_width(attention: nn.Module, cos: Tensor, x: Tensor) -> int:
    """Most families give an angle for each coordinate that turns. gpt-oss turns all, and gives one for each pair."""
    return x.shape[-1] if type(attention).__name__ == "GptOssAttention" else cos.shape[-1]


def _finish(norm: StreamMap | None, rotate: HeadMap | None) -> HeadMap:
    def finish(x: Tensor, positions: Tensor) -> Tensor:
        x = norm(x) if norm else x
        return rotate(x, positions) if rotate else x

    return finish


def _in_float32(dtype: torch.dtype, *modules: nn.Module | None, scale: float = 1.0) -> StreamMap:
    """Modules in a row, each of which may expect `[batch, token, width]` in the model's precision."""

    def run(states: Tensor) -> Tensor:
        x = states.to(dtype).reshape(1, -1, states.shape[-1])
        for module in filter(None, modules):
            output = module(x)
            x = output[0] if isinstance(output, tuple) else output
        x = x.to(states.device, torch.float32).reshape(states.shape)
        return x if scale == 1 else scale * x

    return run


def _linear(module: Any) -> Linear:
    if type(module) not in (nn.Linear, Conv1D) or module.weight.is_meta:
        raise Unsupported("its weights are quantized or offloaded")
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    return weight, module.bias
