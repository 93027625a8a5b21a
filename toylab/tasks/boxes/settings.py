"""The settings of the boxes task. The defaults are the first row of the paper's Table 2."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from toylab.errors import UserError
from toylab.settings import Share, settings
from toylab.tasks.boxes.nouns import NOUNS

Operation = Literal["put", "remove", "move"]
Scenario = Literal["no_op", "shared_label", "reintroduction"]
PromptStyle = Literal["completion", "instruction", "two_shot", "two_shot_all"]
MOST_BOXES = 26


@settings
class BoxesSettings:
    name: Literal["boxes"] = "boxes"
    boxes: Annotated[int, Field(ge=2, le=10)] = 7
    objects: Annotated[int, Field(ge=1, le=len(NOUNS))] = 100
    max_objects: Annotated[int, Field(ge=2)] = 3
    mean_objects: NonNegativeFloat = 1.0
    operations: NonNegativeInt = 12
    kinds: Annotated[tuple[Operation, ...], Field(min_length=1)] = ("put", "remove", "move")
    shuffled: Share = 0.0
    curriculum: Share = 0.0
    scenarios: tuple[Scenario, ...] = ()
    seed: NonNegativeInt = 21_234
    worlds: Annotated[int, Field(ge=10)] = 5000
    examples: PositiveInt | None = 5000
    trials: Annotated[int, Field(ge=2)] = 100
    prompt: PromptStyle = "completion"
    path: str | None = None

    def __post_init__(self) -> None:
        # A counterfactual renames every object of a world that has one in each box and two more put in.
        needed = max(self.boxes * self.max_objects + 1, 2 * (self.boxes + 2))
        if self.objects < needed:
            raise UserError(f"{self.boxes} boxes need at least {needed} objects. Raise task.objects.")
