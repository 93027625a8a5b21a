"""Everything that defines a run, as `config.yaml` holds it."""

from dataclasses import field
from typing import Literal

from toylab.errors import UserError
from toylab.model.decoder import ModelSettings
from toylab.settings import Seed, settings
from toylab.tasks.counting.corpus import CorpusSettings
from toylab.tasks.counting.settings import CountingSettings, Mode
from toylab.training.optimizers import OptimSettings
from toylab.training.settings import TrainSettings

CIRCUMSTANCES = (
    "corpus.path",
    "train.device",
    "train.threads",
    "train.compile",
    "wandb.mode",
    "wandb.project",
    "wandb.entity",
)
"""Keys that say where a run is made, and not what it is: they may change on resuming, and never split a group."""


@settings
class WandbSettings:
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "toylab"
    entity: str | None = None


@settings
class RunConfig:
    mode: Mode = "thinking"
    experiment: str = "paper"
    seed: Seed = 1234
    init_from: str | None = None
    task: CountingSettings = field(default_factory=CountingSettings)
    corpus: CorpusSettings = field(default_factory=CorpusSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        if self.mode == "nonthinking" and self.task.trace != "paper":
            raise UserError(f"task.trace={self.task.trace} cannot apply without a trace. Use mode=thinking.")
