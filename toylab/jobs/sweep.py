"""What the jobs of a sweep share: a folder, the cores of one machine, and a way to be stopped together."""

import math
import os
import re
import secrets
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import psutil
from hydra.core.override_parser.types import Glob, Override

from toylab.errors import UserError
from toylab.files import write_atomically
from toylab.jobs.overrides import Arguments

MOST_JOBS = 10_000


def launch_name() -> str:
    """The random part keeps apart two launches in one second."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class Turn(NamedTuple):
    """A job's place among those that run side by side, from 0, and the threads that it may use."""

    number: int
    threads: int


def sweep_size(arguments: Arguments) -> int:
    """How many jobs the swept arguments make. A sweeper that searches chooses its own, one at a time."""
    if arguments.values.get("hydra/sweeper") == "optuna":
        return 1
    if (jobs := math.prod(map(_values_in, arguments.swept))) > MOST_JOBS:
        raise UserError(f"The sweep has more than {MOST_JOBS:,} jobs, the limit. Give fewer values.")
    return jobs


def _values_in(override: Override) -> int:
    if not override.is_discrete_sweep() or isinstance(override.value(), Glob):
        raise UserError(
            f"{override.input_line} is not a list of values. Write it like seed=1,2,3, or add hydra/sweeper=optuna."
        )
    return len(list(islice(override.sweep_string_iterator(), MOST_JOBS + 1)))


@dataclass(frozen=True)
class Sweep:
    """`name` is that of one launch, in which the `fixed` keys have one value. `jobs` is how many runs it makes."""

    name: str
    folder: Path
    fixed: tuple[str, ...]
    jobs: int
    launcher: int = field(default_factory=os.getpid)
    """The process that started it."""

    def job_folder(self, mode: str, seed: int, values: Mapping[str, Any]) -> Path:
        """Named like `thinking-seed1-window_64`, with nothing in it that Hydra could not parse as a path."""
        swept = [key for key in values if key not in (*self.fixed, "mode", "seed")]
        extras = [f"{key.rpartition('.')[2]}_{values[key]}" for key in swept]
        return self.folder / re.sub(r"[^\w.-]+", "_", "-".join([f"{mode}-seed{seed}", *extras]))

    def group(self) -> str:
        """The name that its runs share in wandb, over however many launches."""
        with filelock.FileLock(self.folder / ".group.lock"):
            if not (file := self.folder / ".group").exists():
                write_atomically(file, f"{self.folder.resolve().name}-{secrets.token_hex(3)}")
            return file.read_text(encoding="utf-8")

    @property
    def stop_file(self) -> Path:
        return self.folder / f".stop-{self.name}"

    @contextmanager
    def share_of_cores(self, at_once: int) -> Iterator[Turn]:
        """Wait for a turn among the jobs on this machine.

        submitit's local executor starts every job at once, so the turns are locks in the sweep's folder.
        """
        import joblib  # Only now, as it imports numpy, for which --help would wait.

        cores = joblib.cpu_count()
        turns = min(at_once, self.jobs, cores)
        with ExitStack() as stack:
            while (number := self._take_turn(stack, turns)) is None:
                time.sleep(0.5)
            yield Turn(number, cores // turns)

    def _take_turn(self, stack: ExitStack, turns: int) -> int | None:
        for turn in range(turns):
            with suppress(filelock.Timeout):
                stack.enter_context(filelock.FileLock(self.folder / f".turn-{turn}", blocking=False))
                return turn
        return None


@cache
def end_with(launcher: int) -> None:
    """Have this worker save its job and end if the sweep's launcher dies, even by a signal that cannot be caught."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(launcher)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        while True:  # A job takes the signal as a request to save, and an idle worker dies of it.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    if launcher != os.getpid():
        threading.Thread(target=watch, daemon=True).start()


class StopRequest:
    """Set by Ctrl-C or SIGTERM, in this process or in any other of its sweep."""

    def __init__(self, sweep: Sweep | None) -> None:
        self._file = sweep.stop_file if sweep else None
        self._signal: int | None = None

    def __bool__(self) -> bool:
        return self._signal is not None or (self._file is not None and self._file.exists())

    @property
    def exit_status(self) -> int:
        return 128 + (self._signal or signal.SIGINT)

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if "SUBMITIT_EXECUTOR" in os.environ:  # submitit announces its time limit so.
            numbers.append(signal.SIGUSR2)
        if threading.current_thread() is not threading.main_thread():  # Only that one can have handlers.
            numbers.clear()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        self._signal = number
        # One job's time limit is no reason to stop the others.
        for_all = number in (signal.SIGINT, signal.SIGTERM) and "SLURM_JOB_ID" not in os.environ
        if for_all and self._file is not None and self._file.parent.is_dir():
            self._file.touch()
