"""`toylab.train`: one training run from Python, and the defaults that it shares with the command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from toylab.errors import UserError
from toylab.jobs.overrides import Arguments
from toylab.jobs.sweep import StopRequest, launch_name

# What needs torch is imported where it is used, so that --help and a mistyped key do not wait for it.
if TYPE_CHECKING:
    from toylab.trained import Run


def train(arguments: Sequence[str] = (), out: str | Path | None = None) -> "Run":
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
    from toylab.jobs.request import read_request
    from toylab.jobs.training import Job
    from toylab.trained import load_run

    if isinstance(arguments, str):
        raise UserError('Give the settings as a list, such as ["mode=thinking", "seed=1"].')
    given = Arguments.of_call("train", arguments, {"out": out})
    given.run_code()
    given = with_defaults(given, launch_name())
    request = read_request(given, given.compose(), sweep=None)
    if Job(request, sweep=None, turn=None, stop=StopRequest(None)).run() is None:
        raise KeyboardInterrupt
    return load_run(request.folder.path, device=request.config.train.device)


def with_defaults(arguments: Arguments, name: str) -> Arguments:
    """A new run gets a folder of this name. One that is resumed gets its own task, if a setting of that is typed."""
    if "resume" not in arguments:
        return arguments if "out" in arguments else arguments.changed("out", f"runs/{name}")
    resume = arguments.values["resume"]
    changes_task = any(key.startswith("task.") for key in arguments.values)
    if not isinstance(resume, str) or "task" in arguments or not changes_task:
        return arguments
    from toylab.runs import RunFolder, locate

    # Otherwise Hydra would look the setting up among the default task's.
    return arguments.changed("task", RunFolder(locate(resume)).config()["task"]["name"])
