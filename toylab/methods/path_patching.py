"""Path patching between heads, and how much of a model's behaviour a set of heads keeps by itself.

It takes two passes. In the first, all heads are frozen at their clean outputs but the sender, which has its output on
a counterfactual; the receivers' inputs are recorded. In the second, only those inputs are replaced.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.methods.patching import read_layers
from toylab.subject import Edit, Head, Read, Replace, Subject, Unreachable
from toylab.subject.interventions import by_layer
from toylab.tasks.example import Example

ROUNDING = 1e-4
PositionLists = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Receivers:
    heads: Sequence[Head]
    site: Literal["q", "k", "v"]


def patch_paths(
    subject: Subject,
    examples: Sequence[Example],
    counterfactuals: Sequence[Example],
    where: PositionLists,
    receivers: Receivers | None,
    targets: Int[Tensor, "example target"],
) -> Float[Tensor, "head example target"]:
    """The change in each target's log-probability after the last token, with each head as the sender.

    Senders and receivers are at the same positions, equally many in each example. With no receivers, the paths go
    straight to the logits. A head with no receiver in a later layer has no path, and changes nothing.
    """
    if subject.backend.mixing != "attention":
        raise Unreachable("Path patching freezes all routes between tokens, and this model has some outside attention.")
    changes = torch.zeros(len(subject.heads), *targets.shape)
    receiving = by_layer(receivers.heads) if receivers else {}
    senders = [head for head in subject.heads if not receivers or head.layer < max(receiving, default=0)]
    if not senders:
        return changes
    frozen_layers = range(1, senders[-1].layer + 1)
    # With the heads frozen, nothing passes between tokens, so the first pass runs one token at a time.
    slots = [[[row[slot]] for row in where] for slot in range(len(where[0]))]
    clean, corrupt = (_outputs(subject, each, where, frozen_layers) for each in (examples, counterfactuals))
    options = [[[token] for token in row] for row in targets.tolist()]

    def first_pass(sender: Head, slot: int) -> list[Edit]:
        later = [Replace("z", slots[slot], layer, clean[layer][slot]) for layer in frozen_layers[sender.layer :]]
        return [Replace("z", slots[slot], sender.layer, corrupt[sender.layer][slot], heads=[sender.head]), *later]

    def second_passes(some: Sequence[Head]) -> list[list[Edit]]:
        if receivers is None:
            return [first_pass(sender, 0) for sender in some]
        recorded = [
            subject.run_each(
                [example.through(position) for example, (position,) in zip(examples, at, strict=True)],
                {str(layer): Read(receivers.site, at, layer) for layer in receiving},
                [first_pass(sender, slot) for sender in some],
            )
            for slot, at in enumerate(slots)
        ]
        inputs = {layer: torch.cat([each[str(layer)] for each in recorded], dim=2) for layer in receiving}
        return [
            [Replace(receivers.site, where, layer, inputs[layer][i], heads=heads) for layer, heads in receiving.items()]
            for i in range(len(some))
        ]

    for rows in subject.chunks(len(senders), len(examples) * len(slots) * max(1, len(receiving)) * subject.width):
        scores = subject.score_each(examples, options, [[], *second_passes(senders[rows])])
        changes[rows] = scores[1:] - scores[0]
    return changes


def _outputs(
    subject: Subject, examples: Sequence[Example], where: PositionLists, layers: Sequence[int]
) -> dict[int, Sequence[Float[Tensor, "example 1 head dim"]]]:
    cut = [example.through(max(row)) for example, row in zip(examples, where, strict=True)]
    return {layer: z.split(1, dim=1) for layer, z in read_layers(subject, cut, "z", where, layers).items()}


def up_to_the_knee(scores: Mapping[Head, float]) -> list[Head]:
    """The heads whose scores are negative, most harmful first, up to where their curve is farthest below its chord.

    That is Kneedle's largest knee. kneed gives the first, which cuts a group of equally harmful heads in two.
    """
    harmful = sorted((head for head, score in scores.items() if score < -ROUNDING), key=scores.__getitem__)
    curve = np.array([*(-scores[head] for head in harmful), 0])
    return harmful[: (np.linspace(curve[0], 0, len(curve)) - curve).argmax() or None]


@dataclass(frozen=True, eq=False)
class _HoldOthers(Replace):
    kept: Bool[Tensor, "example position head"]

    def apply(self, old: Tensor, example: Tensor, slot: Tensor) -> Tensor:
        means = torch.as_tensor(self.value)[slot].to(old)
        return old.where(self.kept[example, slot, :, None].to(old.device), means)


class Isolation:
    """Holds every head at its mean for each position, outside a circuit. All examples must be equally long."""

    def __init__(self, subject: Subject, reference: Sequence[Example], examples: Sequence[Example]) -> None:
        everywhere = list(range(len(examples[0].tokens)))
        self._where, self._shape = [everywhere] * len(examples), (len(examples), len(everywhere), subject.backend.heads)
        self._means: dict[int, Tensor] = {}
        for rows in subject.chunks(len(reference), len(everywhere) * len(subject.layers) * subject.width):
            some = reference[rows]
            for layer, z in read_layers(subject, some, "z", [everywhere] * len(some)).items():
                self._means[layer] = z.sum(dim=0) / len(reference) + self._means.get(layer, 0)

    def of(self, circuit: Sequence[tuple[Sequence[Head], PositionLists]]) -> list[Edit]:
        """A circuit is groups of heads, each with the positions at which it acts."""
        kept = {layer: torch.zeros(self._shape, dtype=torch.bool) for layer in self._means}
        for heads, where in circuit:
            positions = torch.tensor(where)
            for layer, head in heads:
                kept[layer][torch.arange(len(where))[:, None], positions, head - 1] = True
        return [_HoldOthers("z", self._where, layer, mean, kept[layer]) for layer, mean in self._means.items()]


def overlap(first: set, second: set) -> float:
    """The overlap coefficient; NaN if either set is empty."""
    return len(first & second) / min(len(first), len(second)) if first and second else float("nan")
