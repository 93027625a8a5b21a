import os
import sys
import time

from toylab.workers import run_all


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
    run_all([job] * 3, 2, note)
    assert processes[0] == processes[1] != parent
