"""Reads a model's output, however broken, and says what is wrong with it."""

import re
from collections.abc import Sequence

from toylab.papers.counting.counts import trace_errors
from toylab.papers.counting.task.layout import Layout
from toylab.tasks import LETTERS, Score, tagged_spans

# In the letters of an output, c is a character, n a count, and f the filler.
TRACES = {"paper": "(sc)*]", "numbered": "(nsc)*]", "filler": "(sf)*]", "jittered": "f*(scf*)*]f*"}


def find_spans(layout: Layout, output: Sequence[int], start: int) -> dict[str, list[range]]:
    """The spans of an output that begins, with its supplied first token, at position `start`."""
    item = "n?s[^s]" if layout.task.trace == "numbered" else "s[^s]"
    spans = tagged_spans(_letters(layout, output), start, item if layout.mode == "thinking" else None)
    if layout.task.trace == "filler":
        del spans["item_content"]
    return spans


def score_output(layout: Layout, needles: Sequence[int], output: Sequence[int]) -> Score:
    """Score an output, with its supplied first token. The answer is the token after the first `<Ans>`.

    An answer is miscounted if it is not the number of items listed, or, with no trace, not the number of needles.
    """
    spans, text = find_spans(layout, output, 0), _letters(layout, output)
    counts = layout.vocabulary.counts
    answer = counts.index(output[spans["answer"][0].start]) + 1 if spans["answer"] else None
    correct = answer == len(needles)
    if layout.mode == "nonthinking":
        return Score(
            correct,
            answer,
            None,
            {"miscounted": not correct and answer is not None, "malformed": text != "ane"},
        )

    due = [layout.vocabulary.filler] * len(needles) if layout.task.trace == "filler" else list(needles)
    listed = [output[item[-1]] for item in spans["item"]]
    trace = re.match(rf"\[{TRACES[layout.task.trace]}", text)
    indices = [output[item.start] for item in spans["item"]]
    well_numbered = layout.task.trace != "numbered" or indices == list(counts[: len(indices)])
    errors = trace_errors(due, listed) | {
        "miscounted": answer is not None and answer != len(listed),
        "malformed": trace is None or text[trace.end() :] != "ane" or not well_numbered,
    }
    return Score(correct, answer, trace is not None and well_numbered and listed == due, errors)


def _letters(layout: Layout, output: Sequence[int]) -> str:
    """An output with one letter for each token, so that a pattern can describe its form."""
    vocabulary = layout.vocabulary

    def letter(token: int) -> str:
        if token in vocabulary.characters:
            return "c"
        if token in vocabulary.counts:
            return "n"
        return "f" if token == vocabulary.filler else LETTERS.get(vocabulary.tokens[token], "?")

    return "".join(map(letter, output))
