"""Progress with the time left: a bar on a terminal of its own, and otherwise a line now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 30


class Bar:
    def __init__(self, title: str, shared: bool = False) -> None:
        """`shared` says that other processes write to the same terminal, where bars would overwrite each other."""
        console = Console(stderr=True)
        self._title, self._lines = title, shared or not console.is_terminal
        self._console, self._printed = console, time.monotonic()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            disable=self._lines,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task(title, total=None, status="")
        self._status = self._bound = ""

    @contextmanager
    def shown(self) -> Iterator["Bar"]:
        if self._lines:
            yield self
        else:
            with self._progress:
                yield self

    def start_at(self, done: int, total: int, at_most: bool = False) -> None:
        """`at_most` says that the work may end before the total."""
        self._bound = "at most " * at_most
        title = f"{self._title}, at most" if at_most else self._title
        self._progress.reset(self._task, completed=done, total=total, description=title, status="")

    def advance(self, status: str) -> None:
        self._progress.advance(self._task)
        self.say(status)

    def say(self, status: str) -> None:
        self._status = status
        self._show(status)

    def remark(self, text: str) -> None:
        """Say how the present step is going."""
        self._show(f"{self._status}, {text}")

    def _show(self, status: str) -> None:
        self._progress.update(self._task, status=status)
        if self._lines and time.monotonic() - self._printed > SECONDS_BETWEEN_LINES:
            self._printed, task = time.monotonic(), self._progress.tasks[0]
            seconds = task.time_remaining
            left = "" if seconds is None else f", {self._bound}{timedelta(seconds=seconds)} left"
            self._console.out(f"{self._title}: {task.completed:.0f}/{task.total:.0f}{left}, {status}", highlight=False)
