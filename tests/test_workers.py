import os
import signal
import sys
import threading
import time
from functools import partial

import psutil
import pytest

from toylab import workers
from toylab.errors import UserError


@pytest.fixture(autouse=True)
def _no_head_start(monkeypatch):
    monkeypatch.setattr(workers, "HEAD_START", 0)


def waiting_for(path):
    """A first job that keeps this process busy until a worker has begun the second."""

    def wait():
        deadline = time.monotonic() + 100
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.getpid()

    return wait


def test_a_worker_is_set_up_and_takes_the_jobs_that_this_process_has_not_reached(tmp_path):
    def second():
        (tmp_path / "begun").touch()
        return os.getpid(), os.environ["SET_UP"]

    found, setup = {}, [lambda: os.environ.update(SET_UP="yes")]
    workers.run_all([waiting_for(tmp_path / "begun"), second], 2, found.__setitem__, setup)
    worker, is_set_up = found[1]
    assert found[0] == os.getpid() != worker and is_set_up == "yes" and not psutil.pid_exists(worker)


@pytest.mark.parametrize("message", ["No such thing", "lack of memory"])
def test_a_workers_failure_is_raised_here(message, tmp_path):
    def fail():
        (tmp_path / "begun").touch()
        if message == "lack of memory":
            os.kill(os.getpid(), signal.SIGKILL)
        raise UserError(message)

    with pytest.raises(UserError, match=message):
        workers.run_all([waiting_for(tmp_path / "begun"), fail], 2, lambda *_: None)


def test_an_interruption_ends_a_busy_worker(tmp_path):
    def interrupted():
        waiting_for(tmp_path / "begun")()
        raise KeyboardInterrupt

    def endless():
        (tmp_path / "pid").write_text(str(os.getpid()))
        (tmp_path / "begun").touch()
        time.sleep(1e4)

    with pytest.raises(KeyboardInterrupt):
        workers.run_all([interrupted, endless], 2, lambda *_: None)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_jobs_that_cannot_be_sent_are_done_here(capsys):
    lock, found = threading.Lock(), {}
    workers.run_all([lambda: lock.locked(), os.getpid], 2, found.__setitem__)
    assert found == {0: False, 1: os.getpid()} and "stays in this process" in capsys.readouterr().err


def test_a_worker_whose_memory_grows_keeps_its_jobs(tmp_path):
    """loky looks at a worker's memory after a job, at most once a second."""
    parent, finished = os.getpid(), tmp_path / "finished"

    def job():
        if os.getpid() == parent:  # It leaves the other jobs to the worker.
            deadline = time.monotonic() + 60
            while not finished.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        elif not hasattr(sys, "ballast"):
            sys.ballast = b"x" * 400_000_000
            time.sleep(1.1)
        return os.getpid()

    def note(index, process):
        processes.append(process)
        if len(processes) == 2:
            finished.touch()

    processes = []
    workers.run_all([job] * 3, 2, note)
    assert processes[0] == processes[1] != parent


def test_a_job_on_the_side_is_neither_waited_for_nor_heard_of(tmp_path):
    def fail():
        (tmp_path / "begun").touch()
        raise ValueError

    before = set(psutil.Process().children())
    with workers.on_the_side(partial(time.sleep, 600)), workers.on_the_side(fail):
        waiting_for(tmp_path / "begun")()
        started = {child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline())} - before
    assert started and not psutil.wait_procs(started, timeout=30)[1]
