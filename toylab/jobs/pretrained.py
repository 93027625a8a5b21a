"""Analyses pretrained models: a `ModelRequest` becomes a `Job`, which has a `Case` for each mode.

All that can be checked without the weights is checked first. They are loaded only when a study needs them.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field

from pretrained_bridge.export import is_export, read_export
from pretrained_bridge.history import checkpoints_of
from pretrained_bridge.models import Model, RemoteModel
from pretrained_bridge.pretrained import Pretrained
from pretrained_bridge.server import Server
from pretrained_bridge.settings import HfSettings
from toylab import reporting
from toylab.errors import NotMeasurable, UserError
from toylab.jobs.dry_run import PLAN, DryRun
from toylab.jobs.progress import Countdown, working
from toylab.jobs.provenance import fingerprint, source_hash
from toylab.jobs.report import check_folder, measure_and_report, studies_named, warn, with_own_code
from toylab.jobs.room import ONLY_GENERATE, bytes_kept, check_room
from toylab.jobs.stored import report_stored
from toylab.settings import parse_settings, plain, settings
from toylab.study.analysis import Analysis, Case
from toylab.study.results import RunLabel
from toylab.study.store import Store
from toylab.study.study import Context, Study, StudySettings
from toylab.study.tables import stack
from toylab.subject import Generator, Subject
from toylab.subject.backend import cached_bytes
from toylab.subject.journal import Journal
from toylab.suite import suite_of
from toylab.tasks.registry import task_named
from toylab.tasks.task import Posed, PretrainedMode, Task

RUNS_A_MODEL = ("toylab/subject", "toylab/model", "pretrained_bridge")
"""The code on which the result of a pass depends."""
CHANGE_NO_RESULT = ("memory_mb", "device_map", "concurrency", "retries", "timeout")
"""The settings of `hf` that say how the work is done. Finished studies are kept when they change."""


@settings
class PretrainedConfig:
    """An analysis of a pretrained model."""

    hf: HfSettings
    mode: Annotated[tuple[PretrainedMode, ...], Field(min_length=1)] = ("nonthinking",)
    """`nonthinking`, `thinking` or `bullet`, or a list of them."""
    trace: Literal["own", "gold"] = "own"
    """Whether mechanisms are studied on the model's own trace, or on a correct one that it is given."""
    out: str | None = None
    """The folder for the tables and the report. By default, `runs/MODEL-TASK`."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    dry_run: bool = False
    """Load no weights, and write `plan.csv`: the passes, tokens, memory and time that each study will take."""
    study: StudySettings = field(default_factory=StudySettings)

    def __post_init__(self) -> None:
        hf = self.hf
        if self.trace == "gold" and hf.url:
            raise UserError(
                "trace=gold continues a reply, which a chat server cannot. Leave it out, or load the model."
            )
        if self.trace == "gold" and set(self.mode) == {"nonthinking"}:
            raise UserError("trace=gold cannot apply without a trace. Use mode=bullet or mode=thinking.")
        if hf.served_name and len({hf.checkpoint(mode)[0] for mode in self.mode}) > 1:
            raise UserError("These modes use two models, and hf.served_name names one. Run one mode at a time.")
        if hf.checkpoints and hf.thinking.name and "thinking" in self.mode:
            raise UserError("hf.checkpoints are those of hf.name, and not of hf.thinking.name. Leave one out.")


@dataclass(frozen=True)
class ModelRequest:
    """One model's analysis, as it was asked for."""

    config: PretrainedConfig
    task: Mapping[str, Any]
    """The task's settings."""
    studies: Sequence[str]
    command: str

    def __post_init__(self) -> None:
        checkpoints = self.config.hf.checkpoints
        if checkpoints and not {"all", "dynamics"} & set(self.studies):
            raise UserError(f"hf.checkpoints cannot apply to study={self.studies[0]}. Use study=dynamics.")
        if "dynamics" in self.studies and len(checkpoints) < 2:
            raise UserError("study=dynamics needs two or more revisions or folders. List them in hf.checkpoints.")

    @property
    def name(self) -> str:
        """The model's, for a folder and a title."""
        hf = self.config.hf
        return re.sub(r"[^\w.-]+", "_", Path(hf.served_name or hf.name).resolve().name)

    @property
    def folder(self) -> Path:
        return Path(self.config.out or f"runs/{self.name}-{self.task['name']}").expanduser()

    def as_part_of(self, out: Path, reference_tokenizer: str, by_mode: bool = False) -> Self:
        """The same, in a folder of its own below `out`, and on the passages that the other models get."""
        config = self.config
        folder = out / (f"{self.name}-{config.mode[0]}" if by_mode else self.name)
        hf = replace(config.hf, reference_tokenizer=reference_tokenizer)
        return replace(self, config=replace(config, out=str(folder), hf=hf))


