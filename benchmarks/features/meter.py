"""Measures a piece of work and the model passes in it. As a script: `meter.py RESULT.json SCRIPT ARGUMENTS...`."""

import json
import resource
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from toylab.circuits import attribution
from toylab.circuits.edge_patching import EdgePatcher
from toylab.model import Decoder, Hook
from toylab.subject import Subject
from toylab.subject.parts import BlockParts, Projection

Row = dict[str, Any]

PASSES: list[tuple[object, str]] = [
    (Decoder, "run"),
    (Decoder, "unembed"),
    (torch.autograd, "backward"),
    (torch.autograd, "grad"),
    # A search for a circuit runs the model part by part.
    (attribution, "_forward"),
    (EdgePatcher, "_head"),
    (EdgePatcher, "_mlp"),
]
PRODUCTS = [
    (nn.Linear, "__call__", 1),
    (Projection, "of_stream", 1),
    (Projection, "of_streams", 1),
    (BlockParts, "output_of_head", 1),
    (BlockParts, "attention_output", 2),
]
"""The methods that multiply by weights, each with the number of its input's last axes that are summed over."""


@dataclass
class Meter:
    seconds: float = 0.0
    """Inside passes."""
    products: int = 0
    """Of an activation and a weight, inside passes. Each gradient that will be taken counts as many again."""
    _in_a_pass: bool = False

    @contextmanager
    def attached(self) -> Iterator["Meter"]:
        with ExitStack() as stack:
            for owner, name in PASSES:
                stack.enter_context(mock.patch.object(owner, name, self._timed(getattr(owner, name))))
            for owner, name, axes in PRODUCTS:
                stack.enter_context(mock.patch.object(owner, name, self._counted(getattr(owner, name), axes)))
            yield self

    def _timed(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def timed(*arguments: Any, **options: Any) -> Any:
            if self._in_a_pass:
                return run(*arguments, **options)
            self._in_a_pass, began = True, time.process_time()
            try:
                return run(*arguments, **options)
            finally:
                self._in_a_pass = False
                self.seconds += time.process_time() - began

        return timed

    def _counted(self, multiply: Callable[..., Tensor], axes: int) -> Callable[..., Tensor]:
        def counted(part: Any, x: Tensor, *others: Any) -> Tensor:
            result = multiply(part, x, *others)
            if self._in_a_pass:
                is_trained = isinstance(part, nn.Linear) and part.weight.requires_grad
                gradients = x.requires_grad + is_trained if result.requires_grad else 0
                self.products += result.numel() * x.shape[-axes:].numel() * (1 + gradients)
            return result

        return counted


def measure(work: Callable[[], object], subject: Subject) -> Row:
    with Meter().attached() as meter:
        began = time.process_time()
        work()
        seconds = time.process_time() - began
    peak = megabytes(resource.getrusage(resource.RUSAGE_SELF))
    return {"seconds": seconds, "peak_mb": peak} | floors(meter.seconds, meter.products, subject)


def megabytes(usage: resource.struct_rusage) -> int:
    return round(usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


@torch.no_grad()
def floors(seconds: float, products: int, subject: Subject) -> Row:
    """The plain pass is timed now, as a shared machine's speed drifts."""
    if not products:
        return {}
    tokens = torch.arange(24 * 96).view(24, 96) % subject.vocabulary_size
    rounds = []
    for _ in range(3):
        with Meter().attached() as plain:
            subject.backend.forward(tokens, torch.arange(96)[None], Hook(), ())
        rounds.append(plain.seconds)
    share = products / plain.products
    return {"passes": seconds, "plain": share * min(rounds), "tokens": round(share * tokens.numel())}


if __name__ == "__main__":
    result, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    with Meter().attached() as whole:
        runpy.run_path(sys.argv[0], run_name="__main__")
    result.write_text(json.dumps([whole.seconds, whole.products]))
