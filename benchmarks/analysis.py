"""The time of all studies on one run, and the share of its training that was evaluation.

python -m benchmarks.analysis RUN
"""

import os
import sys
import tempfile

from benchmarks.harness import command, machine
from toylab.runs import RunFolder, locate

if __name__ == "__main__":
    run = RunFolder(locate(sys.argv[1]))
    summary = run.summary()
    print(f"{machine()}; {len(run.steps())} checkpoints")
    if "evaluation_seconds" in summary:
        print(
            f"Evaluation and live studies: {summary['evaluation_seconds'] / summary['train_seconds']:.1%} of training"
        )
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ["analyze.py", f"run={run.path}"]
        print("All studies, start-up and report included:", command(*arguments, f"out={scratch}/shared"))
        print("The report alone, from the stored tables:", command("analyze.py", f"run={scratch}/shared"))
        os.environ["OMP_NUM_THREADS"] = "1"
        print("All studies on one core:", command(*arguments, f"out={scratch}/alone"))
