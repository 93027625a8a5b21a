"""The time of all studies on one run, and the share of its training that was not optimizer steps.

python -m benchmarks.analysis RUN
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import command
from toylab.runs import RunFolder

if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    summary = run.summary()
    print(f"Outside optimizer steps: {1 - summary['step_seconds'] / summary['train_seconds']:.1%} of training")
    with tempfile.TemporaryDirectory() as scratch:
        print("All studies, start-up and report included:", command("analyze.py", f"run={run.path}", f"out={scratch}"))
