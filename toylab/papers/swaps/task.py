"""The task: its problems, its pairs, the cup as a variable, and its text for pretrained models."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, combinations
from pathlib import Path
from random import Random
from string import ascii_uppercase
from typing import Annotated

from pydantic import Field

from toylab import CustomTask, Problem
from toylab.tasks import Mode, Span, Variable, presets_in

PASS = "pass"
NAMED_CUP = re.compile(r"\W*(?i:(?:the )?(?:cup|place|position) (?:at )?)?\W*(?P<cup>[A-Z])(?:[^\w.]*(?:\.|$))")
"""A reply's first sentence, if it names one cup and says nothing else: `C`, `**C**.` or `cup C. Then...`."""


class Swaps(CustomTask):
    """A ball starts under one of several cups, and two cups at a time change places. Where does it end?

    The prompt gives the first cup and the swaps, and the trace repeats each swap and says where the ball then is.
    """

    cups: Annotated[int, Field(ge=2, le=26)] = 5
    """The cups are called A, B, C and so on, by their places. With two, the task is parity."""
    length: Annotated[int, Field(ge=1, le=1000)] = 48
    """The most swaps. Every length up to it is trained on and tested."""

    grows = "length"
    studies = "toylab.papers.swaps.studies"
    usual = ("behavior", "heads", "ablation", "patching", "variables", "mistakes")
    presets = presets_in(Path(__file__).with_name("presets"))

    def tokens(self) -> list[str]:
        return [*cups_of(self.cups), *self._swaps()]

    def sample(self, rng: Random) -> Problem:
        return posed(rng.choice(cups_of(self.cups)), rng.choices(self._swaps(), k=self.length))

    def corrupted(self, problem: Problem, rng: Random) -> Problem:
        """One swap is replaced by one that leaves the ball elsewhere. No later swap can join the two paths again."""
        start, *swaps = problem.prompt
        step = rng.randrange(len(swaps))
        before, after = path(start, swaps)[step : step + 2]
        swaps[step] = rng.choice([swap for swap in self._swaps() if moved(before, swap) != after])
        return posed(start, swaps)

    def causal_variables(self, mode: Mode) -> list[Variable]:
        """With a trace, the cup may be held where it is written, or two tokens on, at the next swap. Without one, at
        each swap of the prompt."""
        at, offsets = (Span.ITEM_CONTENT, (0, 2)) if mode == "thinking" else (Span.NEEDLE, (0,))
        text = "the cup that the ball is under"
        return [Variable("cup", text, at=at, offsets=offsets, value=cup_after, then=with_ball_at)]

    def as_text(self, problem: Problem) -> Problem:
        start, *swaps = problem.prompt
        places = ", ".join(cups_of(self.cups))
        opening = f"There are cups at the places {places}. A ball is under the cup at {start}.\n"
        lines = [f"{in_words(swap)}.\n" for swap in swaps]
        question = "The ball moves with its cup. Give the letter of its place. The ball is now at"
        trace = [f"{in_words(swap)}: the ball is at {cup}.\n" for swap, cup in problem.steps]
        return replace(problem, prompt=[opening, *lines, question], answer=f" {problem.answer}", trace=trace)

    def judge_text(self, problem: Problem, answer: str) -> bool:
        found = NAMED_CUP.match(answer)
        return found is not None and found["cup"] == problem.answer

    def _swaps(self) -> list[str]:
        """Two cups have only one swap, so the length would give the answer away. There a step may also pass."""
        pairs = [first + second for first, second in combinations(cups_of(self.cups), 2)]
        return pairs if self.cups > 2 else [*pairs, PASS]


def cups_of(count: int) -> list[str]:
    return list(ascii_uppercase[:count])


def moved(cup: str, swap: str) -> str:
    """Where a swap leaves a ball that was under this cup."""
    return swap.replace(cup, "") if cup in swap else cup


def path(start: str, swaps: Sequence[str]) -> list[str]:
    """The ball's cup at the start, and after each swap."""
    return list(accumulate(swaps, moved, initial=start))


def posed(start: str, swaps: Sequence[str]) -> Problem:
    cups = path(start, swaps)[1:]
    trace = list(zip(swaps, cups, strict=True))
    return Problem([start, *swaps], answer=cups[-1], trace=trace, needles=range(1, len(swaps) + 1))


def cup_after(problem: Problem, step: int) -> str:
    return problem.steps[step][1]


def with_ball_at(problem: Problem, step: int, cup: str) -> Problem:
    """How the output would go on, if the ball were put under this cup after this step."""
    later_swaps = problem.prompt[step + 2 :]
    cups = path(cup, later_swaps)
    later_steps = zip(later_swaps, cups[1:], strict=True)
    return replace(problem, trace=[*problem.trace[: step + 1], *later_steps], answer=cups[-1])


def in_words(swap: str) -> str:
    return "Nothing moves" if swap == PASS else f"Swap {swap[0]} and {swap[1]}"
