"""The names under which a block's weights are saved. They are a file format, so they do not follow the code."""

from torch import Tensor, nn

STORED = {
    "attn.query.": "query.",
    "attn.key.": "key.",
    "attn.value.": "value.",
    "attn.query_norm.": "query_norm.",
    "attn.key_norm.": "key_norm.",
    "attn.out.": "attn_out.",
    "mlp.up.": "mlp_in.",
    "mlp.down.": "mlp_out.",
}


def use_stored_names(block: nn.Module) -> None:
    """Make the block's `state_dict` give these names, and its `load_state_dict` take them."""
    block.register_state_dict_post_hook(_to_stored)
    block.register_load_state_dict_pre_hook(_from_stored)


def _names(block: nn.Module, prefix: str) -> dict[str, str]:
    """A user's own part keeps its name, even if it is one of the stored ones."""
    own = {name for name, _ in block.named_parameters()}
    renamed = {
        name: new + name.removeprefix(old) for name in own for old, new in STORED.items() if name.startswith(old)
    }
    return {prefix + name: prefix + stored for name, stored in sorted(renamed.items()) if stored not in own}


def _to_stored(block: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, stored in _names(block, prefix).items():
        weights[stored] = weights.pop(name)


def _from_stored(block: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, stored in _names(block, prefix).items():
        if stored in weights:
            weights[name] = weights.pop(stored)
