"""Makes a user's tasks and studies known by name."""

from typing import Any, TypeVar

from toylab.errors import UserError
from toylab.settings import settings
from toylab.studies.common.custom import CustomStudy
from toylab.studies.registry import OWN_STUDIES, SUITES
from toylab.tasks.custom import CustomTask
from toylab.tasks.custom.data import CustomData
from toylab.tasks.custom.task import StoredCustomTask
from toylab.tasks.registry import TASKS, TaskKind

T = TypeVar("T")


def register(definition: T) -> T:
    """Decorates a subclass of `CustomTask`, or a study: a function of a subject, a task and examples.

    A task is named by its class in lower case, unless it has a `name`, and a study by its function.
    """
    if isinstance(definition, type) and issubclass(definition, CustomTask):
        _register_task(definition)
    elif callable(definition) and not isinstance(definition, type):
        _register_study(CustomStudy(definition))
    else:
        raise UserError(f"Cannot register {definition!r}. Give a subclass of toylab.CustomTask, or a function.")
    return definition


def _register_task(task: Any) -> None:
    task.name = vars(task).get("name") or task.__name__.lower()
    if task.name in SUITES or not task.name.isidentifier():
        raise UserError(f"A task cannot be called '{task.name}'. Choose a new name of letters, digits and underscores.")
    for method in ("tokens", "sample"):
        if getattr(task, method) is getattr(CustomTask, method):
            raise UserError(f"The task {task.name} has no method {method}. Write one.")
    task.__annotations__["name"] = str
    kind = TaskKind(settings(task), lambda _, own, mode, device: CustomData(own, mode, device), StoredCustomTask)
    TASKS[task.name] = kind


def _register_study(study: CustomStudy) -> None:
    built_in = {"all", "claims"} | {name for suite in SUITES.values() for name in suite.studies} - set(OWN_STUDIES)
    # A study's files all begin with its name and an underscore.
    if any(f"{study.name}_".startswith(f"{name}_") for name in built_in) or not study.name.isidentifier():
        raise UserError(f"A study cannot be called '{study.name}', as a built-in one begins so. Rename the function.")
    OWN_STUDIES[study.name] = study
