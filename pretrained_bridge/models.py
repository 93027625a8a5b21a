"""A pretrained model as a job needs it, whether its weights are here or behind a server."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

from pretrained_bridge.client import Client
from pretrained_bridge.server import CharacterTokenizer, Server
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.signature import Signature
from pretrained_bridge.source import Source
from pretrained_bridge.tokenizer import encode, load_tokenizer
from toylab.errors import NotMeasurable, UserError
from toylab.subject import Generator, Subject
from toylab.subject.journal import Journal
from toylab.tasks.task import GREEDY, Audience, Sampling
from toylab.tasks.text import ChatTokenizer, Encoded


class Model(Protocol):
    """One mode of one model. Only `open` and `untrained` load weights."""

    name: str

    def audience(self) -> Audience: ...

    def identity(self) -> str:
        """All that the model's outputs depend on."""

    def facts(self) -> dict[str, str]: ...

    def check_room(self, tokens: int, shorter: str) -> None:
        """Refuse an input and its output that would not fit in the context, or in memory. `shorter` is a remedy."""

    def open(self, journal: Journal) -> Generator: ...

    def untrained(self) -> Subject: ...


def audience_of(hf: HfSettings, mode: str, tokenizer: ChatTokenizer) -> Audience:
    """What a task needs to know of a model in one mode."""
    name, revision = hf.passage_tokenizer

    def reference() -> Callable[[str], Encoded]:
        try:
            return partial(encode, load_tokenizer(Source(name, revision)))
        except UserError as error:
            raise UserError(f"Passages are measured here, by hf.reference_tokenizer. {error}") from None

    thinking = hf.thinking
    sampling = Sampling(thinking.temperature, thinking.top_k, thinking.top_p) if mode == "thinking" else GREEDY
    return Audience(tokenizer, hf.chat, reference, name, sampling)


class RemoteModel:
    """A `Model` behind a server. `journal` is the file that remembers which models have answered at its URL."""

    def __init__(self, hf: HfSettings, mode: str, journal: Path) -> None:
        self._hf, self._mode, self._journal = hf, mode, journal
        self.name = hf.name_on_server(mode)

    def audience(self) -> Audience:
        return audience_of(self._hf, self._mode, CharacterTokenizer())

    def identity(self) -> str:
        """The first call asks the server a few questions."""
        return f"{self._hf.url} {self.name} {self._version}"

    @cached_property
    def _version(self) -> str:
        signature = Signature.asked_of(Client(self._hf, self.name))
        return signature.version(Journal(self._journal, f"{self._hf.url} {self.name}"))

    def facts(self) -> dict[str, str]:
        return {"model": self.name, "run on": str(self._hf.url)}

    def check_room(self, tokens: int, shorter: str) -> None:
        """Only the server knows."""

    def open(self, journal: Journal) -> Generator:
        return Server(self._hf, self._mode, journal)

    def untrained(self) -> Subject:
        raise NotMeasurable(Server.limit)
