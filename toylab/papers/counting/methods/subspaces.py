"""Directions that carry a label, and matched directions that do not."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from toylab.methods import class_mean_directions
from toylab.subject import Positions, Remove


@dataclass(frozen=True)
class LabelSubspace:
    """The three leading directions of the class means; and, orthogonal to them, those of the rest within classes."""

    mean: Float[Tensor, " *activation"]
    aligned: Float[Tensor, "direction feature"]
    orthogonal: Float[Tensor, "direction feature"]

    @classmethod
    def fit(cls, activations: Float[Tensor, "state *activation"], labels: Tensor) -> "LabelSubspace":
        states = activations.flatten(1)
        aligned = class_mean_directions(states, labels)
        residuals = states.clone()
        for label in labels.unique():
            residuals[labels == label] -= states[labels == label].mean(dim=0)
        residuals -= residuals @ aligned.T @ aligned
        leading = torch.linalg.svd(residuals, full_matrices=False).Vh[: len(aligned)]
        # With too little variation within classes, the leading directions are arbitrary and may not be orthogonal.
        orthogonal = torch.linalg.qr(torch.cat([aligned, leading]).T).Q.T[len(aligned) :]
        return cls(activations.mean(dim=0), aligned, orthogonal)

    def removal(
        self, site: str, where: Positions, layer: int, aligned: bool, heads: Sequence[int] | None = None
    ) -> Remove:
        """Remove the label's subspace, or else as much from the orthogonal one."""
        return Remove(site, where, layer, self.mean, self.aligned, None if aligned else self.orthogonal, heads=heads)
