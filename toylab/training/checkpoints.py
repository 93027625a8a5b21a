"""A decoder's weights as a file, with what is needed to tell that they belong to another decoder."""

from collections.abc import Sequence
from pathlib import Path

from toylab.errors import UserError
from toylab.model.decoder import Decoder
from toylab.runs import TensorFile


def weights_file(model: Decoder, vocabulary: Sequence[str]) -> TensorFile:
    # Weights of one shape also fit a model with other heads or other tokens, and mean nothing there.
    return TensorFile(dict(model.state_dict()), {"heads": model.shape.heads, "vocabulary": list(vocabulary)})


def load_weights(model: Decoder, vocabulary: Sequence[str], path: Path) -> None:
    stored, own = TensorFile.read(path), weights_file(model, vocabulary)
    different = [name for name, value in own.notes.items() if stored.notes.get(name, value) != value]
    if {k: v.shape for k, v in stored.tensors.items()} != {k: v.shape for k, v in own.tensors.items()}:
        different.append("shape")
    if different:
        raise UserError(
            f"The checkpoint {path} differs from this model in its {' and '.join(different)}. "
            "Use the model, corpus and task settings of the run that wrote it."
        )
    model.load_state_dict(stored.tensors)
