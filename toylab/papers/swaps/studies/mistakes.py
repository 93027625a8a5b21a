"""Is the cup held in the trace's tokens? One step is given a wrong cup, and the model writes on.

A model that reads its trace back ends where that wrong cup leads. One that keeps the cup in a state of its own, or
works it out from the prompt, ends at the true cup. No later swap can make those two the same.
"""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any, ClassVar

from toylab import Problem
from toylab.papers.swaps.task import cup_after, cups_of, with_ball_at
from toylab.study import Claim, Context, Results, Row, Study, Tables, estimates, identify, intervals, wording
from toylab.tasks import Span

ROWS = "mistakes.csv"


class Mistakes(Study):
    name = "mistakes"
    title = "A mistake in the trace"
    spans = (Span.ITEM_CONTENT,)
    measures: ClassVar = {
        "misled": "share of answers that follow from the wrong cup",
        "recovered": "share of answers that are right all the same",
    }
    claims = (
        Claim(
            "Thinking reads the cup back from what it has written",
            "misled",
            above=0.9,
            mode="thinking",
            id="cup_is_read_back",
        ),
    )

    def measure(self, context: Context) -> Tables:
        task: Any = context.task
        examples: list[Any] = replace(context, trace="gold").examples("evaluation")
        steps, mistaken, starts = [], [], []
        for example in examples:
            rng = Random(example.labels["input"])
            step = rng.randrange(len(example.problem.trace))
            wrong = rng.choice([cup for cup in cups_of(task.settings.cups) if cup != cup_after(example.problem, step)])
            whole = task.example(with_mistake(example.problem, step, wrong))
            steps.append(step + 1)
            mistaken.append(whole)
            starts.append(whole.through(whole.ends(Span.ITEM_CONTENT)[step]))

        written = context.generator.generate(starts, task.decoding)
        outputs = [start.output + rest for start, rest in zip(starts, written, strict=True)]
        misled = [score.correct for score in map(task.score, mistaken, outputs)]
        recovered = [score.correct for score in map(task.score, examples, outputs)]
        return {ROWS: identify(examples).assign(wrong_step=steps, misled=misled, recovered=recovered)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        return estimates(tables[ROWS], {name: name for name in self.measures}, intervals.proportion)

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        misled, recovered = (results.select(name, group=group) for name in self.measures)
        if wording.has_value(misled):
            yield (
                f"After one wrong cup in its trace, the answer follows that cup in {wording.percent(misled)} of "
                f"inputs, and is right in {wording.percent(recovered)}."
            )


def with_mistake(problem: Problem, step: int, cup: str) -> Problem:
    """The problem with this cup written at this step, and the output that follows from it."""
    changed = with_ball_at(problem, step, cup)
    trace = changed.steps
    trace[step][1] = cup
    return replace(changed, trace=trace)
