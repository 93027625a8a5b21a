"""What a study is: a subject and a task in, tidy tables out, and all the rest from those tables alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

import pandas as pd
from pydantic import Field

from toylab.errors import NotMeasurable, did_you_mean
from toylab.methods.intervals import Estimate
from toylab.report import Block
from toylab.settings import settings
from toylab.study.claims import Claim
from toylab.study.results import Results, Tables
from toylab.subject import Generator, Subject
from toylab.tasks.example import Example
from toylab.tasks.haystack import HaystackTask
from toylab.tasks.spans import Span
from toylab.tasks.task import Split, Task

Row = dict[str, Any]
Part = dict[str, list[Any]]
"""A piece of a long study, as JSON can hold it."""
FEW_HEADS = 64
"""Up to this many, a model's heads are tried one by one."""
LARGEST_SIZE = 100_000
Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]


@settings
class StudySettings:
    name: str = "all"
    """The study to run, or `all` for the task's usual ones."""
    blocks: Size = 30
    """How many blocks of the evaluation split the studies of mechanisms use. An interval needs five."""
    controls: Annotated[int, Field(ge=1, le=1000)] = 10
    """The most control sets for each bank of ablated heads."""
    heads: Size | None = None
    """The size of the largest bank of top heads. By default the paper's, or an eighth of a large model's heads."""
    layers: tuple[Size, ...] | None = None
    """The layers that a sweep of edits tries. By default, all."""
    windows: tuple[Size, ...] | None = None
    """The passage lengths at which behaviour is also tested. By default, a quarter to twice the trained one."""
    over: tuple[str, ...] | None = None
    """The studies that `dynamics` runs at each checkpoint. By default, the task's own choice."""
    dynamics_blocks: Size = 10
    """How many blocks `dynamics` uses at each checkpoint."""
    labels: tuple[str, ...] | None = None
    """The labels that `probes` looks for; `index` numbers the runs of a span. By default, every label that varies."""
    spans: tuple[str, ...] | None = None
    """The spans at which `probes` reads states. By default, `answer_query`."""
    pairs: Annotated[int, Field(ge=2, le=10_000)] = 100
    """How many pairs of each kind `patching` uses. `discovery` searches on so many, and tests on as many others."""
    path_score: Literal["relative", "difference"] = "relative"
    """Whether path patching divides the change in log-probability by the clean one, as the boxes paper does."""
    sparsity: Annotated[float, Field(gt=0, le=1000)] = 0.05
    """The weight of the L1 penalty on a subspace's mask."""


