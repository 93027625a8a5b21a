"""A task of one's own: its outputs of several tokens, its judge, its splits and its pairs."""

import runpy
from collections import Counter
from functools import partial
from itertools import product

import pandas as pd
import pytest
from support import ROOT

import toylab
from toylab.jobs.overrides import compose
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.subject.toy import ToyBackend
from toylab.tasks import contrasts_of
from toylab.tasks.custom.problems import Problems
from toylab.tasks.registry import TASKS, task_named
from toylab.tasks.vocabulary import PAD

pytestmark = pytest.mark.usefixtures("forget_registered")


def built(name, mode="nonthinking", **changes):
    spec = TASKS[name]
    settings = spec.Settings(**{"examples": 50} | changes)
    data = spec.training_data(settings, mode)
    return data, spec.from_record(data.record(), settings, mode)


def example_task(file, name, mode="nonthinking", **changes):
    runpy.run_path(str(ROOT / "examples" / file))
    return built(name, mode, **changes)


def text(task, tokens):
    return "".join(task.vocabulary.spell(tokens))


def prompts(data, steps, size):
    answer = data.vocabulary.ids["<Ans>"]
    rows = [row for step in steps for row in data.batch(0, step, size).tokens.tolist()]
    return [tuple(row[: row.index(answer) + 1]) for row in rows]


def test_a_needle_that_several_steps_read_is_scored_once():
    data, task = example_task("hops.py", "hops", "thinking", symbols=6, hops=14)
    examples = task.examples("evaluation")[:3]
    for example in examples:
        assert sorted(example.positions("needle")) == [1, 2, 3, 4, 5, 6] and example.labels["count"] == 6
        assert example.positions("item_source") == (example.positions("needle") * 3)[:14]

    model = toylab.Decoder(toylab.ModelSettings(layers=1, heads=1, width=8), len(data.vocabulary), untied=[])
    subject = toylab.Subject(ToyBackend(model))
    evenly = toylab.Replace("attention_logits", toylab.EVERYWHERE, 1, 0.0)
    scores = toylab.head_scores(subject, examples, [evenly]).query("score == 'B_h'")
    assert list(scores["value"]) == pytest.approx([6 / (examples[0].ends("answer_query")[0] + 1)] * 3)


def test_answers_and_steps_of_several_tokens_are_spans():
    _, task = example_task("addition.py", "addition", "thinking")
    for example in task.examples("evaluation"):
        first, second = text(task, example.tokens[1 : example.prompt_length - 1]).split("+")
        assert int(text(task, [example.tokens[at] for at in example.positions("answer")])) == int(first) + int(second)
        steps = [text(task, example.tokens[span.start : span.stop]) for span in example.spans["item_content"]]
        assert [step[:2] for step in steps] == [a + b for a, b in zip(first[::-1], second[::-1], strict=True)]
        assert {text(task, [example.tokens[at]]) for at in example.positions("item_query")} == {"<Sep>"}
        assert task.score(example, example.output) == toylab.Score(
            True, " ".join(f"{int(first) + int(second):0{len(first) + 1}}"), True, {"malformed": False}
        )


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("1 3 2 <EOS>", (True, "1 3 2", False)),
        ("1 3 <EOS>", (False, "1 3", False)),
        ("1 3 2 2 <EOS>", (False, "1 3 2 2", False)),
        ("1 3 2 <Sep> 2", (True, "1 3 2", True)),
        ("<EOS>", (False, None, True)),
        ("", (False, None, True)),
    ],
)
def test_the_whole_answer_is_judged(output, verdict):
    _, task = example_task("addition.py", "addition")
    score = task.score(task.example(toylab.Problem("47+85", list("132"))), task.vocabulary.encode(output.split()))
    assert (score.correct, score.answer, score.errors["malformed"]) == verdict


def test_the_task_is_the_judge():
    @toylab.register
    class Unordered(toylab.CustomTask):
        def tokens(self):
            return "abcdefgh"

        def sample(self, rng):
            letters = rng.sample("abcdefgh", 5)
            return toylab.Problem(letters, letters[:2])

        def judge(self, problem, answer):
            return sorted(answer) == sorted(problem.answer)

    _, task = built("unordered")
    example = task.examples("evaluation")[0]
    first, second, end = example.output
    assert task.score(example, [second, first, end]).correct and not task.score(example, [first, first, end]).correct


