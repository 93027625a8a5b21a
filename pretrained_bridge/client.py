"""One finished chat completion from an OpenAI-compatible server, or one line that says why there is none."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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
OF_THE_WEIGHTS = ("root", "parent", "n_params", "size")
"""What vLLM and llama.cpp list of a model that does not change when they are started again with other limits."""
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
BACKOFF = tenacity.wait_random_exponential(0.5, max=30)


@dataclass(frozen=True)
class Reply:
    """What a server does not state is None, or empty."""

    text: str
    cut_off: bool
    model: str | None
    prompt_tokens: int | None
    tokens: int | None
    logprobs: list[tuple[str, float]]
    left_out: tuple[str, ...]
    """The fields of the request that the server refused."""


class Rejected(UserError):
    """The server found fault with a request, and will not answer it however often it is sent."""


class Unfinished(Exception):
    """The server gave up on a reply. The message is its `finish_reason`."""


class Client:
    """Threads may share it. It remembers the fields that the server has refused."""

    def __init__(self, hf: HfSettings, model: str) -> None:
        self._hf, self._model = hf, model
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._refused: set[str] = set()

    @contextmanager
    def connected(self) -> Iterator[None]:
        hf = self._hf
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=hf.concurrency)
        with httpx.Client(base_url=str(hf.url), headers=headers, timeout=hf.timeout, limits=limits) as self._http:
            yield

    def complete(self, needed: Mapping[str, Any], preferred: Mapping[str, Any]) -> Reply:
        """The `preferred` fields are sent only as far as the server takes them. Another model's reply is refused."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            stop=tenacity.stop_after_attempt(1 + self._hf.retries),
            wait=_wait,
            reraise=True,
        )
        with self._explained():
            reply = retrying(self._negotiated, {"model": self._model, **needed}, preferred)
        if reply.model not in (None, self._model):
            raise UserError(
                f"{self._hf.url} answers as {reply.model}, and not as {self._model}. Serve that model; or if this is "
                f"the one that you mean, give hf.served_name={reply.model}, and the report will name it."
            )
        return reply

    def listed(self) -> dict[str, Any]:
        """What the server's list of models says of this one's weights. Many servers say nothing."""
        with suppress(httpx.HTTPError, *MALFORMED):
            for entry in self._http.get("models").json()["data"]:
                if entry["id"] == self._model:
                    fields = entry | (entry.get("meta") or {})
                    return {field: fields[field] for field in OF_THE_WEIGHTS if field in fields}
        return {}

    def _negotiated(self, needed: Mapping[str, Any], preferred: Mapping[str, Any]) -> Reply:
        """A refusal drops the fields that it names, or if it names none, all that are only preferred."""
        sent = {field: value for field, value in preferred.items() if field not in self._refused}
        while True:
            response = self._http.post("chat/completions", json={**needed, **sent})
            if response.status_code not in REFUSING_STATUSES or not sent:
                break
            # vLLM's refusal of chat_template_kwargs speaks of chat_template.
            named = {field for field in sent if field.removesuffix("_kwargs") in response.text}
            sent = {field: value for field, value in sent.items() if field not in named} if named else {}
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
            status = error.response.status_code
            body = " ".join(error.response.text.split())
            if self._key:
                body = body.replace(self._key, "[key]")
            if status in (401, 403):
                remedy = f"Set {KEY_VARIABLE}"
            elif wait := _asked_wait(error):
                remedy = f"It asks for a wait of {wait:,.0f} s. Run this again then, or raise hf.timeout or hf.retries"
            else:
                remedy = "Check hf.url, hf.name, hf.served_name and task.lengths"
            kind = Rejected if status in REFUSING_STATUSES else UserError
            raise kind(f"{url} answered {status}: {body[:200]}. {remedy}; {kept}.") from None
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
        except MALFORMED:
            raise UserError(f"{url} did not send a chat completion. Give its base, which ends in /v1.") from None


def _reply(completion: Mapping[str, Any], left_out: tuple[str, ...]) -> Reply:
    choice = completion["choices"][0]
    message, reason = choice["message"], choice.get("finish_reason")
    if reason not in FINISHED:
        raise Unfinished(reason)
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    text = (f"<think>{reasoning}</think>" if reasoning else "") + (message.get("content") or "")
    usage = completion.get("usage") or {}
    logprobs = (choice.get("logprobs") or {}).get("content") or ()
    return Reply(
        text,
        cut_off=reason == "length",
        model=completion.get("model") or None,
        prompt_tokens=usage.get("prompt_tokens") or None,
        tokens=usage.get("completion_tokens"),
        logprobs=[(entry["token"], float(entry["logprob"])) for entry in logprobs],
        left_out=left_out,
    )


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
