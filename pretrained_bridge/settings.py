"""Which pretrained model, how it is loaded, and how it is asked to think."""

from dataclasses import field
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from toylab.errors import UserError
from toylab.settings import settings

KEY_VARIABLE = "TOYLAB_API_KEY"


@settings
class ThinkingSettings:
    """By default, thinking is the chat template's `enable_thinking`. Sampling applies to its behaviour alone."""

    name: str | None = None
    system: str | None = None
    off_system: str | None = None
    prompted: bool = False
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0

    @property
    def needs_flag(self) -> bool:
        return not (self.name or self.system or self.prompted)


@settings
class HfSettings:
    name: str
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device_map: str | None = None
    quantize: Literal["int8", "nf4"] | None = None
    yarn: Annotated[float, Field(gt=1)] | None = None
    max_positions: PositiveInt | None = None
    memory_mb: PositiveFloat = 4096
    chat: bool = True
    reference_tokenizer: str | None = None
    thinking: ThinkingSettings = field(default_factory=ThinkingSettings)
    url: str | None = None
    concurrency: PositiveInt = 8
    retries: NonNegativeInt = 5
    timeout: PositiveFloat = 600

    def __post_init__(self) -> None:
        if self.url is not None:
            parts = urlsplit(self.url)
            if "@" in parts.netloc or parts.query:
                raise UserError(
                    f"hf.url is shown in the report, so it may hold no secret. Put a key in {KEY_VARIABLE}."
                )
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise UserError(f"hf.url={self.url} is not a web address. Give the server's base, which ends in /v1.")

    def checkpoint(self, mode: str) -> tuple[str, str | None]:
        """The name and revision of a mode's model. The revision belongs to `name`."""
        paired = self.thinking.name if mode == "thinking" else None
        return (paired, None) if paired else (self.name, self.revision)

    def messages(self, mode: str, message: str) -> list[dict[str, str]]:
        system = self.thinking.system if mode == "thinking" else self.thinking.off_system
        opening = [{"role": "system", "content": system}] if system else []
        return [*opening, {"role": "user", "content": message}]
