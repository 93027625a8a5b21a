"""A decoder's weights as a file, with what is needed to tell that they belong to another decoder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from toylab.errors import UserError
from toylab.model.decoder import Decoder
from toylab.runs import TensorFile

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


def check_disk_space(model: Decoder, checkpoints: int, folder: Path) -> None:
    """Refuse at once if so many more checkpoints would not fit in a folder, which need not exist yet."""
    optimizer_copies = 4  # Two moments, for the last step and the one being written.
    needed = (checkpoints + optimizer_copies) * sum(parameter.nbytes for parameter in model.parameters())
    free = shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists())).free
    if checkpoints and free < needed:
        raise UserError(
            f"The disk is too full: the checkpoints still to come need {needed / 1e6:,.0f} MB, and {folder} has "
            f"{free / 1e6:,.0f} MB. Free some space, or give a new run fewer train.checkpoints."
        )
