"""The tasks that can be trained on, by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from toylab.errors import UserError
from toylab.tasks.batch import TrainingData
from toylab.tasks.boxes.data import BoxesData, StoredBoxesTask
from toylab.tasks.boxes.settings import BoxesSettings
from toylab.tasks.counting.data import CountingData
from toylab.tasks.counting.settings import CountingSettings
from toylab.tasks.counting.task import CountingTask
from toylab.tasks.task import Mode, ToyTask


@dataclass(frozen=True)
class TaskKind:
    settings: type
    data: Callable[[str, Any, Mode, torch.device], TrainingData]
    """From the corpus, which is empty for a task that has none, and the settings."""
    task: Callable[[Mapping[str, Any], Any, Mode], ToyTask]
    """From the data's record and the settings."""


TASKS = {
    "counting": TaskKind(CountingSettings, CountingData, CountingTask),
    "boxes": TaskKind(BoxesSettings, lambda _, task, mode, device: BoxesData(task, mode, device), StoredBoxesTask),
}


def task_kind(name: str) -> TaskKind:
    if name not in TASKS:
        raise UserError(f"The task '{name}' is not built in. Pass the file that defines it, as code=FILE.py.")
    return TASKS[name]
