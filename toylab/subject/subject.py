"""Runs and continues examples under conditions, within a memory budget."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.subject.backend import Backend
from toylab.subject.branches import Branches, Prefix
from toylab.subject.interventions import Condition, Head, Read
from toylab.subject.plan import Plan
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding

BRANCH_TOKENS = 256
"""Branches of one row attend over each other's masked slots, so only this many tokens of them share a pass."""
USUAL_OUTPUT = 16


class Subject:
    """A model under study. `memory_mb` bounds a pass's working memory, down to one example at a time."""

    def __init__(self, backend: Backend, memory_mb: float | None = None) -> None:
        self.backend = backend
        self.layers = range(1, backend.layers + 1)
        self.heads = [Head(layer, head) for layer in self.layers for head in range(1, backend.heads + 1)]
        self.max_positions = backend.max_positions
        memory_mb = memory_mb or (256 if backend.device.type == "cpu" else 4096)
        # For each token: keys and values in every layer, and about 16 vectors of one block's workings.
        self._token_budget = int(memory_mb * 2**20) // (4 * backend.width * (2 * backend.layers + 16))

    def run(self, examples: Sequence[Example], reads: Mapping[str, Read], edits: Condition = ()) -> dict[str, Tensor]:
        """What each read asks for, as `[example, position, ...]`. A read sees the edits at its own site."""
        return {name: values[0] for name, values in self.run_each(examples, reads, [edits]).items()}

    def run_each(
        self, examples: Sequence[Example], reads: Mapping[str, Read], conditions: Sequence[Condition]
    ) -> dict[str, Tensor]:
        """`run` under each condition, as `[condition, example, position, ...]`."""
        plan = Plan(self.backend, examples, conditions, reads)
        depth = max(self.backend.layers if read.site == "logits" else read.layer for read in reads.values())
        results: dict[str, Tensor] = {}
        with torch.set_grad_enabled(any(torch.as_tensor(edit.value).requires_grad for edit in plan.edits())):
            for chosen, branches in self._passes(plan, depth, new_tokens=0):
                branches.run_examples()
                for name, reading in branches.readings.items():
                    if name not in results:
                        results[name] = reading.new_empty(len(conditions), len(examples), *reading.shape[2:])
                    results[name][chosen, branches.rows] = reading
        return results

    def generate(self, examples: Sequence[Example], decoding: Decoding, edits: Condition = ()) -> list[tuple[int, ...]]:
        """The tokens that follow each example, up to and including a stop token."""
        return self.generate_each(examples, decoding, [edits])[0]

    @torch.no_grad()
    def generate_each(
        self, examples: Sequence[Example], decoding: Decoding, conditions: Sequence[Condition]
    ) -> list[list[tuple[int, ...]]]:
        """`generate` under each condition, as `[condition][example]`."""
        plan = Plan(self.backend, examples, conditions, {})
        results: list[list[tuple[int, ...]]] = [[] for _ in conditions]
        for chosen, branches in self._passes(plan, self.backend.layers, min(decoding.max_tokens, USUAL_OUTPUT)):
            for outputs in self._continue(branches, decoding):
                for condition, output in zip(chosen, outputs, strict=True):
                    results[condition].append(tuple(output))
        return results

    def _continue(self, branches: Branches, decoding: Decoding) -> list[list[list[int]]]:
        examples = branches.plan.examples[branches.rows]
        outputs: list[list[list[int]]] = [[[] for _ in range(branches.count)] for _ in examples]
        unfinished = [(row, branch) for row in range(len(examples)) for branch in range(branches.count)]
        states = branches.run_examples()
        for step in range(1, decoding.max_tokens + 1):
            chosen = _choose(self.backend.unembed(states), decoding, branches.rows.start, step).tolist()
            for row, branch in unfinished:
                forced = decoding.force(examples[row], outputs[row][branch]) if decoding.force else None
                if forced is not None:
                    chosen[row][branch] = forced
                outputs[row][branch].append(chosen[row][branch])
            unfinished = [(row, branch) for row, branch in unfinished if chosen[row][branch] not in decoding.stop]
            if not unfinished or step == decoding.max_tokens:
                break
            states = branches.run_next(torch.tensor(chosen))
        return outputs

    def _passes(self, plan: Plan, depth: int, new_tokens: int) -> Iterator[tuple[list[int], Branches]]:
        """Cut the examples into batches, and the conditions into groups that recompute about as much."""
        widths = ((plan.lengths - plan.starts).amax(dim=1) + new_tokens).tolist()
        groups: list[list[int]] = [[]]
        for condition in sorted(range(len(widths)), key=widths.__getitem__):
            group, width = groups[-1], widths[condition]
            if group and ((len(group) + 1) * width > BRANCH_TOKENS or width > 2 * widths[group[0]]):
                groups.append([])
            groups[-1].append(condition)
        row_tokens = int(plan.starts.max()) + max(len(group) * widths[group[-1]] for group in groups)
        batch = max(1, self._token_budget // row_tokens)
        for first in range(0, len(plan.examples), batch):
            prefix = Prefix(self.backend, plan, slice(first, first + batch), depth)
            for group in groups:
                yield group, Branches(prefix, group)


def _choose(
    logits: Float[Tensor, "row branch vocabulary"], decoding: Decoding, first_example: int, step: int
) -> Int[Tensor, "row branch"]:
    """Gumbel-max sampling. The noise depends on the example and the step, not on the batch or the condition."""
    if decoding.temperature:
        rows = range(first_example, first_example + len(logits))
        noise = np.stack(
            [np.random.default_rng([decoding.seed, row, step]).gumbel(size=logits.shape[2]) for row in rows]
        )
        logits = logits.float().cpu() / decoding.temperature + torch.from_numpy(noise)[:, None]
    return logits.argmax(dim=2)
