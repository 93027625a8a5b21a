"""A model at several steps of its training: revisions on the Hub, or folders."""

import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from pretrained_bridge.pretrained import Pretrained
from pretrained_bridge.settings import HfSettings
from toylab.errors import UserError

NUMBER = r"(?P<digits>\d+(?:[_,]\d{3}(?![\da-z]))*(?:\.\d+)?(?:e\d+)?)(?:[\W_](?=[km](?![a-z\d])))?(?P<unit>[a-z]*)"
STEP_PATTERNS = (
    rf"(?<!\d)(?<!\d[km])(?:step|iter(?:ation)?)[\W_]?{NUMBER}",
    rf"(?<!\d)(?<!\d[km])(?:steps|iter(?:ation)?s|checkpoint|ckpt)[\W_]?{NUMBER}",
    rf"^{NUMBER}$",
)
"""The first that matches is used, so `checkpoint-3-step-500` is step 500. It must match only once."""
UNITS = {"": 1, "k": 10**3, "m": 10**6}


def checkpoints_of(model: Pretrained, hf: HfSettings, device: str) -> dict[int, Pretrained]:
    """Those that `hf.checkpoints` names, by step, with no weights loaded. They read `model`'s tokens."""
    by_step: dict[int, Pretrained] = {}
    for name in hf.checkpoints:
        folder = Path(name).expanduser()
        if not folder.is_dir() and Path(hf.name).is_dir():
            raise UserError(f"hf.checkpoints names {name}, which is no folder. Only a model on the Hub has revisions.")
        step = step_of(name)
        if step in by_step:
            raise UserError(f"hf.checkpoints has step {step} twice. Give each step once.")
        place = replace(hf, name=str(folder), revision=None) if folder.is_dir() else replace(hf, revision=name)
        earlier = Pretrained(place, device=device)
        _check_same_tokens(model, earlier, name)
        earlier.checkpoint.tokenizer = model.tokenizer
        by_step[step] = earlier
    return dict(sorted(by_step.items()))


def step_of(name: str) -> int:
    """The step that a folder's or a revision's name says.

    >>> [step_of(name) for name in ("out/checkpoint-500", "step-20k", "step1000-tokens5B")]
    [500, 20000, 1000]
    """
    matches = (set(re.findall(pattern, Path(name).name.lower())) for pattern in STEP_PATTERNS)
    (digits, unit), *others = next(filter(None, matches), [("", None)])
    if unit in UNITS and not others:
        step = Decimal(re.sub("[_,]", "", digits)) * UNITS[unit]
        if step == int(step):
            return int(step)
    raise UserError(
        f"hf.checkpoints names {name}, which does not say its step. "
        "Use names such as step1000, step-20k or checkpoint-500."
    )


def _check_same_tokens(model: Pretrained, other: Pretrained, name: str) -> None:
    """A trainer's folder may hold no tokenizer, and then the vocabulary's size is all that can be compared."""
    same_size = other.checkpoint.vocabulary_size == model.checkpoint.vocabulary_size
    has_tokenizer = Path(other.name, "tokenizer.json").is_file()
    if not same_size or (has_tokenizer and other.tokenizer.get_vocab() != model.tokenizer.get_vocab()):
        raise UserError(f"{name} has other tokens than {model.name}. Give checkpoints of that one model.")
