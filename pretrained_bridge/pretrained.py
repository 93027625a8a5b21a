"""Loads a pretrained model whose weights run here, and gives it the interface that a toy run has."""

import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
import transformers

from pretrained_bridge.checkpoint import Checkpoint
from pretrained_bridge.layout import Unsupported
from pretrained_bridge.models import audience_of
from pretrained_bridge.self_check import check_continues_text, checked_backend
from pretrained_bridge.settings import OF_THE_COMMAND, HfSettings
from pretrained_bridge.stock_generator import HybridSubject, StockGenerator
from pretrained_bridge.tokenizer import DATE, PretrainedChatTokenizer, asks_for_the_date, if_writable
from toylab.devices import choose_device
from toylab.errors import NoRoom, NotMeasurable, UserError, unknown_name
from toylab.settings import parse_settings
from toylab.subject import Generator, Subject
from toylab.subject.journal import Journal
from toylab.subject.text_model import TextModel
from toylab.tasks.registry import task_named
from toylab.tasks.task import Audience, Decoding, PretrainedMode, Task
from toylab.tasks.text import continuation

USUAL_REPLY = 64
"""In tokens."""


def load_pretrained(name: str | Path, *, device: str = "auto", mode: str = "nonthinking", **hf: Any) -> "Pretrained":
    """Load a Hugging Face decoder, and check that its activations can be read faithfully.

    Args:
        name: A name on the Hub, or a folder that `save_pretrained` wrote.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        mode: With `chat=True`, `thinking` switches the model's reasoning on.
        **hf: Any `hf.*` setting of loaded weights, such as `dtype="bfloat16"` or `revision="step1000"`. Here `chat`
            is off by default, so that text is continued as it stands. With `chat=True` it is a user's message.

    Returns:
        The model, with `subject`, `tokenizer`, `example` and `generate`.

    Raises:
        UserError: If a setting is wrong, or the model cannot be had or would not fit in memory.

    Example:
        >>> import tempfile, toylab
        >>> from pretrained_bridge import export_run, load_pretrained
        >>> folder = tempfile.mkdtemp()
        >>> export_run(toylab.load_run("reference/counting/thinking"), folder)
        >>> lm = load_pretrained(folder)  # or "openai-community/gpt2"
        >>> lm.example("<BOS><CountChar>abc<Sep>a cab", spans={"word": "cab"}).positions("word")
        [8, 9, 10]
    """
    if misplaced := [key for key in OF_THE_COMMAND if key in hf]:
        raise UserError(f"load_pretrained loads one model's weights, so {misplaced[0]} cannot apply. Leave it out.")
    if mode not in get_args(PretrainedMode):
        raise unknown_name("mode", mode, get_args(PretrainedMode))
    model = Pretrained(parse_settings(HfSettings, {"name": str(name), "chat": False} | hf, "hf"), mode, device)
    model.check_room(0, "")
    model.text_tokenizer, model.generator  # noqa: B018  Whatever cannot be loaded fails here, and not at first use.
    return model


