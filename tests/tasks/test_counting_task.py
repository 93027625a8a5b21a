import re

import pytest
import torch
from support import small_data, task_of

from toylab.papers.counting.task.layout import Layout
from toylab.papers.counting.task.render import Inputs, render
from toylab.papers.counting.task.scoring import score_output
from toylab.tasks import PAD

TRACES = ["paper", "numbered", "filler", "jittered"]


def score(output, needles="abb", mode="thinking", trace="paper"):
    data = small_data(trace=trace)
    tokens = data.vocabulary.encode(re.findall(r"<[^>]+>|\S", output.replace("|", "<Sep>")))
    return score_output(Layout(data.task, mode, data.vocabulary), data.vocabulary.encode(needles), tokens)


@pytest.mark.parametrize(
    ("output", "answer", "exact", "errors"),
    [
        ("<Think> |a |b |b </Think> <Ans> <3> <EOS>", 3, True, ""),
        ("<Think> |a |b </Think> <Ans> <2> <EOS>", 2, False, "missed"),
        ("<Think> |a |a |b |b </Think> <Ans> <4> <EOS>", 4, False, "repeated"),
        ("<Think> |a |x |b |b </Think> <Ans> <4> <EOS>", 4, False, "invented"),
        ("<Think> |b |a |b </Think> <Ans> <3> <EOS>", 3, False, "reordered"),
        ("<Think> |a |b |b </Think> <Ans> <4> <EOS>", 4, True, "miscounted"),
        ("<Think> |a |b |b </Think> <Ans> <Ans> <3> <EOS>", None, True, "malformed"),
        ("<Think> |a |b |b <Ans> <3> <EOS>", 3, False, "malformed"),
        ("<Think> |a x |b |b </Think> <Ans> <3> <EOS>", 3, False, "malformed"),
        ("<Think> |a |b |b |", None, False, "malformed"),
        ("<Think>", None, False, "missed malformed"),
    ],
)
def test_kinds_of_error(output, answer, exact, errors):
    result = score(output)
    assert (result.answer, result.correct, result.exact_trace) == (answer, answer == 3, exact)
    assert [kind for kind, present in result.errors.items() if present] == errors.split()


def test_scoring_without_a_trace_and_with_wrong_indices():
    assert score("<Ans> <3> <EOS>", mode="nonthinking").correct
    assert score("<Ans> <3> <EOS>", mode="nonthinking").exact_trace is None
    assert score("<Ans> <2> <EOS>", mode="nonthinking").errors == {"miscounted": True, "malformed": False}
    assert score("<Ans> a <3>", mode="nonthinking").errors == {"miscounted": False, "malformed": True}
    assert not score("<Think> <1>|a <3>|b <3>|b </Think> <Ans> <3> <EOS>", trace="numbered").exact_trace


@pytest.mark.parametrize("trace", TRACES)
def test_gold_outputs_are_exact_and_their_spans_spell_what_they_name(trace):
    task = task_of(small_data(trace=trace))
    for example in task.examples("evaluation"):
        result, count = task.score(example, example.output), example.labels["count"]
        assert result.correct and result.exact_trace and not any(result.errors.values())
        assert task.with_output(example.prompt(), example.output) == example

        def spelt(span, example=example):
            return task.spell([example.tokens[position] for position in example.positions(span)])

        assert task.spell(example.prompt().tokens[-1:]) == ["<Think>"]
        assert (spelt("answer_query"), spelt("answer"), spelt("item_query")) == (
            ["<Ans>"],
            [f"<{count}>"],
            ["<Sep>"] * count,
        )
        assert spelt("item_content") == ([] if trace == "filler" else spelt("needle"))
        assert [end - 1 for end in example.ends("item")] == example.ends("item_query")


def test_the_harness_forces_exactly_the_fillers_of_training():
    task = task_of(small_data(trace="jittered"))
    filler = task.vocabulary.filler
    for example in task.examples("evaluation"):
        for cut in range(len(example.output)):
            expected = filler if example.output[cut] == filler else None
            assert task.decoding.force(example.prompt(), example.output[:cut]) == expected
            assert task.decoding.force(example.through(example.prompt_length + cut - 1), []) == expected


@pytest.mark.parametrize("length", [5, 12, 24, 60])
def test_another_window_keeps_the_needles_and_the_output(length):
    task = task_of(small_data())
    for example in task.examples("evaluation"):
        resized = task.with_length(example, length)
        assert len(resized.positions("passage")) == length
        assert (resized.output, resized.labels) == (example.output, example.labels)
        assert task.score(resized, example.output).exact_trace
        assert (resized == example) == (length == 24)


def test_shifting_changes_only_the_last_background_characters():
    task = task_of(small_data())
    for example in task.examples("evaluation"):
        background = [example.tokens[p] for p in example.outside("passage", "needle")]
        for by, expected in ((-2, background[:-2]), (2, background + background[-1:] * 2)):
            shifted = task.shifted(example, by)
            assert [shifted.tokens[p] for p in shifted.outside("passage", "needle")] == expected
            assert shifted.ends("item") == [end + by for end in example.ends("item")]
            assert task.score(shifted, example.output).exact_trace


@pytest.mark.parametrize(("mode", "trace"), [("nonthinking", "paper"), *(("thinking", trace) for trace in TRACES)])
def test_training_rows_have_the_outputs_that_analysis_takes_for_right(mode, trace):
    data = small_data(trace=trace)
    layout, encode = Layout(data.task, mode, data.vocabulary), data.vocabulary.encode
    for row in data.record()["evaluation"]:
        query, window = encode(row["query"]), encode(row["window"])
        batch = render(layout, Inputs(*(torch.tensor([part]) for part in (query, window, row["gaps"]))))
        trained_on = [token for token in batch.tokens[0, batch.output_from :].tolist() if token != PAD]
        assert trained_on == layout.gold_output([token for token in window if token in query], row["gaps"])
