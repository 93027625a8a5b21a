"""Refuses to convert a decoder to another library unless the result is exact: by its settings, then by its logits."""

from collections.abc import Callable
from dataclasses import fields

import torch
from torch import Tensor

from toylab.errors import UserError
from toylab.model import Decoder, ModelSettings

CONVERTED = ("layers", "heads", "width", "mlp_ratio", "rope_base", "max_positions", "qk_norm", "positions")
"""The settings that each conversion either carries over or refuses by name."""
INITIAL = ("init_std", "lookback_heads")
"""The settings that only decide the initial weights."""
PARTS = ("block", "decoder", "mixer")
MOST_TOKENS = 512
TOLERANCE = 1e-4


def check_settings(config: ModelSettings, library: str) -> None:
    """A setting that the conversions have not heard of may change the model, and a user's own parts do."""
    for field in fields(config):
        if field.name not in (*CONVERTED, *INITIAL, *PARTS):
            raise UserError(
                f"The conversion to {library} does not know the setting model.{field.name}, so it might not be exact. "
                "Convert that setting, and list it in pretrained_bridge/exactness.py."
            )
    usual = ModelSettings()
    changed = [part for part in PARTS if getattr(config, part) != getattr(usual, part)]
    if changed:
        own = " and ".join(f"model.{part}={getattr(config, part)}" for part in changed)
        raise UserError(f"{library} has no model like this one, with {own}. Study it here, through run.subject.")


@torch.no_grad()
def check_logits(model: Decoder, converted: Callable[[Tensor], Tensor], library: str) -> None:
    """This catches a change to the decoder's code that no setting shows."""
    length = min(model.config.max_positions, MOST_TOKENS)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.embedding.num_embeddings, (1, length), generator=generator)
    own = model(tokens.to(model.embedding.weight.device)).cpu()
    error = float((converted(tokens).cpu() - own).norm() / own.norm())
    if not error <= TOLERANCE:
        raise UserError(
            f"In {library} this model's logits would differ from its own by {error:.2%}, so it was not converted. "
            "Its code is not the standard decoder's, or its weights are not finite. Study it through run.subject."
        )
