"""The blocks and decoders that `model.block` and `model.decoder` can name."""

from typing import Any

from torch import nn

from toylab.errors import UserError, did_you_mean
from toylab.model.settings import STANDARD

PARTS: dict[str, dict[str, Any]] = {"block": {}, "decoder": {}}


def is_part(definition: object) -> bool:
    """Whether this is a subclass of `Block` or of `Decoder`."""
    return isinstance(definition, type) and issubclass(definition, nn.Module) and hasattr(definition, "part")


def register_part(definition: Any) -> None:
    """A part is named by its class in lower case, unless it has a `name`."""
    name = vars(definition).get("name") or definition.__name__.lower()
    if name == STANDARD or not name.isidentifier():
        raise UserError(
            f"A {definition.part} cannot be called '{name}'. Choose a new name of letters, digits and underscores."
        )
    PARTS[definition.part][name] = definition


def part_named(part: str, name: str) -> Any:
    if name not in PARTS[part]:
        raise UserError(
            f"model.{part}={name} is not registered.{did_you_mean(name, PARTS[part])} "
            "Give the file that defines it as code=FILE, or in Python import that file first."
        )
    return PARTS[part][name]