def test_fixed_splits_are_kept_apart_and_a_batch_goes_through_the_whole_set():
    data, task = example_task("grokking.py", "modular", modulus=11, examples=1000)
    training = set(prompts(data, range(1, 40), 16))
    selection, evaluation = ({e.prompt().tokens for e in task.examples(split)} for split in ("selection", "evaluation"))
    assert len(training) + len(selection) + len(evaluation) == len(training | selection | evaluation) == 11**2
    assert Counter(prompts(data, [1], 2 * len(training))) == dict.fromkeys(training, 2)
    assert prompts(data, [1], 16) == prompts(data, [1], 16) != prompts(data, [2], 16)


def test_other_settings_cannot_put_trained_problems_into_a_test():
    data, _ = example_task("grokking.py", "modular", modulus=11)
    varied = partial(TASKS["modular"].for_test, data.task, mode="nonthinking", record=data.record())
    for changes in ({"seed": 1}, {"trained_share": 0.2}):
        with pytest.raises(toylab.UserError, match="that the model is trained on"):
            varied(changes)
    assert len(varied({"examples": 10}).examples("evaluation")) == 10


def test_any_task_can_have_a_small_fixed_training_set():
    data, task = example_task("addition.py", "addition", training_examples=12)
    training = set(prompts(data, range(1, 20), 8))
    assert len(training) == 12 and training.isdisjoint(e.prompt().tokens for e in task.examples("evaluation"))
    assert not (data.batch(0, 1, 8).tokens[:, 0] == PAD).any()
    with pytest.raises(toylab.UserError, match=r"only \d\d problems to train on"):
        built("addition", longest=1, training_examples=100)


def test_a_task_can_split_by_a_rule_of_its_own():
    addition = runpy.run_path(str(ROOT / "examples" / "addition.py"))["Addition"]

    @toylab.register
    class Longer(addition):
        def split_of(self, problem):
            return {4: "evaluation", 3: "selection"}.get(problem.labels["digits"], "training")

    data, task = built("longer")
    assert {example.labels["digits"] for example in task.examples("evaluation")} == {4}
    assert {len(prompt) for prompt in prompts(data, [1], 40)} == {5, 7}


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ({"training": "ab", "evaluation": "c"}, "no problem for selection"),
        ({"training": "ab", "selection": "c", "evaluation": "a"}, "'a' for training and for evaluation"),
    ],
)
def test_faulty_splits_are_refused(splits, cause):
    class Listed(toylab.CustomTask):
        def tokens(self):
            return "abc"

        def fixed_splits(self, rng):
            return {use: [toylab.Problem(letter, letter) for letter in letters] for use, letters in splits.items()}

    with pytest.raises(toylab.UserError, match=cause):
        Problems(Listed()).held_out("evaluation")


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ({"spans": {"answer": [0]}}, "span 'answer'"),
        ({"spans": {"needle": [0]}}, "as needles="),
        ({"spans": {"item": [0]}, "trace": ["a"]}, "span 'item'"),
        ({"labels": {"error_rate": 1}}, "column 'error_rate'"),
    ],
)
def test_a_name_that_would_be_overwritten_is_refused(named, cause):
    class Letters(toylab.CustomTask):
        def tokens(self):
            return "a"

    problems = Problems(Letters())
    assert problems.checked(toylab.Problem("a", "a", spans={"item": [0]})).spans == {"item": [0]}
    with pytest.raises(toylab.UserError, match=cause):
        problems.checked(toylab.Problem("a", "a", **named))


def test_a_label_named_like_a_column_of_text_keeps_its_column(tmp_path, forget_registered, undrawn):
    @toylab.register
    class Echo(toylab.CustomTask):
        def tokens(self):
            return "abcdefgh"

        def sample(self, rng):
            prompt = rng.choices("abcdefgh", k=4)
            return toylab.Problem(prompt, prompt[0], labels=dict.fromkeys(["prompt", "output"], ord(prompt[0])))

    brief = ["experiment=smoke", "train.steps=1", "train.evaluations=1", "task.examples=20", "wandb.mode=disabled"]
    run = toylab.train(["task=echo", "mode=nonthinking", *brief], out=tmp_path)
    rows = toylab.evaluate(run.subject, run.task, run.task.examples("evaluation"))
    assert rows["prompt"].map(chr).tolist() == [text.split()[1] for text in rows["prompt_text"]]
    table = pd.read_csv(toylab.analyze(run, study="behavior").with_name("behavior.csv"))
    assert table["output"].tolist() == rows["prompt"].tolist() and "output_text" not in table


