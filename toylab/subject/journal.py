"""A record of finished passes, so that a long job that was stopped repeats none of them."""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import safetensors.torch
from torch import Tensor

from toylab.errors import UserError

LARGEST_ENTRY = 16 * 2**20
"""Larger results are activations in bulk, which cost one pass to make again and would fill the disk."""

Tensors = dict[str, Tensor]


class Journal:
    """Keeps the parts of each request's result. `identity` stands for the model and the code that runs it.

    `on_progress` gets how much of a call is done, and how much there is in all. Once every output has begun, it also
    gets the most steps that are left.
    """

    def __init__(self, path: Path, identity: str, on_progress: Callable[..., None] = lambda *_: None) -> None:
        self._path = path
        self._identity = identity
        self.on_progress = on_progress

    def parts(self, request: str) -> list[Tensors]:
        """All that was kept for a request."""
        stored = self._execute("SELECT part FROM parts WHERE request = ?", self._key(request))
        return [safetensors.torch.load(part) for (part,) in stored]

    def keep(self, request: str, part: Tensors) -> None:
        if sum(tensor.nbytes for tensor in part.values()) <= LARGEST_ENTRY:
            packed = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in part.items()})
            self._execute("INSERT INTO parts VALUES (?, ?)", self._key(request), packed)

    def recall(self, request: str, compute: Callable[[], Tensors]) -> Tensors:
        """The result of a request that has one part, computed only if it was not kept."""
        if stored := self.parts(request):
            return stored[0]
        result = compute()
        self.keep(request, result)
        return result

    def _key(self, request: str) -> bytes:
        return hashlib.sha256(f"{self._identity}\n{request}".encode()).digest()

    def _execute(self, statement: str, *values: bytes) -> list[tuple[bytes]]:
        """Each call has its own connection and transaction, so threads may share a journal."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
                connection.execute("CREATE TABLE IF NOT EXISTS parts (request BLOB, part BLOB)")
                connection.execute("CREATE INDEX IF NOT EXISTS by_request ON parts (request)")
                return connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise UserError(f"Cannot use {self._path}: {error}. Free some space, or delete that file.") from None
