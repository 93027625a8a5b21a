"""Everything that defines a run, as `config.yaml` holds it."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator

from toylab.errors import UserError
from toylab.model import Decoder, ModelSettings, build_decoder
from toylab.settings import Seed, parse_settings, settings
from toylab.tasks.corpus import CorpusSettings
from toylab.tasks.registry import trainable_task
from toylab.tasks.task import Mode, Task
from toylab.tasks.vocabulary import Vocabulary
from toylab.training.optimizers import OptimSettings
from toylab.training.randomness import seeded
from toylab.training.settings import TrainSettings

CIRCUMSTANCES = (
    "corpus.path",
    "train.device",
    "train.threads",
    "train.compile",
    "train.cuda_graphs",
    "wandb.mode",
    "wandb.project",
    "wandb.entity",
)
"""Keys that say where a run is made, and not what it is: they may change on resuming, and never split a group."""


@settings
class WandbSettings:
    mode: Literal["offline", "online", "disabled"] = "offline"
    """Where the mirror of `metrics.jsonl` goes. `offline` needs no account, and `wandb sync` uploads it later."""
    project: str = "toylab"
    """The wandb project."""
    entity: str | None = None
    """The wandb user or team."""


def _task_settings(values: object) -> object:
    if not isinstance(values, Mapping):
        return values
    return parse_settings(trainable_task(str(values.get("name"))).Settings, values, "task")


@settings
class RunConfig:
    mode: Literal["thinking", "nonthinking", "both"] = "thinking"
    """With a chain of thought, without one, or one model for both formats."""
    experiment: str = "paper"
    """The preset that the other settings started from."""
    seed: Seed = 1234
    """Chooses the initial weights and the training batches."""
    init_from: str | None = None
    """A checkpoint file whose weights a new run starts from."""
    task: Annotated[Any, BeforeValidator(_task_settings)] = field(
        default_factory=lambda: trainable_task("counting").Settings()
    )
    corpus: CorpusSettings | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        self.kind.check_mode(self.task, self.mode)
        if self.mode == "both" and self.train.batch_size < 2:
            raise UserError("mode=both needs a row for each mode in a batch. Raise train.batch_size.")

    @property
    def gated(self) -> bool:
        """Whether the curriculum waits for mastery."""
        return getattr(self.task, "curriculum", None) == "mastery"

    @property
    def kind(self) -> type[Task]:
        """The class of the task whose settings are `task`."""
        return trainable_task(self.task.name)

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The formats that the model learns."""
        return ("thinking", "nonthinking") if self.mode == "both" else (self.mode,)

    def untrained(self, vocabulary: Vocabulary) -> Decoder:
        with seeded(torch.device("cpu"), self.seed):  # A block of one's own may draw from numpy as it is made.
            return build_decoder(self.model, len(vocabulary), vocabulary.untied, self.seed)
