"""An input of the boxes task, with its story; and the inputs of a designed experiment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from toylab.papers.boxes.task.world import Story
from toylab.tasks import Example


class BoxSpan(StrEnum):
    """The spans of boxes, beside the common ones. A needle is a phrase that names the queried box."""

    PHRASE = "phrase"
    """Each description of a box and each operation, with the mark that closes it."""
    OBJECT = "object"
    BOX_ID = "box_id"
    PUNCTUATION = "punctuation"
    EARLIER_BOX_ID = "earlier_box_id"
    """Each mention of the queried box in the story."""
    QUERY_BOX = "query_box"
    STEP_QUERY = "step_query"
    """The same as `item_query`."""


@dataclass(frozen=True)
class BoxExample(Example):
    story: Story = field(kw_only=True)


@dataclass(frozen=True)
class Trials:
    """A design's examples and objects by role, with an entry for each trial."""

    examples: dict[str, list[BoxExample]]
    objects: dict[str, list[str]]

    def only(self, kept: Sequence[int]) -> "Trials":
        return Trials(
            {role: [each[index] for index in kept] for role, each in self.examples.items()},
            {role: [each[index] for index in kept] for role, each in self.objects.items()},
        )
