"""Draws (target set, count, window) so that neither the set nor the count is more likely than another."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.errors import UserError
from toylab.tasks.counting.settings import CountingSettings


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

    Neighbouring windows mostly share their count, so the index holds runs of window starts, laid end to
    end cell by cell. A uniform offset into a cell's stretch is then a uniform window of that cell.
    """

    def __init__(
        self,
        name: str,
        text: Int[np.ndarray, " character"],
        pool: Int[np.ndarray, "set member"],
        task: CountingSettings,
        device: torch.device,
    ) -> None:
        starts, lengths, sizes = zip(*(_runs(text, members, task) for members in pool), strict=True)
        windows = np.stack(sizes)
        for count, available in zip(task.counts, windows.sum(axis=0), strict=True):
            if not available:
                raise UserError(
                    f"A count of {count} cannot be reached: no window of {task.window} characters in the "
                    f"corpus's {name} region has it. Narrow the range of counts or use a longer corpus."
                )
        self.joint = maximum_entropy(windows > 0)
        self.text = torch.from_numpy(text).to(device)
        self.pool = torch.from_numpy(pool).to(device)
        self._set_cdf = torch.from_numpy((self.joint / self.joint.sum(axis=0)).cumsum(axis=0).T.copy()).to(device)
        self._cell_size = torch.from_numpy(windows).to(device)
        self._cell_offset = self._cell_size.flatten().cumsum(0).view_as(self._cell_size) - self._cell_size
        run_length = torch.from_numpy(np.concatenate(lengths)).to(device)
        self._run_offset = run_length.cumsum(0) - run_length
        self._run_start = torch.from_numpy(np.concatenate(starts)).to(device)

    def draw(self, count_index: Int[Tensor, " batch"], generator: torch.Generator) -> Draw:
        """A set and a window for each count, given by its index among the task's counts."""
        u, v = torch.rand(2, len(count_index), generator=generator, device=generator.device, dtype=torch.float64)
        cdf = self._set_cdf[count_index]
        target_set = (cdf <= u[:, None] * cdf[:, -1:]).sum(dim=1)
        cell = (target_set, count_index)
        offset = self._cell_offset[cell] + (v * self._cell_size[cell]).long()
        run = torch.searchsorted(self._run_offset, offset, right=True) - 1
        return Draw(target_set, self._run_start[run] + offset - self._run_offset[run])


def _runs(text: np.ndarray, members: np.ndarray, task: CountingSettings) -> tuple[np.ndarray, ...]:
    """The starts and lengths of the runs of windows with one count, by count, and the windows for each count."""
    hit = np.logical_or.reduce([text == member for member in members]).view(np.int8)
    change = hit[task.window :] - hit[: -task.window]
    edges = np.flatnonzero(change != 0)
    counts = hit[: task.window].sum() + np.concatenate([[0], change[edges].cumsum()])
    starts = np.concatenate([[0], edges + 1])
    lengths = np.diff(starts, append=len(change) + 1)
    wanted = np.flatnonzero((counts >= task.min_count) & (counts <= task.max_count))
    index = (counts[wanted] - task.min_count).astype(np.uint16)  # Small integers sort in linear time.
    order = wanted[np.argsort(index, kind="stable")]
    sizes = np.bincount(index, lengths[wanted], len(task.counts)).astype(int)
    return starts[order].astype(np.int32), lengths[order].astype(np.int32), sizes
