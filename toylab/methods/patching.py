"""Common edits, and the activations that they are made of."""

from collections.abc import Iterable, Mapping, Sequence

from jaxtyping import Float
from torch import Tensor

from toylab.subject import Edit, Head, Onward, Read, Replace, Subject
from toylab.subject.interventions import Positions, by_layer
from toylab.subject.places import Places, unpadded
from toylab.tasks.example import Example

NUMBERS_AT_ONCE = 2**28
"""Fixed, so that a mean is the same under any memory budget."""


def read_layers(
    subject: Subject,
    examples: Sequence[Example],
    site: str,
    where: Positions,
    layers: Iterable[int] | None = None,
) -> dict[int, Float[Tensor, "example position *activation"]]:
    """One site in each layer that has it; NaN where an example has fewer positions than another."""
    reads = {str(layer): Read(site, where, layer) for layer in layers or subject.layers_with(site) or subject.layers}
    return {int(layer): values for layer, values in subject.run(examples, reads).items()}


def mean_activations(
    subject: Subject, examples: Sequence[Example], site: str, where: Positions
) -> dict[int, Float[Tensor, " *activation"]]:
    """One site in each layer, averaged over all the named tokens. It holds few examples' activations at a time."""
    table = Places(examples).table(where)
    positions = [list(own) for own in unpadded(table)]
    size = max(1, NUMBERS_AT_ONCE // (table.shape[1] * len(subject.layers) * subject.backend.width))
    sums: dict[int, Tensor] = {}
    for first in range(0, len(examples), size):
        part = slice(first, first + size)
        if any(positions[part]):
            for layer, values in read_layers(subject, examples[part], site, positions[part]).items():
                sums[layer] = sums.get(layer, 0) + values.nansum(dim=(0, 1))
    return {layer: total / sum(map(len, positions)) for layer, total in sums.items()}


def mean_ablate(
    heads: Iterable[Head], where: Positions | Onward, outputs: Mapping[int, Float[Tensor, "head dim"]]
) -> list[Edit]:
    """Replace these heads' outputs with constants, given for each layer."""
    return [Replace("z", where, layer, outputs[layer], heads=named) for layer, named in by_layer(heads).items()]


def block_tokens(subject: Subject, where: Positions) -> list[Edit]:
    """Zero these tokens' states at the embedding and after every block. They keep their positions."""
    return [
        Replace("embed", where, 0, 0.0),
        *(Replace("resid_post", where, layer, 0.0) for layer in subject.layers),
    ]
