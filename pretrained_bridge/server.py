"""A model behind an OpenAI-compatible server. Its tokens are not ours to see, so here a token is a character."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from pretrained_bridge.client import Client, Reply
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.whole_prompts import WholePrompts
from toylab.errors import UserError
from toylab.subject.journal import Journal, Tensors
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding
from toylab.tasks.text import REASONING_STYLES, Encoded

END = 0x110000
"""One past the last character: the server's reply ended of its own accord."""


class CharacterTokenizer:
    """A `ChatTokenizer` that leaves the chat template to the server."""

    stop: frozenset[int] = frozenset({END})
    end_of_turn: tuple[int, ...] = (END,)
    reasoning: tuple[str, str] = ("<think>", "</think>")

    def frame(self, message: str) -> tuple[str, str]:
        return "", ""

    def encode(self, text: str) -> Encoded:
        return Encoded(tuple(map(ord, text)), range(len(text)), range(1, len(text) + 1))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return ["" if token == END else chr(token) for token in tokens]


class Server:
    """A `Generator`. A request that fails stops the job, and is never scored as a wrong answer.

    What a reader of the results should know about the replies is added to `notes`.
    """

    limit = "A server only generates."
    max_positions = 2**30

    def __init__(self, hf: HfSettings, mode: str, journal: Journal) -> None:
        self._hf, self._mode, self._journal = hf, mode, journal
        self._client = Client(hf, hf.name_on_server(mode))
        self._whole_prompts = WholePrompts(self._client, str(hf.url))
        self._reasoned = False
        self.notes: list[str] = []

    def generate(self, examples: Sequence[Example], decoding: Decoding) -> list[tuple[int, ...]]:
        """Replies that the journal has are not asked for again."""

        def recalled(example: Example) -> Tensors:
            needed, preferred = self._request(example, decoding)
            return self._journal.recall(json.dumps([needed, preferred]), partial(self._ask, needed, preferred))

        outputs = []
        with self._client.connected(), ThreadPoolExecutor(self._hf.concurrency) as pool:
            for result in pool.map(recalled, examples):
                outputs.append(tuple(result["tokens"].tolist()))
                notes = json.loads(_text(result["notes"].tolist()))
                self.notes += [note for note in notes if note not in self.notes]
                self._journal.on_progress(len(outputs), len(examples))
        self._check_thinking(outputs)
        return outputs

    def _request(self, example: Example, decoding: Decoding) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields without which it would be another experiment, and those that only guard against defaults."""
        sampling, thinking = decoding.sampling, self._hf.thinking
        needed: dict[str, Any] = {
            "messages": self._hf.messages(self._mode, _text(example.tokens)),
            "max_tokens": decoding.max_tokens,
            "temperature": sampling.temperature,
        }
        # Without a reasoning parser, vLLM would strip Gemma 4's marks as special tokens.
        preferred: dict[str, Any] = {"repetition_penalty": 1, "repeat_penalty": 1, "skip_special_tokens": False}
        if sampling.temperature:
            needed["top_p"] = sampling.top_p
            preferred |= {"seed": example.group, "min_p": 0}
            if sampling.top_k:
                needed["top_k"] = sampling.top_k
            else:
                preferred["top_k"] = -1
        switch = {"chat_template_kwargs": {"enable_thinking": self._mode == "thinking"}}
        if self._mode == "thinking" and thinking.needs_flag:
            needed |= switch
        elif not (thinking.name or thinking.system):
            preferred |= switch
        return needed, preferred

    def _ask(self, needed: dict[str, Any], preferred: dict[str, Any]) -> Tensors:
        """A reply is checked here, so that the journal keeps none that is refused."""
        reply = self._client.complete(needed, preferred)
        if reply.prompt_tokens:
            self._whole_prompts.check(needed, preferred, reply.prompt_tokens)
        if self._mode != "thinking" and _has_reasoning(reply.text):
            raise UserError(
                f"The model at {self._hf.url} reasons although mode={self._mode} asks it not to. Switch reasoning "
                "off in the server, or give hf.thinking.off_system."
            )
        tokens = [ord(character) for character in reply.text]
        if not reply.cut_off:
            tokens.append(END)
        notes = list(map(ord, json.dumps(_notes(reply, needed["max_tokens"]))))
        return {"tokens": torch.tensor(tokens, dtype=torch.int32), "notes": torch.tensor(notes, dtype=torch.uint8)}

    def _check_thinking(self, outputs: Sequence[Sequence[int]]) -> None:
        """A server whose template lacks the flag ignores it silently. A reply that is cut off may yet be reasoning."""
        marked = any(style.closing in _text(output) for output in outputs for style in REASONING_STYLES)
        all_cut_off = not any(END in output for output in outputs)
        self._reasoned |= marked or all_cut_off
        if self._mode == "thinking" and self._hf.thinking.needs_flag and not self._reasoned:
            raise UserError(
                f"No reply from {self._hf.url} has any reasoning, so enable_thinking did nothing. Use mode=bullet, or "
                "set hf.thinking.system, hf.thinking.name or hf.thinking.prompted=true. After changing the "
                "server's template, use another out."
            )


def _text(tokens: Sequence[int]) -> str:
    return "".join(CharacterTokenizer().pieces(tokens))


def _has_reasoning(text: str) -> bool:
    """Some templates open a reply with marks that have nothing between them."""
    for style in REASONING_STYLES:
        if style.opening in text:
            thought = text.partition(style.opening)[2].partition(style.closing)[0]
            return bool(re.sub("^thought", "", thought).strip())
    return False


def _notes(reply: Reply, max_tokens: int) -> list[str]:
    notes = []
    if reply.model is None:
        notes.append("The server does not say which model answers, so the name in this report was not checked.")
    if reply.prompt_tokens is None:
        notes.append("The server does not say how many tokens it read, so it may have cut long prompts unnoticed.")
    if reply.left_out:
        notes.append(f"The server does not take {', '.join(reply.left_out)}, so its own defaults held for those.")
    if reply.cut_off and reply.tokens is not None and reply.tokens < max_tokens:
        notes.append(
            f"The server cut replies off before their {max_tokens:,} tokens, and they count as truncated. "
            "Its context may be too short."
        )
    return notes
