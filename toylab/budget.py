"""The limits on working memory. Every loop over batches asks here how much to take at a time."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

SMALL_PASS_MB = 256
LARGE_PASS_MB = 4096
"""A larger pass is no faster. The default does not follow the free memory, so that results repeat to the last bit."""
SHARE_OF_FREE = {"cpu": 0.5, "cuda": 0.85}
"""What generation takes of the memory that is free, by default. A CPU's is shared with other programs."""
OWN_GROUPS, ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_AND_USE = {"memory": ("memory.limit_in_bytes", "total_rss"), "": ("memory.max", "anon")}
"""By controller, which the second version of control groups leaves unnamed."""


@dataclass(frozen=True)
class Budget:
    """How many float32 `numbers` a piece of work may hold at once. It is `chosen` if a user set it.

    >>> Budget(10).chunks(5, numbers=4)
    [slice(0, 2, None), slice(2, 4, None), slice(4, 5, None)]
    """

    numbers: int
    chosen: bool = True

    @classmethod
    def on(cls, device: torch.device, memory_mb: float | None = None, large_model: bool = False) -> "Budget":
        usual = LARGE_PASS_MB if large_model or device.type != "cpu" else SMALL_PASS_MB
        return cls(int((memory_mb or usual) * 2**20) // 4, chosen=bool(memory_mb))

    def for_caches(self, device: torch.device) -> "Budget":
        """What the keys and values of all the outputs being written may take together."""
        if self.chosen:
            return self
        share = int(SHARE_OF_FREE[device.type] * free_bytes(device)) // 4
        return Budget(max(share - self.numbers, share // 2))

    def chunks(self, count: int, numbers: int) -> list[slice]:
        """Slices over `count` things that need so many `numbers` each. A slice has at least one thing."""
        size = self.holds(numbers)
        return [slice(first, min(first + size, count)) for first in range(0, count, size)]

    def holds(self, numbers: int) -> int:
        """How many things of this size fit, and at least one."""
        return max(1, self.numbers // max(1, numbers))


def free_bytes(device: torch.device) -> int:
    """What torch holds on a GPU and does not use is free too. Asking a GPU opens a context on it."""
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *_free_under_limits()])
    held_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_unused


def _free_under_limits() -> Iterator[int]:
    """Slurm and containers limit memory by Linux's control groups. Cached files make way, so they do not count."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in LIMIT_AND_USE:
            continue
        limit_file, use = LIMIT_AND_USE[controller]
        own = Path(group.lstrip("/"))
        for folder in (ALL_GROUPS / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # It has no limit, or is out of our sight.
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, int((folder / limit_file).read_text()) - int(statistics[use]))


def free_disk_bytes(folder: Path) -> int:
    """On the disk that holds a folder, or would if it were made."""
    return shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists())).free
