"""A decoder's weights as a file, with what is needed to tell that they belong to another decoder."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from toylab.budget import free_disk_bytes
from toylab.errors import UserError
from toylab.model.decoder import Decoder
from toylab.runs import RunFolder, TensorFile

UNNOTED = {"positions": "rope", "block": "standard", "decoder": "standard"}
"""What a model was if its checkpoint does not say."""


def weights_file(model: Decoder, vocabulary: Sequence[str]) -> TensorFile:
    # Weights of one shape also fit a model with other heads, positions, code or tokens, and mean nothing there.
    notes = {name: getattr(model.config, name) for name in ("heads", "rope_base", *UNNOTED)}
    return TensorFile(dict(model.state_dict()), notes | {"vocabulary": list(vocabulary)})


def load_weights(model: Decoder, vocabulary: Sequence[str], path: Path) -> None:
    stored, own = TensorFile.read(path), weights_file(model, vocabulary)
    different = [name for name, value in own.notes.items() if (UNNOTED | stored.notes).get(name, value) != value]
    if {k: v.shape for k, v in stored.tensors.items()} != {k: v.shape for k, v in own.tensors.items()}:
        different.append("shape")
    if different:
        raise UserError(
            f"The checkpoint {path} differs from this model in its {' and '.join(different)}. "
            "Use the model, corpus and task settings of the run that wrote it."
        )
    model.load_state_dict(stored.tensors)


class Saver:
    """Writes one checkpoint at a time in a thread, so that training does not wait for the disk."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._thread = folder, ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None

    def save(self, step: int, weights: TensorFile, optimizer: TensorFile) -> None:
        self.wait()
        self._writing = self._thread.submit(self._folder.save, step, _snapshot(weights), _snapshot(optimizer))

    def wait(self) -> None:
        """Until the last checkpoint is on disk. Raises what writing it raised."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _snapshot(file: TensorFile) -> TensorFile:
    """A copy that the next steps leave alone. One that does not block goes to pinned memory, which is far faster."""
    copies = {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in file.tensors.items()}
    if any(tensor.is_cuda for tensor in file.tensors.values()):
        torch.cuda.synchronize()
    return TensorFile(copies, file.notes)


def check_disk_space(model: Decoder, checkpoints: int, folder: Path) -> None:
    """Refuse at once if so many more checkpoints would not fit in a folder, which need not exist yet."""
    optimizer_copies = 4  # Two moments, for the last step and the one being written.
    needed = (checkpoints + optimizer_copies) * sum(parameter.nbytes for parameter in model.parameters())
    free = free_disk_bytes(folder)
    if checkpoints and free < needed:
        raise UserError(
            f"The disk is too full: the checkpoints still to come need {needed / 1e6:,.0f} MB, and {folder} has "
            f"{free / 1e6:,.0f} MB. Free some space, or give a new run fewer train.checkpoints."
        )
