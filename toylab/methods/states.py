"""States of many examples in many layers, kept on disk until a layer is wanted."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from toylab.errors import NoRoom
from toylab.methods.patching import read_layers
from toylab.subject import Subject
from toylab.tasks.example import Example


class StoredStates(Mapping[int, Tensor]):
    """The stream after each layer, with a row for each example and each of its positions.

    One pass of the model stores as many layers as fit in half of the free disk, and at least one. The next pass
    replaces them, so ask for the layers in their order.
    """

    def __init__(
        self, subject: Subject, examples: Sequence[Example], positions: Sequence[Sequence[int]], layers: Sequence[int]
    ) -> None:
        self._subject = subject.without_journal()
        self._examples, self._positions, self._layers = examples, positions, layers
        self._folder = tempfile.TemporaryDirectory(prefix="toylab-")

    def __getitem__(self, layer: int) -> Float[Tensor, "row width"]:
        if layer not in self._layers:
            raise KeyError(layer)
        if not self._file(layer).exists():
            for stored in self._layers:
                self._file(stored).unlink(missing_ok=True)
            from_here_on = self._layers[self._layers.index(layer) :]
            self._store(from_here_on[: self._layers_that_fit()])
        states = torch.from_numpy(np.fromfile(self._file(layer), np.float32))
        return states.view(-1, self._subject.width).to(self._subject.device)

    def _layers_that_fit(self) -> int:
        layer_bytes = 4 * self._subject.width * sum(map(len, self._positions))
        free_bytes = shutil.disk_usage(self._folder.name).free
        if layer_bytes > free_bytes:
            raise NoRoom(
                f"One layer's states need {layer_bytes / 1e9:.2g} GB in the temporary folder, which has "
                f"{free_bytes / 1e9:.2g}. Set TMPDIR to a larger disk."
            )
        return max(free_bytes // 2 // max(layer_bytes, 1), 1)

    def _store(self, layers: Sequence[int]) -> None:
        for layer in layers:
            self._file(layer).touch()
        numbers_each = len(self._layers) * self._subject.width * max(map(len, self._positions), default=0)
        for rows in self._subject.chunks(len(self._examples), numbers_each):
            where = self._positions[rows]
            lengths = torch.tensor([len(positions) for positions in where])
            if not lengths.any():  # A read that reaches nothing is refused.
                continue
            # Every pass reads all layers. A shorter one rounds differently, and results would depend on the disk.
            read = read_layers(self._subject, self._examples[rows], "resid_post", where, self._layers)
            for layer in layers:
                states = read[layer]
                is_real = torch.arange(states.shape[1]) < lengths[:, None]
                with self._file(layer).open("ab") as file:
                    file.write(states[is_real].numpy().tobytes())

    def _file(self, layer: int) -> Path:
        return Path(self._folder.name) / str(layer)

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


def bags_of_tokens(
    examples: Sequence[Example], positions: Sequence[Sequence[int]], vocabulary: Sequence[int]
) -> Float[Tensor, "row feature"]:
    """For the same rows, what is known with no model: how often each token has occurred, and which one this is."""
    known = torch.tensor(vocabulary)
    rows = []
    for example, where in zip(examples, positions, strict=True):
        hits = (torch.tensor(example.tokens)[:, None] == known).float()
        rows.append(torch.cat([hits.cumsum(dim=0), hits], dim=1)[list(where)])
    return torch.cat(rows)
