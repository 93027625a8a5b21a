"""Laws of accuracy over count and length: Eq. 2 to 4 of "Targeted Retrieval, Compact Representations"."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import least_squares
from scipy.special import erf

Cells = Float[np.ndarray, " cell"]
RATE_STARTS = (0.003, 0.1, 0.6)
"""Accuracy saturates, so a fit from one start can stall on a plateau."""


@dataclass(frozen=True)
class Law:
    """`accuracy` maps parameters, each from 0 to its ceiling, to a prediction for every cell of one grid."""

    parameters: Sequence[str]
    ceilings: Sequence[float]
    accuracy: Callable[[np.ndarray], Cells]

    def fit(self, observed: Cells, used: Bool[np.ndarray, " cell"]) -> np.ndarray:
        """Least squares on the cells that are used."""
        fits = [
            least_squares(
                lambda values: (self.accuracy(values) - observed)[used],
                np.full(len(self.parameters), start),
                bounds=(1e-9, self.ceilings),
            )
            for start in RATE_STARTS
        ]
        return min(fits, key=lambda fit: fit.cost).x

    def left_out(self, observed: Cells, folds: Cells) -> Cells:
        """Each cell as predicted by a fit without its fold."""
        predicted = np.empty(len(observed))
        for fold in np.unique(folds):
            predicted[folds == fold] = self.accuracy(self.fit(observed, folds != fold))[folds == fold]
        return predicted


def count_laws(counts: Cells, lengths: Cells) -> dict[str, Law]:
    """Eq. 2 and 3, with a free parameter for each length."""
    known, index = np.unique(lengths, return_inverse=True)
    return {
        "scalar noise": Law(
            [f"sigma at {length:g}" for length in known],
            [np.inf] * len(known),
            lambda sigma: erf(1 / (2 * np.sqrt(2) * counts * sigma[index])),
        ),
        "step success": Law(
            ["alpha", *(f"gamma at {length:g}" for length in known)],
            [1] * (1 + len(known)),
            lambda values: (1 - values[0]) * (1 - values[1:][index]) ** counts,
        ),
    }


def length_laws(counts: Cells, lengths: Cells) -> dict[str, Law]:
    """Eq. 4. Lengths are rescaled from the shortest to a hundred times that, as the paper's are from 1k to 100k."""
    relative = lengths / lengths.min()
    top = max(100, relative.max())
    x, z = (relative - 1) / (top - 1), np.log(relative) / np.log(top)

    def law(slope: str, decay: Callable[[float], Cells]) -> Law:
        ceilings = [1, 1, 1 if slope == "r" else np.inf]
        return Law(["alpha", "1 - q0", slope], ceilings, lambda v: (1 - v[0]) * ((1 - v[1]) * decay(v[2])) ** counts)

    return {
        "linear gamma": law("r", lambda r: 1 - r * x),
        "log gamma": law("r", lambda r: 1 - r * z),
        "linear lambda": law("b", lambda b: np.exp(-b * x)),
        "log lambda": law("b", lambda b: np.exp(-b * z)),
        "reciprocal": law("b", lambda b: 1 / (1 + b * x)),
    }
