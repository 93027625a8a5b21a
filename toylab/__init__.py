"""Train small transformers, and find out how they do what they do. The names below are the Python API."""

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toylab.circuits import (
        Circuit,
        attribute_logits,
        find_circuit,
        head_tables,
        logit_lens,
        patch_heads,
        patch_layers,
        patch_paths,
        plot_attribution,
        plot_circuit,
        plot_head_tables,
        plot_logit_lens,
        plot_patching,
    )
    from toylab.errors import UserError
    from toylab.extension import register
    from toylab.jobs.analysis import analyze
    from toylab.jobs.train import train
    from toylab.methods.head_scores import head_scores, rank_heads
    from toylab.model import MLP, Attention, AttentionRule, Block, Decoder, Hook, ModelSettings
    from toylab.plotting import plot_measure
    from toylab.studies.behavior import evaluate
    from toylab.studies.heads import plot_heads
    from toylab.studies.probes import plot_probe, probe
    from toylab.study import Claim, Quantity, Rule, Study
    from toylab.study.views import head_map, view_attention
    from toylab.subject import (
        EVERYWHERE,
        Add,
        Edit,
        Head,
        Onward,
        Read,
        Remove,
        Replace,
        Subject,
        Swap,
        knock_out,
        zero_heads,
    )
    from toylab.tasks.custom import CustomTask, Problem
    from toylab.tasks.example import Example
    from toylab.tasks.pairs import Contrast
    from toylab.tasks.spans import Span
    from toylab.tasks.task import Decoding, Sampling, Score, Task
    from toylab.tasks.variable import Variable
    from toylab.trained import Run, load_run
    from toylab.variables import find_variable

_HOMES = {
    "circuits": (
        *("Circuit", "find_circuit", "plot_circuit"),
        *("patch_heads", "patch_layers", "patch_paths", "plot_patching"),
        *("attribute_logits", "head_tables", "logit_lens", "plot_attribution", "plot_head_tables", "plot_logit_lens"),
    ),
    "errors": ("UserError",),
    "extension": ("register",),
    "jobs.analysis": ("analyze",),
    "jobs.train": ("train",),
    "methods.head_scores": ("head_scores", "rank_heads"),
    "model": ("MLP", "Attention", "AttentionRule", "Block", "Decoder", "Hook", "ModelSettings"),
    "plotting": ("plot_measure",),
    "studies.behavior": ("evaluate",),
    "studies.heads": ("plot_heads",),
    "studies.probes": ("plot_probe", "probe"),
    "study": ("Claim", "Quantity", "Rule", "Study"),
    "study.views": ("head_map", "view_attention"),
    "subject": (
        *("Subject", "Head", "Read", "EVERYWHERE", "Onward"),
        *("Edit", "Add", "Remove", "Replace", "Swap", "knock_out", "zero_heads"),
    ),
    "tasks.custom": ("CustomTask", "Problem"),
    "tasks.example": ("Example",),
    "tasks.pairs": ("Contrast",),
    "tasks.spans": ("Span",),
    "tasks.task": ("Decoding", "Sampling", "Score", "Task"),
    "tasks.variable": ("Variable",),
    "trained": ("Run", "load_run"),
    "variables": ("find_variable",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for torch."""
    if name not in _HOME_OF:
        raise AttributeError(f"module 'toylab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"toylab.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
