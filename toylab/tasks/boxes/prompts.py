"""The four prompt styles of Appendix I, in words and with worked examples of our own."""

from toylab.tasks.boxes.generator import Worlds
from toylab.tasks.boxes.settings import PromptStyle
from toylab.tasks.boxes.wording import context_of, listing, query_of
from toylab.tasks.boxes.world import Story

INSTRUCTION = (
    'Each "Description:" below is followed by a "Statement:" that says what {} holds once all has happened. '
    'Of an empty box it says "Box X contains nothing".\n\n'
)


def frame(style: PromptStyle, worlds: Worlds) -> tuple[str, str]:
    """The text before a story, and between the story and its query."""
    if style == "completion":
        return "", " "
    before = INSTRUCTION.format("every box" if style == "two_shot_all" else "one box")
    if style != "instruction":
        world = worlds.world("training", min(worlds.task.operations, 6))
        for phrases in (world[: worlds.task.boxes], world):
            state = Story(phrases, 0).states[-1]
            boxes = sorted(state) if style == "two_shot_all" else phrases[-1].boxes[-1:]
            statement = ", ".join(f"{query_of(box)} {listing(state[box])}" for box in boxes)
            before += f"Description: {context_of(phrases)}\nStatement: {statement}.\n\n"
    return f"{before}Description: ", "\nStatement: "
