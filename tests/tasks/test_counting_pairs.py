"""Counting's pairs are true inputs of the task, and their positions give nothing away."""

from itertools import takewhile

import numpy as np
import pytest

from toylab.papers.counting.task.layout import CountingVocabulary
from toylab.papers.counting.task.settings import CountingSettings
from toylab.papers.counting.task.task import CountingTask


def task_of(mode, trace="paper"):
    settings, rng = CountingSettings(window=30, max_count=5, trace=trace), np.random.default_rng(0)
    rows = [
        {
            "block": block,
            "query": "abc",
            "window": "".join(rng.permutation([*rng.choice(list("abc"), count), *rng.choice(list("xyz"), 30 - count)])),
            "gaps": rng.integers(0, 4, 6).tolist(),
        }
        for block in range(12)
        for count in settings.counts
    ]
    record = {"vocabulary": CountingVocabulary.build("abcxyz", settings).tokens}
    return CountingTask(record | {"selection": rows[:30], "evaluation": rows[30:]}, settings, mode)


def due_after(tokens):
    """Worked out from the text alone."""
    needles = [token for token in takewhile(lambda token: len(token) == 1, tokens[6:]) if token in "abc"]
    output = tokens[tokens.index("<Think>") :] if "<Think>" in tokens else []
    listed = [token for token in output if len(token) == 1]
    assert listed == needles[: len(listed)]
    return f"<{len(needles)}>" if tokens[-1] == "<Ans>" else needles[len(listed)]


@pytest.mark.parametrize(
    ("mode", "trace", "kinds"),
    [
        ("nonthinking", "paper", ["count"]),
        ("thinking", "filler", ["count"]),
        *[("thinking", trace, ["count", "next_needle", "progress"]) for trace in ("paper", "numbered", "jittered")],
    ],
)
def test_both_inputs_are_equally_long_and_have_the_answers_that_their_text_calls_for(mode, trace, kinds):
    task = task_of(mode, trace)
    contrasts = task.contrasts("evaluation", 6)
    assert [contrast.name for contrast in contrasts] == kinds
    assert contrasts == task.contrasts("evaluation", 6)
    for contrast in contrasts:
        assert len(contrast.pairs) == 6
        for pair in contrast.pairs:
            assert len(pair.clean.tokens) == len(pair.corrupted.tokens)
            assert pair.right != pair.wrong
            assert pair.clean.group >= 6
            due = [due_after(task.spell(example.tokens)) for example in (pair.clean, pair.corrupted)]
            assert due == task.spell([*pair.right, *pair.wrong])
    assert {pair.right > pair.wrong for pair in contrasts[0].pairs} == {True, False}
