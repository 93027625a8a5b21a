"""One finished chat completion from an OpenAI-compatible server, or one line that says why there is none."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import tenacity

from pretrained_bridge.settings import KEY_VARIABLE, HfSettings
from toylab.errors import UserError

PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
REFUSING_STATUSES = {400, 422}
FINISHED = {"stop", "length", "eos", "eos_token", "stop_sequence"}
"""Any other `finish_reason`, such as vLLM's `abort`, comes with status 200 and a reply that only looks whole."""
BACKOFF = tenacity.wait_random_exponential(0.5, max=30)


@dataclass(frozen=True)
class Reply:
    """`model` and `tokens` are as the server states them, if it does. `left_out` are the fields that it refused."""

    text: str
    cut_off: bool
    model: str | None
    tokens: int | None
    left_out: tuple[str, ...]


class Unfinished(Exception):
    """The server gave up on a reply. The message is its `finish_reason`."""


class Client:
    """Threads may share it. It remembers the fields that the server has refused."""

    def __init__(self, hf: HfSettings) -> None:
        self._hf, self._key = hf, os.environ.get(KEY_VARIABLE, "").strip()
        self._refused: set[str] = set()

    @contextmanager
    def connected(self) -> Iterator[None]:
        hf = self._hf
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=hf.concurrency)
        with httpx.Client(base_url=str(hf.url), headers=headers, timeout=hf.timeout, limits=limits) as self._http:
            yield

    def complete(self, needed: Mapping[str, Any], preferred: Mapping[str, Any]) -> Reply:
        """The `preferred` fields are sent only as far as the server takes them."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            stop=tenacity.stop_after_attempt(1 + self._hf.retries),
            wait=_wait,
            reraise=True,
        )
        with self._explained():
            return retrying(self._negotiated, needed, preferred)

    def _negotiated(self, needed: Mapping[str, Any], preferred: Mapping[str, Any]) -> Reply:
        """A refusal drops the fields that it names, or if it names none, all that are only preferred."""
        sent = {field: value for field, value in preferred.items() if field not in self._refused}
        while True:
            response = self._http.post("chat/completions", json={**needed, **sent})
            if response.status_code not in REFUSING_STATUSES or not sent:
                break
            # vLLM's refusal of chat_template_kwargs speaks of chat_template.
            named = {field for field in sent if field.removesuffix("_kwargs") in response.text}
            sent = {field: value for field, value in sent.items() if named and field not in named}
        response.raise_for_status()
        left_out = tuple(field for field in preferred if field not in sent)
        self._refused.update(left_out)
        return _reply(response.json(), left_out)

    def _may_pass(self, error: BaseException) -> bool:
        if isinstance(error, httpx.HTTPStatusError):
            return error.response.status_code in PASSING_STATUSES and _asked_wait(error) <= self._hf.timeout
        return isinstance(error, httpx.TransportError | Unfinished)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        url, kept = self._hf.url, "finished requests are kept"
        try:
            yield
        except httpx.HTTPStatusError as error:
            status, said = error.response.status_code, " ".join(error.response.text.split())
            said = (said.replace(self._key, "[key]") if self._key else said)[:200]
            if status in (401, 403):
                remedy = f"Set {KEY_VARIABLE}"
            elif wait := _asked_wait(error):
                remedy = f"It asks for a wait of {wait:,.0f} s. Run this again then, or raise hf.timeout or hf.retries"
            else:
                remedy = "Check hf.url, hf.name, hf.served_name and task.lengths"
            raise UserError(f"{url} answered {status}: {said}. {remedy}; {kept}.") from None
        except httpx.HTTPError as error:
            raise UserError(
                f"No answer from {url} ({type(error).__name__}). Check that the server runs, or raise hf.timeout; "
                f"{kept}."
            ) from None
        except Unfinished as reason:
            raise UserError(
                f"{url} did not finish a reply (finish_reason: {reason}), so it is not scored. See the server's log, "
                f"and run this again; {kept}."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(f"{url} did not send a chat completion. Give its base, which ends in /v1.") from None


def _reply(completion: Mapping[str, Any], left_out: tuple[str, ...]) -> Reply:
    choice = completion["choices"][0]
    message, reason = choice["message"], choice.get("finish_reason")
    if reason not in FINISHED:
        raise Unfinished(reason)
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    text = (f"<think>{reasoning}</think>" if reasoning else "") + (message.get("content") or "")
    tokens = (completion.get("usage") or {}).get("completion_tokens")
    return Reply(text, reason == "length", completion.get("model") or None, tokens, left_out)


def _wait(state: tenacity.RetryCallState) -> float:
    return max(BACKOFF(state), _asked_wait(state.outcome.exception() if state.outcome else None))


def _asked_wait(error: BaseException | None) -> float:
    """In seconds. `Retry-After` is a number of them, or a date."""
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, httpx.HTTPStatusError) else ""
    if asked.replace(".", "", 1).isdecimal():
        return float(asked)
    try:
        return max(0, (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return 0
