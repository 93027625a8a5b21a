"""What a training job says when its run has ended."""

import sys
from collections.abc import Mapping
from typing import Any

from toylab.errors import as_argument
from toylab.jobs.request import Request


def announce(request: Request, summary: Mapping[str, Any]) -> None:
    config = request.config
    steps = summary.get("steps", config.train.steps)
    stopped = summary.get("stopped_at") is not None
    if config.gated and (shortfall := _shortfall(request, summary, stopped)):
        print(f"Warning: {shortfall}.{'' if stopped else _remedy(request)}", file=sys.stderr)
    data = f"corpus {config.corpus.name}" if config.corpus else f"task {config.task.name}"
    if config.mode == "both":
        accuracy = " and ".join(f"{summary[f'{mode}/accuracy']:.1%} {mode}" for mode in config.modes)
    else:
        accuracy = f"{summary['accuracy']:.1%}"
    reason = f" It ended on reaching train.stop_at={config.train.stop_at}." if stopped else ""
    print(
        f"{config.mode}, seed {config.seed}, {data}: {accuracy} free-running accuracy after {steps:,} steps "
        f"in {summary['train_seconds']:.0f} s.{reason} The run is in {request.folder.path}"
    )


def _shortfall(request: Request, summary: Mapping[str, Any], stopped: bool) -> str | None:
    """How a gated run fell short of its recipe, if it did."""
    config, mastered_at = request.config, summary["mastered_at"]
    if mastered_at is None:
        return f"the run never mastered the full task: it ended at {config.kind.level_name} {summary['level']}"
    decayed, planned = summary["steps"] - mastered_at, config.optim.decay_steps
    if config.optim.schedule == "wsd" and decayed < planned and not (stopped or config.optim.decay_at_cap):
        return f"the run mastered the task so near its cap that the rate decayed over {decayed} steps, not {planned}"
    return None


def _remedy(request: Request) -> str:
    steps = 2 * request.config.train.steps
    if request.may_lengthen(steps):
        return f" Give it longer with {as_argument('resume', request.folder.path)} train.steps={steps}"
    return f" It cannot be lengthened, so start again in another out, with train.steps={steps}"
