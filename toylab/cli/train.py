"""The train command: from a command line to one job, or a sweep of them."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from toylab.cli.messages import explain, one_line_errors
from toylab.cli.shell import CommandLine
from toylab.errors import UserError, as_argument, unknown_name
from toylab.jobs.overrides import Arguments, resolved
from toylab.jobs.sweep import StopRequest, Sweep, end_with, launch_name, sweep_size
from toylab.jobs.train import with_defaults


def main() -> None:
    with one_line_errors():
        line, name = CommandLine.read("train"), launch_name()
        arguments = with_defaults(line.arguments, name)
        if line.is_sweep and not line.only_informs:
            _sweep(line, arguments, name)
        else:
            line.launch(arguments, partial(_job, arguments, None))


def _sweep(line: CommandLine, arguments: Arguments, name: str) -> None:
    if "resume" in arguments:
        raise UserError("A sweep takes one out and no resume. To resume it, repeat its command with that out.")
    swept = {override.key_or_group for override in arguments.swept}
    fixed = tuple(key for key in arguments.values if key not in swept)
    sweep = Sweep(name, Path(str(arguments.values["out"])), fixed, sweep_size(arguments))
    stop = StopRequest(sweep)
    try:
        # Jobs on a cluster outlive this process, so there Ctrl-C only ends the wait.
        with nullcontext() if arguments.values.get("hydra/launcher") == "submitit_slurm" else stop.listening():
            line.launch(arguments, partial(_job_of_sweep, sweep))
        if stop:
            raise SystemExit(stop.exit_status)
    finally:
        sweep.stop_file.unlink(missing_ok=True)
    print(f"The sweep is in {sweep.folder}. Next: analyze it with {as_argument('run', sweep.folder)}")


def _job_of_sweep(sweep: Sweep, composed: DictConfig) -> float | None:
    arguments = Arguments.parse("train", HydraConfig.get().overrides.task)
    arguments.run_code()  # A launcher may have started this job in a new process.
    return _job(arguments, sweep, composed)


def _job(arguments: Arguments, sweep: Sweep | None, composed: DictConfig) -> float | None:
    """Returns the run's `objective`, for a sweeper that searches."""
    # Imported here, so that --help and a mistyped key do not wait for torch.
    from toylab.jobs.request import read_request
    from toylab.jobs.training import Job

    hydra, values = HydraConfig.get(), resolved(composed)
    request, stop = read_request(arguments, values, sweep), StopRequest(sweep)
    objective, name = values["objective"], request.folder.path.name
    _check_objective(objective, request.config.train.tests or {})
    launcher = str(hydra.runtime.choices.get("hydra/launcher"))
    with ExitStack() as stack:
        turn = None
        if sweep and launcher in ("joblib", "submitit_local"):
            stack.enter_context(stop.listening())
            end_with(sweep.launcher)
            workers = hydra.launcher.get("n_jobs", -1)
            turn = stack.enter_context(sweep.share_of_cores(workers if workers > 0 else os.cpu_count() or 1))
        try:
            summary = None if stop else Job(request, sweep, turn, stop).run()
        except Exception as error:
            if sweep is None or (message := explain(error)) is None:
                raise
            # Hydra runs the other jobs and then reports only the first failure.
            print(f"Error in {name}: {message}", file=sys.stderr)
            raise UserError(f"Not every job of the sweep finished; the first to fail was {name}.") from None
    if summary is not None:
        return _mean_over_modes(summary, objective)
    if sweep is None:
        raise SystemExit(stop.exit_status)
    if launcher.startswith("submitit") or hydra.runtime.choices.get("hydra/sweeper") != "basic":
        raise UserError(f"{name} was stopped before its end, and is saved. Repeat the command to go on.")
    return None


def _check_objective(objective: str, tests: Mapping[str, Any]) -> None:
    """Choosing settings by the evaluation inputs would spoil those, so they are not on offer."""
    known = [f"{inputs}/{measure}" for inputs in ("validation", "train", *tests) for measure in ("loss", "accuracy")]
    if objective not in known:
        raise unknown_name("objective", objective, known)


def _mean_over_modes(summary: Mapping[str, Any], objective: str) -> float | None:
    found = [value for key, value in summary.items() if key == objective or key.endswith(f"/{objective}")]
    return sum(found) / len(found) if found else None