@dataclass(frozen=True)
class Context:
    """One model and one task, with whatever else is known about the model.

    With `brief`, a study leaves out its baselines and its side experiments: it is being run at many steps.
    With a `trace`, every study of a mechanism sees that one: the model's own or the gold. Without, each has the
    one that Appendix G gives it. `publish` takes rows that users may want to see before the study ends.
    `keep` works out a named part, unless an attempt that was interrupted has left it.
    """

    generator: Generator
    task: Task
    settings: StudySettings = field(default_factory=StudySettings)
    brief: bool = False
    untrained: Callable[[], Subject] | None = None
    checkpoints: Mapping[int, Callable[[], Subject]] = field(default_factory=dict)
    history: Callable[[], Sequence[Row]] = list
    trace: Literal["own", "gold"] | None = None
    publish: Callable[[pd.DataFrame], None] = lambda rows: None
    keep: Callable[[str, Callable[[], Part]], Part] = lambda name, measure: measure()
    notes: list[str] = field(default_factory=list)

    @property
    def subject(self) -> Subject:
        if not isinstance(self.generator, Subject):
            raise NotMeasurable(f"The study needs activations. {self.generator.limit}")
        return self.generator

    @property
    def haystack(self) -> HaystackTask:
        if not isinstance(self.task, HaystackTask):
            raise NotMeasurable("The study needs a task with needles in a passage.")
        return self.task

    def examples(self, split: Split) -> list[Example]:
        """All of the selection split, or the first `settings.blocks` groups of the evaluation split."""
        examples = list(self.task.examples(split))
        if split == "evaluation":
            groups = set(list(dict.fromkeys(example.group for example in examples))[: self.settings.blocks])
            examples = [example for example in examples if example.group in groups]
        if self.trace != "own" or not self.has(Span.ITEM):
            return examples
        parsed = [own for own in self._generated(examples) if own.spans[Span.ITEM] and own.spans[Span.ANSWER_QUERY]]
        if not parsed:
            raise NotMeasurable(f"None of the model's {split} traces has an item and an answer. Try trace=gold.")
        if left_out := len(examples) - len(parsed):
            self.notes.append(
                f"{left_out} of {len(examples)} {split} traces lack an item or an answer, and are left out."
            )
        return parsed

    def own_examples(self, split: Split) -> list[Example]:
        """`examples` with what the model generates on its way to the answer query, unless a `trace` is set."""
        examples = self.examples(split)
        asked_in_prompt = all(e.prompt().spans.get(Span.ANSWER_QUERY) for e in examples)
        return examples if self.trace or asked_in_prompt else self._generated(examples)

    def _generated(self, examples: Sequence[Example]) -> list[Example]:
        outputs = self.generator.generate([example.prompt() for example in examples], self.task.decoding)
        return list(map(self.task.with_output, examples, outputs))

    def swept_layers(self, among: Sequence[int] | None = None) -> list[int]:
        layers = self.subject.layers if among is None else among
        if not (swept := [layer for layer in layers if layer in (self.settings.layers or layers)]):
            raise NotMeasurable("No layer can be tried: the model has too few, or study.layers names none of them.")
        return swept

    def note_reach(self, layers: Sequence[int]) -> None:
        """A sweep of edits that later tokens must read drops to zero where the model stops writing keys."""
        if (cliff := self.subject.reaching_layers.stop) < max(layers):
            self.notes.append(
                f"From L{cliff} on, layers share earlier keys and values, so no edit reaches a later token."
            )

    def most_heads(self, few: int, many: int) -> int:
        """The size of a bank of top heads: `few` in a small model, and up to `many` in a large one."""
        heads = len(self.subject.heads)
        return self.settings.heads or (few if heads <= FEW_HEADS else min(many, heads // 8))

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
    name: str
    title: str
    spans: ClassVar[tuple[str, ...]] = ()
    """The spans that a task's examples must have."""
    counts_needles: ClassVar[bool] = False
    """Whether it needs the answer to be the number of needles."""
    teacher_forced: ClassVar[bool] = False
    measures: ClassVar[Mapping[str, str]] = {}
    """Each measure that `estimate` gives, with its quantity in words."""
    claims: tuple[Claim, ...] = ()
    _sources: Mapping[str, str] = {}

    def __init_subclass__(cls) -> None:
        if cls.measures:
            _check_measures(cls.claims, cls.measures)

    def judging(self, *claims: Claim) -> Self:
        """The same study with these claims, for a study that serves several tasks."""
        _check_measures(claims, self.measures)
        study = copy(self)
        study.claims = claims
        return study

    def citing(self, **sources: str) -> Self:
        """The same study with the place in a paper of each of its figures, by the figure's name."""
        study = copy(self)
        study._sources = {**self._sources, **sources}
        return study

    def cited(self, figure: str, title: str) -> str:
        """A figure's title, with its place in the paper if the task has one."""
        return f"{title} (the paper's {self._sources[figure]})" if figure in self._sources else title

    @abstractmethod
    def measure(self, context: Context) -> Tables:
        """Tables by file name, with a row for each example and condition. Text goes in a `.jsonl` table."""

    @abstractmethod
    def estimate(self, tables: Tables) -> Iterator[Row]:
        """One run's estimates, each made by `measured`."""

    @abstractmethod
    def show(self, results: Results) -> Iterator[Block]:
        """The study's part of the report."""

    def derive(self, results: Results) -> Tables:
        """Further tables that need all runs together."""
        return {}

    def findings(self, results: Results, group: str) -> Iterator[str]:
        """Sentences about one group of runs, for the report's opening."""
        return iter(())

    def own_inputs(self, task: Task) -> Sequence[Example]:
        """Inputs as many and as long as those that it makes in place of the splits, for an estimate of its cost."""
        return ()

    def check(self, context: Context) -> None:
        """Raises `NotMeasurable` if the study does not fit, without running the model."""
        if self.spans:
            context.subject  # noqa: B018  A model that only generates says so, before any example is made.
        if missing := [span for span in self.spans if not context.has(span)]:
            raise NotMeasurable(f"The task has no span named {' or '.join(missing)}.")
        if self.counts_needles and not context.haystack.counts_needles:
            raise NotMeasurable("It needs a question whose answer is the number of needles.")

    def run(self, context: Context) -> tuple[Tables, pd.DataFrame]:
        """The tables and the estimates. Raises `NotMeasurable` if the study does not fit."""
        self.check(context)
        tables = {name: table for name, table in self.measure(context).items() if len(table)}
        return tables, pd.DataFrame(self.estimate(tables))


def _check_measures(claims: Sequence[Claim], measures: Mapping[str, str]) -> None:
    for claim in claims:
        for name in (quantity.measure for rule in claim.rules() for quantity in rule.quantities):
            if name not in measures:
                raise ValueError(f"'{claim.text}': its study has no measure {name}.{did_you_mean(name, measures)}")


def measured(measure: str, estimate: Estimate, **keys: Any) -> Row:
    """One estimate. Runs are pooled by `measure` and keys; but `detail` is a remark, and a `head` is never pooled."""
    return {"measure": measure, **keys, **asdict(estimate)}


def identify(examples: Sequence[Example]) -> pd.DataFrame:
    """The columns that begin a table with a row for each example."""
    return pd.DataFrame([{"block": example.group, **example.labels} for example in examples])


def stack(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
