"""A model behind an OpenAI-compatible server. Its tokens are not ours to see, so here a token is a character."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import tenacity
import torch

from pretrained_bridge.settings import KEY_VARIABLE, HfSettings
from toylab.errors import UserError
from toylab.subject.journal import Journal, Tensors
from toylab.tasks.example import Example
from toylab.tasks.needles.parsing import REASONING_MARKS
from toylab.tasks.task import Decoding
from toylab.tasks.text import Encoded

END = 0x110000
"""One past the last character: the server's reply ended of its own accord."""
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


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
    """A `Generator`. A request that fails stops the job, and is never scored as a wrong answer."""

    limit = "A server only generates."
    max_positions = 2**30

    def __init__(self, hf: HfSettings, mode: str, journal: Journal) -> None:
        self._hf, self._mode, self._journal = hf, mode, journal
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self.reasoned = False
        """Whether any reply has come with reasoning."""

    def generate(self, examples: Sequence[Example], decoding: Decoding) -> list[tuple[int, ...]]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits, outputs = httpx.Limits(max_connections=self._hf.concurrency), []
        with (
            httpx.Client(
                base_url=str(self._hf.url), headers=headers, timeout=self._hf.timeout, limits=limits
            ) as client,
            ThreadPoolExecutor(self._hf.concurrency) as pool,
        ):

            def reply(example: Example) -> tuple[int, ...]:
                body = self._request(example, decoding)
                return tuple(
                    self._journal.recall(json.dumps(body), partial(self._ask, client, body))["tokens"].tolist()
                )

            for output in pool.map(reply, examples):
                outputs.append(output)
                self._journal.on_progress(len(outputs), len(examples))
        self._check_thinking(outputs)
        return outputs

    def _check_thinking(self, outputs: Sequence[Sequence[int]]) -> None:
        """A server whose template lacks the flag ignores it silently."""
        texts = ["".join(CharacterTokenizer().pieces(output)) for output in outputs]
        marked = any(mark in text for text in texts for mark in REASONING_MARKS.values())
        self.reasoned |= marked or not any(END in output for output in outputs)
        if self._mode == "thinking" and self._hf.thinking.needs_flag and not self.reasoned:
            raise UserError(
                f"No reply from {self._hf.url} has any reasoning, so enable_thinking did nothing. Use mode=bullet, "
                "or set hf.thinking.system, hf.thinking.name or hf.thinking.prompted=true."
            )

    def _request(self, example: Example, decoding: Decoding) -> dict[str, Any]:
        sampling = decoding.sampling
        return {
            "model": self._hf.checkpoint(self._mode)[0],
            "messages": self._hf.messages(self._mode, "".join(map(chr, example.tokens))),
            "chat_template_kwargs": {"enable_thinking": self._mode == "thinking"},
            "max_tokens": decoding.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": example.group,
            # Left out, these would take the server's or the checkpoint's own defaults.
            "top_k": sampling.top_k or -1,
            "min_p": 0,
            "repetition_penalty": 1,
            "repeat_penalty": 1,
        }

    def _ask(self, client: httpx.Client, body: dict[str, Any]) -> Tensors:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(1 + self._hf.retries),
            wait=tenacity.wait_random_exponential(0.5, max=30),
            reraise=True,
        )
        try:
            response = retrying(lambda: client.post("chat/completions", json=body).raise_for_status())
            choice = response.json()["choices"][0]
            message = choice["message"]
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            text = (f"<think>{reasoning}</think>" if reasoning else "") + (message.get("content") or "")
        except httpx.HTTPStatusError as error:
            status, said = error.response.status_code, error.response.text
            said = (said.replace(self._key, "[key]") if self._key else said)[:200]
            remedy = f"Set {KEY_VARIABLE}" if status in (401, 403) else "Check hf.url, hf.name and task.lengths"
            raise UserError(
                f"{self._hf.url} answered {status}: {said}. {remedy}; finished requests are kept."
            ) from None
        except httpx.HTTPError as error:
            raise UserError(
                f"No answer from {self._hf.url} ({type(error).__name__}). Check that the server runs, or raise "
                "hf.timeout; finished requests are kept."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{self._hf.url} did not send a chat completion. Give its base, which ends in /v1."
            ) from None
        ended = [END] * (choice.get("finish_reason") != "length")
        return {"tokens": torch.tensor([*map(ord, text), *ended], dtype=torch.int32)}


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in PASSING_STATUSES
    return isinstance(error, httpx.TransportError)
