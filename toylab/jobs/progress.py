"""Progress: a bar on a terminal of its own, and otherwise a line now and then, whether or not anything has moved."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from toylab.reporting import Pace, clock

SECONDS_BETWEEN_LINES = 20


class Bar:
    """Counts units of work. It gives a time left only if they are alike, and otherwise the time so far."""

    def __init__(self, title: str, shared: bool = False) -> None:
        """`shared` says that other processes write to the same terminal, where bars would overwrite each other."""
        self._title, self._console = title, Console(stderr=True)
        self._in_lines = shared or not self._console.is_terminal
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[bar]}", markup=False),
            console=self._console,
            disable=self._in_lines,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task(title, total=None, bar=self)
        self._began = time.monotonic()
        self._status = ""
        self._qualifier: str | None = None

    def __str__(self) -> str:
        """Such as `300/900, 0:00:20 left, loss 0.1`."""
        task = self._progress.tasks[0]
        count = "" if task.total is None else f"{task.completed:.0f}/{task.total:.0f}"
        if self._qualifier is None or (seconds := task.time_remaining) is None:
            timing = f"{clock(time.monotonic() - self._began)} so far"
        else:
            timing = f"{self._qualifier}{clock(seconds)} left"
        return ", ".join(part for part in (count, timing, self._status) if part)

    @contextmanager
    def shown(self) -> Iterator["Bar"]:
        if not self._in_lines:
            with self._progress:
                yield self
            return
        ended = threading.Event()
        printer = threading.Thread(target=self._print_lines, args=[ended], daemon=True)
        printer.start()
        try:
            yield self
        finally:
            ended.set()
            printer.join()

    def _print_lines(self, ended: threading.Event) -> None:
        while not ended.wait(SECONDS_BETWEEN_LINES):
            self._console.out(f"{self._title}: {self}", highlight=False)

    def start_at(self, done: int, total: int) -> None:
        """Begin to count units that are alike."""
        self._progress.reset(self._task, completed=done)
        self.expect(total, "")

    def expect(self, total: int, qualifier: str | None) -> None:
        """Change the total, and keep the pace. `qualifier` comes before the time left; with None there is none."""
        self._qualifier = qualifier
        task = self._progress.tasks[0]
        task.total = total  # `update` would forget the pace.

    def advance(self, status: str) -> None:
        self._progress.advance(self._task)
        self.say(status)

    def say(self, status: str) -> None:
        self._status = status


@contextmanager
def working(status: str) -> Iterator[None]:
    """For a stretch of an analysis that has no count. It is silent unless it takes long."""
    bar = Bar("analysis", shared=True)
    bar.say(status)
    with bar.shown():
        yield


class Countdown:
    """Turns progress through a grid of inputs, and through one part of a study, into time left."""

    def __init__(self, show: Callable[[str], None], now: Callable[[], float] = time.monotonic) -> None:
        self._show, self._grid, self._part, self._steps = show, Pace(now), Pace(now), Pace(now)
        self._in_grid = ""

    def on_grid(self, share: float) -> None:
        left = self._grid.left(share)
        self._in_grid = f"; {share:.0%} of its inputs done, {left} left for this mode" if left and share < 1 else ""

    def on_part(self, done: int, due: int, steps_left: int | None = None) -> None:
        """The last outputs take their steps however few they are, so the share done would promise too early an end."""
        left = self._part.left(done / due)
        timing = f", {left} left" if left else ""
        if steps_left is not None:
            left = self._steps.left(1 - steps_left / due)
            timing = f", at most {left} left" if left else ""
        self._show(f"{done / due:.0%} of this part done{timing}{self._in_grid}")
