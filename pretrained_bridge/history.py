"""A model at several steps of its training: revisions on the Hub, or folders."""

import re
from dataclasses import replace
from pathlib import Path

from pretrained_bridge.pretrained import Pretrained
from pretrained_bridge.settings import HfSettings
from toylab.errors import UserError

STEP = re.compile(r"(?:(?:step|checkpoint|iter)\D?|^(?=\d+$))(\d+)", re.IGNORECASE)


def checkpoints_of(model: Pretrained, hf: HfSettings, device: str) -> dict[int, Pretrained]:
    """Those that `hf.checkpoints` names, by step, with no weights loaded. They read `model`'s tokens."""
    by_step: dict[int, Pretrained] = {}
    for name in hf.checkpoints:
        folder = Path(name).expanduser()
        if not folder.is_dir() and Path(hf.name).is_dir():
            raise UserError(f"hf.checkpoints names {name}, which is no folder. Only a model on the Hub has revisions.")
        place = replace(hf, name=str(folder), revision=None) if folder.is_dir() else replace(hf, revision=name)
        if (step := _step(name)) in by_step:
            raise UserError(f"hf.checkpoints has step {step} twice. Give each step once.")
        by_step[step] = Pretrained(place, device=device)
        _check_same_tokens(model, by_step[step], name)
        by_step[step].checkpoint.tokenizer = model.tokenizer
    return dict(sorted(by_step.items()))


def _step(name: str) -> int:
    if not (found := STEP.search(Path(name).name)):
        raise UserError(
            f"hf.checkpoints names {name}, which does not say its step. Use names such as step1000 or checkpoint-500."
        )
    return int(found[1])


def _check_same_tokens(model: Pretrained, other: Pretrained, name: str) -> None:
    """A trainer's folder may hold no tokenizer, and then the vocabulary's size is all that can be compared."""
    sizes = {each.checkpoint.config.get_text_config().vocab_size for each in (model, other)}
    has_tokenizer = Path(other.name, "tokenizer.json").is_file()
    if len(sizes) > 1 or (has_tokenizer and other.tokenizer.get_vocab() != model.tokenizer.get_vocab()):
        raise UserError(f"{name} has other tokens than {model.name}. Give checkpoints of that one model.")
