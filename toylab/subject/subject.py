"""Runs and continues examples under conditions, within a memory budget."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from toylab.subject.backend import Backend
from toylab.subject.branches import Branches, Prefix
from toylab.subject.interventions import Condition, Head, Read
from toylab.subject.journal import Journal, Tensors
from toylab.subject.plan import ABSENT, Plan, padded, unpadded
from toylab.subject.sampling import choose_tokens
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding

BRANCH_TOKENS = 256
"""Branches of one row attend over each other's masked slots, so only this many tokens of them share a pass."""
USUAL_OUTPUT = 16

Continuations = Sequence[Sequence[Sequence[int]]]
"""For each example, equally many sequences of tokens that could follow it."""


class Subject:
    """A model under study. `memory_mb` bounds a pass's working memory, down to one example at a time."""

    limit = ""

    def __init__(self, backend: Backend, memory_mb: float | None = None, journal: Journal | None = None) -> None:
        self.backend, self._journal, self._memory_mb = backend, journal, memory_mb
        self.layers = range(1, backend.layers + 1)
        self.reaching_layers = range(1, backend.last_writer)
        """The layers after which a state can still reach other tokens."""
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
        return self._gather(Plan(self.backend, examples, conditions, reads), "read", _read)

    def without_journal(self) -> "Subject":
        """For reads that are too bulky to be worth keeping."""
        return Subject(self.backend, self._memory_mb)

    @torch.no_grad()
    def unembed(self, states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        """The logits that these states would give after the last layer."""
        return self.backend.unembed(states.to(self.backend.device)).float().cpu()

    def repeatable(
        self, examples: Sequence[Example], reads: Mapping[str, Read], conditions: Sequence[Condition]
    ) -> list[tuple[list[int], slice, Callable[[], Tensors]]]:
        """`run_each` in parts that keep their prefixes, for edits whose values are being optimised in place.

        Each part has its conditions, its examples, and a function that runs it.
        """
        plan = Plan(self.backend, examples, conditions, reads)
        groups, batches = self._parts(plan)
        prefixes = [Prefix(self.backend, plan, rows) for rows in batches]

        def run(prefix: Prefix, group: list[int]) -> Tensors:
            return _read(Branches(prefix, group))

        return [(group, p.rows, functools.partial(run, p, group)) for p in prefixes for group in groups]

    def score_each(
        self, examples: Sequence[Example], continuations: Continuations, conditions: Sequence[Condition]
    ) -> Float[Tensor, "condition example continuation"]:
        """The log-probability of each whole continuation."""
        table = padded([tokens for options in continuations for tokens in options], ABSENT)
        table = table.unflatten(0, (len(examples), -1))

        def score(branches: Branches) -> Tensors:
            def log_probabilities(states: Tensor, tokens: Tensor) -> Tensor:
                every = self.backend.unembed(states).float().log_softmax(dim=2)
                index = tokens[:, None].expand(-1, branches.count, -1).to(every.device)
                return every.gather(2, index.clamp(min=0)).where(index != ABSENT, 0).cpu()

            options = table[branches.rows]
            totals = list(log_probabilities(branches.run_examples(), options[:, :, 0]).unbind(2))
            for index, option in enumerate(options.unbind(1)):
                with branches.detour():
                    for given, due in itertools.pairwise(option.unbind(1)):
                        if (due != ABSENT).any():
                            states = branches.run_next(given.clamp(min=0)[:, None].expand(-1, branches.count))
                            totals[index] = totals[index] + log_probabilities(states, due[:, None])[:, :, 0]
            return {"score": torch.stack(totals, dim=2).transpose(0, 1)}

        plan = Plan(self.backend, examples, conditions, {}, new_tokens=table.shape[2])
        return self._gather(plan, f"score {table.tolist()}", score)["score"]

    def generate(self, examples: Sequence[Example], decoding: Decoding, edits: Condition = ()) -> list[tuple[int, ...]]:
        """The tokens that follow each example, up to and including a stop token, or until the context is full."""
        return self.generate_each(examples, decoding, [edits])[0]

    @torch.no_grad()
    def generate_each(
        self, examples: Sequence[Example], decoding: Decoding, conditions: Sequence[Condition]
    ) -> list[list[tuple[int, ...]]]:
        """`generate` under each condition, as `[condition][example]`."""
        plan = Plan(self.backend, examples, conditions, {}, new_tokens=min(decoding.max_tokens, USUAL_OUTPUT))
        results: list[list[tuple[int, ...]]] = [[] for _ in conditions]
        purpose = f"generate {replace(decoding, force=None)} {decoding.force is None}"
        for chosen, _, result in self._passes(plan, purpose, functools.partial(self._continue, decoding)):
            for outputs in result["tokens"]:
                for condition, output in zip(chosen, unpadded(outputs), strict=True):
                    results[condition].append(output)
        return results

    def _continue(self, decoding: Decoding, branches: Branches) -> Tensors:
        examples, numbers = branches.plan.examples[branches.rows], range(len(branches.plan.examples))[branches.rows]
        budgets = [min(decoding.max_tokens, self.max_positions + 1 - len(example.tokens)) for example in examples]
        outputs: list[list[list[int]]] = [[[] for _ in range(branches.count)] for _ in examples]
        unfinished = [(row, branch) for row in range(len(examples)) for branch in range(branches.count)]
        states = branches.run_examples()
        for step in itertools.count(1):
            chosen = choose_tokens(self.backend.unembed(states), decoding.sampling, numbers, step).tolist()
            for row, branch in unfinished:
                forced = decoding.force(examples[row], outputs[row][branch]) if decoding.force else None
                if forced is not None:
                    chosen[row][branch] = forced
                outputs[row][branch].append(chosen[row][branch])
            unfinished = [(r, b) for r, b in unfinished if chosen[r][b] not in decoding.stop and step < budgets[r]]
            if not unfinished:
                break
            states = branches.run_next(torch.tensor(chosen))
        return {
            "tokens": padded([output for row in outputs for output in row], ABSENT).unflatten(0, (len(outputs), -1))
        }

    def _gather(self, plan: Plan, purpose: str, work: Callable[[Branches], Tensors]) -> Tensors:
        """The results of all passes, each `[branch, row, ...]`, as `[condition, example, ...]`."""
        results: Tensors = {}
        with torch.set_grad_enabled(any(torch.as_tensor(edit.value).requires_grad for edit in plan.edits())):
            for chosen, rows, result in self._passes(plan, purpose, work):
                for name, values in result.items():
                    if name not in results:
                        results[name] = values.new_empty(len(plan.conditions), len(plan.examples), *values.shape[2:])
                    results[name][chosen, rows] = values
        return results

    def _parts(self, plan: Plan) -> tuple[list[list[int]], list[slice]]:
        groups, row_tokens = _groups(plan)
        size = max(1, self._token_budget // row_tokens)
        return groups, [slice(first, first + size) for first in range(0, len(plan.examples), size)]

    def _passes(
        self, plan: Plan, purpose: str, work: Callable[[Branches], Tensors]
    ) -> Iterator[tuple[list[int], slice, Tensors]]:
        """Do some work for each batch of examples and each group of conditions, unless the journal has its result."""
        groups, batches = self._parts(plan)
        journal = None if torch.is_grad_enabled() else self._journal
        request = f"{purpose} {plan.digest()}" if journal else ""

        @functools.lru_cache(maxsize=1)
        def prefix(start: int, stop: int) -> Prefix:
            return Prefix(self.backend, plan, slice(start, stop))

        def compute(rows: slice, group: list[int]) -> Tensors:
            return work(Branches(prefix(rows.start, rows.stop), group))

        for done, (rows, group) in enumerate(itertools.product(batches, groups), start=1):
            if group is groups[0]:
                prefix.cache_clear()  # Before the next is made, or two would be held at once.
            if journal is None:
                yield group, rows, compute(rows, group)
            else:
                yield group, rows, journal.recall(f"{request} {rows} {group}", functools.partial(compute, rows, group))
                journal.on_progress(done, len(batches) * len(groups))


def _read(branches: Branches) -> Tensors:
    branches.run_examples()
    return branches.readings


def _groups(plan: Plan) -> tuple[list[list[int]], int]:
    """Groups of conditions that recompute about as much, and the most tokens that a row then holds."""
    widths = ((plan.lengths - plan.starts).amax(dim=1) + plan.new_tokens).tolist()
    groups: list[list[int]] = [[]]
    for condition in sorted(range(len(widths)), key=widths.__getitem__):
        group, width = groups[-1], widths[condition]
        if group and ((len(group) + 1) * width > BRANCH_TOKENS or width > 2 * widths[group[0]]):
            groups.append([])
        groups[-1].append(condition)
    return groups, int(plan.starts.max()) + max(len(group) * widths[group[-1]] for group in groups)
