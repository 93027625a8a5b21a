"""Settings are frozen dataclasses that check their own fields. Each lives beside the code that reads it."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic

from toylab.errors import UserError

T = TypeVar("T")
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**63)]


@dataclass_transform(frozen_default=True)
def settings(cls: type[T]) -> type[T]:
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, config=config))


def parse_settings(cls: type[T], values: Mapping[str, Any], *parents: str) -> T:
    """Build nested settings from plain data, naming a bad value by its key on the command line."""
    try:
        return pydantic.TypeAdapter(cls).validate_python(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in (*parents, *problem["loc"]) if not isinstance(part, int))
        if problem["type"] == "unexpected_keyword_argument":
            raise UserError(f"There is no setting {key}. Remove it; --help lists the settings.") from None
        if problem["type"] == "tuple_type":
            items = "" if problem["input"] is None else problem["input"]
            raise UserError(f"{key} takes a list. Write '{key}=[{items}]'.") from None
        raise UserError(f"{key}={problem['input']} is not valid: {problem['msg'].lower()}.") from None


def plain(values: object) -> dict[str, Any]:
    """Settings as nested dictionaries of what JSON and YAML can hold."""
    return pydantic.TypeAdapter(type(values)).dump_python(values, mode="json")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dictionaries as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
