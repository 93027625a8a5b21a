"""Time and memory at the usual size of a job and at ten times that, for each thing that users make larger."""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import command, machine
from toylab.runs import RunFolder
from toylab.tasks.corpus import CorpusSettings, load_corpus

SMOKE = [
    "train.py",
    "experiment=smoke",
    "wandb.mode=disabled",
    "train.track=[]",
    "train.steps=2",
    "train.evaluations=1",
]


def with_checkpoints(run: RunFolder, count: int, path: Path) -> None:
    """A copy of the run whose checkpoints are so many copies of its last."""
    copy = RunFolder(shutil.copytree(run.path, path, ignore=shutil.ignore_patterns("*.safetensors", "analysis")))
    for step in range(count):
        shutil.copy(run.checkpoint(run.steps()[-1]), copy.checkpoint(step))


def measure(scratch: Path, times: int) -> None:
    run, corpus = RunFolder(scratch / "run"), scratch / "corpus.txt"
    scratch.mkdir()
    corpus.write_text(load_corpus(CorpusSettings("letters")) * times)
    text = ["corpus=shakespeare", f"corpus.path={corpus}", "task.pool_size=100"]
    print(f"Training's set-up on {1.1 * times:g} MB:", command(*SMOKE, *text, f"out={run.path}"))
    examples = [f"task.evaluation_blocks={200 * times}", f"out={scratch}/examples"]
    print(f"Set-up and evaluation of {1000 * times} inputs:", command(*SMOKE, *examples))
    with_checkpoints(run, 5 * times, scratch / "checkpoints")
    print(
        f"dynamics on {5 * times} checkpoints:", command("analyze.py", f"run={scratch}/checkpoints", "study=dynamics")
    )
    command(*SMOKE, "-m", f"seed=range({3 * times})", f"out={scratch}/runs")
    print(f"heads on {3 * times} runs:", command("analyze.py", f"run={scratch}/runs", "study=heads"))
    sys.stdout.flush()


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for factor in (1, 10):
            measure(Path(folder) / str(factor), factor)
