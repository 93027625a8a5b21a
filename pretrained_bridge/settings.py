"""Which pretrained model, how it is loaded, and how it is asked to think."""

import os
from dataclasses import field
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field

from toylab.errors import UserError
from toylab.settings import settings

KEY_VARIABLE = "TOYLAB_API_KEY"
OF_THE_COMMAND = ("url", "served_name", "concurrency", "retries", "timeout", "checkpoints")
"""The settings that are not about one model's weights."""


def _expand_home(frozen: object, *keys: str) -> None:
    for key in keys:
        if value := getattr(frozen, key):
            object.__setattr__(frozen, key, os.path.expanduser(value))  # noqa: PTH111  Path would tidy a Hub id.


@settings
class ThinkingSettings:
    """By default, thinking is the chat template's `enable_thinking`. Sampling applies to its behaviour alone."""

    name: str | None = None
    """A paired checkpoint that thinks, where `hf.name` does not."""
    system: str | None = None
    """A system message that switches thinking on."""
    off_system: str | None = None
    """The system message of the other modes."""
    prompted: bool = False
    """Whether the instruction alone asks for reasoning, as for a model that was never trained to think."""
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    """For sampling Thinking's outputs in `behavior`. At 0, the likeliest token is taken."""
    top_k: Annotated[int, Field(gt=0, le=1_000_000)] | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that make up this much probability."""

    @property
    def needs_flag(self) -> bool:
        return not (self.name or self.system or self.prompted)

    def __post_init__(self) -> None:
        _expand_home(self, "name")


@settings
class HfSettings:
    """A pretrained model."""

    name: str
    """A name on the Hub, or a folder that `save_pretrained` wrote. A LoRA adapter is merged into the base it names."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    tokenizer: str | None = None
    """A name on the Hub or a folder with the model's tokenizer, if the model was saved without it."""
    adapter: Literal["merged", "unmerged"] | None = None
    """For a folder with both whole weights and a LoRA adapter: whether those weights include the adapter already."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The weights' precision. `auto` is float32, or on a GPU bfloat16 for a model of over 1.6 billion parameters."""
    device_map: str | None = None
    """As transformers takes it: `auto` spreads the model over all GPUs."""
    quantize: Literal["int8", "nf4"] | None = None
    """Load the weights in 8 or 4 bits. It needs bitsandbytes."""
    yarn: Annotated[float, Field(gt=1, le=1024)] | None = None
    """Lengthen the context by this factor, with YaRN."""
    max_positions: Annotated[int, Field(gt=0, le=2**24)] | None = None
    """The context before YaRN, if it is not the one in the model's configuration."""
    memory_mb: Annotated[float, Field(gt=0, le=2**24)] | None = None
    """Working memory for one pass, beside the weights. By default, it follows what the device has free."""
    chat: bool = True
    """Put the prompt in the model's chat template. Base models have none."""
    reference_tokenizer: str | None = None
    """The tokenizer that measures passages, so that several models get the same text. By default, the model's own."""
    thinking: ThinkingSettings = field(default_factory=ThinkingSettings)
    """How the model is asked to think."""
    url: str | None = None
    """The base of an OpenAI-compatible server, ending in `/v1`, to ask in place of loading weights."""
    concurrency: Annotated[int, Field(gt=0, le=1024)] = 8
    """How many requests the server gets at once."""
    retries: Annotated[int, Field(ge=0, le=100)] = 5
    """How often a request is sent again after a failure that may pass."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 600
    """Seconds to wait for one reply."""
    served_name: str | None = None
    """What the server calls the model, if that is not `hf.name`. Replies from any other model are refused."""
    checkpoints: Annotated[tuple[str, ...], Field(max_length=1000)] = ()
    """Revisions or folders for `study=dynamics`. Each name says its step, as `step1000` or `checkpoint-500` do."""

    def __post_init__(self) -> None:
        _expand_home(self, "name", "tokenizer", "reference_tokenizer")
        if self.url is not None:
            parts = urlsplit(self.url)
            if "@" in parts.netloc or parts.query:
                raise UserError(
                    f"hf.url is shown in the report, so it may hold no secret. Put a key in {KEY_VARIABLE}."
                )
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise UserError(f"hf.url={self.url} is not a web address. Give the server's base, which ends in /v1.")

    @property
    def spreads(self) -> bool:
        """Whether the weights may lie on several devices."""
        return self.device_map in ("auto", "balanced", "balanced_low_0", "sequential")

    @property
    def passage_tokenizer(self) -> tuple[str, str | None]:
        """The name and revision of the tokenizer that measures passages."""
        other = self.reference_tokenizer or self.tokenizer
        return (other, None) if other else (self.name, self.revision)

    def checkpoint(self, mode: str) -> tuple[str, str | None]:
        """The name and revision of a mode's model. The revision belongs to `name`."""
        paired = self.thinking.name if mode == "thinking" else None
        return (paired, None) if paired else (self.name, self.revision)

    def name_on_server(self, mode: str) -> str:
        return self.served_name or self.checkpoint(mode)[0]

    def messages(self, mode: str, message: str) -> list[dict[str, str]]:
        """A conversation of one message, after the mode's system message if it has one."""
        system = self.thinking.system if mode == "thinking" else self.thinking.off_system
        opening = [{"role": "system", "content": system}] if system else []
        return [*opening, {"role": "user", "content": message}]
