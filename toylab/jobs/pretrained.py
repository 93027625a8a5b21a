"""From a pretrained model and a task to an analysis. Only this module and export load the bridge."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pretrained_bridge.export import is_export, read_export
from pretrained_bridge.models import Model, RemoteModel
from pretrained_bridge.pretrained import Pretrained
from pretrained_bridge.settings import HfSettings
from toylab.errors import UserError
from toylab.jobs.progress import Bar
from toylab.jobs.provenance import fingerprint, source_hash
from toylab.jobs.report import measure_and_report
from toylab.settings import parse_settings, plain, settings
from toylab.studies.analysis import Analysis, Case
from toylab.studies.registry import suite_of
from toylab.studies.results import RunLabel
from toylab.studies.store import Store
from toylab.studies.study import Context, StudySettings
from toylab.subject import Generator
from toylab.subject.journal import Journal
from toylab.tasks.boxes.files import text_task
from toylab.tasks.boxes.settings import BoxesSettings
from toylab.tasks.boxes.task import Reader
from toylab.tasks.needles.haystack import Haystack
from toylab.tasks.needles.passage import PassageBuilder
from toylab.tasks.needles.settings import NeedlesMode, NeedlesSettings
from toylab.tasks.needles.task import NeedlesTask
from toylab.tasks.task import GREEDY, SPLITS, Sampling

RUNS_A_MODEL = ("toylab/subject", "toylab/model", "pretrained_bridge")
"""The code on which the result of a pass depends."""


@settings
class PretrainedConfig:
    hf: HfSettings
    mode: Annotated[tuple[NeedlesMode, ...], Field(min_length=1)] = ("nonthinking",)
    trace: Literal["own", "gold"] = "own"
    out: str | None = None
    device: str = "auto"
    study: StudySettings = field(default_factory=StudySettings)

    def __post_init__(self) -> None:
        if self.trace == "gold" and self.hf.url:
            raise UserError(
                "trace=gold continues a reply, which a chat server cannot. Leave it out, or load the model."
            )
        if self.trace == "gold" and set(self.mode) == {"nonthinking"}:
            raise UserError("trace=gold cannot apply without a trace. Use mode=bullet or mode=thinking.")


@dataclass
class Loader:
    """Holds one model at a time, so that modes of one checkpoint share their weights, and a pair takes turns."""

    store: Store
    on_progress: Callable[[int, int], None]
    _held: tuple[str, Generator] | None = None

    def generator(self, model: Model) -> Generator:
        identity = f"{model.identity()} {source_hash(RUNS_A_MODEL)}"
        if self._held is None or self._held[0] != identity or isinstance(model, RemoteModel):
            self._held = None
            self._held = identity, model.open(Journal(self.store.journal, identity, self.on_progress))
        return self._held[1]


def analyze_pretrained(config: PretrainedConfig, task: Mapping[str, Any]) -> Path:
    hf, modes = config.hf, dict.fromkeys(config.mode)
    name = re.sub(r"[^\w.-]+", "_", Path(hf.name).resolve().name)
    store, bar = Store(Path(config.out or f"runs/{name}-{task['name']}")), Bar("analysis")
    loader = Loader(store, bar.within_step)
    suite = suite_of(task["name"])
    studies = suite.named(config.study.name, of_a_run=False)
    if hf.url and config.study.name == "all":
        studies = [study for study in studies if study.name in ("behavior", "laws")]
    models: list[Model] = [RemoteModel(hf, mode) if hf.url else Pretrained(hf, mode, config.device) for mode in modes]
    if task["name"] not in ("needles", "boxes") or is_export(Path(hf.name)):
        cases = [_exported_case(models[0], task["name"], config, loader)]
    elif task["name"] == "boxes":
        cases = [_boxes_case(parse_settings(BoxesSettings, task, "task"), config, loader)]
    else:
        needles = parse_settings(NeedlesSettings, task, "task")
        builder = PassageBuilder(Haystack(needles.haystack), models[0].reference())
        cases = [
            _needles_case(m, mode, needles, builder, config, loader) for m, mode in zip(models, modes, strict=True)
        ]

    # How a server is called changes no result.
    same_results = replace(hf, concurrency=1, retries=0, timeout=1)
    inputs = [plain(replace(config, hf=same_results, out=None, study=replace(config.study, name="all"))), dict(task)]
    identities, facts = [model.identity() for model in models], [case.facts for case in cases]
    analysis = Analysis(cases, store, fingerprint(*inputs, identities, facts), suite.paper)
    return measure_and_report(analysis, suite, studies, f"toylab: {name}", bar)


def _needles_case(
    model: Model,
    mode: NeedlesMode,
    needles: NeedlesSettings,
    builder: PassageBuilder,
    config: PretrainedConfig,
    loader: Loader,
) -> Case:
    thinking = config.hf.thinking
    sampling = Sampling(thinking.temperature, thinking.top_k, thinking.top_p) if mode == "thinking" else GREEDY
    task = NeedlesTask(needles, mode, model.text_tokenizer, builder, sampling)
    model.check_room(
        task.longest_example(mechanisms=config.study.name not in ("behavior", "laws") and not config.hf.url),
        "Lower task.lengths",
    )
    columns = {} if mode == "nonthinking" else {"trace": config.trace}
    gold = columns.get("trace") == "gold"

    def open_context() -> Context:
        trace = "own" if mode == "nonthinking" else config.trace
        return Context(loader.generator(model), task, config.study, untrained=model.untrained, trace=trace)

    facts = model.facts() | {
        "haystack": builder.haystack.describe(),
        "lengths": ", ".join(map(str, needles.lengths)),
        "in tokens of": config.hf.reference_tokenizer or config.hf.name,
        "mechanisms at": str(needles.studied_length),
        "question": f"{needles.question}, {needles.domain}{'' if needles.cue else ', no cue'}",
        "decoding": f"temperature {sampling.temperature:g}" if sampling.temperature else "greedy",
    }
    return Case(RunLabel(mode, mode, 0, "trace=gold" if gold else ""), open_context, facts, columns)


def _boxes_case(boxes: BoxesSettings, config: PretrainedConfig, loader: Loader) -> Case:
    if config.hf.url or config.mode != ("nonthinking",):
        raise UserError("A pretrained model continues the boxes task as plain text. Leave out hf.url and mode.")
    model = Pretrained(replace(config.hf, chat=False), "nonthinking", config.device)
    task = text_task(boxes, Reader(model.text_tokenizer, model.text_tokenizer.frame("")[0], model.text_tokenizer.stop))
    examples = [example for split in SPLITS for example in task.examples(split)]
    model.check_room(
        max(example.prompt_length for example in examples) + task.decoding.max_tokens, "Use shorter stories"
    )
    digest = hashlib.sha256(repr([example.tokens for example in examples]).encode()).hexdigest()[:8]
    facts = model.facts() | {"stories": f"{task.source} ({digest})", "prompt": boxes.prompt}
    label = RunLabel("nonthinking", "nonthinking", 0)
    return Case(label, lambda: Context(loader.generator(model), task, config.study), facts)


def _exported_case(model: Model, task: str, config: PretrainedConfig, loader: Loader) -> Case:
    """One of our own runs, read as any other model is."""
    if not isinstance(model, Pretrained):
        raise UserError(f"task={task} needs a model's own tokens, which a server does not take. Leave out hf.url.")
    export = read_export(Path(model.name), task)

    def open_context() -> Context:
        generator = loader.generator(model)
        return Context(generator, export.task, config.study, untrained=lambda: model.subject_of(export.untrained()))

    label = RunLabel(Path(model.name).resolve().name, export.config.mode, export.config.seed)
    return Case(label, open_context, model.facts())
