"""Training batches and held-out problems of a task of one's own."""

from dataclasses import asdict
from functools import partial
from operator import index
from random import Random
from typing import Any

import torch

from toylab.errors import UserError
from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, Batch
from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.splits import Use, draw_for
from toylab.tasks.task import Mode
from toylab.tasks.vocabulary import COMMON_TAGS, Vocabulary

TAGS = (*COMMON_TAGS, "<Sep>", "<Think>", "</Think>", "<Ans>")
RESERVED_LABELS = {"input", "block", "run", "solution", "answer", "valid", "correct", "layer", "head", "value"}
MONITORED = 100


def parts_of(problem: Problem, mode: Mode) -> tuple[list[str], list[str], list[str]]:
    """The prompt with the output's first tag, the rest of the trace, and the rest of the answer."""
    if mode == "nonthinking":
        return ["<BOS>", *problem.prompt, "<Ans>"], [], [problem.answer, "<EOS>"]
    trace = [token for item in problem.trace for token in ("<Sep>", item)]
    return ["<BOS>", *problem.prompt, "<Think>"], [*trace, "</Think>", "<Ans>"], [problem.answer, "<EOS>"]


class CustomData:
    components: tuple[str, ...] = ("trace", "answer")
    fixed_shapes = False

    def __init__(self, task: CustomTask, mode: Mode, device: torch.device) -> None:
        self.task, self.mode, self.device = task, mode, device
        own = list(dict.fromkeys(map(str, task.tokens())))
        if taken := set(own) & set(TAGS):
            raise UserError(f"The token {min(taken)} is toylab's own. Give {task.name} another.")
        self.vocabulary, self._own = Vocabulary([*TAGS, *own]), frozenset(own)
        usual = self._draw(f"{task.seed} usual", 10 * MONITORED, "training")
        if mode == "thinking" and not any(problem.trace for problem in usual):
            raise UserError(f"The problems of {task.name} have no trace. Give them one, or use mode=nonthinking.")
        self.longest_sequence = max(sum(map(len, parts_of(problem, mode))) for problem in usual)

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        return self._batch(self._draw(f"training {seed} {step}", size, "training"))

    def monitored(self) -> dict[str, Batch]:
        uses: dict[str, Use] = {"train": "training", "validation": "selection"}
        return {name: self._batch(self._draw(f"{self.task.seed}", MONITORED, use)) for name, use in uses.items()}

    def fixtures(self) -> dict[str, Any]:
        first = [asdict(problem) for problem in self._draw(f"{self.task.seed}", 5, "training")]
        return {"vocabulary": list(self.vocabulary.tokens), "sample": first}

    def record(self) -> dict[str, Any]:
        """A prompt that is drawn twice is kept once."""
        sizes: dict[Use, int] = {"selection": self.task.examples // 5, "evaluation": self.task.examples}
        return self.fixtures() | {
            split: list(
                {repr(p.prompt): asdict(p) for p in self._draw(f"{self.task.seed} {split}", size, split)}.values()
            )
            for split, size in sizes.items()
        }

    def _draw(self, seed: str, size: int, use: Use) -> list[Problem]:
        sample = partial(self._checked, Random(seed))
        return [draw_for(use, sample, lambda problem: repr(problem.prompt)) for _ in range(size)]

    def _checked(self, rng: Random) -> Problem:
        """A problem made of plain strings and numbers, which a run can store."""
        given, name = self.task.sample(rng), self.task.name
        if not isinstance(given, Problem):
            raise UserError(f"The sample method of {name} gave a {type(given).__name__}. Return a toylab.Problem.")
        problem = Problem(
            list(map(str, given.prompt)),
            str(given.answer),
            list(map(str, given.trace)),
            list(map(index, given.needles)),
            {span: list(map(index, places)) for span, places in given.spans.items()},
            {label: index(value) for label, value in given.labels.items()},
        )
        if unknown := {*problem.prompt, problem.answer, *problem.trace} - self._own:
            raise UserError(f"A problem of {name} has the token '{min(unknown)}'. Add that to its tokens.")
        if not all(0 <= i < len(problem.prompt) for each in (problem.needles, *problem.spans.values()) for i in each):
            raise UserError(f"A problem of {name} has a needle or a span outside its prompt. Count from 0.")
        if problem.needles and problem.trace and len(problem.needles) != len(problem.trace):
            raise UserError(f"A problem of {name} needs one needle for each token of its trace, or none. Correct it.")
        if taken := RESERVED_LABELS & set(problem.labels):
            raise UserError(f"The tables already have a column '{min(taken)}'. Rename that label of {name}.")
        return problem

    def _batch(self, problems: list[Problem]) -> Batch:
        roles = (PROMPT, FIRST_COMPONENT, FIRST_COMPONENT + 1)
        rows = [list(zip(map(self.vocabulary.encode, parts_of(p, self.mode)), roles, strict=True)) for p in problems]
        return Batch.of_rows(rows, self.device)
