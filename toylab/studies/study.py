"""What a study is: a subject and a task in, tidy tables out, and all the rest from those tables alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import pandas as pd
from pydantic import PositiveInt

from toylab.errors import NotMeasurable
from toylab.methods.intervals import Estimate
from toylab.report import Block
from toylab.settings import settings
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables
from toylab.subject import Generator, Subject
from toylab.tasks.example import Example
from toylab.tasks.task import HaystackTask, Split, Task

Row = dict[str, Any]


@settings
class StudySettings:
    name: str = "all"
    blocks: PositiveInt = 30
    controls: PositiveInt = 10
    windows: tuple[PositiveInt, ...] | None = None
    over: tuple[str, ...] = ("behavior", "heads", "geometry")
    dynamics_blocks: PositiveInt = 10


@dataclass(frozen=True)
class Context:
    """One model and one task, with whatever else is known about the model.

    With `brief`, a study leaves out its baselines and its side experiments: it is being run at many steps.
    """

    generator: Generator
    task: Task
    settings: StudySettings = field(default_factory=StudySettings)
    brief: bool = False
    untrained: Callable[[], Subject] | None = None
    checkpoints: Mapping[int, Callable[[], Subject]] = field(default_factory=dict)
    history: Callable[[], Sequence[Row]] = list
    notes: list[str] = field(default_factory=list)

    @property
    def subject(self) -> Subject:
        if not isinstance(self.generator, Subject):
            raise NotMeasurable("This model only generates, and the study needs its activations.")
        return self.generator

    @property
    def haystack(self) -> HaystackTask:
        if not isinstance(self.task, HaystackTask):
            raise NotMeasurable("The study needs a task with needles in a passage.")
        return self.task

    def examples(self, split: Split) -> list[Example]:
        """All of the selection split, or the first `settings.blocks` groups of the evaluation split."""
        examples = list(self.task.examples(split))
        if split == "selection":
            return examples
        groups = set(list(dict.fromkeys(example.group for example in examples))[: self.settings.blocks])
        return [example for example in examples if example.group in groups]

    def has(self, span: str) -> bool:
        return any(example.spans.get(span) for example in self.task.examples("selection"))

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """Go on without a part of a study that cannot be measured, and say why in the report."""
        try:
            yield
        except NotMeasurable as reason:
            self.notes.append(f"{part} was not measured. {reason}")


class Study(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    spans: ClassVar[tuple[str, ...]] = ()
    """The spans that a task's examples must have."""
    teacher_forced: ClassVar[bool] = False
    claims: ClassVar[tuple[Claim, ...]] = ()

    @abstractmethod
    def measure(self, context: Context) -> Tables:
        """Tables by file name, with a row for each example and condition. Text goes in a `.jsonl` table."""

    @abstractmethod
    def estimate(self, tables: Tables) -> Iterator[Row]:
        """One run's figures, each made by `measured`."""

    @abstractmethod
    def show(self, results: Results) -> Iterator[Block]:
        """The study's part of the report."""

    def derive(self, results: Results) -> Tables:
        """Further tables that need all runs together."""
        return {}

    def run(self, context: Context) -> tuple[Tables, pd.DataFrame]:
        """The tables and the estimates. Raises `NotMeasurable` if the study does not fit."""
        if missing := [span for span in self.spans if not context.has(span)]:
            raise NotMeasurable(f"The task has no span named {' or '.join(missing)}.")
        tables = {name: table for name, table in self.measure(context).items() if len(table)}
        return tables, pd.DataFrame(self.estimate(tables))


def measured(measure: str, estimate: Estimate, **keys: Any) -> Row:
    """One figure. Runs are pooled by `measure` and keys; but `detail` is a remark, and a `head` is never pooled."""
    return {"measure": measure, **keys, **asdict(estimate)}


def identify(examples: Sequence[Example]) -> pd.DataFrame:
    """The columns that begin a table with a row for each example."""
    return pd.DataFrame([{"block": example.group, **example.labels} for example in examples])


def stack(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
