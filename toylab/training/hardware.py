"""Where and how a step runs: the device, the precision, the compiler, and the processes of `torchrun`."""

import os
import platform
from dataclasses import dataclass
from importlib.util import find_spec
from shutil import which

import torch
import torch.distributed as dist
from torch import Tensor

from toylab.devices import choose_device
from toylab.errors import UserError
from toylab.training.settings import TrainSettings

STEPS_THAT_REPAY_COMPILING = 2_000


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    fixed_shapes: bool = True
    rank: int = 0
    processes: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes the run."""
        return self.rank == 0

    @property
    def own_rows(self) -> slice:
        """This process's part of a batch."""
        return slice(self.rank, None, self.processes)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        if self.processes > 1:
            dist.all_reduce(values)
        return values

    def describe(self) -> dict[str, str | int | bool]:
        cuda = self.device.type == "cuda"
        return {
            "device": self.device.type,
            "device_name": torch.cuda.get_device_name(self.device) if cuda else platform.machine(),
            "precision": "bf16" if self.bf16 else "fp32",
            "compiled": self.compile,
            "cuda_graphs": self.cuda_graphs,
            "threads": torch.get_num_threads(),
            "processes": self.processes,
        }


def choose_hardware(train: TrainSettings, fixed_shapes: bool, recordable: bool = True, turn: int = 0) -> Hardware:
    """bfloat16 and the compiler are automatic on a GPU only: a CPU may lack the one and rarely repays the other.

    `recordable` says that the model's step is known to work as a CUDA graph, and `turn` is as in `choose_device`.
    """
    device = choose_device(train.device, turn)
    cuda = device.type == "cuda"
    if cuda:
        torch.cuda.set_device(device)
        # cuDNN's attention makes a plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(fixed_shapes)
    native_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    repaid = cuda and fixed_shapes and train.steps >= STEPS_THAT_REPAY_COMPILING and _can_compile(device)
    processes = int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1
    if train.batch_size < processes * train.accumulation:
        raise UserError(
            f"A batch of {train.batch_size} is too small for {processes} processes. Raise train.batch_size."
        )
    if processes > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if cuda else "gloo")
    wants_graphs = recordable if train.cuda_graphs == "auto" else bool(train.cuda_graphs)
    return Hardware(
        device,
        bf16=native_bf16 if train.precision == "auto" else train.precision == "bf16",
        compile=repaid if train.compile == "auto" else bool(train.compile),
        cuda_graphs=wants_graphs and cuda and processes == 1,
        fixed_shapes=fixed_shapes,
        rank=dist.get_rank() if processes > 1 else 0,
        processes=processes,
    )


def _can_compile(gpu: torch.device) -> bool:
    """Triton needs a Volta or later, and builds its launchers with a C compiler, which slim containers lack."""
    has_tools = find_spec("triton") and (os.environ.get("CC") or which("gcc") or which("clang"))
    return bool(has_tools) and torch.cuda.get_device_capability(gpu) >= (7, 0)
