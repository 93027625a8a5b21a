"""What a model is asked: examples with named spans, and the tasks that make and score them.

The names in `__all__` are the kit for writing a `Task`. The papers' tasks use no others.
"""

import importlib
from typing import TYPE_CHECKING, Any

from toylab.errors import NotMeasurable, UserError
from toylab.reporting import reported
from toylab.settings import Share, settings
from toylab.tasks.data import ATTEMPTS, SPLITS, Curriculum, Levels, Record, Split, TrainingData, Use, draw_for
from toylab.tasks.example import AnyExample, Example
from toylab.tasks.pairs import Contrast, Pair
from toylab.tasks.spans import Span, background
from toylab.tasks.task import (
    TYPED,
    Audience,
    Decoding,
    Mode,
    Posed,
    PretrainedMode,
    Sampling,
    Score,
    Task,
    Workload,
    contrasts_of,
    presets_in,
)
from toylab.tasks.text import REASONING_STYLES, ChatTokenizer, Encoded, Tokenizer, continuation, tokens_before
from toylab.tasks.variable import Variable
from toylab.tasks.vocabulary import BOS, COMMON_TAGS, EOS, LETTERS, PAD, Vocabulary, VocabularyTokenizer, tagged_spans

if TYPE_CHECKING:
    from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, UNSUPERVISED, Batch

# fmt: off
__all__ = [  # noqa: RUF022
    # A task and its settings.
    "Task", "Mode", "Split", "SPLITS", "Decoding", "Sampling", "Score", "settings", "Share",
    "UserError", "NotMeasurable",
    # Its examples.
    "Example", "AnyExample", "Span", "background", "Pair", "Contrast", "contrasts_of", "TYPED", "Variable",
    # For a model that is trained here.
    "TrainingData", "Record", "Levels", "Curriculum", "Use", "draw_for", "ATTEMPTS", "reported", "presets_in",
    "Batch", "UNSUPERVISED", "PROMPT", "FIRST_COMPONENT",
    "Vocabulary", "VocabularyTokenizer", "COMMON_TAGS", "PAD", "BOS", "EOS", "LETTERS", "tagged_spans",
    # For a pretrained model.
    "PretrainedMode", "Audience", "Posed", "Workload",
    "Tokenizer", "ChatTokenizer", "Encoded", "continuation", "tokens_before", "REASONING_STYLES",
]
# fmt: on


def __getattr__(name: str) -> Any:
    """The names of `batch` are imported on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'toylab.tasks' has no attribute '{name}'")
    return getattr(importlib.import_module("toylab.tasks.batch"), name)