def analyze_models(requests: Sequence[ModelRequest], command: str) -> Path:
    """Study each model in a folder of its own, on the same passages, and return the path of one report of all."""
    out = Path(requests[0].config.out or f"runs/models-{requests[0].task['name']}").expanduser()
    parts = in_own_folders(requests, out)
    jobs = [Job(part) for part in parts]  # Every job is checked before the first one starts.
    while jobs:
        jobs.pop(0).run()  # A finished job is let go, and its weights with it.
    if requests[0].config.dry_run:
        Store(out).write({PLAN: stack([Store(part.folder).read(PLAN).assign(model=part.name) for part in parts])})
        return out / PLAN
    return report_stored(out, command=command, folders=[part.folder for part in parts])


def in_own_folders(requests: Sequence[ModelRequest], out: Path, by_mode: bool = False) -> list[ModelRequest]:
    parts = [request.as_part_of(out, common_tokenizer(requests), by_mode) for request in requests]
    folders = [part.folder for part in parts]
    if twice := [part.name for part in parts if folders.count(part.folder) > 1]:
        raise UserError(f"Two of the models are called {twice[0]}. Name each once, or rename a folder.")
    return parts


def common_tokenizer(requests: Sequence[ModelRequest]) -> str:
    """The one that measures the passages of all: the first that is named, or else the first model's."""
    named = [request.config.hf.reference_tokenizer for request in requests]
    return next(filter(None, named), requests[0].config.hf.passage_tokenizer[0])


@dataclass
class Loader:
    """Holds one model at a time, so that modes of one checkpoint share their weights, and a pair takes turns."""

    store: Store
    on_progress: Callable[..., None]
    dry_run: DryRun | None
    _held: tuple[str, Generator] | None = None

    def generator(self, model: Model, studied_tokens: int = 0) -> Generator:
        """Studies run the same prompts many times, so their keys and values are kept if all of them fit."""
        identity = model.identity()
        if self._held is None or self._held[0] != identity or isinstance(model, RemoteModel):
            self._held = None  # The old weights go before the new ones come.
            self._held = identity, self._opened(model)
        held = self._held[1]
        if isinstance(held, Subject) and studied_tokens:
            needed = studied_tokens * cached_bytes(held.backend.keys)
            if needed <= torch.float32.itemsize * held.budget.numbers:
                self._held = identity, held.remembering()
        return self._held[1]

    def beside(self, checkpoint: Model) -> Subject:
        """A second model, which is not held."""
        if not isinstance(generator := self._opened(checkpoint), Subject):
            raise NotMeasurable(generator.limit)
        return generator

    def release(self) -> None:
        self._held = None

    def _opened(self, model: Model) -> Generator:
        if self.dry_run:
            return self.dry_run.open(model)
        identity = f"{model.identity()} {source_hash(RUNS_A_MODEL)}"
        return model.open(Journal(self.store.journal, identity, self.on_progress))


