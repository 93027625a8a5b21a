"""The checks of `make gpu-check`, on a simulated GPU. It must also catch faults that are planted."""

from functools import partial
from unittest import mock

import pandas as pd
import pytest
import torch
from families import saved
from simulated_gpu import DeviceFault, simulated_gpu
from support import BRIEF

import toylab
from benchmarks import gpu_check
from pretrained_bridge import load_pretrained
from pretrained_bridge.backend import TransformersBackend
from toylab.model.attention_rule import View
from toylab.training.cuda_graphs import Recording
from toylab.training.curriculum import Gate
from toylab.training.hardware import choose_hardware
from toylab.training.settings import TrainSettings

SMALL = [*BRIEF, "task.evaluation_blocks=1", "task.selection_blocks=1", "train.checkpoints=1", "train.batch_size=4"]
GATED = [*SMALL, "task.curriculum=mastery", "optim.muon_lr=0.01", "train.lm_steps=0"]
GROWING = [*SMALL, "task.curriculum=1.0", "train.precision=fp32", "train.lm_steps=3", "model.max_positions=45"]
GRAPHED = partial(gpu_check.graphed_steps, steps=4, allowed=1e-4)
CHECKS = {
    "gradients": partial(gpu_check.gradients, precision="bf16", settings=[*SMALL, "model.positions=alibi"]),
    "training": partial(gpu_check.training, settings=GATED, steps=20),
    "graphs": partial(GRAPHED, settings=GROWING, steps=10, allowed=0.02),
    "dropout": partial(GRAPHED, settings=[*SMALL, "model.block=dropping", "train.precision=fp32"]),
    "unrecordable": partial(GRAPHED, settings=[*SMALL, "model.block=peeking"], records=False),
    "resuming": partial(gpu_check.resuming, settings=[*SMALL, "train.steps=6", "mode=nonthinking"]),
    "experiments": partial(gpu_check.toy_experiments, count=2),
    "studies": partial(gpu_check.studies, run=gpu_check.REFERENCE, settings=["study=heads", "study.blocks=1"]),
    "export": partial(gpu_check.exported, dtype="bfloat16", count=2),
    "gemma": partial(gpu_check.grouped_and_windowed, width=32, length=20),
}


@pytest.fixture
def gpu():
    with simulated_gpu() as simulation:
        yield simulation


@pytest.mark.parametrize("name", CHECKS)
def test_the_cuda_path_agrees_with_the_cpus(gpu, name, tmp_path, undrawn):
    CHECKS[name](gpu_check.Check(tmp_path / "work"))
    assert gpu.operations > 100


def test_planted_faults_fail_and_the_table_says_why(gpu, tmp_path, monkeypatch):
    observe, forward, replay = Gate.observe, TransformersBackend.forward, Recording.replay
    faults = {
        "graphs": (Recording, "replay", lambda recording, _: replay(recording, recording.inputs)),
        "training": (Gate, "observe", lambda gate, *rest: gate.mastery() >= 0 and observe(gate, *rest)),
        "experiments": (View, "to", lambda view, device: view),
        "gemma": (TransformersBackend, "forward", lambda self, tokens, *rest: forward(self, tokens.cpu(), *rest)),
    }
    checks = {name: mock.patch.object(*fault)(CHECKS[name]) for name, fault in faults.items()}
    assert not gpu_check.run_checks(checks, tmp_path / "table.csv")
    stale, waits, *mixed = pd.read_csv(tmp_path / "table.csv")["result"]
    assert stale.startswith("FAILED: The results differ")
    assert waits == "FAILED: item makes the host wait for the GPU."
    assert len(mixed) == 2 and all("both the CPU and the GPU" in result for result in mixed)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x[:2].numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: torch.nn.Linear(3, 1)(x),
    ],
)
def test_the_simulation_has_cudas_rules(gpu, fault):
    x = torch.ones(3, device="cuda")
    assert torch.nn.Linear(3, 1).to(x.device)(x * torch.tensor(2.0))[torch.tensor([0])].is_cuda
    with pytest.raises(DeviceFault):
        fault(x)


def test_the_cpu_as_device_touches_no_gpu(gpu, tmp_path):
    asking = ("set_device", "current_device", "mem_get_info", "get_device_name", "is_bf16_supported", "get_rng_state")
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(asking, mock.Mock(side_effect=AssertionError))):
        run = toylab.train([*SMALL, "train.steps=1", "train.device=cpu"], out=tmp_path / "run")
        run.generate(run.task.examples("evaluation")[0], max_tokens=2)
        lm = load_pretrained(saved(tmp_path / "tiny"), device="cpu")
        lm.generate("Once", max_tokens=2), lm.untrained(), lm.facts()
    assert gpu.operations == 0


def test_a_users_parts_are_recorded_only_on_request(gpu):
    asked = [("auto", False), ("auto", True), (True, True), (False, False)]
    chosen = [choose_hardware(TrainSettings(cuda_graphs=setting), True, not own).cuda_graphs for setting, own in asked]
    assert chosen == [True, False, True, False]


def test_jobs_side_by_side_take_the_gpus_in_turn_unless_one_is_named(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name, due in {"auto": [0, 1, 0], "cuda": [0, 1, 0], "cuda:1": [1, 1, 1]}.items():
        assert [choose_hardware(TrainSettings(device=name), True, turn=turn).device.index for turn in range(3)] == due


@pytest.mark.parametrize("lacking", [None, "triton", "a C compiler", "a recent GPU", "fixed shapes", "a GPU", "steps"])
def test_automatic_compiling_needs_all_that_the_compiler_does(gpu, lacking, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("toylab.training.hardware.find_spec", lambda name: None if lacking == name else name)
    monkeypatch.setattr("toylab.training.hardware.which", lambda name: None if lacking == "a C compiler" else name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1) if lacking == "a recent GPU" else (8, 0))
    train = TrainSettings(device="cpu" if lacking == "a GPU" else "cuda", steps=100 if lacking == "steps" else 10_000)
    assert choose_hardware(train, fixed_shapes=lacking != "fixed shapes").compile == (lacking is None)
