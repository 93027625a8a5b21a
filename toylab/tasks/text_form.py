"""How a task is posed to a pretrained model, which was never trained on the task's own tokens."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar

from toylab.errors import UserError
from toylab.tasks.example import Example
from toylab.tasks.registry import TaskSpec
from toylab.tasks.task import GREEDY, SPLITS, Sampling, Task
from toylab.tasks.text import ChatTokenizer, Encoded


@dataclass(frozen=True)
class Audience:
    """One model in one mode, as far as a task needs to know it."""

    tokenizer: ChatTokenizer
    chat: bool
    """Whether a prompt is a user's message. If not, it is text to be continued."""
    reference: Callable[[], Callable[[str], Encoded]]
    """Loads the tokenizer that measures lengths, so that several models get the same text."""
    reference_name: str
    sampling: Sampling = GREEDY
    mechanisms: bool = True
    """Whether anything beyond behaviour will be studied."""
    check_room: Callable[[int], None] = lambda tokens: None
    """Refuses an input of so many tokens if it cannot fit, for a task whose inputs are slow to make."""
    on_progress: Callable[[float], None] = lambda share: None
    """Gets the share of `behavior`'s work that is done, from a task that makes its inputs a part at a time."""


@dataclass(frozen=True)
class Workload:
    """Some inputs, with the tokens of all their prompts and of all their right outputs."""

    inputs: int
    read: int
    written: int

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Workload":
        return cls(len(examples), sum(e.prompt_length for e in examples), sum(len(e.output) for e in examples))


@dataclass(frozen=True)
class Posed:
    """A task in one model's tokens, and what is known of it before the model runs."""

    task: Task
    facts: Mapping[str, str]
    """For the report. Results are kept only while these stand."""
    longest: int
    """The tokens of the longest input with its output."""
    behavior: Workload
    mechanisms: Workload
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, task: Task, name: str, source: str, **facts: str) -> "Posed":
        """For a task that holds all its examples. The fact called `name` says which they are."""
        examples = [example for split in SPLITS for example in task.examples(split)]
        digest = hashlib.sha256(repr([example.tokens for example in examples]).encode()).hexdigest()[:8]
        longest = max(example.prompt_length for example in examples) + task.decoding.max_tokens
        scored = Workload.of(task.examples("evaluation"))
        return cls(task, {name: f"{source} ({digest})", **facts}, longest, scored, Workload.of(examples))


class TextForm(ABC):
    modes: ClassVar[tuple[str, ...]] = ("nonthinking", "thinking")
    plain_text: ClassVar[bool] = False
    """Whether every model continues it as plain text, in every mode. It then has no use for a chat server."""
    chooses_trace: ClassVar[bool] = False
    """Whether `trace=own` and `trace=gold` apply."""
    shorter: ClassVar[str] = "Make the task's inputs shorter"
    """The remedy for inputs that overflow a model's context."""

    @abstractmethod
    def pose(self, settings: Any, mode: Any, audience: Audience) -> Posed: ...


def text_form(spec: TaskSpec) -> TextForm:
    if spec.text_form is None:
        raise UserError(
            f"task={spec.name} has no text form, so it needs a folder that export wrote. Use needles or boxes."
        )
    return resolve_name(spec.text_form)()
