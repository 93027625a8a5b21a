"""Opens a run in TransformerLens, which is imported only here and is no dependency."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pretrained_bridge.exactness import check_logits, check_settings
from pretrained_bridge.export import stock_tokenizer
from pretrained_bridge.stock_model import position_table, state_dict_of
from toylab.errors import UserError
from toylab.model import Block, Decoder
from toylab.trained import Run

LIBRARY = "TransformerLens"


def to_transformer_lens(run: Run) -> Any:
    """Copy a run's model into TransformerLens 4, and check that its logits are the same there.

    Args:
        run: What `load_run` returns. ALiBi, and a block or a decoder of your own, are refused.

    Returns:
        A `TransformerBridge` with the run's tokenizer. It counts layers and heads from 0.

    >>> import toylab
    >>> lens = to_transformer_lens(toylab.load_run("reference/counting/thinking"))  # doctest: +SKIP
    >>> logits, cache = lens.run_with_cache("<BOS><CountChar>abc<Sep>a cab<Think>")  # doctest: +SKIP
    """
    return lens_of(run.model, stock_tokenizer(run.task.vocabulary, run.config.model.max_positions))


@torch.no_grad()
def lens_of(model: Decoder, tokenizer: Any = None) -> Any:
    config = model.config
    check_settings(config, LIBRARY)
    if config.positions not in ("rope", "learned", "none"):
        raise UserError(f"{LIBRARY}'s own model has no model.positions={config.positions}. Use run.subject.")
    if config.positions == "rope" and config.rope_base % 1:
        raise UserError(f"{LIBRARY} would round model.rope_base={config.rope_base} down. Use run.subject.")
    try:
        from transformer_lens.config import TransformerBridgeConfig
        from transformer_lens.model_bridge.sources import build_bridge_from_module
        from transformer_lens.model_bridge.sources.native.model import NativeModel
    except ImportError as error:
        raise UserError(f"This needs {LIBRARY} 4 ({error}). Run: pip install 'transformer-lens>=4.5'") from None

    lens_config = TransformerBridgeConfig(
        n_layers=config.layers,
        n_heads=config.heads,
        d_model=config.width,
        d_head=config.head_dim,
        d_mlp=config.mlp_ratio * config.width,
        attn_only=not config.mlp_ratio,
        d_vocab=model.embedding.num_embeddings,
        n_ctx=config.max_positions,
        act_fn="gelu_new",
        normalization_type="LN",
        eps=model.final_norm.eps,
        positional_embedding_type="rotary" if config.positions == "rope" else "standard",
        rotary_base=config.rope_base,
        default_prepend_bos=False,
    )
    native = NativeModel(lens_config)
    native.load_state_dict(_weights(model))
    lens = build_bridge_from_module(native, "TransformerLensNative", tl_config=lens_config, tokenizer=tokenizer)
    if config.qk_norm:
        for ours, theirs in zip(model.blocks, lens.blocks, strict=True):
            assert isinstance(ours, Block)
            _normalise_heads(theirs.attn.q, ours.attn.query_norm, config.head_dim)
            _normalise_heads(theirs.attn.k, ours.attn.key_norm, config.head_dim)
    check_logits(model, lens, LIBRARY)
    return lens


def _weights(model: Decoder) -> dict[str, Tensor]:
    """The decoder's weights, under TransformerLens's names."""
    config = model.config
    modules: dict[str, nn.Module] = {"tok_embed": model.embedding, "ln_out": model.final_norm}
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        attn = block.attn
        own = {
            "ln1": block.attn_norm,
            "attn.q": attn.query,
            "attn.k": attn.key,
            "attn.v": attn.value,
            "attn.o": attn.out,
        }
        if config.mlp_ratio:
            own |= {"ln2": block.mlp_norm, "mlp.fc_in": block.mlp.up, "mlp.fc_out": block.mlp.down}
        modules |= {f"layers.{index}.{name}": module for name, module in own.items()}
    weights = state_dict_of(modules)
    if config.positions != "rope":
        weights["pos.weight"] = position_table(model)
    return weights | {"head.weight": model.unembedding()}


def _normalise_heads(projection: nn.Module, norm: nn.Module, head_dim: int) -> None:
    """TransformerLens's model has no QK-norm. So it follows the projection, after `hook_q` or `hook_k`."""
    own = copy.deepcopy(norm)

    def normalised(_: nn.Module, __: object, x: Tensor) -> Tensor:
        return own.to(x)(x.unflatten(-1, (-1, head_dim))).flatten(-2)

    projection.register_forward_hook(normalised)