def test_sizes_have_limits():
    class Endless(toylab.CustomTask):
        def tokens(self):
            return map("".join, product("ab", repeat=40))

    with pytest.raises(toylab.UserError, match="over 100,000 tokens"):
        Problems(Endless())
    runpy.run_path(str(ROOT / "examples" / "addition.py"))
    for key in ("examples", "training_examples"):
        with pytest.raises(toylab.UserError, match=f"task.{key}=1000000000 is not valid"):
            TASKS["addition"].changed(TASKS["addition"].Settings(), {key: 10**9})


@pytest.mark.parametrize("mode", ["thinking", "nonthinking"])
def test_pairs_are_aligned_and_end_before_the_first_token_that_differs(mode):
    _, task = example_task("addition.py", "addition", mode)
    by_prompt = {example.prompt().tokens: example for example in task.examples("evaluation")}
    contrasts = contrasts_of(task, "evaluation", 20)
    assert [contrast.name for contrast in contrasts] == ["answer", "step"][: 1 + (mode == "thinking")]
    for pair in (pair for contrast in contrasts for pair in contrast.pairs):
        assert len(pair.clean.tokens) == len(pair.corrupted.tokens) and pair.right != pair.wrong
        for cut, due in ((pair.clean, pair.right), (pair.corrupted, pair.wrong)):
            assert by_prompt[cut.prompt().tokens].tokens[: len(cut.tokens) + 1] == cut.tokens + due


def test_a_task_can_corrupt_its_own_problems():
    @toylab.register
    class First(toylab.CustomTask):
        def tokens(self):
            return "01"

        def sample(self, rng):
            bits = rng.choices("01", k=12)
            return toylab.Problem(bits, bits[0])

        def corrupted(self, problem, rng):
            flipped = "10"[int(problem.answer)]
            return toylab.Problem([flipped, *problem.prompt[1:]], flipped)

    (contrast,) = contrasts_of(built("first")[1], "selection", 5)
    assert len(contrast.pairs) == 5
    for pair in contrast.pairs:
        assert pair.clean.tokens[2:] == pair.corrupted.tokens[2:] and pair.wrong == pair.corrupted.tokens[1:2]


def test_a_rule_that_ignores_the_prompt_holds_nothing_out_and_is_refused(monkeypatch):
    @toylab.register
    class Coin(toylab.CustomTask):
        letters: int = 2

        def tokens(self):
            return "abcdef"

        def sample(self, rng):
            return toylab.Problem(rng.choices("abcdef", k=self.letters), "a", labels={"draw": rng.randrange(10)})

        def split_of(self, problem):
            return {0: "evaluation", 1: "selection"}.get(problem.labels["draw"], "training")

    with pytest.raises(toylab.UserError, match=r"split_of of coin has '. .' for training and for"):
        built("coin")
    # An overlap that is too rare to be seen at the start is kept out of training all the same.
    monkeypatch.setattr("toylab.tasks.custom.problems.COMPARED", 1)
    data, task = built("coin", letters=3, examples=10)
    held_out = {example.prompt().tokens for split in ("selection", "evaluation") for example in task.examples(split)}
    trained = set(prompts(data, [1], 3000))
    assert len(held_out) + len(trained) == len(held_out | trained) == 6**3


def test_a_whole_task_class_is_registered_as_the_papers_are():
    class Mine(task_named("boxes")):
        @toylab.tasks.settings
        class Settings(BoxesSettings):
            name: str = "mine"

    assert toylab.register(Mine) is task_named("mine")
    composed = compose("train", ["task=mine", "experiment=smoke"])
    assert (composed["task"]["name"], composed["task"]["boxes"]) == ("mine", 3)
    with pytest.raises(toylab.UserError, match="cannot be called 'boxes'"):
        toylab.register(type("Boxes", (Mine,), {}))
    with pytest.raises(toylab.UserError, match="needs a class Settings"):
        toylab.register(type("Bare", (toylab.Task,), {}))
