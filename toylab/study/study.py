"""What a study is: a subject and a task in, tidy tables out, and all the rest from those tables alone."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import pandas as pd
from pydantic import Field

from toylab.errors import NotMeasurable, UserError
from toylab.report import Block
from toylab.settings import settings
from toylab.study.claims import Claim
from toylab.study.figures import overview
from toylab.study.measures import Measures, check_declared
from toylab.study.results import Results
from toylab.study.tables import Row, Tables
from toylab.subject import Generator, Subject
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Split, Task

Part = dict[str, list[Any]]
"""A piece of a long study, as JSON can hold it."""
FEW_HEADS = 64
"""Up to this many, a model's heads are tried one by one."""
FEW_LAYERS = 16
"""Up to this many, every sweep tries every layer and every control."""
COARSE = "Where no claim depends on it, this study used a coarse grid. For all of it, set study.full_grids=true."
LARGEST_SIZE = 100_000
Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]


@settings
class StudySettings:
    name: str = "all"
    """The study to run, or `all` for the task's usual ones."""
    blocks: Size = 30
    """How many blocks of the evaluation split the studies of mechanisms use. An interval needs five. A few
    cheap measures of the counting task take three times as many."""
    precision: Annotated[float, Field(ge=0.005, le=0.5)] | None = None
    """Give a run's evaluation split enough inputs that any share of them has a 95% interval of at most twice
    this width: 385 for 0.05, and 2,401 for 0.02. By default, it has the inputs that the run stored; but counting's
    `experiment=paper` stores too few for its claims, and gets 0.03."""
    controls: Annotated[int, Field(ge=1, le=1000)] = 10
    """The most control sets for each bank of ablated heads."""
    heads: Size | None = None
    """The size of the largest bank of top heads. By default the paper's, or an eighth of a large model's heads."""
    side_ablations: bool = True
    """Whether `ablation` also tries self-repair and the successor-like head. With long traces, they take as long as
    the rest."""
    layers: tuple[Size, ...] | None = None
    """The layers that a sweep of edits tries. By default all, or in a deep model as `full_grids` says."""
    full_grids: bool = False
    """In a model of over 16 layers, try every layer, bank size and control. By default, the costliest sweeps give
    the full sample to what their claims need, and a coarser grid to the rest."""
    windows: tuple[Size, ...] | None = None
    """The passage lengths at which behaviour is also tested. By default, a quarter to twice the trained one."""
    mixed_lengths: bool = True
    """Give `geometry`'s probes passages of mixed length, so that a token's position does not give its label away.
    The counting paper's own have one length."""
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
    """One model and one task, with whatever else is known about the model."""

    generator: Generator
    """The model. It is also the `subject`, unless it is behind a server and can only write."""
    task: Task
    settings: StudySettings = field(default_factory=StudySettings)
    brief: bool = False
    """The study is being run at many steps, and should leave out its baselines and its side experiments."""
    untrained: Callable[[], Subject] | None = None
    """Loads the model as it was before training."""
    checkpoints: Mapping[int, Callable[[], Subject]] = field(default_factory=dict)
    """What loads each checkpoint, by its step."""
    history: Callable[[], Sequence[Row]] = list
    """Reads what training logged."""
    trace: Literal["own", "gold"] | None = None
    """The trace that every study of a mechanism sees. With None, each has the one that its protocol gives it."""
    journaled: Task | None = None
    """A task of which both splits' traces will be wanted, and are kept once they are written."""
    publish: Callable[[pd.DataFrame], None] = lambda rows: None
    """Takes rows that users may want to see before the study ends."""
    keep: Callable[[str, Callable[[], Part]], Part] = lambda name, measure: measure()
    """Works out a named part, unless an attempt that was interrupted has left it."""
    notes: list[str] = field(default_factory=list)
    """Warnings, for the study's part of the report."""

    @property
    def subject(self) -> Subject:
        if not isinstance(self.generator, Subject):
            raise NotMeasurable(f"The study needs activations. {self.generator.limit}")
        return self.generator

    def remembering(self) -> Self:
        """For a study that edits many outputs of the same prompts: the model reads each prompt once."""
        return replace(self, generator=self.subject.remembering())

    def examples(self, split: Split) -> list[Example]:
        """All of the selection split, or the first `settings.blocks` groups of the evaluation split."""
        examples = self._given(split)
        if self.trace != "own" or not any(example.spans.get(Span.ITEM) for example in examples):
            return examples
        written = self._with_other_split(split) if self.task is self.journaled else self._generated(examples)
        parsed = [own for own in written if own.spans[Span.ITEM] and own.spans[Span.ANSWER_QUERY]]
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
        query_is_in_prompt = all(example.prompt().spans.get(Span.ANSWER_QUERY) for example in examples)
        return examples if self.trace or query_is_in_prompt else self._generated(examples)

    def _given(self, split: Split) -> list[Example]:
        examples = list(self.task.examples(split))
        if split == "selection":
            return examples
        groups = list(dict.fromkeys(example.group for example in examples))
        first_groups = set(groups[: self.settings.blocks])
        return [example for example in examples if example.group in first_groups]

    def _with_other_split(self, split: Split) -> list[Example]:
        """A step of writing costs little more for both splits than for one."""
        selection = self._given("selection")
        both = self._generated(selection + self._given("evaluation"))
        return both[: len(selection)] if split == "selection" else both[len(selection) :]

    def _generated(self, examples: Sequence[Example]) -> list[Example]:
        outputs = self.generator.generate([example.prompt() for example in examples], self.task.decoding)
        return list(map(self.task.with_output, examples, outputs))

    def swept_layers(self, among: Sequence[int] | None = None) -> list[int]:
        """The model's layers, or some of them, as far as `study.layers` names them."""
        layers = self.subject.layers if among is None else among
        if absent := [str(layer) for layer in self.settings.layers or () if layer not in self.subject.layers]:
            self.notes.append(f"The model has no layer {' or '.join(absent)}, which study.layers names.")
        swept = [layer for layer in layers if not self.settings.layers or layer in self.settings.layers]
        if not swept:
            raise NotMeasurable("No layer can be tried: the model has too few, or study.layers names none of them.")
        return swept

    @property
    def saves_work(self) -> bool:
        """Whether costly sweeps may use a coarser grid wherever no claim depends on it."""
        return len(self.subject.layers) > FEW_LAYERS and not self.settings.full_grids

    def coarse(self, layers: Sequence[int], most: int) -> list[int]:
        """The first of these layers, the last, and some evenly between. All, if named or if no work is to be saved."""
        if not self.saves_work or self.settings.layers or len(layers) <= most:
            return list(layers)
        self.notes.append(COARSE)
        return [layers[round(step * (len(layers) - 1) / (most - 1))] for step in range(most)]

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
        """Whether the task's examples have this span."""
        return any(example.spans.get(span) for example in self.task.examples("selection"))

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """Go on without a part of a study that cannot be measured, and say why in the report."""
        try:
            yield
        except NotMeasurable as reason:
            self.notes.append(f"{part} was not measured. {reason}")


