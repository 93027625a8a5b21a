"""Makes tasks, studies and models known by name: a user's, and those of the papers.

Registering a task imports no torch, so that `--help` can list the papers' tasks without waiting for it.
"""

from typing import Any, TypeVar

from toylab.errors import UserError
from toylab.tasks.custom import CustomTask
from toylab.tasks.custom.task import task_class_of
from toylab.tasks.registry import register_task
from toylab.tasks.task import Task
from toylab.user_code import note_definition

T = TypeVar("T")


def register(definition: T) -> T:
    """Make a task, a study, a claim, a block or a decoder of your own known by name. Use it as a decorator.

    Args:
        definition: A subclass of `CustomTask`, `Task`, `Study`, `Block` or `Decoder`, which is named by its class in
            lower case unless it has a `name`. Or a `Claim`. Or a short study: a function of a subject, a task and
            examples that returns arrays by name.

    Returns:
        The definition itself. Registering a name again replaces what had it, as a notebook's cell needs.

    >>> @toylab.register
    ... def prompt_length(subject, task, examples):
    ...     return {"tokens": [example.prompt_length for example in examples]}
    >>> report = toylab.analyze("reference/counting/thinking", study="prompt_length", out="lengths")
    >>> (report.parent / "prompt_length_summary.csv").exists()
    True
    """
    if isinstance(definition, type) and issubclass(definition, CustomTask | Task):
        register_task(definition if issubclass(definition, Task) else task_class_of(definition))
        _note(definition, shapes_runs=True)
        return definition

    from toylab.model.registry import is_part, register_part
    from toylab.study import Claim, Study
    from toylab.suite import register_claim, register_study

    if is_part(definition):
        register_part(definition)
        _note(definition, shapes_runs=True)
    elif isinstance(definition, Claim):
        register_claim(definition)  # It is judged on stored tables, so nothing need be measured again.
    elif issubclass(definition, Study) if isinstance(definition, type) else callable(definition):
        register_study(definition)
        _note(definition, shapes_runs=False)
    else:
        raise UserError(
            f"Cannot register {definition!r}. Give a subclass of toylab.CustomTask, Study, Block or Decoder, "
            "a function, or a Claim."
        )
    return definition


def _note(definition: Any, shapes_runs: bool) -> None:
    """Runs and tables keep the hashes of a user's code. toylab's own is recorded by its version."""
    if not getattr(definition, "__module__", "").startswith("toylab."):
        note_definition(definition, shapes_runs)
