"""Runs a function as a CUDA graph: its kernels are recorded once, and then launched all at once.

A small model's step is hundreds of kernels, and the host takes far longer to launch one than the GPU to run it.
A graph holds shapes, addresses and Python's values fixed, so whatever changes between calls must be in a tensor.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from toylab.devices import waiting_forbidden
from toylab.errors import UserError

Step = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for place, tensor in zip(self.inputs, inputs, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


class Graphed:
    """Calls `function(*tensors, **constants)`, with a graph for each set of shapes and constants.

    The first such call is a plain one, which compiles and sets up what a graph cannot. The second is recorded.
    Both ways run the same kernels, so no result depends on which is taken.
    """

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._seen: set[Hashable] = set()
        self._can_record = True
        # Graphs run one at a time, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle()
        # Freeing a graph frees the scratch memory of all that were recorded on its stream. torch hands its streams
        # out again and again, but those of each priority apart, so generation's graphs never get this one.
        self._stream = torch.cuda.Stream(priority=-1)

    def __call__(self, function: Step, *tensors: Tensor, **constants: Hashable) -> Sequence[Tensor]:
        """It is always the same function. Keeping a method would make a cycle, and free the graphs at any moment."""
        function = partial(function, **constants)
        key = (*(tensor.shape for tensor in tensors), *constants.items())
        if key in self._seen and key not in self.recordings and self._can_record and _has_room():
            try:
                self.recordings[key] = self._record(function, tensors)
            except RuntimeError as error:
                self._give_up(error)
        if key in self.recordings:
            return self.recordings[key].replay(tensors)
        self._seen.add(key)
        return self._call_plainly(function, tensors)

    def _call_plainly(self, function: Step, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """On the stream that records, as autograd would go back to another if a block kept one of its tensors."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = function(*tensors)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _record(self, function: Step, tensors: Sequence[Tensor]) -> Recording:
        """Nothing is run while it is recorded."""
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
        # Only this thread is held to the rules of recording: another may be writing a checkpoint.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"), waiting_forbidden():
            outputs = function(*inputs)
        return Recording(graph, inputs, outputs)

    def _give_up(self, error: RuntimeError) -> None:
        failure = f"cannot be a CUDA graph ({str(error).splitlines()[0]})"
        if isinstance(error, torch.AcceleratorError):  # CUDA's own refusal leaves torch's generator unusable.
            raise UserError(f"This model's step {failure}. Resume in a new process, with train.cuda_graphs=false.")
        print(f"Note: this model's step {failure}, so it is slower.", file=sys.stderr)
        self._can_record = False
        self.recordings.clear()  # The failed graph takes their scratch memory with it.


def _has_room() -> bool:
    """A graph keeps its memory, and evaluation and plain calls still need their own."""
    free, _ = torch.cuda.mem_get_info()
    return free > torch.cuda.max_memory_allocated()
