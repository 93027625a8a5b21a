"""Aligned pairs of stories, for patching and circuit discovery."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from toylab.papers.boxes.task.example import BoxExample, BoxSpan, Trials
from toylab.papers.boxes.task.world import Contents
from toylab.tasks import Contrast, Mode, Pair, Span

DUE_OBJECT = "due_object"
"""A span of the clean examples: each mention of an object that is to be predicted."""
NODES = (BoxSpan.QUERY_BOX, DUE_OBJECT, BoxSpan.OBJECT, BoxSpan.BOX_ID, BoxSpan.PUNCTUATION)


@dataclass(frozen=True)
class Kind:
    """One way in which a design's `counterfactual` differs from its `original`."""

    name: str
    design: str
    change: str
    step: int | None = None
    """With a trace, the step that is predicted: an answer only copies the last. None is the answer all the same."""

    def contrast(self, trials: Trials, mode: Mode, first_token: Mapping[str, int]) -> Contrast:
        step = self.step if mode == "thinking" else None
        pairs = []
        for original, counterfactual in zip(
            trials.examples["original"], trials.examples["counterfactual"], strict=True
        ):
            clean, right_objects = _cut(original, step)
            corrupted, wrong_objects = _cut(counterfactual, step)
            if len(clean.tokens) == len(corrupted.tokens):
                right = tuple(first_token[name] for name in right_objects)
                wrong = tuple(first_token[name] for name in wrong_objects)
                pairs.append(Pair(_with_due_objects(clean, right_objects), corrupted, right, wrong))
        predicted = {None: "the answer", 0: "the trace's first step", -1: "the trace's last step"}[step]
        spans = (*NODES, Span.TRACE) if any(pair.clean.spans.get(Span.TRACE) for pair in pairs) else NODES
        description = f"{self.change}. The prediction is the first object of {predicted}."
        return Contrast(self.name, description, tuple(map(str, spans)), pairs)


KINDS = (
    Kind("objects", "exchanged_objects", "The queried box's objects trade names with others of the story"),
    Kind("query", "other_query", "The story is the same, and another box is asked about", step=0),
    Kind("removal", "other_removal", "The other of the queried box's two objects is removed", step=-1),
)


def _cut(example: BoxExample, step: int | None) -> tuple[BoxExample, Contents]:
    """The example up to where a step or the answer is due, and the objects that are."""
    if step is None:
        return example.through(example.ends(Span.ANSWER_QUERY)[0]), example.story.answer
    query = example.ends(Span.ITEM_QUERY)[step]
    so_far = [range(example.prompt_length, query + 1)] if query >= example.prompt_length else []
    cut = example.through(query)
    return replace(cut, spans={**cut.spans, Span.TRACE: so_far}), example.story.history()[step]


def _with_due_objects(example: BoxExample, due: Contents) -> BoxExample:
    mentions = zip(example.spans[BoxSpan.OBJECT], example.story.object_mentions(), strict=True)
    return replace(example, spans={**example.spans, DUE_OBJECT: [span for span, (_, name) in mentions if name in due]})
