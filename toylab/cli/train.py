"""The train command: from a command line to one job, or a sweep of them."""

import math
import os
import secrets
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob, Override
from omegaconf import DictConfig

from toylab.cli.messages import explain, one_line_errors
from toylab.cli.shell import is_sweep, quote_numeric_paths, run_hydra
from toylab.errors import UserError
from toylab.jobs.code import load_code
from toylab.jobs.overrides import overrides, resolved, text_of
from toylab.jobs.sweep import StopRequest, Sweep


def main() -> None:
    with one_line_errors():
        quote_numeric_paths()
        load_code(sys.argv[1:])
        given = overrides(sys.argv[1:])
        values = {override.key_or_group: override for override in given}
        if "mode" in values and isinstance(values["mode"].value(), list):
            raise UserError("A run has one mode. To train both, write -m mode=thinking,nonthinking.")
        # The random part keeps apart two launches in one second.
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        if "out" not in values and "resume" not in values:
            sys.argv.insert(_first_override(), f"out=runs/{name}")
        if not is_sweep():
            run_hydra("train", partial(_job, None))
            return
        if "resume" in values or ("out" in values and values["out"].is_sweep_override()):
            raise UserError("A sweep takes one out and no resume. To resume it, repeat its command with that out.")
        out = Path(text_of(values["out"]) if "out" in values else f"runs/{name}")
        swept = [override for override in given if override.is_sweep_override()]
        keys = tuple(override.key_or_group for override in swept)
        _sweep(Sweep(name, out, keys, math.prod(map(_size, swept))), given)


def _first_override() -> int:
    """argparse wants all positional arguments together."""
    return next((i for i, a in enumerate(sys.argv) if i and "=" in a and not a.startswith("-")), len(sys.argv))


def _size(override: Override) -> int:
    if not override.is_discrete_sweep() or isinstance(override.value(), Glob):
        raise UserError(f"{override.input_line} is not a list of values. Write it like seed=1,2,3.")
    return len(list(override.sweep_string_iterator()))


def _sweep(sweep: Sweep, given: list[Override]) -> None:
    stop = StopRequest(sweep)
    # Jobs on a cluster outlive this process, so there Ctrl-C only ends the wait.
    on_cluster = any(override.input_line == "hydra/launcher=submitit_slurm" for override in given)
    try:
        with nullcontext() if on_cluster else stop.listening():
            run_hydra("train", partial(_job, sweep))
        if stop:
            raise SystemExit(stop.exit_status)
    finally:
        sweep.stop_file.unlink(missing_ok=True)
    print(f"The sweep is in {sweep.folder}. Next: analyze it with run={sweep.folder}")


def _job(sweep: Sweep | None, composed: DictConfig) -> None:
    # Imported here, so that --help and a mistyped key do not wait for torch.
    from toylab.jobs.request import read_request
    from toylab.jobs.training import Job

    hydra = HydraConfig.get()
    if sweep:  # A launcher may have started this job in a new process.
        load_code(hydra.overrides.task)
    config, folder = read_request(resolved(composed), hydra.overrides.task, sweep)
    stop = StopRequest(sweep)
    with ExitStack() as stack:
        threads = None
        launcher = hydra.runtime.choices.get("hydra/launcher")
        if sweep and launcher in ("joblib", "submitit_local"):
            stack.enter_context(stop.listening())
            workers = hydra.launcher.get("n_jobs", -1)
            threads = stack.enter_context(sweep.share_of_cores(workers if workers > 0 else os.cpu_count() or 1))
        try:
            finished = not stop and Job(config, folder, sweep, threads, stop).run()
        except Exception as error:
            if sweep is None or (message := explain(error)) is None:
                raise
            # Hydra runs the other jobs and then reports only the first failure.
            print(f"Error in {folder.path.name}: {message}", file=sys.stderr)
            raise UserError(f"Not every job of the sweep finished; the first to fail was {folder.path.name}.") from None
    if not finished and sweep is None:
        raise SystemExit(stop.exit_status)
