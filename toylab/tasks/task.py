"""`Task`, the base class of every task, and the small records that its methods take and give."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml

from toylab.errors import NotMeasurable, UserError, did_you_mean
from toylab.settings import parse_settings, plain
from toylab.tasks.data import SPLITS, Record, Split, TrainingData
from toylab.tasks.example import Example
from toylab.tasks.pairs import Contrast
from toylab.tasks.spans import Span
from toylab.tasks.text import ChatTokenizer, Encoded, Tokenizer
from toylab.tasks.variable import Variable
from toylab.tasks.vocabulary import Vocabulary

Mode = Literal["thinking", "nonthinking"]
PretrainedMode = Literal["nonthinking", "thinking", "bullet"]
TYPED = -1
"""The label `input` of every example that a user has typed."""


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

    task: "Task"
    facts: Mapping[str, str]
    """For the report. Results are kept only while these stand."""
    longest: int
    """The tokens of the longest input with its output."""
    behavior: Workload
    mechanisms: Workload
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, task: "Task", name: str, source: str, **facts: str) -> "Posed":
        """For a task that holds all its examples. The fact called `name` says which they are."""
        examples = [example for split in SPLITS for example in task.examples(split)]
        digest = hashlib.sha256(repr([example.tokens for example in examples]).encode()).hexdigest()[:8]
        longest = max(example.prompt_length for example in examples) + task.decoding.max_tokens
        scored = Workload.of(task.examples("evaluation"))
        return cls(task, {name: f"{source} ({digest})", **facts}, longest, scored, Workload.of(examples))


class Task:
    """A source of examples, and the judge of what a model makes of them.

    The class says what `task=NAME` stands for: its settings, its training data and its studies. An instance is the
    task in one model's tokens, as `run.task` is. A subclass writes `examples`, `with_output` and `score`, and the
    class methods for the kinds of model that it serves. All else has a default. Most tasks need less still: see
    `CustomTask`.

    >>> task = toylab.load_run("reference/counting/thinking").task
    >>> example = task.examples("evaluation")[0]
    >>> task.score(example, example.output).correct
    True
    """

    name: str
    """What `task=` calls it."""
    about: ClassVar[str] = ""
    """What the task is, in a few sentences for the report's opening."""
    Settings: ClassVar[type]
    """A class made with `settings`, whose fields are the keys `task.*`. One of them is `name`."""

    usual: ClassVar[tuple[str, ...]] = ("behavior", "heads", "ablation", "sources", "probes", "patching")
    """The studies that `study=all` stands for, in the order of the report."""
    followed: ClassVar[tuple[str, ...]] = ("behavior", "heads")
    """What `dynamics` runs at each checkpoint by default."""
    studies: ClassVar[str | None] = None
    """The package with a file for each study that only this task has, or that it has in a form of its own."""
    paper: ClassVar[str | None] = None
    """The paper whose claims its studies judge."""

    # Making the task for a model that is trained here.

    trainable: ClassVar[bool] = False
    """Whether it has `training_data` and `from_record`."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """For each `experiment=`, the settings that it changes: `{"long": {"train": {"steps": 9000}}}`. They are laid over
    the shared preset of that name, or else over the shared `standard`, unless they have Hydra's `defaults`."""
    default_preset: ClassVar[str] = "standard"
    """What it trains with if no `experiment=` is given."""
    shared_presets: ClassVar[str] = "custom"
    """Its shared presets are the files `conf/preset/NAME_*.yaml`."""
    level_name: ClassVar[str] = "level"
    """What the levels of its gated curriculum are called, in the metrics and the report."""

    @classmethod
    def check_mode(cls, settings: Any, mode: str) -> None:
        """Refuse any setting that cannot apply to a run in this mode."""

    @classmethod
    def training_data(cls, settings: Any, mode: Mode, corpus: str = "") -> TrainingData:
        """Training batches, and the held-out inputs that a run stores. `corpus` is the text that `corpus=` names."""
        raise NotImplementedError

    @classmethod
    def from_record(cls, record: Record, settings: Any, mode: Mode) -> "Task":
        """The task of a run, from the record that its training data wrote."""
        raise NotImplementedError

    @classmethod
    def changed(cls, settings: Any, changes: Mapping[str, Any]) -> Any:
        """These settings with some changed, by names with or without `task.` in front."""
        values = plain(settings)
        changes = {key.removeprefix("task."): value for key, value in changes.items()}
        known = [key for key in values if key != "name"]
        for key in changes:
            if key not in known:
                hint = did_you_mean(key, known)
                raise UserError(f"The task {cls.name} has no setting {key}.{hint} Choose from: {', '.join(known)}.")
        return parse_settings(cls.Settings, values | changes, "task")

    @classmethod
    def test_data(
        cls, settings: Any, changes: Mapping[str, Any], mode: Mode, record: Record, corpus: str = ""
    ) -> TrainingData:
        """The data of a run with some settings changed, in the run's own tokens."""
        data = cls.training_data(cls.changed(settings, changes), mode, corpus)
        data.use_tokens_of(record)
        return data

    @classmethod
    def for_test(
        cls, settings: Any, changes: Mapping[str, Any], mode: Mode, record: Record, corpus: str = ""
    ) -> "Task":
        """The task of a run with some settings changed: fresh held-out inputs, in the run's own tokens."""
        fresh = cls.test_data(settings, changes, mode, record, corpus).record()
        return cls.from_record(fresh, cls.changed(settings, changes), mode)

    @classmethod
    def needed_precision(cls, settings: Any, experiment: str) -> float | None:
        """The default `study.precision` for a run of this preset, if it stores too few inputs for the task's claims."""
        return None

    @classmethod
    def changes_for_inputs(cls, settings: Any, inputs: int) -> dict[str, Any]:
        """The changes to its settings that give the evaluation split at least so many inputs."""
        raise UserError(
            f"study.precision needs {inputs:,} evaluation inputs, and this run of task={cls.name} has fewer. "
            "Ask for more with test_on, or for less precision."
        )

    # Making the task for a pretrained model, which was never trained on the task's own tokens.

    modes: ClassVar[tuple[PretrainedMode, ...]] = ("nonthinking", "thinking")
    """The modes in which a pretrained model can be asked."""
    plain_text: ClassVar[bool] = False
    """Whether every model continues it as plain text, in every mode. It then has no use for a chat server."""
    chooses_trace: ClassVar[bool] = False
    """Whether `trace=own` and `trace=gold` apply."""
    shorter: ClassVar[str] = "Make the task's inputs shorter"
    """The remedy for inputs that overflow a model's context."""

    @classmethod
    def for_pretrained(cls, settings: Any, mode: Any, audience: Audience) -> Posed:
        """The task as text, in the tokens of a pretrained model."""
        raise UserError(
            f"task={cls.name} has no text form, so it needs a folder that export wrote. Use needles or boxes."
        )

    # What every instance has.

    decoding: Decoding
    """How long an output may be, and which tokens end it."""
    tokenizer: Tokenizer
    separator: str = ""
    """What stands between two tokens in a text, if `spell` leaves it out."""
    vocabulary: Vocabulary
    """Only for a model that was trained here."""

    def examples(self, split: Split) -> Sequence[Example]:
        """Examples with their gold outputs, group by group."""
        raise NotImplementedError

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        """The example's prompt followed by any output, with the spans that can be found in it."""
        raise NotImplementedError

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """The verdict on any output that follows the example's prompt. Only this says whether an answer is right."""
        raise NotImplementedError

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token."""
        return self.tokenizer.pieces(tokens)

    def text(self, tokens: Sequence[int]) -> str:
        """The tokens as one text."""
        return self.separator.join(self.spell(tokens))

    def gold(self, example: Example) -> Example:
        """For one of the task's examples with any output, or a part of one, the same with the right output."""
        return self._by_prompt[example.tokens[: example.prompt_length]]

    @cached_property
    def _by_prompt(self) -> dict[tuple[int, ...], Example]:
        examples = (example for split in SPLITS for example in self.examples(split))
        return {example.tokens[: example.prompt_length]: example for example in examples}

    def contrasts(self, split: Split, count: int) -> Sequence[Contrast]:
        """Up to `count` aligned pairs of each kind, made from this split's inputs, and the same on every call.

        Both splits have the same kinds, with the one about the final answer first.
        """
        return ()

    def causal_variables(self) -> Sequence[Variable]:
        """What rival algorithms for the task would hold, for `study=variables` to look for."""
        return ()

    # Text that a user types.

    opening: int | None = None
    """The tag that is put after a prompt to start the output, if there is one."""

    def recognise(self, tokens: Sequence[int]) -> Example | None:
        """The example whose prompt these tokens begin with, or None if they are not in the task's form.

        If the task knows the answer, the example has the gold output, and the label `input`.
        """
        return None

    # Going on from a `prefix`, an example that is cut off at the query for its answer or for an item of its trace.
    # Causal studies ask for this. By default the model writes on, and the whole output is judged.

    answer_settled_at_query: bool = False
    """Whether an edit at the answer query alone tests the answer. If not, edits go on while the answer is written."""
    lists_every_needle: bool = True
    """Whether a right trace must. If not, the item that is due next is the one that the trace has next."""
    ending_budget: int | None = None
    """The tokens for all that follows the last item, if the final answer is to be checked after an ablation."""

    def answer_budget(self, prefixes: Sequence[Example]) -> int:
        """How many tokens to generate after the answer query."""
        longest = max(len(gold.tokens) - gold.ends(Span.ANSWER_QUERY)[0] for gold in map(self.gold, prefixes))
        return min(self.decoding.max_tokens, 2 * longest)

    def answer_due(self, prefix: Example) -> int | str | None:
        """The right answer."""
        gold = self.gold(prefix)
        return self.score(gold, gold.output).answer

    def answer_after(self, prefix: Example, generated: Sequence[int]) -> Score:
        """The verdict on the answer that these tokens give."""
        return self.score(prefix, (*prefix.output, *generated))

    def item_budget(self, prefixes: Sequence[Example]) -> int:
        """How many tokens to generate after an item's query."""
        return 1 + max(len(item) for gold in map(self.gold, prefixes) for item in gold.spans[Span.ITEM])

    def item_due(self, prefix: Example) -> str | None:
        """What the item should say."""
        return self.item(self.gold(prefix), len(prefix.spans[Span.ITEM_QUERY]) - 1)

    def item_after(self, prefix: Example, generated: Sequence[int]) -> str | None:
        """What the item says that these tokens begin with."""
        whole = self.with_output(prefix, (*prefix.output, *generated))
        return self.item(whole, len(prefix.spans[Span.ITEM_QUERY]) - 1)

    def item(self, example: Example, index: int) -> str | None:
        """What this item of the example's trace says, or None if it is missing or malformed.

        A task in which an item can be written in several ways, all of them right, gives one spelling for all.
        """
        contents = example.spans.get(Span.ITEM_CONTENT, ())
        if index >= len(contents):
            return None
        return self.text([example.tokens[position] for position in contents[index]])

    # Further inputs on which behaviour is measured.

    counts_needles: bool = False
    """Whether the answer is the number of needles."""
    resizable: bool = False
    """Whether it has `with_length`."""
    grid_decoding: Decoding | None = None
    """If it is set, behaviour is measured with it, on a grid of counts and lengths that `cells` makes."""

    def with_length(self, example: Example, length: int) -> Example:
        """The same needles in a passage of another length, with background dropped or repeated at random."""
        raise NotMeasurable("The task cannot change the length of a passage.")

    def cells(self) -> Iterator[Sequence[Example]]:
        """The inputs of `behavior`, a part at a time. Those of a grid have the labels `count` and `length`."""
        yield self.examples("evaluation")

    def variants(self) -> Mapping[str, "Task"]:
        """The same inputs in other words, by name."""
        return {}


def presets_in(folder: Path) -> dict[str, Any]:
    """For `Task.presets`: each YAML file of a folder, by its name."""
    return {file.stem: yaml.safe_load(file.read_bytes()) for file in sorted(folder.glob("*.yaml"))}


def contrasts_of(task: Task, split: Split, count: int) -> list[Contrast]:
    """The task's contrasts that have any pairs."""
    contrasts = [contrast for contrast in task.contrasts(split, count) if contrast.pairs]
    if not contrasts:
        raise NotMeasurable("The task supplies no aligned pairs of clean and corrupted inputs.")
    return contrasts


def opened(task: Task, example: Example) -> Example:
    """A typed prompt in the task's form with the tag that starts the output, if it lacks that."""
    if example.output or Span.PASSAGE not in example.spans:
        return example
    if task.opening is None or task.opening in example.tokens:
        return example
    return replace(example, tokens=(*example.tokens, task.opening), prompt_length=len(example.tokens) + 1)
