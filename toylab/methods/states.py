"""States of many examples in many layers, read in one pass and kept on disk until a layer is wanted."""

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
    """The stream after each layer, with a row for each example and each of its positions."""

    def __init__(
        self, subject: Subject, examples: Sequence[Example], positions: Sequence[Sequence[int]], layers: Sequence[int]
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="toylab-")
        self._layers = layers
        self._width = subject.width
        self._device = subject.device
        subject = subject.without_journal()
        needed = 4 * self._width * len(layers) * sum(map(len, positions))
        if needed > shutil.disk_usage(self._folder.name).free:
            raise NoRoom(
                f"Its states need {needed / 1e9:.1f} GB in the temporary folder. "
                "Set TMPDIR to a larger disk, or name fewer study.layers."
            )
        for layer in layers:
            self._file(layer).touch()
        for rows in subject.chunks(len(examples), len(layers) * self._width * max(map(len, positions), default=0)):
            where = positions[rows]
            if not any(map(len, where)):  # A read that reaches nothing is refused.
                continue
            for layer, states in read_layers(subject, examples[rows], "resid_post", where, layers).items():
                present = torch.arange(states.shape[1]) < torch.tensor(list(map(len, where)))[:, None]
                with self._file(layer).open("ab") as file:
                    file.write(states[present].numpy().tobytes())

    def _file(self, layer: int) -> Path:
        return Path(self._folder.name) / str(layer)

    def __getitem__(self, layer: int) -> Float[Tensor, "row width"]:
        return torch.from_numpy(np.fromfile(self._file(layer), np.float32)).view(-1, self._width).to(self._device)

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
