"""How much memory a model needs for one input, worked out without its weights, and how much is free for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from toylab.budget import free_bytes
from toylab.subject.schedule import WORKINGS

PIECE_TOKENS = 512
"""A long prompt is read in pieces, which need not be larger than this."""


@dataclass(frozen=True)
class Quantization:
    bits: float
    """For each weight, with its share of the scales."""
    by_bitsandbytes: bool
    """That library leaves stacked experts as they are, and cannot keep weights off the GPU."""

    @classmethod
    def asked_for(cls, quantize: str) -> "Quantization":
        return cls(8 if quantize == "int8" else 4.5, by_bitsandbytes=True)

    @classmethod
    def saved_with(cls, options: Mapping[str, Any]) -> "Quantization":
        """From a checkpoint's `quantization_config`. A method that states no width is taken to have four bits."""
        method = str(options.get("quant_method", ""))
        if options.get("load_in_8bit") or options.get("load_in_4bit"):
            four_bits = 4.125 if options.get("bnb_4bit_use_double_quant") else 4.5
            return cls(8 if options.get("load_in_8bit") else four_bits, by_bitsandbytes=True)
        groups = (options.get("config_groups") or {}).values()
        widths = [group["weights"]["num_bits"] for group in groups if group.get("weights")]
        stated = options.get("bits") or min(widths, default=None)
        return cls(stated or (8 if "fp8" in method else 4), by_bitsandbytes=False)


def weight_bytes(model: transformers.PreTrainedModel, dtype: torch.dtype, quantization: Quantization | None) -> float:
    """Embeddings, the unembedding and the norms are never quantized. The model may be on the meta device."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    kept_whole = {getattr(module, "weight", None) for module in (*embeddings, model.get_output_embeddings())}
    total = 0.0
    for weight in model.parameters():
        bits: float = 8 * dtype.itemsize
        is_matrix = weight.ndim == 2 and weight not in kept_whole
        if quantization and (is_matrix or (weight.ndim == 3 and not quantization.by_bitsandbytes)):
            bits = quantization.bits
        total += weight.numel() * bits / 8
    return total


@dataclass(frozen=True)
class Attention:
    """One layer's."""

    heads: int
    key_heads: int
    head_size: int
    window: int | None


def attention_by_layer(config: transformers.PreTrainedConfig) -> dict[int, Attention]:
    """For the layers that attend, counting from 1."""
    text = config.get_text_config()
    layer_types = getattr(text, "layer_types", None)
    found = {}
    for index, layer in enumerate(text.per_layer_config):
        layer_type = layer_types[index] if layer_types else "any_attention"
        heads = getattr(layer, "num_attention_heads", None)
        if not heads or layer_type == "linear_attention" or not layer_type.endswith("attention"):
            continue
        head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        window = None if layer_type == "full_attention" else getattr(layer, "sliding_window", None)
        found[index + 1] = Attention(heads, getattr(layer, "num_key_value_heads", None) or heads, head_size, window)
    return found


def input_bytes(config: transformers.PreTrainedConfig, dtype: torch.dtype, tokens: int) -> float:
    """One input's keys and values in every layer that attends, and the workings of one block on one piece of it."""
    text, layers = config.get_text_config(), attention_by_layer(config).values()
    cached = sum(2 * layer.head_size * layer.key_heads for layer in layers)
    # Heads that share keys may each need a copy.
    for_every_head = max((2 * layer.head_size * layer.heads for layer in layers), default=0)
    workings = min(tokens, PIECE_TOKENS) * WORKINGS * getattr(text, "hidden_size", 0)
    return (tokens * (cached + for_every_head) + workings) * dtype.itemsize


def free_bytes_of_every_gpu() -> int:
    return sum(free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