class Pretrained(TextModel):
    """A pretrained model, as `load_pretrained` returns it.

    Attributes:
        subject: The model, for reads and edits.
        tokenizer: Its tokenizer, as transformers gives it.
        name: Its name on the Hub, or its folder.

    Example:
        >>> import tempfile, toylab
        >>> from pretrained_bridge import export_run, load_pretrained
        >>> folder = tempfile.mkdtemp()
        >>> export_run(toylab.load_run("reference/counting/thinking"), folder)
        >>> lm = load_pretrained(folder)
        >>> lm.spell([lm.token("<Sep>")])
        ['<Sep>']
    """

    def __init__(self, hf: HfSettings, mode: str = "nonthinking", device: str = "auto") -> None:
        """Reads the configuration alone, so that a job can be refused before any weights are fetched."""
        self._hf, self._mode = hf, mode
        self.checkpoint = Checkpoint(hf, mode, choose_device(device))
        self._device = self.checkpoint.device
        self.name = self.checkpoint.name

    @property
    def tokenizer(self) -> transformers.PreTrainedTokenizerFast:
        return self.checkpoint.tokenizer

    @cached_property
    def text_tokenizer(self) -> PretrainedChatTokenizer:
        stop, embedded = self.checkpoint.stop_tokens(), self.checkpoint.vocabulary_size
        return PretrainedChatTokenizer(self.tokenizer, self._hf, self._mode, stop, embedded)

    @cached_property
    def generator(self) -> Generator:
        return self.open(None)

    @property
    def subject(self) -> Subject:
        if not isinstance(self.generator, Subject):
            raise UserError(f"{self.generator.limit} Use `generate` without edits, or another model.")
        return self.generator

    @property
    def decoding(self) -> Decoding:
        """Plain text runs on over the ends of lines, at which a task's answer would stop."""
        ends = {*self.checkpoint.stop_tokens(), self.tokenizer.eos_token_id} - {None}
        return Decoding(USUAL_REPLY, self.text_tokenizer.stop if self._hf.chat else frozenset(ends))

    def frame(self, text: str) -> tuple[str, str]:
        """What is put before and after a text: the chat template's words, or only the tokenizer's opening."""
        before, after = self.text_tokenizer.frame(text)
        if self._hf.chat:
            return before, after
        opening = "" if text.startswith(before) else before  # A user may have typed `<s>` already.
        return opening, ""

    def token(self, text: str) -> int:
        """The id of the one token that writes this text in the middle of a line. A word needs its leading space."""
        earlier_line = if_writable(self.tokenizer, "a\n")  # At the very start, a tokenizer may add a space.
        tokens = continuation(self.text_tokenizer, earlier_line, text)
        if len(tokens) != 1:
            raise UserError(f"{text!r} is {len(tokens)} tokens for {self.name}: {self.spell(tokens)}. Choose another.")
        return tokens[0]

    def task(self, name: str, **settings: Any) -> Task:
        """A task in this model's tokens, for `evaluate` and the other methods that take one.

        Args:
            name: `needles`, `boxes`, or a registered task that has a text form.
            **settings: Its `task.*` settings.

        Returns:
            The task, in the mode that the model was loaded with.
        """
        task = task_named(name)
        if self._mode not in task.modes:
            raise unknown_name(f"mode for {name}", self._mode, task.modes)
        model = Pretrained(replace(self._hf, chat=False), device=str(self._device)) if task.plain_text else self
        parsed: Any = parse_settings(task.Settings, {"name": name} | settings, "task")
        posed = task.for_pretrained(parsed, self._mode, model.audience())
        for warning in posed.warnings:
            warnings.warn(warning, stacklevel=2)
        return posed.task

    def audience(self) -> Audience:
        """What a task needs to know of the model."""
        return audience_of(self._hf, self._mode, self.text_tokenizer)

    def identity(self) -> str:
        """All that the model's outputs depend on. How much memory it gets, and on which GPUs, is no part of that."""
        hf, checkpoint = self._hf, self.checkpoint
        arithmetic = (checkpoint.dtype, self._device.type, hf.quantize, hf.yarn, checkpoint.max_positions)
        return f"{self.name} {checkpoint.version()} {arithmetic} {torch.__version__} {transformers.__version__}"

    def facts(self) -> dict[str, str]:
        """What a report says of the model."""
        hf, checkpoint = self._hf, self.checkpoint
        processor = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "CPU"
        stretch = f"YaRN {hf.yarn:g} to {checkpoint.max_positions:,}" if hf.yarn else None
        how = (processor, str(checkpoint.dtype).removeprefix("torch."), hf.quantize, stretch)
        facts = {"model": checkpoint.describe(), "run on": ", ".join(filter(None, how))}
        if hf.tokenizer:
            facts["tokenizer"] = hf.tokenizer
        if hf.chat and asks_for_the_date(self.tokenizer.chat_template):
            facts["date in the prompt"] = f"{DATE:%Y-%m-%d}"
        return facts

    def check_room(self, tokens: int, shorter: str) -> None:
        """Refuse what would not fit in the context, in memory or on disk. `shorter` is a remedy for a long input."""
        self.check_context(tokens, shorter)
        self.checkpoint.check_memory(tokens, shorter)
        self.checkpoint.check_download()

    def check_context(self, tokens: int, shorter: str) -> None:
        if tokens > self.checkpoint.max_positions:
            longer = "set hf.yarn" if self.checkpoint.can_stretch else "use a model with a longer one"
            raise UserError(
                f"An input and its answer take at least {tokens:,} tokens, and the context of {self.name} is "
                f"{self.checkpoint.max_positions:,}. {shorter}, or {longer}."
            )

    def open(self, journal: Journal | None) -> Generator:
        """Load the weights anew. A model that fails the self-check only generates."""
        model = self.checkpoint.load()
        try:
            return self.subject_of(model, journal)
        except Unsupported as reason:
            limit = f"{type(model).__name__} only generates here: {reason}."
        check_continues_text(model, self.name, self.tokenizer)
        return StockGenerator(model, self.checkpoint.max_positions, journal, limit)

    def untrained(self) -> Subject:
        """The same architecture with random weights, as a baseline."""
        if not self.checkpoint.has_room_for_untrained():
            raise NoRoom("A second copy of the model, with random weights, would not fit on one device.")
        model = self.checkpoint.untrained()
        try:
            backend = checked_backend(model, self.checkpoint.max_positions, self.tokenizer, trained=False)
        except Unsupported as reason:
            raise NotMeasurable(f"A copy of the model with random weights cannot be read: {reason}.") from None
        return Subject(backend, self._hf.memory_mb)

    def subject_of(self, model: transformers.PreTrainedModel, journal: Journal | None = None) -> Subject:
        """Other weights of this architecture, checked and ready for study."""
        backend = checked_backend(model, self.checkpoint.max_positions, self.tokenizer)
        kind = Subject if backend.mixing == "attention" else HybridSubject
        return kind(backend, self._hf.memory_mb, journal)
