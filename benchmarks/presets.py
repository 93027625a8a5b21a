"""The CPU time of whole `standard` runs beside `quick` runs, in both modes. It needs two idle cores.

python -m benchmarks.presets [SETTING ...]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import usage_of
from toylab.runs import RunFolder

# The seed decides how long a gated run is, and not how long `quick` is. Two also keep both cores busy to the end.
SEEDS = {"quick": (101,), "standard": (101, 102)}
ALONE = ["train.device=cpu", "train.threads=1", "wandb.mode=disabled"]


def cpu_seconds(scratch: Path, preset: str, mode: str, seed: int) -> float:
    """Of a whole command, start-up included."""
    run = RunFolder(scratch / f"{preset}-{mode}-{seed}")
    chosen = [f"experiment={preset}", f"mode={mode}", f"seed={seed}", f"out={run.path}"]
    usage = usage_of("train.py", *chosen, *ALONE, *sys.argv[1:])
    seconds, summary = usage.ru_utime + usage.ru_stime, run.summary()
    print(
        f"{preset}, {mode}, seed {seed}: {seconds:.0f} CPU seconds for {summary['steps']} steps; evaluation and live "
        f"studies are {summary['evaluation_seconds'] / summary['train_seconds']:.1%} of training",
        flush=True,
    )
    return seconds


def both_modes(scratch: Path, preset: str) -> float:
    """CPU seconds, as the mean over the preset's seeds."""
    seeds = SEEDS[preset]
    total = sum(cpu_seconds(scratch, preset, mode, seed) for seed in seeds for mode in ("thinking", "nonthinking"))
    return total / len(seeds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as cores:
        quick, standard = cores.map(partial(both_modes, Path(folder)), SEEDS)
    print(f"Both modes of standard take {standard / quick:.2f} of the CPU time of quick")
