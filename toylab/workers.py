"""Shares jobs that each keep one core busy between this process and joblib's workers.

A worker is a new interpreter, which is safe wherever torch has been, but needs seconds for its imports. So this
process starts on the jobs at once, and a worker takes its first only when it is ready. Short work never waits for one.
"""

import gc
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Generic, TypeVar

import cloudpickle
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor, process_executor

from toylab.errors import UserError

T = TypeVar("T")
Setup = Sequence[Callable[[], object]]
MOST_WORKERS = 8
HEAD_START = 0.5
"""In seconds. Work that is over by then starts no worker."""
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_JOBS: list[Callable[[], Any]] = []
"""In a worker, its copy of the jobs."""


def run_all(
    jobs: Sequence[Callable[[], T]],
    workers: int,
    on_finished: Callable[[int, T], None],
    setup: Setup = (),
) -> None:
    """Run the jobs, begun in their order, in up to `workers` processes, of which this is one.

    `on_finished` gets each job's index and result as it ends: in this process, and never twice at once. A worker
    makes the calls of `setup`, one by one, before it unpickles the jobs.
    """
    queue = _Queue(len(jobs), on_finished)
    others = min(workers, len(jobs), MOST_WORKERS) - 1
    pickled = _pickled([*setup, jobs]) if others > 0 else []
    feeders = [threading.Thread(target=_feed, args=[queue, pickled]) for _ in range(others if pickled else 0)]
    for feeder in feeders:
        feeder.start()
    try:
        while (index := queue.take()) is not None:
            queue.finish(index, jobs[index]())
        queue.over.wait()
    finally:
        queue.over.set()
        for feeder in feeders:
            feeder.join()
    if queue.failure:
        raise queue.failure


@contextmanager
def on_the_side(job: Callable[[], object]) -> Iterator[None]:
    """Have a worker do a job that only saves time. Nobody waits for it, or hears if it fails."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # The system may allow no more processes.
            # With the timeout, it ends and frees its memory once the job is done.
            worker = _new_worker(timeout=1)
            stack.callback(worker.shutdown, kill_workers=True)
            worker.submit(job)
        yield


def _new_worker(timeout: float | None = None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, timeout=timeout, initializer=_start_worker, initargs=[os.getpid()], env=ONE_THREAD)


class _Queue(Generic[T]):
    """Hands out the jobs' indices until all are taken, or the work is `over`: done, failed or interrupted."""

    def __init__(self, count: int, on_finished: Callable[[int, T], None]) -> None:
        self._waiting, self._unfinished = iter(range(count)), count
        self._on_finished = on_finished
        self._lock = threading.Lock()
        self.failure: BaseException | None = None
        self.over = threading.Event()
        if not count:
            self.over.set()

    def take(self) -> int | None:
        with self._lock:
            return None if self.over.is_set() else next(self._waiting, None)

    def finish(self, index: int, result: T) -> None:
        with self._lock:
            self._on_finished(index, result)
            self._unfinished -= 1
            if not self._unfinished:
                self.over.set()

    def fail(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        self.over.set()


class _Over(Exception):
    """The work ended while a worker was busy."""


def _feed(queue: _Queue[Any], pickled: Sequence[bytes]) -> None:
    """In a thread: start one worker, and keep it busy."""
    if queue.over.wait(HEAD_START):
        return
    worker = _new_worker()

    def call(function: Callable[..., Any], argument: object) -> Any:
        future = worker.submit(function, argument)
        while not future.done():
            if queue.over.wait(0.02):
                raise _Over
        return future.result()

    has_jobs = False
    try:
        call(_receive, pickled)
        has_jobs = True
        while (index := queue.take()) is not None:
            queue.finish(index, call(_run_job, index))
    except _Over:
        pass
    except BaseException as error:
        if not has_jobs:
            _say_alone(error)
        elif isinstance(error, BrokenProcessPool):
            remedy = "With OMP_NUM_THREADS=1, one process does all."
            queue.fail(UserError(f"A worker was killed, perhaps for lack of memory. {remedy}"))
        else:
            queue.fail(error)
    finally:
        worker.shutdown(kill_workers=True)


def _pickled(things: Sequence[object]) -> list[bytes]:
    """Nothing, if they cannot be sent, as a notebook's function that uses an open file cannot."""
    try:
        return [cloudpickle.dumps(thing) for thing in things]
    except Exception as error:
        _say_alone(error)
        return []


def _say_alone(error: BaseException) -> None:
    print(f"Note: the work stays in this process, as it cannot be sent to another ({error}).", file=sys.stderr)


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    # loky replaces a worker that has grown by 300 MB, and the new one would not have the jobs.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report.
    threading.Thread(target=end_with_parent, daemon=True).start()


def _receive(pickled: Sequence[bytes]) -> None:
    *setup, jobs = pickled
    for call in setup:
        pickle.loads(call)()
    _JOBS.extend(pickle.loads(jobs))
    gc.freeze()  # All that is here by now stays, so a search for garbage need not go through it.


def _run_job(index: int) -> Any:
    return _JOBS[index]()
