"""Writes outputs, for many examples and conditions at once.

1. The prompts are read a few at a time, and each becomes a row of one pool. A row has a branch for each condition.
2. A step writes one token in every branch of every row.
3. A row that has finished gives its place to the next prompt. When no prompt is waiting, finished rows are dropped.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from toylab.subject.arguments import token_ids, whole_number
from toylab.subject.backend import Backend
from toylab.subject.branches import Branches, LastStates
from toylab.subject.errors import NotFinite
from toylab.subject.replay import Stepper
from toylab.subject.sampling import Logits, choose_tokens, noise_names
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding

IDLE_SHARE = {"cpu": 0.25, "cuda": 0.4}
"""Dropping rows copies the cache, so it waits until this share of them has finished."""
IDLE_BYTES_ON_A_GPU = 2**30
"""There it also costs a new graph, and saves only the reading of those rows' cache."""

Output = tuple[int, ...]
ReadPrompts = Callable[[list[int]], tuple[Branches, LastStates]]
"""Runs the examples with these indices up to their last tokens."""


@dataclass
class Row:
    """One example's outputs. `writing` lists the branches that have not finished, which have `length` tokens each."""

    example: int
    outputs: list[list[int]]
    writing: list[int]
    length: int
    limit: int


class Writer:
    """Continues some examples. For any of them, `known` may have the output's first tokens, which are then read."""

    def __init__(
        self,
        backend: Backend,
        examples: Sequence[Example],
        decoding: Decoding,
        known: Mapping[int, Output] | None = None,
    ) -> None:
        self._backend = backend
        self._examples = examples
        self.decoding = decoding
        self.known = known or {}
        self._noise = noise_names(examples) if decoding.sampling.temperature else [""] * len(examples)
        self.rows: list[Row] = []
        """The pool's rows, finished or not."""

    def to_read(self) -> list[Example]:
        """The examples, each with what is known of its output."""
        return [
            replace(example, tokens=example.tokens + self.known[index]) if self.known.get(index) else example
            for index, example in enumerate(self._examples)
        ]

    def write(self, batches: Iterable[list[int]], read: ReadPrompts, most_rows: int) -> Iterator[list[Row]]:
        """After each batch of prompts and each step, yields the rows that have just finished."""
        with closing(Stepper()) as stepper:
            yield from self._write(deque(batches), read, most_rows, stepper)

    def _write(
        self, waiting: deque[list[int]], read: ReadPrompts, most_rows: int, stepper: Stepper
    ) -> Iterator[list[Row]]:
        pool = None
        self.rows = []
        while True:
            busy = [place for place, row in enumerate(self.rows) if row.writing]
            if not busy:
                pool = None  # Frees its cache before more prompts are read.
            if waiting and len(busy) + len(waiting[0]) <= most_rows:
                arriving, states = read(waiting.popleft())
                rows = [self._new_row(example, arriving.count) for example in arriving.examples.tolist()]
                finished = self._choose(rows, states)
                if pool is None:
                    pool, self.rows = arriving, rows
                elif len(finished) < len(rows):
                    wanted = min(most_rows, len(busy) + len(rows) + sum(map(len, waiting)))
                    self._admit(pool, arriving, rows, busy, wanted)
                del arriving  # The pool has its own copy of the keys and values.
                yield finished
            elif pool is not None:
                if _worth_dropping(pool, 1 - len(busy) / len(self.rows)):
                    pool.keep_rows(torch.tensor(busy))
                    self.rows = [self.rows[place] for place in busy]
                tokens = torch.tensor([[output[-1] for output in row.outputs] for row in self.rows])
                writing = [row.writing for row in self.rows]
                yield self._choose(self.rows, stepper.step(pool, tokens, writing, self.steps_left()))
            else:
                return

    def share_written(self) -> float:
        """The unfinished rows, each counted by the share of its limit that steps have written."""
        return sum((row.length - 1) / row.limit for row in self.rows if row.writing)

    def steps_left(self) -> int:
        """At most, for the rows that are in the pool."""
        return max((row.limit - row.length for row in self.rows if row.writing), default=0)

    def _checked(self, forced: object) -> int:
        (token,) = token_ids(whole_number(forced, "force"), "What force gave", self._backend.vocabulary_size)
        return token

    def _new_row(self, example: int, branches: int) -> Row:
        known = self.known.get(example, ())
        room = self._backend.max_positions + 1 - len(self._examples[example].tokens)
        outputs = [list(known) for _ in range(branches)]
        return Row(example, outputs, list(range(branches)), len(known), min(self.decoding.max_tokens, room))

    def _admit(self, pool: Branches, arriving: Branches, rows: list[Row], busy: list[int], wanted: int) -> None:
        """Put new rows in the places of finished ones. If the pool must be rebuilt, it gets `wanted` rows."""
        if len(self.rows) - len(busy) < len(rows) or not pool.can_take(arriving, torch.tensor(busy)):
            spare = wanted - len(busy)
            pool.keep_rows(torch.tensor(busy + busy[:1] * spare), least_slots=len(arriving.slots))
            idle = replace(self.rows[busy[0]], writing=[])
            self.rows = [self.rows[place] for place in busy] + [idle] * spare
        free = [place for place, row in enumerate(self.rows) if not row.writing][: len(rows)]
        pool.take(arriving, torch.tensor(free))
        for place, row in zip(free, rows, strict=True):
            self.rows[place] = row

    def _choose(self, rows: Sequence[Row], states: LastStates) -> list[Row]:
        """Add a token to every unfinished output. Returns the rows that have finished with it."""
        force, stop = self.decoding.force, self.decoding.stop
        draws = [(self._noise[row.example], row.length) for row in rows]
        logits = self._backend.unembed(states)
        _check_numbers(logits, rows)
        chosen = choose_tokens(logits, self.decoding.sampling, draws).tolist()
        finished = []
        for row, tokens in zip(rows, chosen, strict=True):
            if not row.writing:
                continue
            for branch in row.writing:
                output = row.outputs[branch]
                forced = force(self._examples[row.example], output) if force else None
                output.append(tokens[branch] if forced is None else self._checked(forced))
            row.length += 1
            unstopped = [branch for branch in row.writing if row.outputs[branch][-1] not in stop]
            row.writing = unstopped if row.length < row.limit else []
            if not row.writing:
                finished.append(row)
        return finished


def _worth_dropping(pool: Branches, idle_share: float) -> bool:
    device = pool.plan.backend.device.type
    if idle_share < IDLE_SHARE[device]:
        return False
    held = sum(buffer.nbytes for buffer in pool.cache.buffers.values())
    has_graphs = device == "cuda" and pool.plan.backend.mixing == "attention"
    return not has_graphs or idle_share * held >= IDLE_BYTES_ON_A_GPU


def _check_numbers(logits: Logits, rows: Sequence[Row]) -> None:
    """Of logits that are NaN, the first would be chosen, and be scored as a wrong answer."""
    for place, branch in logits.amax(dim=2).isnan().nonzero().tolist():
        if branch in rows[place].writing:
            raise NotFinite(
                f"The model's logits for example {rows[place].example} are NaN. Its weights are not finite, "
                "or an edit is too large for its precision."
            )
