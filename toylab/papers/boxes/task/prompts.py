"""The four prompt styles of Appendix I, in words and with worked examples of our own; and one that shows a trace."""

from toylab.papers.boxes.task.generator import Worlds
from toylab.papers.boxes.task.reading import read
from toylab.papers.boxes.task.replies import answer_text, prose_trace
from toylab.papers.boxes.task.settings import PromptStyle
from toylab.papers.boxes.task.wording import context_of, listing, query_of, tell
from toylab.papers.boxes.task.world import Phrase, Story

INSTRUCTION = (
    'Each "Description:" below is followed by a "Statement:" that says what {}. '
    'Of an empty box it says "Box X contains nothing".\n\n'
)
MOST_OPERATIONS_SHOWN = 6


def frame(style: PromptStyle, worlds: Worlds, traced: bool = False) -> tuple[str, str]:
    """The text before a story, and between the story and its query."""
    if style == "completion":
        return "", " "
    if traced:
        subject, between = "one box holds at first, after each change to it, and in the end", "\nStatement: At first, "
    else:
        subject = f"{'every' if style == 'two_shot_all' else 'one'} box holds once all has happened"
        between = "\nStatement: "
    before = INSTRUCTION.format(subject)
    for phrases in () if style == "instruction" else _worked_examples(worlds):
        story = Story(phrases, phrases[-1].boxes[-1])
        before += f"Description: {context_of(phrases)}{between}{_statement(story, style, traced)}\n\n"
    return f"{before}Description: ", between


def _worked_examples(worlds: Worlds) -> list[tuple[Phrase, ...]]:
    """A world as described, and after its operations; or, where there are none, two worlds."""
    world = worlds.world("training", min(worlds.task.operations, MOST_OPERATIONS_SHOWN))
    described = world[: worlds.task.boxes]
    while world == described:
        world = worlds.world("training", 0)
    return [described, world]


def _statement(story: Story, style: PromptStyle, traced: bool) -> str:
    if style == "two_shot_all":
        return ", ".join(f"{query_of(box)} {listing(held)}" for box, held in sorted(story.states[-1].items())) + "."
    trace = prose_trace(read(tell(story))) if traced else ""
    return query_of(story.query) + trace + answer_text(story.answer)
