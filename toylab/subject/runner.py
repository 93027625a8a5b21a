"""Carries out a plan, batch by batch, and leaves out whatever a journal has already.

The journal keeps results by example and condition, and not by batch. So a job that comes back with another memory
budget, or on a fuller device, still repeats nothing. It keeps nothing that depends on a user's function, such as
an edit's `combine` or a decoding's `force`: no hash can see the variables that one reads.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch

from toylab.budget import Budget
from toylab.subject.branches import Branches, LastStates
from toylab.subject.generation import Output, Writer
from toylab.subject.journal import Journal, Tensors
from toylab.subject.places import ABSENT, padded, unpadded
from toylab.subject.plan import Plan
from toylab.subject.prefix import Prefix, Prefixes, PromptMemory
from toylab.subject.schedule import cached_numbers, schedule, schedule_writing, tokens_at_once
from toylab.subject.sequential import branches_of

Work = Callable[[Branches], Tensors]
"""What is done with some conditions on some examples. Each result is `[branch, row, ...]`."""
PLACE = "conditions and examples"
"""The name under which a stored part says where it belongs."""


@dataclass(frozen=True)
class Runner:
    plan: Plan
    budget: Budget
    journal: Journal | None
    memory: PromptMemory | None

    @cached_property
    def prefixes(self) -> Prefixes:
        return Prefixes(self.plan, self.useful_memory(), tokens_at_once(self.plan.backend, self.budget))

    def useful_memory(self) -> PromptMemory | None:
        """Long prompts that do not all fit would only push each other out. They start from each other instead."""
        fit = int(self.plan.lengths.sum()) * cached_numbers(self.plan) <= self.budget.numbers
        return self.memory if fit or not self.plan.handed_on.any() else None

    def gather(self, purpose: str, work: Work) -> Tensors:
        """The results of some work for all conditions and examples, as `[condition, example, ...]`."""
        shape = len(self.plan.conditions), len(self.plan.examples)
        results: Tensors = {}
        for group, rows, part in self._parts(purpose, work):
            for name, values in part.items():
                if name not in results:
                    results[name] = values.new_empty(*shape, *values.shape[2:])
                results[name][group, rows] = values
        return results

    def _parts(self, purpose: str, work: Work) -> Iterator[tuple[list[int], slice, Tensors]]:
        plan = self.plan
        journal = None if torch.is_grad_enabled() or plan.has_users_edits() else self.journal
        request = f"{purpose} {plan.digest()}" if journal else ""
        done = torch.zeros(len(plan.conditions), len(plan.examples), dtype=torch.bool)
        for part in journal.parts(request) if journal else ():
            *group, start, stop = part.pop(PLACE).tolist()
            done[group, start:stop] = True
            yield group, slice(start, stop), part

        groups, batches = schedule(plan, self.budget)
        for rows in batches:
            due = [group for group in groups if not done[group, rows].all()]
            prefix = cache(partial(self.prefixes.of, rows))
            for group in due:
                part = work(branches_of(prefix(), group))
                yield group, rows, part
                if journal:
                    journal.keep(request, part | {PLACE: torch.tensor([*group, rows.start, rows.stop])})
                    done[group, rows] = True
                    journal.on_progress(int(done.sum()), done.numel())

    def write(self, writer: Writer, examples: Sequence[int]) -> dict[tuple[int, int], Output]:
        """The output for each condition and each of these examples."""
        plan, decoding = self.plan, writer.decoding
        journal = None if decoding.force or plan.has_users_edits() else self.journal
        request = f"generate {decoding} {writer.known} {plan.digest()}" if journal else ""
        outputs: dict[tuple[int, int], Output] = {}
        for part in journal.parts(request) if journal else ():
            outputs |= zip(map(tuple, part[PLACE].tolist()), unpadded(part["tokens"]), strict=True)

        conditions = range(len(plan.conditions))
        due = [example for example in examples if any((condition, example) not in outputs for condition in conditions)]
        total = len(conditions) * len(examples) * decoding.max_tokens
        for group, finished in self._write(writer, due, outputs):
            outputs |= finished
            if journal and finished:
                tokens = padded(list(finished.values()), ABSENT)
                journal.keep(request, {PLACE: torch.tensor(list(finished)), "tokens": tokens})
            if journal:
                done = len(outputs) + len(group) * writer.share_written()
                begun = len(outputs) + len(group) * sum(bool(row.writing) for row in writer.rows)
                steps_left = writer.steps_left() if begun >= len(conditions) * len(examples) else None
                journal.on_progress(min(total, int(done * decoding.max_tokens)), total, steps_left)
        return outputs

    def _write(
        self, writer: Writer, examples: list[int], done: dict[tuple[int, int], Output]
    ) -> Iterator[tuple[list[int], dict[tuple[int, int], Output]]]:
        """After each step, the group of conditions at work and the outputs that have just ended."""
        if not examples:
            return
        writing = schedule_writing(self.plan, examples, writer.decoding.max_tokens, self.budget)
        for batches in writing.rounds:
            kept: dict[int, Prefix] | None = {} if len(writing.groups) > 1 else None
            for group in writing.groups:
                due = [batch for batch in batches if any((c, example) not in done for c in group for example in batch)]
                for rows in writer.write(due, partial(self._read, group, kept), writing.rows):
                    cells = ((row, branch, condition) for row in rows for branch, condition in enumerate(group))
                    yield group, {(condition, row.example): tuple(row.outputs[b]) for row, b, condition in cells}

    def _read(self, group: list[int], kept: dict[int, Prefix] | None, batch: list[int]) -> tuple[Branches, LastStates]:
        """`kept` has the prefixes that other groups will need too, each under its batch's first example."""
        prefix = (kept or {}).get(batch[0]) or self.prefixes.of(batch)
        if kept is not None:
            kept[batch[0]] = prefix
        branches = branches_of(prefix, group)
        return branches, branches.run_examples()
