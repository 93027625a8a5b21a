"""A task of one's own, posed to a pretrained model as text."""

import pandas as pd
import pytest
from families import saved, tiny_tokenizer
from support import analyze, refusal_of

import toylab
from pretrained_bridge import load_pretrained
from pretrained_bridge.models import audience_of
from pretrained_bridge.settings import HfSettings, ThinkingSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer
from toylab.tasks import contrasts_of
from toylab.tasks.custom.as_text import TextTask
from toylab.tasks.text import continuation

CODE = """
import toylab

@toylab.register
class Sums(toylab.CustomTask):
    examples: int = 20

    def tokens(self):
        return map(str, range(30))

    def sample(self, rng):
        a, b, c = rng.choices(range(10), k=3)
        labels = {"first": a, "length": len(str(a + b + c))}
        return toylab.Problem([a, b, c], str(a + b + c), trace=[str(a + b), str(a + b + c)], labels=labels)

    def as_text(self, problem):
        a, b, c = problem.prompt
        trace = [[" so far", f" {total}", ";"] for total in problem.trace]
        prompt = ["Add", f" {a}", " and", f" {b}", " and", f" {c}", ". The sum is"]
        return toylab.Problem(prompt, f" {problem.answer}", trace, needles=[3, 5], spans={"first": [1]})

@toylab.register
class Mute(toylab.CustomTask):
    tokens, sample = Sums.tokens, Sums.sample
"""


def sums():
    exec(CODE, names := {"__name__": __name__})
    return names["Sums"]()


def task_of(mode, chat, kind="bytes"):
    hf = HfSettings("tiny", chat=chat, thinking=ThinkingSettings(prompted=True))
    tokenizer = PretrainedChatTokenizer(tiny_tokenizer(kind), hf, mode)
    return TextTask(sums(), mode, audience_of(hf, mode, tokenizer)), tokenizer


def texts(example, name):
    pieces = example.spell(example.tokens)
    return ["".join(pieces[span.start : span.stop]).strip() for span in example.spans[name]]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("mode", ["nonthinking", "thinking"])
def test_spans_decode_to_their_text_and_the_gold_output_is_right(mode, chat, kind):
    task, _ = task_of(mode, chat, kind)
    for example in task.examples("evaluation")[:5]:
        a, b, c = map(int, texts(example, "first") + texts(example, "needle"))
        assert texts(example, "passage") == [f"Add {a} and {b} and {c}. The sum is"] and example.labels["first"] == a
        assert texts(example, "answer") == [str(a + b + c)] and task.score(example, example.output).correct
        if mode == "thinking":
            assert texts(example, "item_content") == [str(a + b), str(a + b + c)]
            assert example.spans["item_source"] == example.spans["needle"]
            assert task.score(example, example.output).exact_trace


def test_a_needle_that_both_steps_read_is_one_needle(monkeypatch):
    monkeypatch.setitem(globals(), "CODE", CODE.replace("needles=[3, 5]", "needles=[3, 3]"))
    example = task_of("thinking", chat=False)[0].examples("evaluation")[0]
    (needle,) = example.spans["needle"]
    assert example.spans["item_source"] == [needle, needle] and example.labels["count"] == 1


@pytest.mark.parametrize(
    ("mode", "chat", "text", "ended", "outcome"),
    [
        ("nonthinking", False, " {right}", True, "right"),
        ("nonthinking", False, " {right}0", True, "wrong"),
        ("nonthinking", False, " {right}", False, "truncated"),
        ("nonthinking", True, "", True, "unparsable"),
        ("thinking", True, "Answer: 99\nNo.\n**Answer:** {right}", True, "right"),
        ("thinking", True, "<think>Answer: {right}</think>I cannot say.", True, "unparsable"),
        ("thinking", False, "Answer: {right}\nAdd 50 and 49.\nAnswer: 99\nAdd", False, "right"),
    ],
)
def test_outputs_are_judged(mode, chat, text, ended, outcome):
    task, tokenizer = task_of(mode, chat)
    example = task.examples("evaluation")[0]
    output = continuation(tokenizer, "is", text.format(right=texts(example, "answer")[0]))
    score = task.score(example, output + (tokenizer.end_of_turn if ended else ()))
    assert [kind for kind, made in {"right": score.correct, **score.errors}.items() if made] == [outcome]
    assert not score.exact_trace


@pytest.mark.parametrize(("mode", "chat"), [("nonthinking", False), ("thinking", True)])
def test_pairs_are_aligned_and_end_where_their_right_outputs_part(mode, chat):
    task, _ = task_of(mode, chat)
    golds = {example.prompt().tokens: example.tokens for example in task.examples("evaluation")}
    contrasts = contrasts_of(task, "evaluation", 4)
    assert [contrast.name for contrast in contrasts] == ["answer", "step"][: 1 + (mode == "thinking")]
    for contrast in contrasts:
        assert contrast.spans[:2] == ("first", "needle")
        for pair in contrast.pairs:
            assert len(pair.clean.tokens) == len(pair.corrupted.tokens) and pair.right != pair.wrong
            for example, due in ((pair.clean, pair.right), (pair.corrupted, pair.wrong)):
                assert golds[example.prompt().tokens][: len(example.tokens) + 1] == example.tokens + due


def test_a_problem_that_is_not_held_out_becomes_an_example():
    task, _ = task_of("thinking", True)
    example = task.example(toylab.Problem([20, 3, 4], "27", trace=["23", "27"]))
    assert texts(example, "item_content") == ["23", "27"] and task.score(example, example.output).correct


def test_the_command_and_python_run_it_on_a_pretrained_model(tmp_path, undrawn):
    (tmp_path / "sums.py").write_text(CODE)
    model = saved(tmp_path / "model")
    arguments = [f"hf.name={model}", f"code={tmp_path / 'sums.py'}", "study.controls=1", f"out={tmp_path / 'out'}"]
    assert "Give it a method as_text" in refusal_of(analyze, *arguments, "task=mute")
    assert "mode=bullet cannot apply" in refusal_of(analyze, *arguments, "task=sums", "mode=bullet")
    analyze(*arguments, "task=sums", "task.examples=50")
    tables = {path.stem for path in (tmp_path / "out").glob("*.csv")}
    assert {"behavior", "heads", "ablation", "sources", "probes", "patching"} <= tables
    summary = pd.read_csv(tmp_path / "out/behavior_summary.csv")  # A label called length makes no grid of needles.
    assert set(summary.query("label == 'length'")["level"]) == {1, 2} and "accuracy_by_cell" not in set(
        summary["measure"]
    )

    lm = load_pretrained(model, chat=True)
    task = lm.task("sums", examples=50)
    ours = toylab.evaluate(lm.subject, task, task.examples("evaluation"))
    assert list(ours["output"]) == list(pd.read_json(tmp_path / "out/behavior_outputs.jsonl", lines=True)["output"])