class Job:
    """One model's analysis. Making one checks the request, and writes nothing."""

    def __init__(self, request: ModelRequest) -> None:
        config, task = request.config, request.task
        self._request, self._config, self._task, self._name = request, config, task, request.name
        self._suite = suite_of(task["name"])
        self._studies = self._chosen_studies()
        self._suite.dynamics.select(config.study.over or ())

        self._store = Store(request.folder)
        check_folder(self._store, self._studies)
        self._countdown = Countdown(reporting.say)
        self._dry_run = DryRun(config.hf.memory_mb) if config.dry_run else None
        self._loader = Loader(self._store, self._countdown.on_part, self._dry_run)
        self._models: list[Model] = []
        self._posed: list[tuple[str, Model, Posed]] = []
        with working(f"making the inputs of {self._name}"):
            if is_export(Path(config.hf.name)):
                self._cases = [self._exported_case()]
            else:
                task_class = task_named(task["name"])
                self._cases = [self._posed_case(task_class, mode) for mode in dict.fromkeys(config.mode)]

    def run(self) -> Path:
        """Returns the path of the report, or of the plan."""
        if self._dry_run:
            self._store.files.check_free([PLAN])
            plan = self._dry_run.plan(self._studies, self._cases, self._bytes_in_memory)
            self._store.write({PLAN: plan})
            self._dry_run.show(plan)
            try:
                self._check_room(self._studies)
            except UserError as refusal:
                warn(str(refusal))
            return self._store.folder / PLAN
        with working(f"identifying {self._name}"):  # A server is asked a few questions for this.
            inputs = self._fingerprint()
        analysis = Analysis(self._cases, self._store, inputs, self._suite.paper, self._name, self._request.command)
        analysis = with_own_code(analysis, self._config.study.over)
        if to_do := [study for study in self._studies if not analysis.is_done(study)]:
            self._check_room(to_do)
            self._announce(to_do)
        warnings = list(dict.fromkeys(warning for _, _, posed in self._posed for warning in posed.warnings))
        try:
            return measure_and_report(analysis, self._suite, self._studies, f"toylab: {self._name}", warnings)
        finally:
            self._loader.release()

    def _check_room(self, studies: Sequence[Study]) -> None:
        with working(f"making the inputs of {self._name}"):
            modes = [(model, posed) for _, model, posed in self._posed]
            check_room(modes, studies, self._config.study, self._store.folder)

    def _bytes_in_memory(self, study: Study, case: Case) -> int:
        """Of the states that a study says it keeps."""
        for mode, model, posed in self._posed:
            if mode == case.label.mode and isinstance(model, Pretrained):
                return bytes_kept(study, model, posed, self._config.study)[0]
        return 0

    def _announce(self, studies: Sequence[Study]) -> None:
        """Say which model and which inputs these are, before the work."""
        is_local = not self._config.hf.url
        unit = "tokens" if is_local else "characters"
        lines = []
        for mode, model, posed in self._posed:
            lines += [f"{name}: {fact}" for name, fact in (model.facts() | dict(posed.facts)).items()]
            if any(study.name in ONLY_GENERATE for study in studies):
                work = posed.behavior
                size = f"{work.inputs:,} inputs, with about {work.read:,} {unit} to read and {work.written:,} to write"
                lines.append(f"behavior, {mode}: {size}.")
        if is_local:
            lines.append("For each study's passes, memory and time, add dry_run=true.")
        print("\n".join(dict.fromkeys(lines)), file=sys.stderr)

    def _chosen_studies(self) -> list[Study]:
        """`all` leaves out what a server cannot give, and takes in `dynamics` if there are checkpoints."""
        hf, names = self._config.hf, [*self._request.studies]
        if "all" in names:
            names.remove("all")
            usual = [study.name for study in self._suite.named("all", of_a_run=False)]
            names += [name for name in usual if name in ONLY_GENERATE or not hf.url]
            if hf.checkpoints:
                names.append("dynamics")
        return studies_named(names, self._suite, of_a_run=False)

    def _fingerprint(self) -> str:
        """The folder changes no result, and of the device only its kind does, which a model's identity has."""
        inputs = plain(replace(self._config, out=None, device="auto"))
        inputs["hf"] = {key: value for key, value in inputs["hf"].items() if key not in CHANGE_NO_RESULT}
        identities = [model.identity() for model in self._models]
        return fingerprint(inputs, dict(self._task), identities, [case.facts for case in self._cases])

    def _posed_case(self, task_class: type[Task], mode: str) -> Case:
        """The model in one mode, with the task's inputs in its own tokens."""
        config = self._config
        _check_task(task_class, config)
        model: Model
        if config.hf.url:
            model = RemoteModel(config.hf, mode, self._store.journal)
        elif task_class.plain_text:
            model = Pretrained(replace(config.hf, chat=False), "nonthinking", config.device)
        else:
            model = Pretrained(config.hf, mode, config.device)
        mechanisms = not set(self._request.studies) <= set(ONLY_GENERATE) and not config.hf.url
        # A plan says how much memory is needed, even where there is too little.
        check = model.check_context if config.dry_run and isinstance(model, Pretrained) else model.check_room
        check_input = partial(check, shorter=task_class.shorter)
        audience = replace(
            model.audience(), mechanisms=mechanisms, check_room=check_input, on_progress=self._countdown.on_grid
        )
        posed = task_class.for_pretrained(parse_settings(task_class.Settings, self._task, "task"), mode, audience)
        check_input(posed.longest)
        self._posed.append((mode, model, posed))

        has_trace = task_class.chooses_trace and mode != "nonthinking"
        trace: Literal["own", "gold"] | None = None  # Each study then takes the trace that it needs.
        if task_class.chooses_trace:
            trace = config.trace if has_trace else "own"
        opener = self._opener(model, posed.task, posed.mechanisms.read if mechanisms else 0)
        opened = partial(opener, untrained=model.untrained, trace=trace, journaled=posed.task)
        label = RunLabel(mode, mode, 0, "trace=gold" if trace == "gold" else "")
        return Case(label, opened, model.facts() | dict(posed.facts), {"trace": config.trace} if has_trace else {})

    def _exported_case(self) -> Case:
        """One of our own runs, read as any other model is."""
        config = self._config
        if config.hf.url:
            raise UserError("An export needs its own tokens, which a server does not take. Leave out hf.url.")
        model = Pretrained(config.hf, device=config.device)
        export = read_export(Path(model.name), self._task["name"])
        opened = partial(self._opener(model, export.task), untrained=lambda: model.subject_of(export.untrained()))
        return Case(RunLabel(self._name, export.config.mode, export.config.seed), opened, model.facts())

    def _opener(self, model: Model, task: Task, studied_tokens: int = 0) -> Callable[..., Context]:
        """A function that loads the model, and takes any further parts of its `Context`."""
        config, loader = self._config, self._loader
        earlier = checkpoints_of(model, config.hf, config.device) if isinstance(model, Pretrained) else {}
        self._models += [model, *earlier.values()]
        checkpoints = {step: partial(loader.beside, checkpoint) for step, checkpoint in earlier.items()}

        def open_context(**parts: Any) -> Context:
            generator = loader.generator(model, studied_tokens)
            notes = generator.notes if isinstance(generator, Server) else []
            return Context(generator, task, config.study, checkpoints=checkpoints, notes=notes, **parts)

        return open_context


def _check_task(task: type[Task], config: PretrainedConfig) -> None:
    """Refuse a server, a mode or a trace that the task cannot be posed with."""
    if task.plain_text:
        reason = f"A pretrained model continues task={task.name} as plain text"
    else:
        reason = f"task={task.name} has no lists"
    if task.plain_text and config.hf.url:
        raise UserError(f"{reason}, which a chat server cannot. Leave out hf.url.")
    if others := [mode for mode in config.mode if mode not in task.modes]:
        raise UserError(f"{reason}, so mode={others[0]} cannot apply. Use {' or '.join(task.modes)}.")
    if config.trace == "gold" and not task.chooses_trace:
        raise UserError(
            f"Each study of task={task.name} chooses its own trace, so trace=gold cannot apply. Leave it out."
        )
