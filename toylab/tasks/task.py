"""What analysis needs of a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, runtime_checkable

from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.vocabulary import Vocabulary

Mode = Literal["thinking", "nonthinking"]
Split = Literal["selection", "evaluation"]
SPLITS: tuple[Split, ...] = ("selection", "evaluation")


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen: the likeliest of the whole vocabulary, unless there is a temperature.

    Attributes:
        temperature: Divides the logits. With 0, nothing is drawn.
        top_k: Draw only among so many of the likeliest tokens.
        top_p: Draw only among the likeliest tokens that have this much probability together.
        seed: The same seed gives the same tokens.

    >>> run = toylab.load_run("reference/counting/thinking")
    >>> prompt = run.task.examples("evaluation")[0].prompt()
    >>> decoding = toylab.Decoding(max_tokens=4, sampling=toylab.Sampling(temperature=5, seed=1))
    >>> run.subject.generate([prompt], decoding) == run.subject.generate([prompt], decoding)
    True
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


@dataclass(frozen=True)
class Decoding:
    """How to continue a prompt.

    Attributes:
        max_tokens: The most tokens to generate.
        stop: The ids that end an output.
        force: A harness. Given an example and the tokens generated after it, it returns the token that must come
            next, or None to let the model choose.
        sampling: Greedy, unless it has a temperature.

    >>> run = toylab.load_run("reference/counting/thinking")
    >>> prompt = run.task.examples("evaluation")[0].prompt()
    >>> (output,) = run.subject.generate([prompt], toylab.Decoding(max_tokens=2))
    >>> len(output)
    2
    """

    max_tokens: int
    stop: frozenset[int] = frozenset()
    force: Callable[[Example, Sequence[int]], int | None] | None = None
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Score:
    """The verdict on one output.

    Attributes:
        correct: Whether the answer is right.
        answer: The answer that was given, or None if there is none.
        exact_trace: Whether the trace is the gold one, or None if no trace is due.
        errors: For each kind of error, whether the output has it.

    >>> task = toylab.load_run("reference/counting/thinking").task
    >>> score = task.score(task.examples("evaluation")[0], output=())
    >>> score.correct, score.answer, score.errors["malformed"]
    (False, None, True)
    """

    correct: bool
    answer: int | str | None
    exact_trace: bool | None = None
    errors: Mapping[str, bool] = field(default_factory=dict)


class Task(Protocol):
    """A source of examples, and the judge of what a model makes of them.

    An answer is the span `answer`, of any number of tokens, and only `score` says whether it is right.

    >>> task = toylab.load_run("reference/counting/thinking").task
    >>> example = task.examples("evaluation")[0]
    >>> task.score(example, example.output).correct
    True
    """

    @property
    def decoding(self) -> Decoding:
        """How long an output may be, and which tokens end it."""

    def examples(self, split: Split) -> Sequence[Example]:
        """Examples with their gold outputs, group by group."""

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        """The example's prompt followed by any output, with the spans that can be found in it."""

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """The verdict on any output that follows the example's prompt."""

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token."""


@runtime_checkable
class ReadsItems(Protocol):
    """A task in which an item of the trace can be written in several ways, all of them right."""

    def item(self, example: Example, index: int) -> str | None:
        """What this item of the example's output says, in one spelling. None if it is missing or malformed."""


class ToyTask(Task, Protocol):
    """The task of a model that was trained here."""

    @property
    def vocabulary(self) -> Vocabulary: ...


@runtime_checkable
class TypedTask(Protocol):
    """A task that recognises its own prompts in text that a user types."""

    @property
    def opening(self) -> int | None:
        """The tag that is put after a prompt to start the output, if there is one."""

    def posed(self, tokens: Sequence[int], text: str) -> Example | None:
        """The example whose prompt these tokens begin with, or None if they are not in the task's form.

        If the task knows the answer, the example has the gold output, and the label `input` is `TYPED`.
        """


TYPED = -1
"""The number of every input that a user has typed."""


def opened(task: Task, example: Example) -> Example:
    """A typed prompt in the task's form with the tag that starts the output, if it lacks that."""
    if not isinstance(task, TypedTask) or task.opening is None or task.opening in example.tokens:
        return example
    if example.output or Span.PASSAGE not in example.spans:
        return example
    return replace(example, tokens=(*example.tokens, task.opening), prompt_length=len(example.tokens) + 1)
