"""Whether a `Run` that a caller holds is still what its folder has."""

from torch import nn

from toylab.errors import UserError
from toylab.trained import Run
from toylab.user_code import MODULE_PREFIX


def has_edited_model(run: Run) -> bool:
    """Any change counts: to a weight, a module, a plain attribute or a method, and a hook. Refuses another task."""
    stored = Run(run.folder, run.step, "cpu", run.mode, run.test_on)
    if list(run.task.examples("evaluation")) != list(stored.task.examples("evaluation")):
        raise UserError("The run's task is not the one that it was loaded with. Give the changes as test_on={...}.")
    modules, stored_modules = list(run.model.modules()), list(stored.model.modules())
    if len(modules) != len(stored_modules) or not all(map(_is_unchanged, modules, stored_modules)):
        return True
    tensors, stored_tensors = run.model.state_dict(), stored.model.state_dict()
    return tensors.keys() != stored_tensors.keys() or not all(
        tensors[name].dtype == tensor.dtype and tensors[name].cpu().equal(tensor)
        for name, tensor in stored_tensors.items()
    )


def _is_unchanged(module: nn.Module, stored: nn.Module) -> bool:
    """What a module notes as it runs, such as its last attention pattern, is no change."""
    now, loaded = vars(module), vars(stored)
    plain = [name for name, value in loaded.items() if isinstance(value, int | float | str) and name != "training"]
    has_new_method = any(callable(value) and name not in loaded for name, value in now.items())
    return (
        _class_of(module) == _class_of(stored)
        and all(now.get(name) == loaded[name] for name in plain)
        and not has_new_method
        and len(module._forward_hooks) == len(stored._forward_hooks)
        and len(module._forward_pre_hooks) == len(stored._forward_pre_hooks)
    )


def _class_of(module: nn.Module) -> object:
    """A `code=` file makes its classes anew whenever it is run, in a module that is named by the file's hash."""
    kind = type(module)
    return (kind.__module__, kind.__qualname__) if kind.__module__.startswith(MODULE_PREFIX) else kind
