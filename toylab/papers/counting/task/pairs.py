"""Aligned pairs for counting. Each kind is made so that a token's position cannot give the prediction away."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from random import Random
from typing import TYPE_CHECKING

from toylab.tasks import Contrast, Example, NotMeasurable, Pair, Span, Split, background

if TYPE_CHECKING:
    from toylab.papers.counting.task.task import CountingTask

CHANGED, FOLLOWING, TRACE_START, TRACE_END = "changed", "following_needle", "trace_start", "trace_end"
Twins = tuple[Example, Example, int]
"""Two whole examples, and the position in both from which their next tokens are predicted."""


def counting_contrasts(task: "CountingTask", split: Split, count: int) -> list[Contrast]:
    def pairs(make: Callable[["CountingTask", Example, Random], Twins | None]) -> list[Pair]:
        twins = islice(_each(task, split, make), count)
        # Either twin is the clean one in turn, so that a constant push towards one answer restores nothing.
        return [_pair(a, b, at) if index % 2 else _pair(b, a, at) for index, (a, b, at) in enumerate(twins)]

    if task.layout.mode == "nonthinking":
        about = "One needle becomes background, or the reverse, and the count is predicted."
        return [Contrast("count", about, (CHANGED, Span.NEEDLE), pairs(_one_needle_fewer))]
    contrasts = [
        Contrast(
            "count",
            "One input has a needle and an item more, and the count is predicted. Its passage is shorter by as "
            "much as its trace is longer, so the answer's position says nothing.",
            (CHANGED, TRACE_START, Span.ITEM, TRACE_END),
            pairs(_one_needle_fewer),
        ),
        Contrast(
            "next_needle",
            "The traces so far are the same. The needle that is due becomes background, or the reverse, so that "
            "the following needle is due in its place. The item's character is predicted.",
            (CHANGED, FOLLOWING, Span.NEEDLE, Span.TRACE),
            pairs(_due_needle_gone),
        ),
        Contrast(
            "progress",
            "The needles are the same, and one trace is an item further on. Its passage is shorter by as much, so "
            "the query's position says nothing. The item's character is predicted.",
            (TRACE_START, Span.ITEM_QUERY, Span.ITEM_CONTENT),
            pairs(_one_item_on),
        ),
    ]
    return [contrast for contrast in contrasts if contrast.pairs]


def _each(
    task: "CountingTask", split: Split, make: Callable[["CountingTask", Example, Random], Twins | None]
) -> Iterator[Twins]:
    rng = Random(f"{split} {make.__name__}")
    examples = list(task.examples(split))
    for example in rng.sample(examples, len(examples)):
        with suppress(NotMeasurable):  # A passage may have too little background to spare.
            if twins := make(task, example, rng):
                yield twins


def _one_needle_fewer(task: "CountingTask", example: Example, rng: Random) -> Twins | None:
    needles = example.positions(Span.NEEDLE)
    if len(needles) <= task.layout.task.min_count or not background(example):
        return None
    # With a trace it is the last needle, so that the shorter trace is the start of the longer.
    gone = needles[-1] if task.layout.mode == "thinking" else rng.choice(needles)
    fewer = _without(task, example, gone, rng)
    (at,) = fewer.ends(Span.ANSWER_QUERY)
    (later,) = example.ends(Span.ANSWER_QUERY)
    more = _shortened(task, example, later - at)
    return _marked(more, fewer, changed=gone), _marked(fewer, more, changed=gone), at


def _due_needle_gone(task: "CountingTask", example: Example, rng: Random) -> Twins | None:
    if not (changing := _changing_items(example)) or not background(example):
        return None
    index = rng.choice(changing)
    gone, following = example.positions(Span.NEEDLE)[index : index + 2]
    fewer = _without(task, example, gone, rng)
    named = {CHANGED: gone, FOLLOWING: following}
    return _marked(example, fewer, **named), _marked(fewer, example, **named), example.ends(Span.ITEM_QUERY)[index]


def _one_item_on(task: "CountingTask", example: Example, rng: Random) -> Twins | None:
    if not (changing := _changing_items(example)):
        return None
    index = rng.choice(changing)
    at, later = example.ends(Span.ITEM_QUERY)[index : index + 2]
    further = _shortened(task, example, later - at)
    return _marked(further, example), _marked(example, further), at


def _changing_items(example: Example) -> list[int]:
    """The items whose character differs from the next item's."""
    listed = [example.tokens[position] for position in example.positions(Span.ITEM_CONTENT)]
    return [index for index in range(len(listed) - 1) if listed[index] != listed[index + 1]]


def _shortened(task: "CountingTask", example: Example, by: int) -> Example:
    """Without its last background characters. Needles among them would move, so such an input is left out."""
    if not by:
        return example
    if example.positions(Span.NEEDLE)[-1] >= example.spans[Span.PASSAGE][0].stop - by:
        raise NotMeasurable("A needle is too near the end of the passage.")
    return task.shifted(example, -by)


def _without(task: "CountingTask", example: Example, needle: int, rng: Random) -> Example:
    """The example with background in place of one needle, and the output that is then due."""
    (passage,) = example.spans[Span.PASSAGE]
    window = list(example.tokens[passage.start : passage.stop])
    window[needle - passage.start] = example.tokens[rng.choice(background(example))]
    query = example.tokens[2 : passage.start - 1]
    return task.solved(query, window, example.labels["input"], example.group)


def _marked(example: Example, twin: Example, **positions: int) -> Example:
    """With these spans of one token, and with a trace's ends. Its start reaches from one twin's to the other's."""
    spans: dict[str, Sequence[range]] = {name: [range(at, at + 1)] for name, at in positions.items()}
    first, last = sorted(each.prompt_length - 1 for each in (example, twin))
    for trace in example.spans.get(Span.TRACE, ()):
        spans |= {TRACE_START: [range(first, last + 1)], TRACE_END: [range(trace.stop, trace.stop + 1)]}
    return replace(example, spans={**example.spans, **spans})


def _pair(clean: Example, corrupted: Example, at: int) -> Pair:
    # `through` would drop a span that is not complete, as the trace may not be.
    so_far = {
        name: [range(span.start, min(span.stop, at + 1)) for span in clean.spans[name]]
        for name in (Span.TRACE, TRACE_START)
        if name in clean.spans
    }
    cut = replace(clean, spans={**clean.spans, **so_far}).through(at)
    return Pair(cut, corrupted.through(at), (clean.tokens[at + 1],), (corrupted.tokens[at + 1],))
