"""Every task, each in one spec: its settings, its data, how analysis sees it, and its studies.

The commands make their choices and their `--help` from these specs, so nothing here imports torch until it is called.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from toylab.errors import UserError, did_you_mean
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.words import Words, WordTokenizer
from toylab.papers.counting.needles.settings import NeedlesSettings
from toylab.papers.counting.task.settings import CountingSettings
from toylab.settings import parse_settings, plain
from toylab.tasks.task import Mode, ToyTask
from toylab.tasks.text import Tokenizer
from toylab.tasks.vocabulary import Vocabulary, VocabularyTokenizer

if TYPE_CHECKING:
    import torch

    from toylab.tasks.batch import TrainingData

Record = Mapping[str, Any]
"""What a run stores of its task: the vocabulary and the held-out inputs."""


class TaskSpec:
    name: str
    settings: type
    about: str
    """What the task is, in a few sentences for the report's opening."""
    trainable = True
    text_form: str | None = None
    """Where its `TextForm` is, as `module:CLASS`, if it can be posed to a pretrained model."""
    custom = False
    """Whether a user registered it."""

    usual: tuple[str, ...]
    """The studies that `study=all` stands for, in the order of the report."""
    followed: tuple[str, ...] = ("behavior", "heads")
    """What `dynamics` runs at each checkpoint by default."""
    studies: str | None = None
    """The package with a file for each study that only this task has, or that it has in a form of its own."""
    paper: str | None = None
    """The paper whose claims its studies judge."""

    def data(self, text: str, settings: Any, mode: Mode, device: "torch.device") -> "TrainingData":
        """Training batches. `text` is the corpus, which is empty for a task that has none."""
        raise NotImplementedError

    def task(self, record: Record, settings: Any, mode: Mode) -> ToyTask:
        """The task as analysis sees it, from the record that its data wrote."""
        raise NotImplementedError

    def tokenizer(self, vocabulary: Vocabulary) -> Tokenizer:
        """How a model that was trained here reads text that a user types."""
        return VocabularyTokenizer(vocabulary)

    def settings_shown_by(self, record: Record) -> dict[str, Any]:
        """The settings that can be read off a record, for a run that kept no other copy of them."""
        return {}

    def changed(self, settings: Any, changes: Mapping[str, Any]) -> Any:
        """These settings with some changed, by names with or without `task.` in front."""
        values, changes = plain(settings), {key.removeprefix("task."): value for key, value in changes.items()}
        known = [key for key in values if key != "name"]
        for key in changes:
            if key not in known:
                hint = did_you_mean(key, known)
                raise UserError(f"The task {self.name} has no setting {key}.{hint} Choose from: {', '.join(known)}.")
        return parse_settings(self.settings, values | changes, "task")

    def varied_data(
        self, text: str, settings: Any, changes: Mapping[str, Any], mode: Mode, record: Record
    ) -> "TrainingData":
        """A run's data with some settings changed, on the CPU and in the run's own tokens."""
        return self._data_like(text, self.changed(settings, changes), mode, record)

    def varied(self, text: str, settings: Any, changes: Mapping[str, Any], mode: Mode, record: Record) -> ToyTask:
        """A run's task with some settings changed: fresh held-out inputs, in the run's own tokens."""
        fresh = self.varied_data(text, settings, changes, mode, record).record()
        return self.task(fresh, self.changed(settings, changes), mode)

    def _data_like(self, text: str, settings: Any, mode: Mode, record: Record) -> "TrainingData":
        """Data whose records are words can take on the run's vocabulary once it is built."""
        import torch

        data: Any = self.data(text, settings, mode, torch.device("cpu"))
        if unknown := [token for token in data.vocabulary.tokens if token not in record["vocabulary"]]:
            raise UserError(
                f"With those settings the task has the token {unknown[0]!r}, which the model lacks. "
                "Test on others, or train with a vocabulary that has room for it."
            )
        data.vocabulary = type(data.vocabulary)(record["vocabulary"])
        return data


RETRIEVAL = "the paper “Targeted Retrieval, Compact Representations”"
PATHWAY = ("restoration", "steering", "removal", "serial")


