"""The device, threads and allocator of a process, for training and analysis alike."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from toylab.errors import UserError


def choose_device(name: str, turn: int = 0) -> torch.device:
    """Unless a GPU is named, jobs that run side by side take the GPUs by their `turn`, and `torchrun`'s by rank."""
    if name == "cpu":  # Even counting the GPUs would wake their driver.
        return torch.device(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', turn % max(1, torch.cuda.device_count()))}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise UserError(f"There is no device {name} here. Choose from: auto, {', '.join(available)}.")
    return torch.device(name)


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Give torch this many threads, and numpy one: its matrices here are small, and idle threads spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits({"libscipy_openblas": 1}):
            yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the system, only to fault it in again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


@contextmanager
def waiting_forbidden() -> Iterator[None]:
    """Have torch raise where the host would wait for the GPU, before CUDA does."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
