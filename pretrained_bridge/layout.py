"""Finds the parts of a stock transformers decoder, which each family names in its own way.

Names prove nothing about an unknown family. `self_check` sees whether the parts do what they are taken to do.
"""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn

from pretrained_bridge.cpu_products import cpu_products
from pretrained_bridge.precision import float32_logits


class Unsupported(Exception):
    """Why a model's activations cannot be read faithfully."""


def find_part(module: nn.Module | None, *names: str) -> nn.Module | None:
    """The first of these parts that the module has."""
    parts = (getattr(module, name, None) for name in names)
    return next((part for part in parts if isinstance(part, nn.Module)), None)


def needed_part(module: nn.Module, *names: str) -> nn.Module:
    if (part := find_part(module, *names)) is None:
        raise Unsupported(f"its {type(module).__name__} has no part named {' or '.join(names)}")
    return part


@dataclass(frozen=True)
class BlockLayout:
    """The modules of one block. Each is None in a block that lacks it."""

    block: nn.Module
    attention_norm: nn.Module | None
    attention: nn.Module | None
    attention_output_norm: nn.Module | None
    mlp_norm: nn.Module | None
    mlp: nn.Module | None
    mlp_output_norm: nn.Module | None
    expert_inputs: tuple[nn.Module, ...] = ()
    """Gemma 4 runs experts beside its MLP. These, their router and their norm, read the stream as `[token, width]`."""
    residual_scale: float = 1.0
    """Granite multiplies what attention and the MLP add to the stream by this."""
    recurrence: nn.Module | None = None
    """What a hybrid has before its MLP, in a block without attention."""

    @classmethod
    def of(cls, block: nn.Module) -> "BlockLayout":
        if (only_part := find_part(block, "mixer")) is not None:
            return cls._of_one_part(block, only_part)
        # In Gemma and OLMo, `post_attention_layernorm` normalises attention's output. In Llama it is the MLP's norm.
        if hasattr(block, "post_feedforward_layernorm"):
            attention_output_norm = find_part(block, "post_attention_layernorm")
            mlp_norm = find_part(block, "pre_feedforward_layernorm")
        else:
            attention_output_norm = find_part(block, "post_self_attn_layernorm")
            mlp_norm = find_part(block, "post_attention_layernorm", "ln_2", "ffn_norm")
        expert_inputs = ("router", "pre_feedforward_layernorm_2") if getattr(block, "enable_moe_block", False) else ()
        recurrence = find_part(block, "linear_attn", "conv")
        attention = needed_part(block, "self_attn", "attn", "attention") if recurrence is None else None
        return cls(
            block,
            attention_norm=find_part(block, "input_layernorm", "ln_1", "operator_norm") if attention else None,
            attention=attention,
            attention_output_norm=attention_output_norm,
            mlp_norm=mlp_norm,
            mlp=needed_part(block, "mlp", "block_sparse_moe", "feed_forward"),
            mlp_output_norm=find_part(block, "post_feedforward_layernorm", "post_mlp_layernorm"),
            expert_inputs=tuple(needed_part(block, name) for name in expert_inputs),
            residual_scale=getattr(block, "residual_multiplier", 1.0),
            recurrence=recurrence,
        )

    @classmethod
    def _of_one_part(cls, block: nn.Module, part: nn.Module) -> "BlockLayout":
        """In Nemotron-H and Mamba, a block has a norm and one part: attention, an MLP or a state-space layer."""
        norm, kind = needed_part(block, "norm"), getattr(block, "block_type", None)
        is_attention, is_mlp = kind == "full_attention", kind in ("mlp", "moe")
        return cls(
            block,
            attention_norm=norm if is_attention else None,
            attention=part if is_attention else None,
            attention_output_norm=None,
            mlp_norm=norm if is_mlp else None,
            mlp=part if is_mlp else None,
            mlp_output_norm=None,
        )

    @property
    def before_mlp(self) -> nn.Module | None:
        """The module whose output is added to the stream to give `resid_mid`, if the block has that site."""
        return self.mlp and (self.attention_output_norm or self.attention or self.recurrence)

    def site_modules(self) -> dict[str, nn.Module]:
        """For each site that the block has, the module whose input or output it is."""
        mlp_reads_the_stream = self.mlp_norm is None and self.mlp_output_norm is not None
        down_projection = find_part(self.mlp, "down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2")
        modules = {
            "attn_input": self.attention_norm,
            "attn_out": self.attention_output_norm or self.attention,
            "mlp_input": self.mlp if mlp_reads_the_stream else self.mlp_norm,
            "neurons": down_projection,
            "mlp_out": self.mlp_output_norm or self.mlp,
            "resid_post": self.block,
        }
        return {site: module for site, module in modules.items() if module is not None}


@dataclass(frozen=True)
class Readout:
    """From the stream after the last block to the logits: a norm, the unembedding, a scale and a soft cap."""

    norm: nn.Module
    unembedding: Any
    scale: float
    softcap: float | None
    dtype: torch.dtype

    @classmethod
    def of(cls, model: transformers.PreTrainedModel) -> "Readout":
        decoder = model.get_decoder()
        config = decoder.config
        norm = needed_part(decoder, "norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm")
        # Cohere multiplies its logits, and Granite divides them.
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(norm, model.get_output_embeddings(), scale, softcap, model.dtype)

    def logits(self, states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        logits = unembed(self.unembedding, self.norm(states.to(self.dtype)))
        if self.scale != 1:
            logits = self.scale * logits
        if self.softcap is not None:
            logits = self.softcap * (logits / self.softcap).tanh()
        return logits


def unembed(unembedding: nn.Module, normalised: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
    """The model's last product, in float32."""
    if type(unembedding) is not nn.Linear or unembedding.weight.dtype == torch.float32:
        return cpu_products(unembedding).get(unembedding, unembedding.forward)(normalised).float()
    with align_module_device(unembedding):  # It fetches a weight that is offloaded.
        return float32_logits(normalised, unembedding.weight, unembedding.bias)
