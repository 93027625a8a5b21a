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
    """`identity` stands for the model and the code that runs it. `on_progress` gets passes done and due in a call."""

    def __init__(self, path: Path, identity: str, on_progress: Callable[[int, int], None] = lambda *_: None) -> None:
        self._path, self._identity, self.on_progress = path, identity, on_progress

    def recall(self, request: str, compute: Callable[[], Tensors]) -> Tensors:
        key = hashlib.sha256(f"{self._identity}\n{request}".encode()).digest()
        if stored := self._execute("SELECT result FROM passes WHERE request = ?", key):
            return safetensors.torch.load(stored[0])
        result = compute()
        if sum(tensor.nbytes for tensor in result.values()) <= LARGEST_ENTRY:
            packed = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in result.items()})
            self._execute("INSERT OR REPLACE INTO passes VALUES (?, ?)", key, packed)
        return result

    def _execute(self, statement: str, *values: bytes) -> tuple[bytes, ...] | None:
        """Each call has its own connection and transaction, so threads may share a journal."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
                connection.execute("CREATE TABLE IF NOT EXISTS passes (request BLOB PRIMARY KEY, result BLOB)")
                return connection.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise UserError(f"Cannot use {self._path}: {error}. Free some space, or delete that file.") from None
