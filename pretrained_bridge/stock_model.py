"""A decoder as the stock transformers model that computes the same function.

With rotary positions that is GPT-NeoX, or Persimmon if it has QK-norm. With learned positions or none, it is GPT-2.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from pretrained_bridge.exactness import check_logits, check_settings
from toylab.errors import UserError
from toylab.model import Block, Decoder
from toylab.tasks.vocabulary import BOS, EOS, PAD

Weights = dict[str, Tensor]


@torch.no_grad()
def stock_model(model: Decoder) -> transformers.PreTrainedModel:
    config = model.config
    check_settings(config, "transformers")
    if config.positions == "rope":
        family, options, weights = _rotary(model)
    elif config.positions in ("learned", "none") and not config.qk_norm:
        family, options, weights = _gpt2(model)
    else:
        other = "run.subject" if config.positions == "alibi" else "pretrained_bridge.to_transformer_lens(run)"
        raise UserError(
            f"No class that export knows has model.positions={config.positions} with model.qk_norm="
            f"{str(config.qk_norm).lower()}, so it would not be exact. Use {other}."
        )
    stock_config = transformers.AutoConfig.for_model(
        family,
        vocab_size=model.embedding.num_embeddings,
        hidden_size=config.width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        max_position_embeddings=config.max_positions,
        tie_word_embeddings=False,
        bos_token_id=BOS,
        eos_token_id=EOS,
        pad_token_id=PAD,
        **options,
    )
    stock = transformers.AutoModelForCausalLM.from_config(stock_config)
    stock.base_model.load_state_dict(weights)
    stock.get_output_embeddings().load_state_dict({"weight": model.unembedding()})
    return stock.eval()


def checked_stock_model(model: Decoder) -> transformers.PreTrainedModel:
    """It is refused unless it has the decoder's logits."""
    stock = stock_model(model)
    check_logits(model, lambda tokens: stock(tokens).logits, "transformers")
    return stock


def position_table(model: Decoder) -> Float[Tensor, "position width"]:
    """What a model without rotary positions adds to each token's embedding."""
    if model.config.positions == "learned":
        return model.position_embedding.weight
    return torch.zeros(model.config.max_positions, model.config.width)


def _rotary(model: Decoder) -> tuple[str, dict[str, Any], Weights]:
    """The family's name, the options of its configuration, and the weights under its names."""
    config = model.config
    options: dict[str, Any] = {
        "intermediate_size": config.mlp_ratio * config.width or 1,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": model.final_norm.eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base, "partial_rotary_factor": 1.0},
    }
    if config.qk_norm:
        family = "persimmon"
        options["qk_layernorm"] = True
        embedding, attention, final_norm = "embed_tokens", "self_attn", "final_layernorm"
    else:
        family = "gpt_neox"
        options["use_parallel_residual"] = False
        embedding, attention, final_norm = "embed_in", "attention", "final_layer_norm"

    weights = state_dict_of({embedding: model.embedding, final_norm: model.final_norm})
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        attn = block.attn
        mlp = _mlp(block, names=("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"))
        own = state_dict_of({"input_layernorm": block.attn_norm, f"{attention}.dense": attn.out} | mlp)
        norms = state_dict_of({f"{attention}.q_layernorm": attn.query_norm, f"{attention}.k_layernorm": attn.key_norm})
        own |= {name: _half_split(value, heads=1) for name, value in norms.items()}
        for kind in ("weight", "bias"):
            q, k, v = (getattr(linear, kind) for linear in (attn.query, attn.key, attn.value))
            parts = [_half_split(q, config.heads), _half_split(k, config.heads), v]
            fused = rearrange(parts, "part (head dim) ... -> (head part dim) ...", head=config.heads)
            own[f"{attention}.query_key_value.{kind}"] = fused
        weights |= {f"layers.{index}.{name}": value for name, value in own.items()}
    return family, options, weights


def _gpt2(model: Decoder) -> tuple[str, dict[str, Any], Weights]:
    options = {
        "n_inner": model.config.mlp_ratio * model.config.width or 1,
        "activation_function": "gelu_pytorch_tanh",
        "layer_norm_epsilon": model.final_norm.eps,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    }
    weights = state_dict_of({"wte": model.embedding, "ln_f": model.final_norm}) | {"wpe.weight": position_table(model)}
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        attn = block.attn
        mlp = _mlp(block, names=("ln_2", "mlp.c_fc", "mlp.c_proj"))
        own = state_dict_of({"ln_1": block.attn_norm, "attn.c_proj": attn.out} | mlp)
        for kind in ("weight", "bias"):
            own[f"attn.c_attn.{kind}"] = torch.cat([getattr(x, kind) for x in (attn.query, attn.key, attn.value)])
        # GPT-2 keeps its matrices the other way round.
        weights |= {f"h.{index}.{name}": value.t() for name, value in own.items()}
    return "gpt2", options, weights


def _mlp(block: Block, names: tuple[str, str, str]) -> dict[str, nn.Module]:
    """The norm and the two linear maps. Every family needs an MLP, so a block without one gets one silent neuron."""
    if block.config.mlp_ratio:
        return dict(zip(names, (block.mlp_norm, block.mlp.up, block.mlp.down), strict=True))
    width = block.config.width
    silent = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1), nn.Linear(1, width))
    for parameter in silent.parameters():
        parameter.zero_()
    return dict(zip(names, silent, strict=True))


def state_dict_of(modules: Mapping[str, nn.Module]) -> Weights:
    """A state dict of these modules, under these names."""
    return {f"{name}.{kind}": value for name, module in modules.items() for kind, value in module.state_dict().items()}


def _half_split(rows: Tensor, heads: int) -> Tensor:
    """Our rotary pairs are neighbours; transformers pairs each head's first half with its second."""
    return rearrange(rows, "(head pair side) ... -> (head side pair) ...", head=heads, side=2)
