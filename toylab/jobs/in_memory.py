"""Whether a `Run` that a caller holds is still what its folder has."""

from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from toylab.errors import UserError
from toylab.trained import Run
from toylab.user_code import MODULE_PREFIX


def has_edited_model(run: Run) -> bool:
    """Any change counts: to a weight, a module, an attribute or a method, and a hook. Refuses another task."""
    stored = Run(run.folder, run.step, "cpu", run.mode, run.test_on)
    if list(run.task.examples("evaluation")) != list(stored.task.examples("evaluation")):
        raise UserError("The run's task is not the one that it was loaded with. Give the changes as test_on={...}.")
    modules, stored_modules = list(run.model.modules()), list(stored.model.modules())
    return len(modules) != len(stored_modules) or not all(map(_is_unchanged, modules, stored_modules))


def _is_unchanged(module: nn.Module, stored: nn.Module) -> bool:
    """What a module notes as it runs, such as its last attention pattern, is no change."""
    now, loaded = vars(module), vars(stored)
    settings = [name for name in loaded if name not in vars(nn.Module())]
    has_new_method = any(callable(value) and name not in loaded for name, value in now.items())
    return (
        _class_of(module) == _class_of(stored)
        and all(_is_same(now.get(name), loaded[name]) for name in (*settings, "_parameters", "_buffers"))
        and not has_new_method
        and len(module._forward_hooks) == len(stored._forward_hooks)
        and len(module._forward_pre_hooks) == len(stored._forward_pre_hooks)
    )


def _is_same(now: Any, loaded: Any) -> bool:
    if isinstance(loaded, Tensor):
        return isinstance(now, Tensor) and now.dtype == loaded.dtype and now.cpu().equal(loaded)
    if loaded is None:
        return now is None or (isinstance(now, Tensor) and not isinstance(now, nn.Parameter))
    if _class_of(now) != _class_of(loaded):
        return False
    if is_dataclass(loaded):
        return _is_same(vars(now), vars(loaded))
    if isinstance(loaded, dict):
        return _is_same(list(now.items()), list(loaded.items()))
    if isinstance(loaded, list | tuple):
        return len(now) == len(loaded) and all(map(_is_same, now, loaded))
    if isinstance(loaded, FunctionType):
        return bool(now.__code__ == loaded.__code__)
    return not isinstance(loaded, int | float | str | set | frozenset) or bool(now == loaded)


def _class_of(thing: object) -> object:
    """A `code=` file makes its classes anew whenever it is run, in a module that is named by the file's hash."""
    kind = type(thing)
    return (kind.__module__, kind.__qualname__) if kind.__module__.startswith(MODULE_PREFIX) else kind
