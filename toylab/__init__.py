"""Train small transformers to count, and find out how they do it. The names below are the Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toylab.errors import UserError
    from toylab.extension import register
    from toylab.studies.common.behavior import evaluate
    from toylab.studies.common.heads import head_scores, plot_heads, rank_heads
    from toylab.subject import Add, Head, Onward, Read, Replace, zero_heads
    from toylab.tasks.custom import CustomTask, Problem
    from toylab.trained import load_run

__all__ = [
    "Add",
    "CustomTask",
    "Head",
    "Onward",
    "Problem",
    "Read",
    "Replace",
    "UserError",
    "evaluate",
    "head_scores",
    "load_run",
    "plot_heads",
    "rank_heads",
    "register",
    "zero_heads",
]
_HOMES = (
    "errors",
    "tasks.custom",
    "subject",
    "extension",
    "studies.common.behavior",
    "studies.common.heads",
    "trained",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'toylab' has no attribute '{name}'")
    modules = (importlib.import_module(f"toylab.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
