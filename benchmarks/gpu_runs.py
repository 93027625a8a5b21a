"""Whole training commands on one GPU, from start to end.

python -m benchmarks.gpu_runs seeds|paper [SETTING ...]

`seeds` is eight of `standard` side by side, with a goal of 180 s on an H100. `paper` is that preset, with one of 150 s
there. The compiler's caches start empty, as on a first run.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import command, machine
from toylab.runs import find_runs

COMMANDS = {
    "seeds": ["-m", "experiment=standard", "seed=range(101,109)", "corpus=shakespeare", "hydra/launcher=joblib"],
    "paper": ["experiment=paper"],
}

if __name__ == "__main__":
    name, *settings = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor", TRITON_CACHE_DIR=f"{scratch}/triton")
        out = Path(scratch, "runs")
        print(f"{name}: {command('train.py', *COMMANDS[name], *settings, f'out={out}')}, on {machine()}")
        for run in find_runs(out):
            summary = run.summary()
            print(
                f"seed {run.config()['seed']}: {summary['accuracy']:.1%} after {summary['steps']} steps, "
                f"validation loss {summary['validation/loss']:.8f}; "
                f"{summary['train_seconds']:.0f} s of training, of which {summary['step_seconds']:.0f} in steps "
                f"and {summary['evaluation_seconds']:.0f} in evaluation"
            )
