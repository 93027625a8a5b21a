"""`dry_run=true`: what each study of a pretrained model will cost, found without its weights.

The studies' own code is run on a `HollowSubject`, which counts their passes. The time of a pass follows from its
arithmetic and the bytes that it reads, at rates that are measured here on one large matrix.
"""

import copy
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import pandas as pd
import psutil
import torch

from pretrained_bridge.cpu_products import product
from pretrained_bridge.models import Model
from pretrained_bridge.pretrained import Pretrained
from toylab.errors import NotMeasurable
from toylab.jobs.progress import working
from toylab.reporting import clock
from toylab.study.analysis import Case
from toylab.study.study import Context, Study
from toylab.study.tables import Row
from toylab.subject.hollow import HollowSubject, Notebook, Pass, Shape, Tally

PLAN = "plan.csv"
THINKING_TOKENS = 1000
"""The length that is assumed for a model's own reasoning, unless that is over a quarter of the longest allowed."""
MATRIX_WIDTH = 4096
MATRIX_ROWS = {"cpu": 128, "cuda": MATRIX_WIDTH}
REPEATS = 3
BLOCK_SECONDS = 7e-4
"""What Python takes to start one block's kernels. A GPU works meanwhile, and a CPU does not."""
REPLAYED_BLOCK_SECONDS = 1e-4
"""What a block's small kernels add to a step of generation that a GPU replays."""


@dataclass(frozen=True)
class Speed:
    """What a device does in a second."""

    operations: float
    bytes_read: float
    is_gpu: bool

    def seconds(self, work: Pass) -> float:
        busy = work.operations / self.operations + work.bytes_read / self.bytes_read
        if not self.is_gpu:
            return busy + work.blocks * BLOCK_SECONDS
        if work.is_step:
            return busy + work.blocks * REPLAYED_BLOCK_SECONDS
        return max(busy, work.blocks * BLOCK_SECONDS)


@cache
def measured_speed(device: torch.device, dtype: torch.dtype) -> Speed:
    """From the product of a matrix with many rows, which waits for arithmetic, and with one, which waits for memory."""
    # A GPU multiplies equal numbers faster than it does real weights.
    weights = torch.randn(MATRIX_WIDTH * (16 if device.type == "cuda" else 1), MATRIX_WIDTH, device=device, dtype=dtype)

    def seconds(rows: int) -> float:
        start = time.perf_counter()
        product(weights[:rows], weights)[0, 0].item()  # Reading a number waits for a GPU.
        return time.perf_counter() - start

    rows = MATRIX_ROWS[device.type]
    of_many = min(seconds(rows) for _ in range(REPEATS))
    of_one = min(seconds(1) for _ in range(REPEATS))
    return Speed(2 * rows * weights.numel() / of_many, weights.nbytes / of_one, device.type == "cuda")


class DryRun:
    """Opens hollow models in place of real ones, and counts what each study asks of them."""

    def __init__(self, memory_mb: float | None) -> None:
        self._memory_mb = memory_mb
        self._tally = Tally(self._seconds)
        self._journals: dict[str, Notebook] = defaultdict(Notebook)
        self._shape: Shape
        self._copies = 1

    def open(self, model: Model) -> HollowSubject:
        assert isinstance(model, Pretrained)
        self._shape = model.checkpoint.shape()
        subject = HollowSubject(self._shape, self._tally, self._memory_mb, self._journals[model.identity()])
        subject.filler = model.text_tokenizer.encode("a\n").tokens[-1]
        return subject

    def plan(self, studies: Sequence[Study], cases: Sequence[Case], kept: Callable[[Study, Case], int]) -> pd.DataFrame:
        """A row for each study and mode. Work that several studies share is counted for the first.

        `kept` gives the bytes of the states that a study holds in copies of its own, which a tally cannot see.
        """
        rows = []
        for study in studies:
            for case in cases:
                with working(f"planning {study.name} of {case.label.name}"):
                    cost = self._cost(study, case, kept(study, case))
                rows.append({"study": study.name, "mode": case.label.mode} | cost)
        return pd.DataFrame(rows)

    def _cost(self, study: Study, case: Case, kept: int) -> Row:
        tally, context = self._tally, self._context(case)
        tally.restart()
        self._copies = 1
        only_measuring = copy.copy(study)
        vars(only_measuring)["estimate"] = lambda tables: iter(())
        try:
            only_measuring.run(context)
        except NotMeasurable as reason:
            context.notes.append(f"Counted up to where it stopped: {reason}")
        except Exception as error:  # A user's study may need real activations.
            context.notes.append(f"Counted up to where it stopped: on random readings it raised {error!r}.")
        return {
            "passes": tally.passes,
            "tokens_read": tally.tokens_read,
            "tokens_written": tally.tokens_written,
            "device_gb": round((self._copies * self._shape.weight_bytes + tally.device_bytes) / 1e9, 3),
            "host_gb": round((psutil.Process().memory_info().rss + max(tally.host_bytes, kept)) / 1e9, 3),
            "seconds": round(tally.seconds, 1),
            "assumed_output_tokens": tally.longest_output,
            "note": " ".join(dict.fromkeys(context.notes)),
        }

    def _context(self, case: Case) -> Context:
        context = case.open()
        subject = context.subject
        assert isinstance(subject, HollowSubject)
        thinks = case.label.mode == "thinking" and context.task.chooses_trace
        subject.least_output = min(THINKING_TOKENS, context.task.decoding.max_tokens // 4) if thinks else 0
        return replace(context, untrained=self._untrained)

    def _untrained(self) -> HollowSubject:
        if 2 * self._shape.weight_bytes > self._shape.free_bytes:
            raise NotMeasurable("A second copy of the model would not fit.")
        self._copies = 2
        return HollowSubject(self._shape, self._tally, self._memory_mb)

    def _seconds(self, work: Pass) -> float:
        return measured_speed(self._shape.device, self._shape.keys[1].dtype).seconds(work)

    def show(self, plan: pd.DataFrame) -> None:
        """Print the plan, with its totals and what it assumes."""
        sums = plan[["passes", "tokens_read", "tokens_written", "seconds"]].sum()
        total = {"study": "all", "mode": "", **sums, **plan[["device_gb", "host_gb"]].max()}
        shown = pd.concat([plan[plan["passes"] > 0], pd.DataFrame([total])])
        counts = {name: shown[name].map("{:,.0f}".format) for name in ("passes", "tokens_read", "tokens_written")}
        shown = shown.assign(**counts, time=shown["seconds"].map(clock))
        lines = [shown[["study", "mode", *counts, "device_gb", "host_gb", "time"]].round(1).to_string(index=False)]

        longest = plan.groupby("mode", sort=False)["assumed_output_tokens"].max()
        lengths = ", ".join(f"{tokens:,} tokens in {mode}" for mode, tokens in longest.items())
        lines.append(f"It assumes right outputs, of up to {lengths}. The times are rough, and are the model's alone.")
        lines += [f"{row.study}, {row.mode}: {row.note}" for row in plan[plan["note"] != ""].itertuples()]
        if total["device_gb"] > (free := self._shape.free_bytes / 1e9):
            lines.append(f"Warning: only {free:.1f} GB are free on {self._shape.device}.")
        print("\n".join(lines), file=sys.stderr)
