"""Makes a user's tasks, studies and models known by name."""

import inspect
from typing import Any, TypeVar

from toylab.errors import UserError
from toylab.model.registry import is_part, register_part
from toylab.settings import settings
from toylab.study import Claim, Study
from toylab.suite import register_claim, register_study
from toylab.tasks.custom import CustomTask
from toylab.tasks.registry import TASKS, Custom
from toylab.user_code import note_definition

T = TypeVar("T")


def register(definition: T) -> T:
    """Make a task, a study, a claim, a block or a decoder of your own known by name. Use it as a decorator.

    Args:
        definition: A subclass of `CustomTask`, `Study`, `Block` or `Decoder`, which is named by its class in lower
            case unless it has a `name`. Or a `Claim`. Or a short study: a function of a subject, a task and examples
            that returns arrays by name.

    Returns:
        The definition itself. Registering a name again replaces what had it, as a notebook's cell needs.

    >>> @toylab.register
    ... def prompt_length(subject, task, examples):
    ...     return {"tokens": [example.prompt_length for example in examples]}
    >>> report = toylab.analyze("reference/counting/thinking", study="prompt_length", out="lengths")
    >>> (report.parent / "prompt_length_summary.csv").exists()
    True
    """
    is_study = issubclass(definition, Study) if isinstance(definition, type) else callable(definition)
    if isinstance(definition, type) and issubclass(definition, CustomTask):
        _register_task(definition)
    elif is_part(definition):
        register_part(definition)
    elif isinstance(definition, Claim):
        register_claim(definition)
        return definition  # It is judged on stored tables, so nothing need be measured again.
    elif is_study:
        register_study(definition)
    else:
        raise UserError(
            f"Cannot register {definition!r}. Give a subclass of toylab.CustomTask, Study, Block or Decoder, "
            "a function, or a Claim."
        )
    note_definition(definition, shapes_runs=not is_study)
    return definition


def _register_task(task: Any) -> None:
    name = vars(task).get("name") or task.__name__.lower()
    if (name in TASKS and not TASKS[name].custom) or not name.isidentifier():
        raise UserError(f"A task cannot be called '{name}'. Choose a new name of letters, digits and underscores.")
    for methods in (["tokens"], ["sample", "fixed_splits"]):
        if all(getattr(task, method) is getattr(CustomTask, method) for method in methods):
            raise UserError(f"The task {name} has no method {' or '.join(methods)}. Write one.")
    task.name, task.__annotations__["name"] = name, str
    about = inspect.cleandoc(vars(task).get("__doc__") or "")  # Before a dataclass makes one up.
    TASKS[name] = Custom(name, settings(task), about)
