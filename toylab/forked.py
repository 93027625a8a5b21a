"""Jobs that each keep only one core busy, shared out among copies of this process."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from toylab.errors import UserError

T = TypeVar("T")
MOST_WORKERS = 8
_INHERITED: list[Callable[[], Any]] = []
"""In a worker, the jobs of the process that forked it."""


def usable_workers(wanted: int) -> int:
    """Only a forked worker pays, as it has the imports and the data already, and forking is safe only on Linux."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return max(min(wanted, MOST_WORKERS), 1) if can_fork else 1


@contextmanager
def side_by_side(jobs: Sequence[Callable[[], T]], workers: int) -> Iterator[Iterator[tuple[int, T]]]:
    """Gives each job's index and result as it ends. With one worker, a job runs here, when its result is asked for."""
    workers = usable_workers(min(workers, len(jobs)))
    if workers == 1:
        yield ((index, job()) for index, job in enumerate(jobs))
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (jobs,)) as pool:
        try:
            indices = {pool.submit(_do_job, index): index for index in range(len(jobs))}
            yield ((indices.pop(future), future.result()) for future in as_completed(indices))
        except BrokenProcessPool:
            raise UserError(
                "A worker was killed, perhaps for lack of memory. With OMP_NUM_THREADS=1, one process does all."
            ) from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _start_worker(jobs: Sequence[Callable[[], Any]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    threadpool_limits(1)  # The parent's OpenMP threads are not copied, and waiting for them would never end.
    _INHERITED.extend(jobs)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do_job(index: int) -> Any:
    return _INHERITED[index]()
