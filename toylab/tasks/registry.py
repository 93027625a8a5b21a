"""Finds a task by its name. Nothing here imports torch, as the commands make their `--help` from the tasks."""

import importlib
import pkgutil
from functools import cache

from toylab.errors import UserError
from toylab.tasks.task import Task

TASKS: dict[str, type[Task]] = {}
"""What `toylab.register` has been given so far."""


@cache
def load_built_in() -> None:
    """Each folder of `toylab/papers` registers its own tasks when it is imported, as a user's file does."""
    importlib.import_module("toylab.tasks.prompts.task")
    papers = importlib.import_module("toylab.papers")
    for paper in pkgutil.iter_modules(papers.__path__, prefix="toylab.papers."):
        importlib.import_module(paper.name)


def register_task(task: type[Task]) -> None:
    """A user's task replaces an earlier one of its name, but never a built-in one."""
    task.name = vars(task).get("name") or task.__name__.lower()
    if not _is_built_in(task):
        load_built_in()
    taken = task.name in TASKS and _is_built_in(TASKS[task.name])
    if taken or not task.name.isidentifier():
        raise UserError(f"A task cannot be called '{task.name}'. Choose a new name of letters, digits and underscores.")
    if getattr(getattr(task, "Settings", None), "name", None) != task.name:
        raise UserError(f"The task {task.name} needs a class Settings with the field name: str = '{task.name}'.")
    TASKS[task.name] = task


def _is_built_in(task: type[Task]) -> bool:
    return task.__module__.startswith("toylab.")


def known_tasks() -> dict[str, type[Task]]:
    load_built_in()
    return dict(sorted(TASKS.items()))


def task_named(name: str) -> type[Task]:
    load_built_in()
    if name not in TASKS:
        raise UserError(f"The task '{name}' is not built in. Pass the file that defines it, as code=FILE.py.")
    return TASKS[name]


def trainable_task(name: str) -> type[Task]:
    task = task_named(name)
    if not task.trainable:
        raise UserError(f"task={name} is for pretrained models, and cannot be trained on. Use it with analyze.")
    return task
