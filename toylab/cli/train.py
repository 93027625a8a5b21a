"""The train command: from a command line to one job, or a sweep of them."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob, Override
from omegaconf import DictConfig

from toylab.cli.messages import explain, one_line_errors
from toylab.cli.shell import is_sweep, run_hydra, tidy_command_line
from toylab.errors import UserError, as_argument, unknown_name
from toylab.jobs.code import load_code
from toylab.jobs.overrides import overrides, resolved, text_of
from toylab.jobs.resuming import with_stored_task
from toylab.jobs.sweep import StopRequest, Sweep, end_with, launch_name

MOST_JOBS = 10_000


def main() -> None:
    with one_line_errors():
        tidy_command_line()
        load_code(sys.argv[1:])
        sys.argv[1:] = with_stored_task(sys.argv[1:])
        given = {override.key_or_group: override for override in overrides(sys.argv[1:])}
        if "mode" in given and isinstance(given["mode"].value(), list):
            raise UserError("A run has one mode. To train both, write -m mode=thinking,nonthinking.")
        name = launch_name()
        if "out" not in given and "resume" not in given:
            sys.argv.insert(1, f"out=runs/{name}")
        if is_sweep():
            _sweep(name, given)
        else:
            run_hydra("train", partial(_job, None))


def _sweep(name: str, given: Mapping[str, Override]) -> None:
    if "resume" in given:
        raise UserError("A sweep takes one out and no resume. To resume it, repeat its command with that out.")
    lines = {override.input_line for override in given.values()}
    swept = [override for override in given.values() if override.is_sweep_override()]
    # A sweeper that searches chooses its own jobs.
    jobs = 1 if "hydra/sweeper=optuna" in lines else math.prod(map(_size, swept))
    if jobs > MOST_JOBS:
        raise UserError(f"The sweep has more than {MOST_JOBS:,} jobs, the limit. Give fewer values.")
    fixed = ("out", *(key for key, override in given.items() if not override.is_sweep_override()))
    sweep = Sweep(name, Path(text_of(given["out"]) if "out" in given else f"runs/{name}"), fixed, jobs)
    stop = StopRequest(sweep)
    try:
        # Jobs on a cluster outlive this process, so there Ctrl-C only ends the wait.
        with nullcontext() if "hydra/launcher=submitit_slurm" in lines else stop.listening():
            run_hydra("train", partial(_job, sweep))
        if stop:
            raise SystemExit(stop.exit_status)
    finally:
        sweep.stop_file.unlink(missing_ok=True)
    print(f"The sweep is in {sweep.folder}. Next: analyze it with {as_argument('run', sweep.folder)}")


def _size(override: Override) -> int:
    if not override.is_discrete_sweep() or isinstance(override.value(), Glob):
        raise UserError(
            f"{override.input_line} is not a list of values. Write it like seed=1,2,3, or add hydra/sweeper=optuna."
        )
    return len(list(islice(override.sweep_string_iterator(), MOST_JOBS + 1)))


def _job(sweep: Sweep | None, composed: DictConfig) -> float | None:
    """Returns the run's `objective`, for a sweeper that searches."""
    # Imported here, so that --help and a mistyped key do not wait for torch.
    from toylab.jobs.request import read_request
    from toylab.jobs.training import Job

    hydra, values = HydraConfig.get(), resolved(composed)
    if sweep:  # A launcher may have started this job in a new process.
        load_code(hydra.overrides.task)
    request, stop = read_request(values, hydra.overrides.task, sweep), StopRequest(sweep)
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
