"""Tells whether the model behind a server's URL is still the one that gave the stored replies.

Its name cannot: a new fine-tune is often served under the old one. So the server is asked a few short questions.
Under load, the same weights give slightly other numbers, so the answers are compared with those that are stored, and
not hashed.
"""

import hashlib
import itertools
import json
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

import torch

from pretrained_bridge.client import Client, Reply
from toylab.subject.journal import Journal

QUESTIONS = (
    "Begin a story about a lighthouse.",
    "Ann has a key, Bo has a map and a coin, and Cy has nothing. List who has what, and count the things.",
    "Invent three names for a river, each with a number.",
)
ANSWER_TOKENS = 16
ROUNDING = 0.05
"""The mean difference in log-probability that is put down to rounding."""


@dataclass(frozen=True)
class Signature:
    """What the server lists of the model, its answers, and their tokens with their log-probabilities if it has them."""

    listed: Any
    answers: list[str]
    tokens: list[list[tuple[str, float]]]

    @classmethod
    def asked_of(cls, client: Client) -> "Signature":
        def answer(question: str) -> Reply:
            needed = {
                "messages": [{"role": "user", "content": question}],
                "max_tokens": ANSWER_TOKENS,
                "temperature": 0,
            }
            return client.complete(needed, {"logprobs": True})

        with client.connected():
            replies = [answer(question) for question in QUESTIONS]
            return cls(client.listed(), [reply.text for reply in replies], [reply.logprobs for reply in replies])

    def matches(self, other: "Signature") -> bool:
        """Rounding may break a tie, and an answer then takes another course. So each is compared up to there."""
        if self.listed != other.listed:
            return False
        if not all(self.tokens) or not all(other.tokens):
            return self.answers == other.answers
        differences = []
        for ours, theirs in zip(self.tokens, other.tokens, strict=True):
            for (token, logprob), (other_token, other_logprob) in zip(ours, theirs, strict=False):
                if token != other_token:
                    break
                differences.append(abs(logprob - other_logprob))
        most_tokens_agree = len(differences) > sum(map(len, self.tokens)) / 2
        return most_tokens_agree and mean(differences) <= ROUNDING

    def version(self, journal: Journal) -> str:
        """The hash of the first signature in the journal that this one matches. If none does, it is added."""
        packed = {"json": torch.tensor(list(json.dumps(asdict(self)).encode()), dtype=torch.uint8)}
        for number in itertools.count():
            stored = bytes(journal.recall(f"signature {number}", lambda: packed)["json"].tolist())
            if stored == bytes(packed["json"].tolist()) or self.matches(Signature(**json.loads(stored))):
                break
        return hashlib.sha256(stored).hexdigest()[:8]
