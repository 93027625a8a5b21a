"""The commands work outside the checkout, however toylab was installed. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_commands(source, tmp_path):
    clone, site, pip = tmp_path / "clone", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "runs", "build", "__pycache__"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement)
    shutil.rmtree(clone)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "from toylab.jobs.choices import CONF; print(CONF)", **elsewhere).startswith(
        str(site)
    )
    for preset in ("paper", "quick"):
        assert f"experiment: {preset}" in run(
            site / "bin/toylab-train", f"experiment={preset}", "--cfg", "job", **elsewhere
        )
    run(
        site / "bin/toylab-train",
        "experiment=smoke",
        "train.steps=2",
        "train.track=[]",
        "wandb.mode=disabled",
        **elsewhere,
    )
    if source == "wheel":
        few = ["study=heads", "study.blocks=2", "out=reference-analysis"]
        run(site / "bin/toylab-analyze", "run=reference/counting", *few, **elsewhere)
        assert "nonthinking" in (tmp_path / "reference-analysis/runs.csv").read_text()
        assert sum(file.stat().st_size for file in (site / "toylab/reference").rglob("*.*")) < 12_000_000
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 1
