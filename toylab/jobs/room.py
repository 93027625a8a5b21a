"""Whether the host and the disks have room for a pretrained model's studies, found before its weights are loaded.

Passes are made as small as the device needs. What cannot be divided is counted here: the inputs, the prompts that
`behavior` stores, and the states that a study keeps to fit probes on.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

from pretrained_bridge.models import Model
from pretrained_bridge.pretrained import Pretrained
from toylab.budget import free_bytes, free_disk_bytes
from toylab.errors import NotMeasurable, UserError
from toylab.study.study import Context, StatesKept, Study, StudySettings
from toylab.subject import Generator
from toylab.tasks.task import Posed

HOST = torch.device("cpu")
ON_THE_HOST = "of the host's memory"
ONLY_GENERATE = ("behavior", "laws")
"""The studies that need no activations."""
TOKEN_BYTES = 36
"""Of a token in an `Example`: one of Python's integers, and a pointer to it."""
CHARACTERS_PER_TOKEN = 3
"""Prose has more, in every tokenizer."""


def check_room(
    modes: Sequence[tuple[Model, Posed]], studies: Sequence[Study], settings: StudySettings, out: Path
) -> None:
    """Raises a `UserError` for the first thing that would not fit."""
    if any(study.name == "behavior" for study in studies):
        text = sum(posed.behavior.read * _characters_per_unit(model) for model, posed in modes)
        _require(text, free_disk_bytes(out), "behavior", f"in {out}", "Give an out on a larger disk")
        _require(text, free_bytes(HOST), "behavior", ON_THE_HOST, "Use fewer or shorter inputs")
    local = [(model, posed) for model, posed in modes if isinstance(model, Pretrained)]
    if all(study.name in ONLY_GENERATE for study in studies):
        return

    free = free_bytes(HOST) - max((model.checkpoint.host_bytes() for model, _ in local), default=0)
    inputs = sum(TOKEN_BYTES * posed.mechanisms.read for _, posed in local)
    _require(inputs, free, "Holding the inputs", ON_THE_HOST, "Use fewer or shorter ones")
    for study in studies:
        for model, posed in local:
            in_memory, on_disk = bytes_kept(study, model, posed, settings)
            fewer = "Use fewer inputs, or leave that study out"
            _require(in_memory, free - inputs, study.name, ON_THE_HOST, fewer)
            temporary = Path(tempfile.gettempdir())
            larger = "Set TMPDIR to a larger disk, or use fewer inputs"
            _require(on_disk, free_disk_bytes(temporary), study.name, f"in {temporary}", larger)


def bytes_kept(study: Study, model: Pretrained, posed: Posed, settings: StudySettings) -> tuple[int, int]:
    """What a study's states take in the host's memory, and in the temporary folder."""
    config = model.checkpoint.config.get_text_config()
    without_the_model = Context(cast(Generator, None), posed.task, settings)
    try:
        kept = study.states_kept(without_the_model, config.num_hidden_layers)
    except NotMeasurable:
        kept = StatesKept()
    state_bytes = torch.float32.itemsize * config.hidden_size
    return kept.in_memory * state_bytes, kept.on_disk * state_bytes


def _characters_per_unit(model: Model) -> int:
    """A server's inputs are measured in characters already."""
    return CHARACTERS_PER_TOKEN if isinstance(model, Pretrained) else 1


def _require(needed: float, free: float, what: str, where: str, remedy: str) -> None:
    free = max(free, 0)
    if needed > free:
        raise UserError(
            f"{what} needs at least {needed / 1e9:.3g} GB {where}, and {free / 1e9:.3g} GB are free for it. {remedy}."
        )
