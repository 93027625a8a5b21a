"""Swaps against a row of real cups, and the measures that no single length can flatter."""

import json
import re
from dataclasses import replace
from random import Random

import pandas as pd
import pytest
from families import tiny_tokenizer

import toylab
from benchmarks.harness import preset
from pretrained_bridge.models import audience_of
from pretrained_bridge.settings import HfSettings, ThinkingSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer
from toylab.papers.swaps import grid
from toylab.papers.swaps.task import Swaps, posed
from toylab.study.study import StudySettings
from toylab.suite import suite_of
from toylab.tasks.registry import task_named

PLACES = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def played(start, swaps):
    """Moves every cup, and after each swap lifts them all to find the ball."""
    row = ["ball" if place == start else "empty" for place in PLACES]
    found = []
    for swap in swaps:
        if swap != "pass":
            left, right = map(PLACES.index, swap)
            row[left], row[right] = row[right], row[left]
        found.append(PLACES[row.index("ball")])
    return found


def assert_is_played_right(problem):
    start, *swaps = problem.prompt
    found = played(start, swaps)
    assert problem.steps == [[swap, cup] for swap, cup in zip(swaps, found, strict=True)]
    assert problem.answer == found[-1]
    assert [problem.prompt[needle] for needle in problem.needles] == swaps


@pytest.mark.parametrize("cups", [2, 3, 5, 26])
def test_problems_and_their_corruptions_agree_with_a_row_of_cups(cups):
    rng = Random(0)
    for length in range(1, 49):
        task = Swaps(cups=cups, length=length)
        problem = task.sample(rng)
        other = task.corrupted(problem, rng)
        assert_is_played_right(problem)
        assert_is_played_right(other)
        assert len(problem.prompt) == length + 1 and set(problem.prompt) <= set(task.tokens())
        assert sum(a != b for a, b in zip(problem.prompt, other.prompt, strict=True)) == 1
        assert other.answer != problem.answer


@pytest.mark.parametrize("mode", ["nonthinking", "thinking"])
def test_the_variable_goes_on_as_a_ball_that_is_moved_by_hand(mode):
    task = Swaps(length=7)
    (variable,) = task.causal_variables(mode)
    problem = task.sample(Random(0))
    start, *swaps = problem.prompt
    found = played(start, swaps)
    for step in range(7):
        assert variable.value(problem, step) == found[step]
        for cup in "ABCDE":
            later = played(cup, swaps[step + 1 :])
            changed = variable.then(problem, step, cup)
            assert [written for _, written in changed.steps] == found[: step + 1] + later
            assert changed.answer == [cup, *later][-1] and changed.prompt == problem.prompt


def test_two_cups_are_parity():
    problems = [Swaps(cups=2, length=9).sample(Random(seed)) for seed in range(40)]
    assert all((each.answer != each.prompt[0]) == each.prompt.count("AB") % 2 for each in problems)
    assert {each.answer != each.prompt[0] for each in problems} == {True, False}


@pytest.mark.parametrize("setting", ["task.cups=1", "task.cups=27", "task.length=0"])
def test_a_game_that_cannot_be_played_is_refused(setting, tmp_path):
    with pytest.raises(toylab.UserError, match=setting.partition("=")[0]):
        toylab.train(["task=swaps", "experiment=smoke", setting], out=tmp_path / "run")


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("mode", ["nonthinking", "thinking"])
def test_the_text_alone_gives_the_answer(mode, chat):
    hf = HfSettings("tiny", chat=chat, thinking=ThinkingSettings(prompted=True))
    audience = audience_of(hf, mode, PretrainedChatTokenizer(tiny_tokenizer(), hf, mode))
    task = task_named("swaps").for_pretrained(Swaps(length=4, examples=10), mode, audience).task

    def texts(example, span):
        pieces = example.spell(example.tokens)
        return ["".join(pieces[each.start : each.stop]).strip() for each in example.spans[span]]

    for example in task.examples("evaluation"):
        start = re.search(r"under the cup at (\w)", texts(example, "passage")[0])[1]
        swaps = [re.fullmatch(r"Swap (\w) and (\w)\.", line).groups() for line in texts(example, "needle")]
        found = played(start, swaps)
        assert texts(example, "answer") == found[-1:] and task.score(example, example.output).correct
        assert mode == "nonthinking" or texts(example, "item_content") == found


