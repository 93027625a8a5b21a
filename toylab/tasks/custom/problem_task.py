"""What a task of one's own does alike in any model's tokens: it holds examples of problems, and pairs them up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from random import Random

from toylab.errors import UserError
from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.custom.checks import MARKED
from toylab.tasks.custom.problems import Problems
from toylab.tasks.example import Example
from toylab.tasks.pairs import Contrast, Pair
from toylab.tasks.spans import Span
from toylab.tasks.task import TYPED, Mode, Split, Task
from toylab.tasks.variable import Variable

BLOCK = 10
"""Examples in a group."""
MOST_OWN_SPANS = 3
CANDIDATES = 200
"""Among so many held-out problems, the most similar is a problem's partner."""


@dataclass(frozen=True)
class CustomExample(Example):
    problem: Problem = field(kw_only=True)


class ProblemTask(Task):
    """Beside a problem's own labels, its examples have `count`, of the needles, and `solution`: the id of the
    answer's first token."""

    def __init__(
        self, settings: CustomTask, mode: Mode, selection: Sequence[Problem], evaluation: Sequence[Problem]
    ) -> None:
        self.name, self.settings, self.mode = settings.name, settings, mode
        self._all = [self._example(problem, index) for index, problem in enumerate([*selection, *evaluation])]
        self._examples = {"selection": self._all[: len(selection)], "evaluation": self._all[len(selection) :]}
        self._longest_output = max(len(example.output) for example in self._all)

    def _example(self, problem: Problem, index: int) -> CustomExample:
        """A problem in the model's tokens, with its gold output."""
        raise NotImplementedError

    def examples(self, split: Split) -> Sequence[CustomExample]:
        return self._examples[split]

    def example(self, problem: Problem) -> CustomExample:
        """Any problem of the task as an example, with its gold output."""
        return replace(self._example(self._problems.checked(problem), TYPED), group=0)

    @cached_property
    def _problems(self) -> Problems:
        return Problems(self.settings)

    def contrasts(self, split: Split, count: int) -> list[Contrast]:
        """One contrast for the answer, and with a trace, one for the first step in which two problems differ."""
        examples = self.examples(split)
        # In a fixed random order, so that even a few pairs come from several blocks.
        in_turn = sorted(examples, key=lambda example: Random(example.labels["input"]).random())
        partners = list(islice(self._partners(in_turn), 4 * count))
        named = dict.fromkeys(name for example in examples for name in example.spans)
        own_spans = [name for name in named if name not in MARKED][:MOST_OWN_SPANS]

        def contrast(name: str, differing: Span, outputs: str) -> Contrast:
            cuts = (_cut_at_difference(clean, corrupted, differing) for clean, corrupted in partners)
            pairs = [pair for pair in cuts if pair][:count]
            wanted = (*own_spans, Span.NEEDLE, Span.PASSAGE, Span.TRACE)
            spans = tuple(str(span) for span in wanted if any(pair.clean.spans.get(span) for pair in pairs))
            description = (
                "The corrupted input is another problem of the same length, and the model predicts the first token "
                f"in which their {outputs} differ."
            )
            return Contrast(name, description, spans, pairs)

        contrasts = [contrast("answer", Span.ANSWER, "answers")]
        if self.mode == "thinking":
            contrasts.append(contrast("step", Span.ITEM_CONTENT, "traces"))
        return contrasts

    def causal_variables(self) -> list[Variable]:
        return [self._on_examples(variable) for variable in self.settings.causal_variables(self.mode)]

    def _on_examples(self, variable: Variable) -> Variable:
        """A variable whose functions take and give problems, as one of examples and tokens."""

        def then(example: CustomExample, step: int, value: object) -> Sequence[int] | None:
            problem = variable.then(example.problem, step, value)
            return None if problem is None else self.example(problem).output

        return replace(variable, value=lambda example, step: variable.value(example.problem, step), then=then)

    def _partners(self, examples: Sequence[CustomExample]) -> Iterator[tuple[Example, Example]]:
        """Each example with the task's own corruption of it, or else with the most similar of another answer."""
        aligned: dict[tuple[int, ...], list[CustomExample]] = defaultdict(list)
        for example in examples:
            aligned[_shape(example)].append(example)
        for clean in examples:
            maker = self._problems.maker_of(clean.problem)
            given = maker.corrupted(clean.problem, Random(f"{self.settings.seed} {clean.labels['input']}"))
            if given is not None:
                if len(given.prompt) != len(clean.problem.prompt):
                    raise UserError(f"corrupted of {self.name} changes a prompt's length. Keep it as long.")
                yield clean, self.example(self._problems.labelled(given, maker))
                continue
            others = (each for each in aligned[_shape(clean)] if each.problem.answer != clean.problem.answer)
            if candidates := list(islice(others, CANDIDATES)):
                yield clean, min(candidates, key=partial(differences, clean))


def _shape(example: Example) -> tuple[int, ...]:
    return example.prompt_length, *example.ends(Span.ANSWER_QUERY)


def differences(first: Example, second: Example) -> int:
    """In how many tokens two equally long prompts differ."""
    return sum(a != b for a, b in zip(first.tokens[: first.prompt_length], second.tokens, strict=False))


def _cut_at_difference(clean: Example, corrupted: Example, span: str) -> Pair | None:
    """Both, up to the first token of the span in which they differ."""
    for position, other in zip(clean.positions(span), corrupted.positions(span), strict=False):
        if position != other:
            break
        if (right := clean.tokens[position]) != (wrong := corrupted.tokens[position]):
            return Pair(clean.through(position - 1), corrupted.through(position - 1), (right,), (wrong,))
    return None


def distinct(needles: Sequence[int]) -> list[int]:
    """A needle that several steps read is one needle, or the attention that it gets would be counted again."""
    return list(dict.fromkeys(needles))
