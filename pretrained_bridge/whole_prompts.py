"""Notices a server that cuts a long prompt to fit its context, as Ollama does, and answers as if it had not.

Its tokenizer is not ours to see, so the count that it reports cannot be judged alone. But a server that cuts a prompt
reports no more tokens for a longer one. That is tried whenever a count is the highest yet, or is low for its text.
"""

import math
import threading
from collections.abc import Mapping
from typing import Any

from pretrained_bridge.client import Client, Rejected
from toylab.errors import UserError

EXTRA_WORDS = "one two three four five six seven eight " * 4
LEAST_EXTRA_TOKENS = 16
LOW_SHARE = 0.8
"""Of the fewest tokens for each character that a whole prompt has had."""


class WholePrompts:
    """Threads may share it."""

    def __init__(self, client: Client, url: str) -> None:
        self._client, self._url = client, url
        self._lock = threading.Lock()
        self._most_read = 0
        self._fewest_per_character = math.inf

    def check(self, needed: Mapping[str, Any], preferred: Mapping[str, Any], read: int) -> None:
        """Refuse a request of whose prompt the server has `read` only a part."""
        characters = max(1, sum(len(message["content"]) for message in needed["messages"]))
        with self._lock:
            if read < self._most_read and read / characters >= LOW_SHARE * self._fewest_per_character:
                return
            read_of_longer = self._read_of_longer(needed, preferred)
            if read_of_longer is not None and read_of_longer < read + LEAST_EXTRA_TOKENS:
                raise UserError(
                    f"{self._url} read {read:,} tokens of a prompt of {characters:,} characters, and no more of a "
                    "longer one, so it cuts prompts short. Give it a longer context (for Ollama, "
                    "OLLAMA_CONTEXT_LENGTH), or lower task.lengths; finished requests are kept."
                )
            self._most_read = max(self._most_read, read_of_longer or read)
            self._fewest_per_character = min(self._fewest_per_character, read / characters)

    def _read_of_longer(self, needed: Mapping[str, Any], preferred: Mapping[str, Any]) -> int | None:
        """The words go first, since some servers do not count a beginning that they have cached."""
        *earlier, last = needed["messages"]
        longer = [*earlier, last | {"content": EXTRA_WORDS + last["content"]}]
        try:
            return self._client.complete({**needed, "messages": longer, "max_tokens": 1}, preferred).prompt_tokens
        except Rejected:  # A server that rejects what is too long cuts nothing.
            return None