def test_a_reply_is_right_only_if_it_names_the_one_cup():
    task, problem = Swaps(), posed("C", ["AC"])
    for reply in ("A", "A.", "**A**", "place A.", "the cup at A", "A. Swap A and B."):
        assert task.judge_text(problem, reply), reply
    for reply in ("C", "A or B", "A, B, C", "A ball is at C.", "At C", "a", "AC", ""):
        assert not task.judge_text(problem, reply), reply


def test_one_bad_length_is_not_hidden_by_the_mean():
    rows = pd.DataFrame({"length": list(range(1, 31)) * 20, "solution": 0, "block": 0, "answer": "A"})
    rows["correct"] = rows["length"] != 21
    found = suite_of("swaps").studies["behavior"].estimate({"behavior.csv": rows})
    values = {row["measure"]: row["value"] for row in found}
    assert values["accuracy"] > 0.95
    assert (values["worst_accuracy"], values["longest_mastered"], values["long_accuracy"]) == (0, 20, 0.9)


@pytest.fixture(scope="module")
def shipped():
    return {mode: toylab.load_run(f"reference/swaps/{mode}") for mode in ("thinking", "nonthinking")}


def test_the_reference_runs_are_the_presets_own_and_only_thinking_follows_long_chains(shipped):
    accuracy = {}
    for mode, run in shipped.items():
        long = [example for example in run.task.examples("evaluation") if example.labels["length"] > 40]
        accuracy[mode] = toylab.evaluate(run.subject, run.task, long[:40])["correct"].mean()
        standard = preset("task=swaps", f"mode={mode}")
        assert (run.config.task, run.config.model, run.config.optim) == (standard.task, standard.model, standard.optim)
    assert accuracy["thinking"] >= 0.95 and accuracy["nonthinking"] < 0.5
    assert shipped["nonthinking"].folder.summary()["flops"] >= shipped["thinking"].folder.summary()["flops"]


@pytest.mark.parametrize("reads_back", [True, False])
def test_a_mistake_misleads_only_a_writer_that_reads_its_trace_back(shipped, reads_back):
    context = shipped["thinking"].context(StudySettings(blocks=3))
    vocabulary = context.task.vocabulary

    class Writer:
        def generate(self, starts, decoding):
            return [self.rest(vocabulary.spell(start.tokens)) for start in starts]

        def rest(self, words):
            first, *swaps = words[1 : words.index("<Think>")]
            left = swaps[words.count("<Sep>") :]
            cups = [words[-1], *played(words[-1], left)] if reads_back else played(first, swaps)
            return tuple(vocabulary.encode(["</Think>", "<Ans>", cups[-1], "<EOS>"]))

    rows = suite_of("swaps").studies["mistakes"].measure(replace(context, generator=Writer()))["mistakes.csv"]
    assert len(rows) == 30 and set(rows["misled"]) == {reads_back} and set(rows["recovered"]) == {not reads_back}


def test_the_grid_puts_each_run_in_its_modes_panels(tmp_path):
    columns = ["run", "mode", "model.layers", "model.mixer", "longest_mastered"]
    runs = [("a", "thinking", 2, "gru", 5), ("b", "thinking", 2, "gru", 9), ("c", "nonthinking", 4, "delta", 32)]
    pd.DataFrame(runs, columns=columns).to_csv(tmp_path / "runs.csv", index=False)
    for flops, (name, *_) in enumerate(runs, start=1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "summary.json").write_text(json.dumps({"mastered": [{"level": 3, "flops": flops}]}))
    panels = grid.draw(tmp_path, tmp_path / "runs.csv").axes
    points = [[point for line in axes.lines for point in line.get_xydata().tolist()] for axes in panels]
    assert points == [[[2, 7]], [[1, 3], [2, 3]], [[pytest.approx(4, rel=0.05), 32]], [[3, 3]]]
