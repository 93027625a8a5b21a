"""Jobs that are ended from outside, and sizes that would never end."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import BRIEF, ROOT, start

from toylab.runs import find_runs

ENDLESS = ["-m", *BRIEF, "train.steps=100000"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The signals and the caps are Linux's.")


def workers_of(process, folder):
    """Once a job of the sweep is training."""
    deadline = time.monotonic() + 200
    while not list(folder.glob("*/checkpoints/step_*")):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.05)
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_workers_save_and_end_when_their_sweep_is_killed(tmp_path):
    process = start(*ENDLESS, "seed=1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"out={tmp_path}")
    workers = workers_of(process, tmp_path)
    process.kill()
    try:
        process.communicate(timeout=120)  # The workers hold its pipes until they end.
        psutil.wait_procs(alive(workers), timeout=5)
        assert workers and not alive(workers)
    finally:
        for worker in alive(workers):
            worker.kill()
    assert {run.info()["status"] for run in find_runs(tmp_path)} == {"stopped"}


@pytest.mark.parametrize("number", ["SIGTERM", "SIGUSR2"])
def test_a_submitit_job_that_is_stopped_saves_and_fails(number, tmp_path):
    process = start(*ENDLESS, "seed=1", "hydra/launcher=submitit_local", f"out={tmp_path}")
    (job,) = [each for each in workers_of(process, tmp_path) if "submitit.core._submit" in each.cmdline()]
    job.send_signal(signal.Signals[number])
    output, errors = process.communicate(timeout=120)
    (run,) = find_runs(tmp_path)
    assert process.returncode == 1 and "stopped before its end" in errors and "The sweep is in" not in output
    assert run.info()["status"] == "stopped" and not run.has_summary()
    assert run.optimizer_state(run.steps()[-1]).exists()


CAPPED = """
import resource, sys
from support import analyze, refusal_of, train

used = resource.getrusage(resource.RUSAGE_SELF)
resource.setrlimit(resource.RLIMIT_CPU, [int(used.ru_utime + used.ru_stime) + 60] * 2)
resource.setrlimit(resource.RLIMIT_DATA, [3 * 2**30] * 2)
for case in sys.argv[1:]:
    command, *arguments = case.split()
    print(refusal_of({"train": train, "analyze": analyze}[command], *arguments))
"""
HUGE = {
    "train train.checkpoints=1e9": "10000",
    "train train.evaluations=1e9": "10000",
    "train train.batch_size=100000000": "65536",
    "train train.steps=1e12": "100000000",
    "train task.evaluation_blocks=1e8": "10000",
    "train task.evaluation_blocks=10000 task.window=100000": "the limit is",
    "train task.pool_size=1e9": "100000",
    "train model.layers=1e9": "less than or equal",
    "train model.width=1e9": "less than or equal",
    "train task=boxes task.worlds=1e9": "100000",
    "train -m seed=range(1000000000)": "the limit",
    "analyze hf=gpt2 task.seeds=1000000000": "less than or equal",
}


def test_a_huge_size_is_refused_with_its_limit_under_a_cap_on_memory_and_time(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    command = [sys.executable, "-c", CAPPED, *HUGE]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for limit, line in zip(HUGE.values(), done.stdout.splitlines(), strict=True):
        assert limit in line
    assert not list(tmp_path.iterdir())
