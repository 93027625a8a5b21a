"""What the benchmarks share: presets as the command line composes them, and interleaved timing."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import torch

from toylab.config import RunConfig
from toylab.devices import choose_device, keep_freed_memory
from toylab.jobs.overrides import compose
from toylab.jobs.request import run_config

DEVICE = choose_device("auto")


def preset(*overrides: str) -> RunConfig:
    return run_config(compose("train", overrides))


def median_seconds(contestants: Mapping[str, Callable[[], object]], rounds: int, warmup: int = 1) -> dict[str, float]:
    """Contestants take turns, so that a machine whose speed drifts slows them alike. All share one allocator."""
    keep_freed_memory()
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(warmup + rounds):
        for name, contestant in contestants.items():
            began = time.perf_counter()
            contestant()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times[warmup:]) for name, times in seconds.items()}


def usage_of(*arguments: str) -> resource.struct_rusage:
    """Run a Python script, and return what it used."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage


def command(*arguments: str) -> str:
    """The time and the memory that a Python script takes."""
    began = time.perf_counter()
    megabytes = usage_of(*arguments).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{time.perf_counter() - began:.1f} s, at most {megabytes:.0f} MB"


def machine() -> str:
    return torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
