"""The analyze command: from a command line to one analysis, or a sweep of them."""

import os
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from toylab.cli.messages import explain, one_line_errors
from toylab.cli.shell import CommandLine
from toylab.errors import NothingMeasured, UserError
from toylab.jobs.analysis import SHARE_A_REPORT, Share, carry_out, check_before_composing
from toylab.jobs.overrides import Arguments, resolved
from toylab.jobs.sweep import Sweep, launch_name, sweep_size

OWN_FOLDER = ("run", "step", "test_on", "hf", "hf.name", "task")
"""Without `out`, each value of these keys is analysed into a folder of its own."""


def main() -> None:
    with one_line_errors():
        line = CommandLine.read("analyze")
        check_before_composing(line.arguments)
        if line.is_sweep and not line.only_informs:
            _sweep(line)
        else:
            line.launch(line.arguments, partial(_job, line.arguments))


def _job(arguments: Arguments, composed: DictConfig) -> None:
    _announce(carry_out(arguments, resolved(composed)), composed)


def _sweep(line: CommandLine) -> None:
    """A job for each combination. Those of several models, modes and studies end in one report."""
    arguments = line.arguments
    out = arguments.values.get("out")
    is_out_varied = "${" in str(out)
    for key in (override.key_or_group for override in arguments.swept):
        if not is_out_varied and key not in (("study", *OWN_FOLDER) if out is None else SHARE_A_REPORT):
            remedy = "Give the sweep an out" if key in SHARE_A_REPORT else "Give each a command and an out of its own"
            raise UserError(f"The analysis of each {key} would replace the one before. {remedy}.")
    common_out = None if out is None or is_out_varied else Path(str(out))
    share = Share.of(arguments, common_out) if common_out else None

    # A launcher leaves its jobs' files and logs here, where the other nodes of a cluster can see them.
    name = launch_name()
    folder = (common_out or Path()).resolve() / f".sweep-{name}"
    sweep = Sweep(name, folder, fixed=(), jobs=sweep_size(arguments))
    try:
        line.launch(arguments.changed("hydra.sweep.dir", folder), partial(_job_of_sweep, sweep, share))
    except UserError:
        if not (folder / ".submitit").exists():  # Otherwise its logs say more.
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)  # A shared disk may hold on to a log for a while.
    if share:
        print(f"The report of all is {share.join(arguments.command_line)}")


def _job_of_sweep(sweep: Sweep, share: Share | None, composed: DictConfig) -> None:
    from toylab.devices import choose_device, cpu_threads  # Only now, as it imports torch.

    hydra, values = HydraConfig.get(), resolved(composed)
    arguments = Arguments.parse("analyze", hydra.overrides.task)
    arguments.run_code()  # A launcher may have started this job in a new process.
    with ExitStack() as stack:
        if hydra.runtime.choices.get("hydra/launcher") in ("joblib", "submitit_local"):
            workers = hydra.launcher.get("n_jobs", -1)
            turn = stack.enter_context(sweep.share_of_cores(workers if workers > 0 else os.cpu_count() or 1))
            stack.enter_context(cpu_threads(turn.threads))
            if values["hf"]["device_map"] is None:
                values["device"] = str(choose_device(values["device"], turn.number))
        try:
            path = carry_out(arguments, values, share)
        except NothingMeasured as error:  # A study may not fit one mode. That is no reason to withhold the others.
            print(f"Warning, in job {hydra.job.num}: {error}", file=sys.stderr)
            return
        except Exception as error:
            if (message := explain(error)) is None:
                raise
            # Hydra runs the other jobs and then reports only the first failure.
            print(f"Error in job {hydra.job.num}: {message}", file=sys.stderr)
            raise UserError(message) from None
    _announce(path, composed)


def _announce(path: Path, composed: DictConfig) -> None:
    if composed.export is not None:
        print(f"The model and its tokenizer are in {path}")
    else:
        print(f"The {'plan' if composed.dry_run else 'report'} is {path}")
