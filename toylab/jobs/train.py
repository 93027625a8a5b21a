"""`toylab.train`: one training run from Python."""

from collections.abc import Sequence
from pathlib import Path

from toylab.errors import UserError
from toylab.jobs.code import load_code
from toylab.jobs.mistakes import hydra_errors
from toylab.jobs.overrides import compose, overrides, with_quoted_paths
from toylab.jobs.request import read_request
from toylab.jobs.resuming import with_stored_task
from toylab.jobs.sweep import StopRequest, launch_name
from toylab.jobs.training import Job
from toylab.trained import Run, load_run


def train(arguments: Sequence[str] = (), out: str | Path | None = None) -> Run:
    """Train one run as `python train.py` does, or go on with the one that is in `out`.

    Args:
        arguments: Settings as on the command line, such as `["mode=thinking", "seed=1"]`.
        out: The run's folder. By default it is a new one under `runs`.

    Returns:
        The run at its last step, as `load_run` returns it.

    Raises:
        UserError: If a setting or the folder is refused.
        KeyboardInterrupt: After saving, if training is interrupted. The same call goes on from there.

    Example:
        >>> import tempfile, toylab
        >>> settings = ["experiment=smoke", "train.steps=2", "train.track=[]", "wandb.mode=disabled"]
        >>> run = toylab.train(settings, out=tempfile.mkdtemp())  # doctest: +ELLIPSIS
        thinking, seed 1234, ...
        >>> run.step
        2
    """
    if isinstance(arguments, str):
        raise UserError('Give the settings as a list, such as ["mode=thinking", "seed=1"].')
    if out is None and not any(argument.startswith(("out=", "resume=")) for argument in arguments):
        out = f"runs/{launch_name()}"
    arguments = with_quoted_paths([*arguments] if out is None else [*arguments, f"out={out}"])
    with hydra_errors("train", arguments):
        if any(override.is_sweep_override() for override in overrides(arguments)):
            raise UserError("toylab.train makes one run. For several values, call it in a loop.")
        load_code(arguments)
        arguments = with_stored_task(arguments)
        request = read_request(compose("train", arguments), arguments, sweep=None)
    if Job(request, sweep=None, turn=None, stop=StopRequest(None)).run() is None:
        raise KeyboardInterrupt
    return load_run(request.folder.path, device=request.config.train.device)
