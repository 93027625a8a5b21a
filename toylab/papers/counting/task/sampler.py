"""Draws (target set, count, window) so that neither the set nor the count is more likely than another."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks import UserError, reported

STRETCH = 1024
TALLIED_AT_ONCE = 128 * STRETCH
"""So many windows stay in the processor's cache."""


def maximum_entropy(feasible: Bool[np.ndarray, "set count"]) -> Float[np.ndarray, "set count"]:
    """The flattest distribution on the feasible cells with uniform marginals, by proportional fitting.

    Counts are fitted last, so they are uniform even where the sets cannot be.
    """
    joint = feasible.astype(float)
    usable = feasible.any(axis=1)
    for _ in range(2_000):
        joint[usable] /= joint[usable].sum(axis=1, keepdims=True)
        joint /= joint.sum(axis=0) * joint.shape[1]
        if np.ptp(joint[usable].sum(axis=1)) < 1e-12:
            break
    return joint


@dataclass(frozen=True)
class Draw:
    target_set: Int[Tensor, " batch"]
    start: Int[Tensor, " batch"]


class WindowSampler:
    """An index of one region's windows by (set, count).

    A list of each cell's windows would take hundreds of bytes for each character. The index only says how many of
    them start in each stretch of the text, and a draw counts through one stretch to find its window.
    """

    def __init__(
        self,
        name: str,
        text: Int[np.ndarray, " character"],
        pool: Int[np.ndarray, "set member"],
        task: CountingSettings,
    ) -> None:
        sets = reported(pool, f"Indexing the corpus's {name} region")
        tally = np.stack([_tally(text, members, task) for members in sets])
        windows = tally.sum(axis=2)
        for count, available in zip(task.drawn_counts, windows.sum(axis=0), strict=True):
            if not available:
                raise UserError(
                    f"A count of {count} cannot be reached: no window of {task.window} characters in the "
                    f"corpus's {name} region has it. Narrow the range of counts or use a longer corpus; for one "
                    "of few characters, such as DNA, lower task.set_size, task.pool_size and task.window."
                )
        self.task, self.joint = task, maximum_entropy(windows > 0)
        self.text = torch.from_numpy(text)
        self.pool = torch.from_numpy(pool)
        self._set_cdf = torch.from_numpy((self.joint / self.joint.sum(axis=0)).cumsum(axis=0).T.copy())
        self._drawn_counts = torch.tensor(task.drawn_counts)
        self._cell_size = torch.from_numpy(windows)
        self._windows_before = torch.from_numpy(tally.cumsum().reshape(tally.shape) - tally)

    def draw(self, count_index: Int[Tensor, " batch"], generator: torch.Generator) -> Draw:
        """A set and a window for each count, given by its index among the task's drawn counts."""
        for_set, for_window = torch.rand(2, len(count_index), generator=generator, dtype=torch.float64)
        cdf = self._set_cdf[count_index]
        target_set = (cdf <= for_set[:, None] * cdf[:, -1:]).sum(dim=1)
        cell = (target_set, count_index)
        # All windows are numbered by cell and then by place. Draw a number in the cell, and find its stretch.
        before = self._windows_before.flatten()
        rank = self._windows_before[..., 0][cell] + (for_window * self._cell_size[cell]).long()
        entry = torch.searchsorted(before, rank, right=True) - 1
        first = entry % self._windows_before.shape[2] * STRETCH
        # Count through the stretch to the window with that number.
        in_cell = self._counts(first, target_set) == self._drawn_counts[count_index, None]
        return Draw(target_set, first + (in_cell.cumsum(dim=1) <= (rank - before[entry])[:, None]).sum(dim=1))

    def _counts(self, first: Int[Tensor, " batch"], target_set: Int[Tensor, " batch"]) -> Int[Tensor, "batch window"]:
        """The count of each window of a stretch. Those past the text's end are wrong, but no rank reaches them."""
        window = self.task.window
        positions = first[:, None] + torch.arange(-1, STRETCH + window - 1)
        characters = self.text[positions.clamp(0, len(self.text) - 1)]
        seen = (characters[:, None] == self.pool[target_set, :, None]).any(dim=1).cumsum(dim=1)
        return seen[:, window:] - seen[:, :-window]


def _tally(text: np.ndarray, members: np.ndarray, task: CountingSettings) -> Int[np.ndarray, "count stretch"]:
    """How many of each stretch's windows have each count."""
    starts = range(0, len(text) - task.window + 1, TALLIED_AT_ONCE)
    parts = (text[start : start + TALLIED_AT_ONCE + task.window - 1] for start in starts)
    return np.concatenate([_tally_part(part, members.tolist(), task) for part in parts], axis=1)


def _tally_part(text: np.ndarray, members: list[int], task: CountingSettings) -> Int[np.ndarray, "count stretch"]:
    hit = np.logical_or.reduce([text == member for member in members]).view(np.int8)
    # Each stretch has a bin for every count, and one for all that are too large.
    bins = task.max_count + 2
    changes = np.concatenate([[hit[: task.window].sum()], hit[task.window :] - hit[: -task.window]])
    cells = np.minimum(changes.cumsum(), bins - 1)
    stretch = np.arange(len(cells), dtype=np.int32) // STRETCH
    cells += stretch * bins
    return np.bincount(cells, minlength=(stretch[-1] + 1) * bins).reshape(-1, bins).T[task.drawn_counts]
