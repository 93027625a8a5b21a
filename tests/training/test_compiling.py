import pickle
from functools import partial

import cloudpickle
import pytest
import torch

from benchmarks.harness import preset
from toylab.jobs import compiling
from toylab.tasks.corpus import load_corpus
from toylab.training.hardware import Hardware
from toylab.training.modes import in_modes
from toylab.training.step import Stepper

SMALL = ["experiment=paper", "corpus=letters", "task.window=30", "task.max_count=3", "task.pool_size=5"]


@pytest.mark.parametrize(
    ("setting", "step", "is_ahead"),
    [("seed=1", 0, True), ("seed=1", 1500, False), ("train.compile=true", 0, False), ("train.lm_steps=0", 0, False)],
)
def test_a_worker_compiles_the_call_that_the_task_phase_will_make(setting, step, is_ahead, monkeypatch):
    config = preset(*SMALL, "model.width=16", "train.batch_size=4", setting)
    data = in_modes(config.modes, partial(config.kind.training_data, config.task, corpus=load_corpus(config.corpus)))
    calls = []

    def noted(function, model, tokens, weights, first_target):
        calls.append((model.training, tokens.shape, tokens.stride(), weights.shape, first_target))
        return function(model, tokens, weights, first_target)

    monkeypatch.setattr(torch, "compile", lambda function, **_: partial(noted, function))
    monkeypatch.setattr(compiling, "on_the_side", lambda job: pickle.loads(cloudpickle.dumps(job))())
    hardware = Hardware(torch.device("cpu"), compile=True)
    stepper = Stepper(config.untrained(data.vocabulary), data.components, config.train, config.optim, hardware)
    compiling.compiling_ahead(stepper, config, data, step)
    stepper(2000, data.batch(config.seed, 2000, 4))
    assert calls == calls[-1:] * (2 if is_ahead else 1)