@dataclass(frozen=True)
class StatesKept:
    """How many states, each of one token in one layer, a study holds at once."""

    in_memory: int = 0
    on_disk: int = 0


class Study(ABC):
    """One question about a model. A subclass needs its `measures`, and the methods `measure` and `estimate`.

    `measure` runs the model and gives tables. All else is made from those tables alone: `estimate` turns one run's
    into numbers with intervals, `claims` are judged on those numbers, and `show` draws them for all runs.

    >>> from toylab.study import estimates, identify, intervals
    >>> @toylab.register
    ... class Lengths(toylab.Study):
    ...     name = "lengths"
    ...     measures = {"tokens": "tokens in a prompt"}
    ...     claims = [toylab.Claim("Prompts are short", "tokens", below=1000)]
    ...
    ...     def measure(self, context):
    ...         examples = context.examples("evaluation")
    ...         return {"lengths.csv": identify(examples).assign(tokens=[e.prompt_length for e in examples])}
    ...
    ...     def estimate(self, tables):
    ...         return estimates(tables["lengths.csv"], "tokens", intervals.bootstrap_mean)
    """

    name: str
    """What `study=` calls it. Its files' names begin so. `register` defaults it to the class's, in lower case."""
    title: str
    """Its heading in the report. By default, its name."""
    tasks: ClassVar[Sequence[str]] = ()
    """The names of the tasks that it is for. By default, all."""
    spans: ClassVar[Sequence[str]] = ()
    """The spans that a task's examples must have."""
    measures: ClassVar[Mapping[str, Any]] = {}
    """Each measure that `estimate` gives: a `Measure`, or just its words if it has no keys."""
    claims: Sequence[Claim] = ()
    in_paper: ClassVar[Mapping[str, str]] = {}
    """The place in a paper of some of its figures, by the figure's name, for `cited`."""
    explains: ClassVar[str] = ""
    """What its `explanation` tells, such as "which heads are needed". Until it is run, the opening says so."""

    counts_needles: ClassVar[bool] = False
    """Whether it needs the answer to be the number of needles."""
    teacher_forced: ClassVar[bool] = False
    """Whether the model is given the right output. Training's log says so in the names of its metrics."""
    of_training: ClassVar[bool] = False
    """Whether it is about a run's log or checkpoints, and not about one model."""
    usual_for_runs_only: ClassVar[bool] = False
    """Whether it costs a pretrained model so much that there it must be named."""
    declares_all_measures: ClassVar[bool] = True
    """False if some of its measures are known only once it has run."""
    run_columns: ClassVar[Sequence[str]] = ()
    """Measures without keys that `runs.csv` has a column for."""
    swept_columns: ClassVar[Sequence[str]] = ()
    """Those of them that a sweep draws against its settings, unless `plot` names others."""
    sometimes_derived: ClassVar[Sequence[str]] = ()
    """Files that `derive` gives only for some sets of runs. One that is left over from other runs is removed."""
    selection_tables: ClassVar[Sequence[str]] = ()
    """Tables from which it only chooses, as it may a head. `plot_measure` never splits them by a label."""
    outputs_file: ClassVar[str | None] = None
    """A table with the model's `output` for each input and whether it is `correct`, for the report's example."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and "title" not in vars(cls):
            cls.title = cls.name.replace("_", " ").capitalize()
        if cls.measures and cls.declares_all_measures and hasattr(cls, "name"):
            for claim in cls.claims:
                claim.check(cls.name, cls.measures)

    @abstractmethod
    def measure(self, context: Context) -> Tables:
        """Tables by file name, with a row for each example and condition. Text goes in a `.jsonl` table."""

    @abstractmethod
    def estimate(self, tables: Tables) -> Iterator[Row]:
        """One run's estimates, made by `estimates` or one by one by `measured`."""

    def parts(self, context: Context) -> Mapping[str, Callable[[], Part]]:
        """What a long study's `measure` asks of `context.keep`, by name. Workers may measure these side by side."""
        return {}

    def show(self, results: Results) -> Iterator[Block]:
        """The study's part of the report. By default, each measure against its last key, or else in a table."""
        return overview(self.name, self.title, self.measures, results)

    def derive(self, results: Results) -> Tables:
        """Further tables that need all runs together."""
        return {}

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        """Sentences for the paragraph that opens the report, on how one group of runs does the task.

        They say what interventions showed. Where a head looks, or what a probe reads, belongs in `findings`.
        """
        return iter(())

    def doubts(self, results: Results, group: str) -> Iterator[str]:
        """Sentences on what that explanation leaves uncertain."""
        return iter(())

    def findings(self, results: Results, group: str) -> Iterator[str]:
        """Further sentences about one group of runs, which the opening lists below the paragraphs."""
        return iter(())

    def highlights(self, results: Results) -> Iterator[Block]:
        """Figures that follow the paragraphs in the report's opening."""
        return iter(())

    def check(self, context: Context) -> None:
        """Raises `NotMeasurable` if the study does not fit, without running the model."""
        if self.spans:
            context.subject  # noqa: B018  A model that only generates says so, before any example is made.
        if missing := [span for span in self.spans if not context.has(span)]:
            raise NotMeasurable(f"The task has no span named {' or '.join(missing)}.")
        if self.counts_needles and not context.task.counts_needles:
            raise NotMeasurable("It needs a question whose answer is the number of needles.")

    def states_kept(self, context: Context, layers: int) -> StatesKept:
        """In a model of so many layers. A job without room for them is refused, so `context` has no model yet."""
        return StatesKept()

    def run(self, context: Context) -> tuple[Tables, pd.DataFrame]:
        """The tables and the estimates. Raises `NotMeasurable` if the study does not fit."""
        self.check(context)
        tables = {name: table for name, table in self.measure(context).items() if len(table)}
        for name in tables:
            self._check_file_name(name)
        estimates = pd.DataFrame(self.estimate(tables))
        if self.declares_all_measures:
            check_declared(estimates, self.measures, self.name)
        return tables, estimates

    @property
    def known_measures(self) -> Measures | None:
        """None if they are known only once it has run."""
        return self.measures if self.declares_all_measures else None

    @property
    def metric_prefix(self) -> str:
        """What the names of its metrics begin with, when training tracks it."""
        return f"teacher_forced/{self.name}/" if self.teacher_forced else f"{self.name}/"

    def cited(self, figure: str, title: str) -> str:
        """A figure's title, with its place in the paper if the task has one."""
        return f"{title} (the paper's {self.in_paper[figure]})" if figure in self.in_paper else title

    def judging(self, *claims: Claim) -> Self:
        """The same study with these claims in place of its own."""
        for claim in claims:
            claim.check(self.name, self.known_measures)
        study = copy(self)
        study.claims = claims
        return study

    def _check_file_name(self, name: str) -> None:
        """A table with another name could replace another study's, or the estimates."""
        is_own = re.fullmatch(rf"{self.name}(_\w+)?\.(csv|jsonl)", name)
        if not is_own or name in (f"{self.name}_by_run.csv", f"{self.name}_summary.csv"):
            raise UserError(
                f"The study {self.name} cannot write a table called {name}. Call it {self.name}.csv, or {self.name}_ "
                "with any ending but by_run and summary, and then .csv or .jsonl."
            )
