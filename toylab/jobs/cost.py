"""What a job on a pretrained model will cost, said before it starts, and the time left while it runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pretrained_bridge.models import Model
from pretrained_bridge.pretrained import Pretrained
from toylab.reporting import Pace, clock
from toylab.study.study import Study
from toylab.tasks.task import Posed, Workload

WIDTH = 2048
ROWS_READ, ROWS_WRITTEN = 256, 16
"""About how many tokens share a matrix product, in a prompt and in a step of generation."""
REPEATS = 3
LONG_WORK = 1e11
"""In floating-point operations: a few seconds of one core."""


@dataclass(frozen=True)
class Speed:
    """Seconds for each token that a model reads, and for each that it writes."""

    read: float
    written: float

    @classmethod
    def measured(cls, parameters: int, device: torch.device, dtype: torch.dtype) -> "Speed":
        """From matrix products on this device, and no weights. Attention, which grows with length, is left out."""
        weights = torch.ones(WIDTH, WIDTH, device=device, dtype=dtype)

        def seconds(rows: int) -> float:
            states, start = weights[:rows], time.perf_counter()
            torch.nn.functional.linear(states, weights)[0, 0].item()  # Reading a number waits for a GPU.
            return (time.perf_counter() - start) / rows * parameters / weights.numel()

        return cls(*(min(seconds(rows) for _ in range(REPEATS)) for rows in (ROWS_READ, ROWS_WRITTEN)))


def cost_lines(cases: Sequence[tuple[str, Model, Posed]], behavior: bool, mechanisms: Sequence[Study]) -> list[str]:
    """What each mode of a model is about to do. A time is given only for long work that is done here."""
    lines = []
    for mode, model, posed in cases:
        lines += [f"{name}: {fact}" for name, fact in (model.facts() | dict(posed.facts)).items()]
        if behavior:
            lines.append(f"behavior, {mode}: {_describe(posed.behavior, model)}.")
        sharing: dict[Workload, list[str]] = {}
        for study in mechanisms:
            own = study.own_inputs(posed.task)
            sharing.setdefault(Workload.of(own) if own else posed.mechanisms, []).append(study.name)
        for work, names in sharing.items():
            once = _describe(work, model)
            lines.append(f"{', '.join(names)}, {mode}: {once}. That is one run; a sweep of heads or layers has many.")
    return list(dict.fromkeys(lines))


def _describe(work: Workload, model: Model) -> str:
    unit = "tokens" if isinstance(model, Pretrained) else "characters"
    size = f"{work.inputs:,} inputs, with about {work.read:,} {unit} to read and {work.written:,} to write"
    if not isinstance(model, Pretrained) or 2 * model.checkpoint.parameters * work.read < LONG_WORK:
        return size
    speed = Speed.measured(model.checkpoint.parameters, model.checkpoint.device, model.checkpoint.dtype)
    return f"{size}, which takes roughly {clock(work.read * speed.read + work.written * speed.written)} here"


class Countdown:
    """Turns progress through a grid of inputs, and through the passes of one part of a study, into time left."""

    def __init__(self, show: Callable[[str], None], now: Callable[[], float] = time.monotonic) -> None:
        self._show, self._grid, self._part = show, Pace(now), Pace(now)
        self._in_grid = ""

    def on_grid(self, share: float) -> None:
        left = self._grid.left(share)
        self._in_grid = f"; {share:.0%} of its inputs done, {left} left for this mode" if left and share < 1 else ""

    def on_pass(self, done: int, due: int) -> None:
        left = self._part.left(done / due)
        timing = f", {left} left" if left else ""
        self._show(f"pass {done} of {due}{timing} in this part{self._in_grid}")
