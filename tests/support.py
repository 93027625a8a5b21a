"""Small models, data and commands that many tests need."""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from toylab.cli import analyze as analyze_command
from toylab.cli import train as train_command
from toylab.model.decoder import Decoder, ModelSettings
from toylab.papers.counting.task.data import CountingData
from toylab.papers.counting.task.settings import CountingSettings
from toylab.papers.counting.task.task import CountingTask
from toylab.suite import suite_of
from toylab.tasks.corpus import CorpusSettings, load_corpus

STUDIES = suite_of("needles").studies | suite_of("counting").studies
TRACKING = suite_of("boxes").studies
ROOT = Path(__file__).parents[1]
SMALL = {"window": 24, "max_count": 5, "pool_size": 20, "selection_blocks": 4, "evaluation_blocks": 4}
BRIEF = ["experiment=smoke", "wandb.mode=disabled", "train.track=[]", "train.evaluations=1", "task.pool_size=5"]


@functools.cache
def letters(length=60_000):
    return load_corpus(CorpusSettings("letters"))[:length]


@functools.cache
def small_data(mode="thinking", **changes):
    return CountingData(letters(), CountingSettings(**SMALL | changes), mode)


def task_of(data):
    return CountingTask(data.record(), data.task, data.layout.mode)


def random_model(vocabulary, seed=0, **shape):
    """Every parameter is random, so that a forgotten bias or gain shows."""
    settings = ModelSettings(**{"layers": 3, "heads": 4, "width": 32, "mlp_ratio": 2, "init_std": 0.2} | shape)
    model = Decoder(settings, len(vocabulary), vocabulary.untied, seed)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def _call(command, arguments):
    with mock.patch.object(sys, "argv", ["toylab", *map(str, arguments)]):
        command.main()


def train(*arguments):
    """The train command, in this process."""
    _call(train_command, arguments)


def analyze(*arguments):
    _call(analyze_command, arguments)


def refusal_of(command, *arguments):
    """The one line with which a command fails."""
    with pytest.raises(SystemExit) as exit, contextlib.redirect_stderr(io.StringIO()) as printed:
        command(*arguments)
    assert isinstance(exit.value.code, str) and "\n" not in exit.value.code
    assert "-m" in arguments or "Error executing" not in printed.getvalue()
    return exit.value.code


def start(*arguments, program=("train.py",), **options):
    """A command as a process of its own."""
    command = [sys.executable, *program, *map(str, arguments)]
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}} | options
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors


def lost_since_release(released, tables, estimates):
    """The columns and measures that a study had, and has no more."""
    lost = [
        (file, each)
        for file, columns in released["tables"].items()
        for each in columns
        if each not in tables.get(file, ())
    ]
    lost += [("estimates", column) for column in released["estimates"] if column not in estimates]
    return lost + [("measure", name) for name in set(released["measures"]) - set(estimates.get("measure", ()))]


def read_json(path):
    return json.loads(path.read_text())


def metric_rows(run):
    """Without the timings, which no two runs share."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


def last_checkpoint(run):
    return max((run / "checkpoints").glob("step_*")).read_bytes()
