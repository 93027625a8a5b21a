"""The two commands, each in a new interpreter, from its start to its end."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import toylab
from benchmarks.features.inputs import ROOT
from benchmarks.features.meter import Row, floors, megabytes
from toylab.workers import ONE_THREAD

TRAIN = "train.py mode=thinking corpus=letters train.evaluations=2"
HEADS = "analyze.py run=reference/counting/thinking study=heads"
COMMANDS: dict[str, list[tuple[str, int, str]]] = {
    "help": [("train", 1, "train.py --help"), ("analyze", 1, "analyze.py --help")],
    "train": [("", 1, f"{TRAIN} train.steps=20 out=run-1"), ("", 10, f"{TRAIN} train.steps=200 out=run-10")],
    "analyze": [("", 1, f"{HEADS} study.blocks=10 out=heads-1"), ("", 10, f"{HEADS} study.blocks=100 out=heads-10")],
    "usual_analysis": [
        ("", 1, "analyze.py run=reference/counting out=usual"),
        ("drawn anew", 1, "analyze.py run=usual out=copy"),
        ("figures kept", 1, "analyze.py run=usual"),
    ],
}
"""Each line has a remark and a size."""
LAUNCHER = """
import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(json.dumps(list(resource.getrusage(resource.RUSAGE_CHILDREN))))
"""
"""A small process in between, as a child's peak memory is never below that of its parent."""


def prepare(name: str) -> Callable[[], Iterator[Row]]:
    subject = toylab.load_run("reference/counting/thinking", device="cpu").subject

    def rows() -> Iterator[Row]:
        for remark, size, line in COMMANDS[name]:
            script, *arguments = line.split()
            result = Path("meter.json")
            result.write_text("[0, 0]")
            meter = [] if name == "help" else ["-m", "benchmarks.features.meter", result.name]  # It would import torch.
            settings = [] if name == "help" else ["train.device=cpu" if script == "train.py" else "device=cpu"]
            command = [
                sys.executable,
                "-c",
                LAUNCHER,
                sys.executable,
                *meter,
                str(ROOT / script),
                *arguments,
                *settings,
            ]
            environment = os.environ | ONE_THREAD | {"PYTHONPATH": str(ROOT)}
            usage = resource.struct_rusage(json.loads(subprocess.check_output(command, env=environment)))
            used = {"seconds": usage.ru_utime + usage.ru_stime, "peak_mb": megabytes(usage)}
            passes, products = json.loads(result.read_text())
            yield {"remark": remark, "size": size, "call": "first"} | used | floors(passes, products, subject)

    return rows
