"""The settings of the boxes task. The defaults are the first row of the paper's Table 2."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from toylab.papers.boxes.task.wording import NOUNS
from toylab.tasks import Curriculum, Share, UserError, settings

Operation = Literal["put", "remove", "move"]
Scenario = Literal["no_op", "shared_label", "reintroduction"]
PromptStyle = Literal["completion", "instruction", "two_shot", "two_shot_all"]
MOST_BOXES = 26
MOST_STORIES = 20_000_000
"""That the worlds make, of which a split may keep a sample."""
MOST_PHRASES = 20_000_000
"""In the stories that are kept, and in those of a designed experiment."""
STORIES_A_TRIAL = 50


@settings
class BoxesSettings:
    name: Literal["boxes"] = "boxes"
    """Say what a box contains, after objects have been put in, removed and moved."""
    boxes: Annotated[int, Field(ge=2, le=10)] = 7
    """Boxes in a world."""
    objects: Annotated[int, Field(ge=1, le=len(NOUNS))] = 100
    """Nouns to draw objects from."""
    max_objects: Annotated[int, Field(ge=2, le=len(NOUNS))] = 3
    """The most objects in a box."""
    mean_objects: Annotated[float, Field(ge=0, le=len(NOUNS))] = 1.0
    """The mean of the Poisson number of objects that a box starts with, before it is clipped."""
    operations: Annotated[int, Field(ge=0, le=1000)] = 12
    """The most operations in a story."""
    kinds: Annotated[tuple[Operation, ...], Field(min_length=1)] = ("put", "remove", "move")
    """The operations that occur."""
    shuffled: Share = 0.0
    """The share of stories that describe their boxes in random order."""
    curriculum: Curriculum = 0.0
    """`mastery` makes stories harder whenever the model has learnt them. For a number, that share of the run has no
    operations."""
    scenarios: tuple[Scenario, ...] = ()
    """The paper's failure scenarios to train on, each in a tenth of the stories."""
    seed: NonNegativeInt = 21_234
    """Chooses the held-out stories."""
    worlds: Annotated[int, Field(ge=10, le=100_000)] = 5000
    """Held-out worlds, of which 55% are for selection and 45% for evaluation."""
    examples: Annotated[int, Field(ge=1, le=1_000_000)] | None = 5000
    """The most stories in a split. With null, every prefix of each world is paired with every box."""
    trials: Annotated[int, Field(ge=2, le=10_000)] = 100
    """Stories for each designed experiment."""
    prompt: PromptStyle = "completion"
    """How a pretrained model is asked."""
    path: str | None = None
    """A JSONL file of stories for a pretrained model, in place of generated ones."""

    def __post_init__(self) -> None:
        # A counterfactual renames every object of a world that has one in each box and two more put in.
        needed = max(self.boxes * self.max_objects + 1, 2 * (self.boxes + 2))
        if self.objects < needed:
            raise UserError(f"{self.boxes} boxes need at least {needed} objects. Raise task.objects.")
        if (stories := self.worlds * (self.operations + 1) * self.boxes) > MOST_STORIES:
            raise UserError(
                f"The worlds make {stories:,} stories, and the limit is {MOST_STORIES:,}. Lower task.worlds."
            )
        kept = {"examples": min(stories, 2 * (self.examples or stories)), "trials": STORIES_A_TRIAL * self.trials}
        for key, count in kept.items():
            if (phrases := count * (self.boxes + self.operations)) > MOST_PHRASES:
                raise UserError(
                    f"The stories would have up to {phrases:,} phrases, and the limit is {MOST_PHRASES:,}. "
                    f"Lower task.{key} or task.operations."
                )
