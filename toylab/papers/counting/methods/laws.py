"""Laws of accuracy over count and length: Eq. 2 to 4 of "Targeted Retrieval, Compact Representations"."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import least_squares
from scipy.special import erf

Cells = Float[np.ndarray, " cell"]
COUNT_LAWS = ("scalar noise", "step success")
FEWEST_VALUES = 3
"""With fewer counts, or fewer lengths, a law over them fits anything."""
RATE_STARTS = (0.003, 0.1, 0.6)
"""Accuracy saturates, so a fit from one start can stall on a plateau."""


@dataclass(frozen=True)
class Law:
    """`accuracy` maps parameters, each from 0 to its ceiling, to a prediction for every cell of one grid."""

    parameters: Sequence[str]
    ceilings: Sequence[float]
    accuracy: Callable[[np.ndarray], Cells]

    def fit(self, observed: Cells, used: Bool[np.ndarray, " cell"] | slice = slice(None)) -> np.ndarray:
        """The parameters with the least squared error on the cells that are used: by default, all."""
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
            held_out = folds == fold
            predicted[held_out] = self.accuracy(self.fit(observed, used=~held_out))[held_out]
        return predicted


def count_laws(counts: Cells, lengths: Cells) -> dict[str, Law]:
    """Eq. 2 and 3, with a free parameter for each length."""
    distinct, length_of_cell = np.unique(lengths, return_inverse=True)
    sigmas = [f"sigma at {length:g}" for length in distinct]
    gammas = [f"gamma at {length:g}" for length in distinct]

    def scalar_noise(sigma: np.ndarray) -> Cells:
        """The count is read with Gaussian noise that grows in proportion to it, and rounded."""
        return erf(1 / (2 * np.sqrt(2) * counts * sigma[length_of_cell]))

    def step_success(parameters: np.ndarray) -> Cells:
        """Each needle's step fails at the rate gamma, and the whole at a further rate alpha."""
        alpha, gamma = parameters[0], parameters[1:]
        return (1 - alpha) * (1 - gamma[length_of_cell]) ** counts

    return {
        "scalar noise": Law(sigmas, [np.inf] * len(sigmas), scalar_noise),
        "step success": Law(["alpha", *gammas], [1] * (1 + len(gammas)), step_success),
    }


def length_laws(counts: Cells, lengths: Cells) -> dict[str, Law]:
    """Eq. 4: a step succeeds at the rate q0 in the shortest passage, and at a rate that decays with the length.

    Lengths are rescaled to 0 at the shortest and 1 at a hundred times that, as the paper's are at 1k and 100k.
    """
    relative = lengths / lengths.min()
    longest = max(100, relative.max())
    linear = (relative - 1) / (longest - 1)
    logarithmic = np.log(relative) / np.log(longest)

    def law(slope_name: str, ceiling: float, decay: Callable[[float], Cells]) -> Law:
        def accuracy(parameters: np.ndarray) -> Cells:
            alpha, first_failure, slope = parameters
            return (1 - alpha) * ((1 - first_failure) * decay(slope)) ** counts

        return Law(["alpha", "1 - q0", slope_name], [1, 1, ceiling], accuracy)

    return {
        "linear gamma": law("r", 1, lambda r: 1 - r * linear),
        "log gamma": law("r", 1, lambda r: 1 - r * logarithmic),
        "linear lambda": law("b", np.inf, lambda b: np.exp(-b * linear)),
        "log lambda": law("b", np.inf, lambda b: np.exp(-b * logarithmic)),
        "reciprocal": law("b", np.inf, lambda b: 1 / (1 + b * linear)),
    }
