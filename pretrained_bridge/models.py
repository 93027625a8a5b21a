"""A pretrained model as the studies need it, whether its weights are here or behind a server."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Protocol

import torch
import transformers

from pretrained_bridge.backend import Unsupported
from pretrained_bridge.checkpoint import Checkpoint, load_tokenizer
from pretrained_bridge.self_check import checked_backend
from pretrained_bridge.server import CharacterTokenizer, Server
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.stock_generator import StockGenerator
from pretrained_bridge.tokenizer import PretrainedChatTokenizer, encode
from toylab.errors import NotMeasurable, UserError
from toylab.subject import Generator, Subject
from toylab.subject.journal import Journal
from toylab.tasks.text import ChatTokenizer, Encoded


class Model(Protocol):
    """One mode of one model. Only `generator` and `untrained` load weights."""

    name: str

    @property
    def codec(self) -> ChatTokenizer: ...

    def reference(self) -> Callable[[str], Encoded]:
        """The tokenizer that measures passages."""

    def identity(self) -> str:
        """All that the model's outputs depend on."""

    def facts(self) -> dict[str, str]: ...

    def check_room(self, tokens: int) -> None:
        """Refuse an input and its output that would not fit in the context, or in memory."""

    def generator(self, journal: Journal) -> Generator: ...

    def untrained(self) -> Subject: ...


class LocalModel:
    def __init__(self, hf: HfSettings, mode: str, device: torch.device) -> None:
        self._hf, self._mode, self._device = hf, mode, device
        self.checkpoint = Checkpoint(hf, mode, device)
        self.name = self.checkpoint.name

    @cached_property
    def codec(self) -> ChatTokenizer:
        return PretrainedChatTokenizer(self.checkpoint.tokenizer, self._hf, self._mode, self.checkpoint.stop_tokens())

    def reference(self) -> Callable[[str], Encoded]:
        name = self._hf.reference_tokenizer
        return partial(encode, load_tokenizer(name) if name else load_tokenizer(self._hf.name, self._hf.revision))

    def identity(self) -> str:
        hf, checkpoint = self._hf, self.checkpoint
        numbers = (checkpoint.dtype, self._device.type, hf.quantize, hf.yarn, checkpoint.max_positions)
        return f"{self.name} {checkpoint.version()} {numbers} {torch.__version__} {transformers.__version__}"

    def facts(self) -> dict[str, str]:
        hf, cuda = self._hf, self._device.type == "cuda"
        parts = [
            torch.cuda.get_device_name(self._device) if cuda else "CPU",
            str(self.checkpoint.dtype).removeprefix("torch."),
        ]
        parts += [hf.quantize or "", f"YaRN {hf.yarn:g} to {self.checkpoint.max_positions:,}" if hf.yarn else ""]
        return {"model": f"{self.name} ({self.checkpoint.config.model_type})", "run on": ", ".join(filter(None, parts))}

    def check_room(self, tokens: int) -> None:
        if tokens > self.checkpoint.max_positions:
            raise UserError(
                f"An input and its answer take {tokens:,} tokens, and the context of {self.name} is "
                f"{self.checkpoint.max_positions:,}. Lower task.lengths, or set hf.yarn or hf.max_positions."
            )
        if shortfall := self.checkpoint.memory_shortfall(tokens):
            raise UserError(f"{shortfall} Set hf.dtype=bfloat16, hf.quantize or hf.device_map=auto, or use hf.url.")

    def generator(self, journal: Journal) -> Generator:
        model, positions = self.checkpoint.load(), self.checkpoint.max_positions
        try:
            return Subject(checked_backend(model, positions), self._hf.memory_mb, journal)
        except Unsupported as reason:
            return StockGenerator(model, positions, journal, f"{type(model).__name__} only generates here: {reason}.")

    def untrained(self) -> Subject:
        if self._hf.device_map or self._hf.quantize or self.checkpoint.memory_shortfall(0):
            raise NotMeasurable("A second copy of the model would not fit on one device.")
        return self.subject_of(self.checkpoint.untrained())

    def subject_of(self, model: transformers.PreTrainedModel) -> Subject:
        return Subject(checked_backend(model, self.checkpoint.max_positions), self._hf.memory_mb)


class RemoteModel:
    codec: ChatTokenizer = CharacterTokenizer()

    def __init__(self, hf: HfSettings, mode: str) -> None:
        self._hf, self._mode = hf, mode
        self.name, _ = hf.checkpoint(mode)

    def reference(self) -> Callable[[str], Encoded]:
        try:
            return partial(encode, load_tokenizer(self._hf.reference_tokenizer or self._hf.name))
        except UserError as error:
            raise UserError(f"Passages are measured here, by hf.reference_tokenizer. {error}") from None

    def identity(self) -> str:
        return f"{self._hf.url} {self.name}"

    def facts(self) -> dict[str, str]:
        return {"model": self.name, "run on": str(self._hf.url)}

    def check_room(self, tokens: int) -> None:
        """Only the server knows."""

    def generator(self, journal: Journal) -> Generator:
        return Server(self._hf, self._mode, journal)

    def untrained(self) -> Subject:
        raise NotMeasurable(Server.limit)
