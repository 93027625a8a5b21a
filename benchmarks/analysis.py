"""The time of all studies on one run, and the memory of `dynamics` against the number of checkpoints.

python -m benchmarks.analysis RUN
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from toylab.runs import RunFolder


def analyze(*arguments: str) -> str:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "analyze.py", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{time.perf_counter() - began:.1f} s, at most {megabytes:.0f} MB"


def with_checkpoints(run: RunFolder, count: int, path: Path) -> None:
    """A copy of the run whose checkpoints are so many copies of its last."""
    copy = RunFolder(shutil.copytree(run.path, path, ignore=shutil.ignore_patterns("*.safetensors", "wandb")))
    for step in range(count):
        shutil.copy(run.checkpoint(run.steps()[-1]), copy.checkpoint(step))


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    summary = run.summary()
    print(f"Outside optimizer steps: {1 - summary['step_seconds'] / summary['train_seconds']:.1%} of training")
    with tempfile.TemporaryDirectory() as scratch:
        print("All studies, start-up and report included:", analyze(f"run={run.path}", f"out={scratch}/all"))
        for count in (5, 50):
            with_checkpoints(run, count, Path(scratch) / str(count))
            print(f"Dynamics over {count} checkpoints:", analyze(f"run={scratch}/{count}", "study=dynamics"))
