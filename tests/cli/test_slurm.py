"""An analysis on a real Slurm. It runs only where TOYLAB_SLURM_PARTITION names a partition to submit to."""

import os

import pytest
from support import ROOT, finish, start

PARTITION = os.environ.get("TOYLAB_SLURM_PARTITION")
pytestmark = pytest.mark.skipif(not PARTITION, reason="TOYLAB_SLURM_PARTITION names no partition of a Slurm cluster")
PREEMPTED = """
import os, signal, time, toylab
from pathlib import Path

@toylab.register
def preempted(subject, task, examples):
    out, restarts = Path(__file__).with_name("out"), os.environ.get("SLURM_RESTART_COUNT", "0")
    out.with_name(f"attempt-{restarts}").write_text(str((out / "behavior.csv").stat().st_mtime_ns))
    if restarts == "0":
        os.kill(os.getpid(), signal.SIGUSR2)  # So Slurm tells submitit that the job must leave its node.
        time.sleep(100)
    return {"one": [1] * len(examples)}
"""


def test_a_requeued_job_keeps_its_finished_studies_and_all_end_in_one_report(tmp_path):
    (tmp_path / "mine.py").write_text(PREEMPTED)
    launcher = ["hydra/launcher=submitit_slurm", f"hydra.launcher.partition={PARTITION}"]
    run = ROOT / "tests" / "stored_runs" / "format_1" / "counting"
    request = [
        f"run={run}",
        f"code={tmp_path / 'mine.py'}",
        "study=[behavior,preempted],learning",
        "study.windows=[12]",
    ]
    finish(start("-m", *launcher, *request, f"out={tmp_path / 'out'}", program=["analyze.py"]))

    assert (tmp_path / "attempt-0").read_text() == (tmp_path / "attempt-1").read_text()
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(f'id="{study}"' in page for study in ("behavior", "preempted", "learning"))
    assert not [*tmp_path.glob("out/.sweep-*"), *tmp_path.glob("out/.running-*")]
