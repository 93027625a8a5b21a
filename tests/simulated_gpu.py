"""A GPU made of the CPU: tensors are labelled as CUDA's, and CUDA's rules on mixing devices are applied to them.

It shows tensors on the wrong device, where the host waits, and what a CUDA graph would hold fixed. It cannot show
kernels, speed or memory.
"""

import contextlib
import os
import weakref
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal", "allclose"}
ANY_DEVICES = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
INDEXING = {"__getitem__", "__setitem__"}


class DeviceFault(RuntimeError):
    """What CUDA would raise."""


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []


def is_gpu(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class SimulatedGpu(TorchFunctionMode):
    """The label is on the storage, so that views and parameters keep it. `operations` counts those on the GPU."""

    def __init__(self):
        super().__init__()
        self.operations, self.forbids_waiting, self._storages = 0, False, weakref.WeakSet()

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self._storages

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            return self._attribute(function, *arguments)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, *arguments, **options)
        if name == "pin_memory":
            if self.holds(arguments[0]):
                raise DeviceFault("A tensor on the GPU cannot be pinned.")
            return arguments[0]
        if name in INDEXING:
            self._check_index(*arguments)
            on_gpu = self.holds(arguments[0])
        else:
            on_gpu = self._check_devices(name, tensors_in([*arguments, *options.values()]))
        device = options.get("device") or (function in _device._device_constructors() and _device.CURRENT_DEVICE)
        if device:
            on_gpu = is_gpu(device)
            options["device"] = CPU if on_gpu else device
            if name in ("tensor", "as_tensor") and isinstance(arguments[0], Tensor):
                return function(self._move("to", arguments[0], device), *arguments[1:], **options)
            if on_gpu and name in ("tensor", "as_tensor"):
                self._wait("A copy to the GPU")
        if (generator := options.get("generator")) and is_gpu(generator.device) != on_gpu:
            raise DeviceFault(f"{name} got a generator of {generator.device} for a tensor that is not there.")
        if on_gpu and name in ("numpy", "__array__"):
            raise DeviceFault("A tensor on the GPU cannot become a numpy array.")
        if on_gpu and name in WAITING:
            self._wait(name)
        if on_gpu and (dtype := options.pop("out_dtype", None)):  # The CPU has no such kernel.
            arguments = [x.to(dtype) for x in arguments]
        result = function(*arguments, **options)
        if function is torch.autograd.grad:
            return tuple(self._label(x, self.holds(of)) for x, of in zip(result, tensors_in(arguments[1]), strict=True))
        return self._label(result, on_gpu)

    def _label(self, result, on_gpu):
        if on_gpu:
            self.operations += 1
            self._storages.update(tensor.untyped_storage() for tensor in tensors_in(result))
        return result

    def _wait(self, what):
        if self.forbids_waiting:
            raise DeviceFault(f"{what} makes the host wait for the GPU.")

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu", "grad") or not self.holds(tensor):
            return value
        return self._label(value, True) if name == "grad" else {"device": GPU, "is_cuda": True, "is_cpu": False}[name]

    def _move(self, name, tensor, *arguments, copy=False, **options):
        here = self.holds(tensor)
        if name in ("cuda", "cpu"):
            device, dtype, later = GPU if name == "cuda" else CPU, None, False
        elif arguments and isinstance(other := arguments[0], Tensor):
            device, dtype, later = GPU if self.holds(other) else other.device, other.dtype, False
        else:
            device, dtype, later, _ = torch._C._nn._parse_to(*arguments, **options)
        there = here if device is None else is_gpu(device)
        if here != there and not later:
            self._wait("A copy between the CPU and the GPU")
        return self._label(tensor.to(CPU if there else device, dtype, copy=copy or here != there), there)

    def _check_devices(self, name, tensors):
        """Whether the result is on the GPU. A single number on the CPU may join in."""
        held = [self.holds(tensor) for tensor in tensors]
        if not any(held) or name in ("grad", "backward"):
            return False
        if name in ANY_DEVICES:
            return held[0] and name != "__set__"
        if any(not on_gpu and (x.ndim or name == "stack") for x, on_gpu in zip(tensors, held, strict=True)):
            raise DeviceFault(f"{name} got tensors on both the CPU and the GPU.")
        return True

    def _check_index(self, tensor, index, value=None):
        """Indices may be on the CPU, at the price of a copy. Values may only if they go to a plain slice."""
        here, indices = self.holds(tensor), [part for part in tensors_in(index) if part.ndim]
        if not here and any(map(self.holds, indices)):
            raise DeviceFault("A tensor on the CPU got indices on the GPU.")
        if indices and isinstance(value, Tensor) and value.ndim and self.holds(value) != here:
            raise DeviceFault("Values and the tensor that they are put in are on different devices.")
        if here and any(part.dtype == torch.bool or not self.holds(part) for part in indices):
            self._wait("Indexing by a mask, or from the CPU,")


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class Autocast(torch.autocast):
    def __init__(self, device_type, *arguments, **options):
        super().__init__("cpu", *arguments, **options)


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, other):
        pass


class Graph(TorchDispatchMode):
    """Notes the operations of a recording and undoes them. A replay runs them again, on the same memory."""

    def __init__(self):
        super().__init__()
        self._operations, self._overwritten = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        given = dict(zip((formal.name for formal in function._schema.arguments), arguments, strict=False)) | options
        if function.is_view or torch.Tag.inplace_view in function.tags or function.namespace == "profiler":
            return function(*arguments, **options)
        for formal in function._schema.arguments:
            if formal.alias_info and formal.alias_info.is_write:
                self._overwritten += [(tensor.data, tensor.clone()) for tensor in tensors_in(given.get(formal.name))]
        result = function(*arguments, **options)
        self._operations.append(tree_map_only(Tensor, lambda x: x.data, (function, arguments, options, result)))
        return result

    @contextlib.contextmanager
    def recording(self, *_, **__):
        try:
            with self, torch.random.fork_rng(devices=[]):
                yield
        finally:
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)

    def replay(self):
        with torch._C.DisableTorchFunction():
            for function, arguments, options, places in self._operations:
                results = function(*arguments, **options)
                for place, result in zip(tensors_in(places), tensors_in(results), strict=True):
                    place.copy_(result)


@contextlib.contextmanager
def simulated_gpu():
    gpu, group = SimulatedGpu(), torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, indices):
        """Optimizers ask C++ where their tensors are."""
        groups = group(lists, indices).items()
        return {(GPU if gpu.holds(own[0][0][0]) else device, dtype): own for (device, dtype), own in groups}

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "simulated GPU",
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (2**36, 2**36),
        "device": contextlib.nullcontext(),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("set_device", "synchronize", "manual_seed", "manual_seed_all", "empty_cache")),
        "current_stream": Stream(),
        "stream": contextlib.nullcontext(),
        **dict.fromkeys(("get_rng_state", "set_rng_state", "graph_pool_handle")),
    }
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    cuda["set_sync_debug_mode"] = lambda mode: setattr(gpu, "forbids_waiting", mode == "error")
    cuda["get_sync_debug_mode"] = lambda: "error" if gpu.forbids_waiting else "default"
    with (
        mock.patch.multiple(torch.cuda, **cuda, Stream=Stream, CUDAGraph=Graph, graph=Graph.recording),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None),  # Whatever torch was built for.
        mock.patch.multiple(torch, Generator=Generator, autocast=Autocast),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # Other threads would not see the simulation.
        gpu,
    ):
        yield gpu