class Counting(TaskSpec):
    name, settings = "counting", CountingSettings
    about = (
        "The prompt names a few target characters and gives a passage. Each place where a target occurs is a needle, "
        "and the answer is the number of needles. Non-thinking answers at once. Thinking first lists the needles in "
        "order, in a trace."
    )
    usual = ("behavior", "heads", "geometry", "ablation", "sources", "transplant", *PATHWAY)
    followed = ("behavior", "heads", "geometry")
    studies = "toylab.papers.counting.studies"
    paper = RETRIEVAL

    def data(self, text: str, settings: CountingSettings, mode: Mode, device: "torch.device") -> "TrainingData":
        from toylab.papers.counting.task.data import CountingData

        return CountingData(text, settings, mode, device)

    def task(self, record: Record, settings: CountingSettings, mode: Mode) -> ToyTask:
        from toylab.papers.counting.task.task import CountingTask

        return CountingTask(record, settings, mode)

    def _data_like(self, text: str, settings: CountingSettings, mode: Mode, record: Record) -> "TrainingData":
        from toylab.papers.counting.task.data import CountingData

        return CountingData(text, settings, mode, trained=record)

    def settings_shown_by(self, record: Record) -> dict[str, Any]:
        rows = record["evaluation"]
        return {
            "window": len(rows[0]["window"]),
            "set_size": len(rows[0]["query"]),
            "pool_size": len(record["target_sets"]),
            "min_count": min(row["count"] for row in rows),
            "max_count": max(row["count"] for row in rows),
            "selection_blocks": len({row["block"] for row in record["selection"]}),
            "evaluation_blocks": len({row["block"] for row in rows}),
        }


class Boxes(TaskSpec):
    name, settings = "boxes", BoxesSettings
    about = (
        "A story says what is in each box, and then puts, removes and moves objects. The model must say what one box "
        "holds at the end. Non-thinking answers at once. Thinking first writes a trace of that box's contents."
    )
    usual = ("behavior", "state_probes", "tag_probes", "circuit", "subspace", "rank_shift", "erase", "failures")
    text_form = "toylab.papers.boxes.task.text_form:BoxesForm"
    followed = ("behavior",)
    studies = "toylab.papers.boxes.studies"
    paper = "“Do Language Models Track Entities Across State Changes?”"

    def data(self, text: str, settings: BoxesSettings, mode: Mode, device: "torch.device") -> "TrainingData":
        from toylab.papers.boxes.task.data import BoxesData

        return BoxesData(settings, mode, device)

    def task(self, record: Record, settings: BoxesSettings, mode: Mode) -> ToyTask:
        from toylab.papers.boxes.task.data import StoredBoxesTask

        return StoredBoxesTask(record, settings, mode)

    def changed(self, settings: BoxesSettings, changes: Mapping[str, Any]) -> BoxesSettings:
        if idle := [key for key in changes if key.removeprefix("task.") in ("scenarios", "curriculum")]:
            raise UserError(f"{idle[0]} says what training shows, and changes no story to test on. Leave it out.")
        return super().changed(settings, changes)

    def tokenizer(self, vocabulary: Vocabulary) -> Tokenizer:
        return WordTokenizer(Words(vocabulary.tokens))

    def settings_shown_by(self, record: Record) -> dict[str, Any]:
        words = Words(record["vocabulary"])
        return {"boxes": sum(token.isdigit() for token in words.tokens), "objects": len(words.nouns)}


class Needles(TaskSpec):
    name, settings = "needles", NeedlesSettings
    about = (
        "A long passage hides a few records, the needles, and the model is asked about them: usually how many there "
        "are. It answers at once, or after a list or reasoning of its own."
    )
    trainable = False
    text_form = "toylab.papers.counting.needles.text_form:NeedlesForm"
    usual = ("behavior", "laws", "heads", "geometry", "ablation", "sources", "transplant", *PATHWAY, "transfer")
    studies = "toylab.papers.counting.studies"
    paper = RETRIEVAL


class Custom(TaskSpec):
    """A subclass of `CustomTask`, which is its own settings."""

    custom = True
    text_form = "toylab.tasks.custom.as_text:CustomForm"
    usual: tuple[str, ...] = ("behavior", "heads", "ablation", "sources", "probes", "patching")

    def __init__(self, name: str, settings: type, about: str) -> None:
        self.name, self.settings, self.about = name, settings, about

    def data(self, text: str, settings: Any, mode: Mode, device: "torch.device") -> "TrainingData":
        from toylab.tasks.custom.data import CustomData

        return CustomData(settings, mode, device)

    def task(self, record: Record, settings: Any, mode: Mode) -> ToyTask:
        from toylab.tasks.custom.task import StoredCustomTask

        return StoredCustomTask(record, settings, mode)

    def varied_data(
        self, text: str, settings: Any, changes: Mapping[str, Any], mode: Mode, record: Record
    ) -> "TrainingData":
        from toylab.tasks.custom.problems import Problems

        Problems(self.changed(settings, changes)).check_unseen_by(Problems(settings))
        return super().varied_data(text, settings, changes, mode, record)


TASKS: dict[str, TaskSpec] = {spec.name: spec for spec in (Counting(), Boxes(), Needles())}


def task_spec(name: str) -> TaskSpec:
    if name not in TASKS:
        raise UserError(f"The task '{name}' is not built in. Pass the file that defines it, as code=FILE.py.")
    return TASKS[name]


def task_kind(name: str) -> TaskSpec:
    """The spec of a task that can be trained on."""
    if not (spec := task_spec(name)).trainable:
        raise UserError(f"task={name} is for pretrained models, and cannot be trained on. Use it with analyze.")
    return spec
