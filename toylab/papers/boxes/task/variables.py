"""The two things that a model which tracks boxes might hold: which box is asked about, and what is in it."""

from collections.abc import Sequence
from dataclasses import replace

from toylab.papers.boxes.task.example import BoxExample, BoxSpan
from toylab.papers.boxes.task.reading import read
from toylab.papers.boxes.task.replies import answer_text, prose_trace, trace_text
from toylab.papers.boxes.task.wording import tell
from toylab.papers.boxes.task.world import Contents, Story, after
from toylab.tasks import Mode, Span, Tokenizer, Variable, continuation


def box_variables(tokenizer: Tokenizer, mode: Mode, prose: bool) -> list[Variable]:
    def output(trace: str, answer: Contents) -> tuple[int, ...]:
        return continuation(tokenizer, "Box 0 contains", trace + answer_text(answer))

    def trace_of(story: Story) -> str:
        in_prose = prose and mode == "thinking"
        return prose_trace(read(tell(story))) if in_prose else trace_text(story.history(), mode)

    def asked_about(example: BoxExample, step: int, box: int) -> Sequence[int] | None:
        story = replace(example.story, query=box)
        first = 0 if mode == "thinking" else -1
        if box not in story.states[-1] or not _has_one_spelling(story.history()[first], example.story.history()[first]):
            return None
        return output(trace_of(story), story.answer)

    def answering(example: BoxExample, step: int, contents: Contents) -> Sequence[int] | None:
        """In English, "nothing" has no article, so it and an object have different queries."""
        own = example.story.answer
        if (prose and not (contents and own)) or not _has_one_spelling(contents, own):
            return None
        return output(trace_of(example.story), contents)

    def going_on_from(example: BoxExample, step: int, contents: Contents) -> Sequence[int] | None:
        history = _history_from(example.story, step, contents)
        if history is None or not _has_one_spelling(history[step], example.story.history()[step]):
            return None
        return output(trace_text(history, mode), history[-1])

    # At the query's own token, any model holds the box. So it is looked for at the next one, "contains".
    box = Variable(
        "box",
        "which box is asked about",
        at=BoxSpan.QUERY_BOX,
        value=lambda example, step: example.story.query,
        then=asked_about,
        offsets=(1,),
    )
    if mode == "thinking" and not prose:
        text = "what the box holds before the next operation"
        return [box, Variable("contents", text, at=Span.ITEM_QUERY, value=_held_before, then=going_on_from)]
    at_the_end = Variable(
        "contents",
        "what the box holds in the end",
        at=Span.ANSWER_QUERY,
        value=lambda example, step: example.story.answer,
        then=answering,
        is_output=True,
    )
    return [box, at_the_end]


def _has_one_spelling(due: Contents, own: Contents) -> bool:
    """Whether the next token shows what is due. Several objects may be listed in any order, and so may the `own`."""
    return len(due) <= 1 and not (due and set(due) < set(own))


def _held_before(example: BoxExample, step: int) -> Contents | None:
    return example.story.history()[step - 1] if step else None


def _history_from(story: Story, step: int, contents: Contents) -> list[Contents] | None:
    """The box's history, had it held this before the step's operation. None if that could then not be done."""
    history = story.history()[:step]
    operations = story.local_operations[step - 1 :]
    present = [name in contents for name in operations[0].objects]
    if not all(present) if operations[0].source == story.query else any(present):
        return None
    for phrase in operations:
        state = {box: contents if box == story.query else phrase.objects for box in phrase.boxes}
        contents = after(state, phrase, lenient=True)[story.query]
        history.append(contents)
    return history
