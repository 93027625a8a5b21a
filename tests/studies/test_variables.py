"""Variables that are planted by hand are found, and what only looks like one gets no "holds"."""

import functools
from dataclasses import replace
from itertools import product
from random import Random

import numpy as np
import pandas as pd
import pytest
import torch
from families import tiny_model, tiny_tokenizer
from planted import TASK, VOCABULARY, Circuit, targeted_counter, untrained_subject

import toylab
from pretrained_bridge.backend import TransformersBackend
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer, encode
from toylab.model.decoder import Decoder, ModelSettings
from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.passage import PassageBuilder
from toylab.papers.counting.needles.settings import NeedlesSettings
from toylab.papers.counting.needles.task import NeedlesTask
from toylab.report import Chart
from toylab.studies.variables import Variables
from toylab.study.results import Results, RunLabel
from toylab.study.study import Context, StudySettings
from toylab.study.verdicts import judge_studies
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.suite import suite_of
from toylab.tasks.custom.task import task_class_of
from toylab.variables import alignment, finding, writing_on
from toylab.variables.drawing import Drawer

RUN = RunLabel("run", "thinking", 0)
SAID = dict(zip(product((0, 1), repeat=3), [*"abcxyz", "<1>", "<2>"], strict=True))


@pytest.fixture
def hardly_any_steps(monkeypatch):
    monkeypatch.setattr("toylab.studies.variables.STEPS", 2)


@functools.cache
def three_bits():
    """Layer 2 finds whether the passage has an a, a b and a c, and layer 3 says a token for each combination."""
    circuit = Circuit()
    for head, letter in enumerate("abc", start=1):
        circuit.counter(2, head, letter, f"has {letter}", offset=-1)
    circuit.counter(2, 4, "x", "variation that nothing reads")
    for bits, token in SAID.items():
        nearness = {f"has {letter}": 2 * bit for letter, bit in zip("abc", bits, strict=True)}
        circuit.relu(3, {**nearness, "one": 5 - sum(bits)}, {f"say {token}": 5})
    return circuit.context("nonthinking")


def two_of_three_bits(count=200):
    """Pairs in which the first two bits come from the source, and the third stays the base's."""
    rng, task, pairs = Random(0), three_bits().task, []

    def example(bits):
        window = [letter for letter, bit in zip("abc", bits, strict=True) if bit]
        window = rng.sample(window + rng.choices("xyz", k=12 - len(window)), 12)
        return task.solved(VOCABULARY.encode("abc"), VOCABULARY.encode(window), 0, 0).prompt()

    while len(pairs) < count:
        base, source = rng.sample(list(SAID), 2)
        if base[:2] != source[:2] and base[2] != source[2]:
            pairs.append((example(base), example(source), VOCABULARY.ids[SAID[*source[:2], base[2]]]))
    return [list(column) for column in zip(*pairs, strict=True)]


def first_two_bits(example):
    passage = [example.tokens[position] for position in example.positions("passage")]
    return tuple(VOCABULARY.ids[letter] in passage for letter in "ab")


@functools.cache
def counter_with_an_unused_twin():
    """Layer 2 counts, and the answer reads that. Layer 1 counts too, where nothing reads it."""
    circuit = Circuit()
    circuit.counter(1, 1, "abc", "unused")
    circuit.model.blocks[0].attn.out.weight *= 3
    circuit.counter(2, 1, "abc", "total", offset=-3)
    for count in TASK.counts:
        circuit.relu(3, {"total": 2 * count, "one": 30 - count**2}, {f"say <{count}>": 3})
    # The constant coordinate would be a second dormant pathway, which only silences the model. Biases take its place.
    for linear in (circuit.model.blocks[1].attn.query, circuit.model.blocks[2].mlp.up):
        linear.bias += linear.weight[:, circuit.features["one"]]
        linear.weight -= linear.bias[:, None] * circuit.read({"one": 1})
    return circuit.context("nonthinking")


def counts_swapped(context):
    examples = [*context.task.examples("selection"), *context.task.examples("evaluation")]
    pairs = zip(examples, Random(0).sample(examples, len(examples)), strict=True)
    base, source = zip(*(pair for pair in pairs if pair[0].output != pair[1].output), strict=True)
    return base, source, [example.output[0] for example in source]


# Swap.


def test_swap_takes_the_part_in_the_span_of_any_rows_and_keeps_the_rest():
    subject, (base, source, _) = untrained_subject(), two_of_three_bits(3)
    read = {"x": toylab.Read("resid_post", "answer_query", 2)}
    own, other = subject.run(base, read)["x"], subject.run(source, read)["x"]
    rows = torch.zeros(3, subject.width)
    rows[:, :2] = torch.tensor([[3.0, 0], [1, 1], [2, 2]])
    swapped = subject.run(base, read, [toylab.Swap("resid_post", "answer_query", 2, other, rows.numpy())])["x"]
    torch.testing.assert_close(swapped, torch.cat([other[..., :2], own[..., 2:]], dim=2))
    assert not own[..., :2].allclose(other[..., :2], atol=1e-5)


# find_variable.


def test_a_planted_variable_is_found_at_its_layer_and_rank():
    subject, (base, source, expected) = three_bits().subject, two_of_three_bits()
    controls = {"values": zip(map(first_two_bits, base), map(first_two_bits, source), strict=True)}
    controls["untrained"] = untrained_subject()
    pairs = iter(base), pd.Series(source), np.array(expected)
    found = toylab.find_variable(subject, *pairs, ranks=[1, 2, 3], **controls)
    assert (found.layer, found.rank, found.verdict) == (2, 2, "holds")
    assert found.accuracy > 0.95
    assert found.controls["whole_state"] == found.controls["no_swap"] == 0
    assert found.controls["untrained"] < 0.5 < found.controls["mean_difference"]
    assert found.stays_put > 0.95
    torch.testing.assert_close(found.basis @ found.basis.T, torch.eye(2))

    # The same accuracy, from the model's own generation.
    rows = list(found.trials["pair"])
    states = subject.run([source[row] for row in rows], {"x": toylab.Read("resid_post", "answer_query", 2)})["x"]
    swap = toylab.Swap("resid_post", "answer_query", 2, states, found.basis)
    written = subject.generate([base[row] for row in rows], toylab.Decoding(1), [swap])
    assert np.mean([tokens == (expected[row],) for tokens, row in zip(written, rows, strict=True)]) == found.accuracy


def test_a_subspace_that_holds_more_than_the_variable_does_not_leave_all_else_put():
    subject, (base, source, expected) = three_bits().subject, two_of_three_bits(80)
    values = [(first_two_bits(one), first_two_bits(other)) for one, other in zip(base, source, strict=True)]
    everything = toylab.find_variable(subject, base, source, expected, layers=2, ranks=96, values=values, steps=1)
    assert everything.stays_put < 0.8
    assert "give untrained." in repr(everything)


def test_a_dormant_pathway_is_confounded_and_the_real_one_is_preferred():
    context = counter_with_an_unused_twin()
    dormant = toylab.find_variable(context.subject, *counts_swapped(context), layers=1, ranks=1)
    assert dormant.interval[0] > 0.5  # The accuracy alone would pass.
    assert dormant.verdict == "confounded"
    assert "dormant" in dormant.remark
    real = toylab.find_variable(context.subject, *counts_swapped(context), layers=[1, 2], ranks=1)
    assert (real.layer, real.verdict) == (2, "holds")


def test_an_untrained_model_and_arbitrary_labels_do_not_hold():
    base, source, expected = two_of_three_bits()
    untrained = toylab.find_variable(untrained_subject(), base, source, expected, layers=2, ranks=16)
    arbitrary = toylab.find_variable(three_bits().subject, base, source, expected[::-1], layers=2, ranks=16)
    assert untrained.verdict == arbitrary.verdict == "does not hold"


def test_expecting_no_change_is_confounded():
    subject, (base, source, _) = three_bits().subject, two_of_three_bits(60)
    own = subject.generate(base, toylab.Decoding(2))
    found = toylab.find_variable(subject, base, source, own, layers=1, ranks=1, steps=2)
    assert (found.accuracy, found.verdict) == (1, "confounded")


def test_every_expected_token_must_be_right():
    subject, (base, source, _) = three_bits().subject, two_of_three_bits(60)
    own = subject.generate(base, toylab.Decoding(2))
    expected = [[first, 0] if row % 2 else [first] for row, (first, _) in enumerate(own)]
    trials = toylab.find_variable(subject, base, source, expected, layers=1, ranks=1, steps=2).trials
    assert list(trials["no_swap"]) == list(trials["pair"] % 2 == 0)


def test_a_small_memory_budget_changes_nothing():
    subject, pairs = three_bits().subject, two_of_three_bits(30)
    roomy, tight = (
        toylab.find_variable(each, *pairs, layers=2, ranks=2, steps=2).basis
        for each in (subject, Subject(subject.backend, 0.5))
    )
    torch.testing.assert_close(roomy.T @ roomy, tight.T @ tight, atol=0.05, rtol=0)


@pytest.mark.parametrize("different", [30, 400])
def test_no_held_out_prompt_is_learnt_or_chosen_on(different):
    rng = Random(0)
    examples = [toylab.Example((token,), 1, {}, {}, 0) for token in range(different)]
    pairs = [alignment.Interchange(*rng.sample(examples, 2), (0,), {}, {}, 0) for _ in range(300)]
    training, selection, evaluation = finding._split(pairs)
    assert len({*training, *selection, *evaluation}) == len(training + selection + evaluation)
    assert len(evaluation) >= 75 and len(training) >= 3 * len(selection) >= 30

    def prompts(rows):
        return {example.tokens for row in rows for example in (pairs[row].base, pairs[row].source)}

    assert not prompts(training + selection) & prompts(evaluation)


@pytest.mark.parametrize(("natural_change", "layer"), [(0.6, 2), (0.1, 3)])
def test_the_model_writes_on_from_the_first_layer_where_a_swap_soundly_works(monkeypatch, natural_change, layer):
    monkeypatch.setattr(alignment, "learn", lambda _, spot, rank, steps: alignment.Subspace(spot, torch.eye(rank)))
    tried = pd.DataFrame({"site": "resid_post", "place": "item_query", "layer": [1, 2, 3], "rank": [1, 4, 2]})
    tried = tried.assign(accuracy=[0.4, 0.7, 0.8], natural_change=[None, natural_change, 0.7])
    chosen = alignment.Subspace(alignment.Spot("resid_post", "item_query", 3), torch.eye(2))
    assert alignment.earliest(chosen, tried, None, 1).spot.layer == layer


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"expected": [1, 2]}, "Pair them up"),
        ({"expected": [[]] * 30}, "is empty"),
        ({"expected": 10_000}, "the model's ids"),
        ({"where": "anser_query"}, "answer_query"),
        ({"where": toylab.EVERYWHERE}, "span's name"),
        ({"where": [[1]] * 29 + [[1, 2]]}, "same number"),
        ({"site": "attention"}, "no subspace"),
        ({"site": "resid"}, "no site"),
        ({"layers": [4]}, "layers 1 to 3"),
        ({"layers": []}, "empty"),
        ({"ranks": 97}, "1 to 96"),
        ({"ranks": [0.5]}, "whole numbers"),
        ({"values": range(30)}, "the base's and the source's"),
        ({"values": [([1], None)] * 30}, "a number, a string or a tuple"),
        ({"untrained": "gpt2"}, "same shape"),
        ({"steps": 0}, "from 1 to"),
    ],
)
def test_what_cannot_be_searched_is_refused(change, words):
    arguments = dict(zip(("base", "source", "expected"), two_of_three_bits(30), strict=True)) | change
    with pytest.raises(toylab.UserError, match=words):
        toylab.find_variable(three_bits().subject, **arguments)


# The study.


def results_of(study, context):
    tables, estimates = study.run(context)
    return Results([RUN], estimates.assign(run="run"), lambda name: tables.get(name, pd.DataFrame()).assign(run="run"))


def index_pairs(count):
    task = targeted_counter().task
    return Drawer(task, task.causal_variables()[0], task.examples("evaluation")).differing(count)


def test_drawn_pairs_expect_the_base_s_needle_at_the_source_s_index_and_nothing_cheaper():
    def needle(example, index):
        return (example.tokens[example.positions("needle")[index - 1]],)

    for pair in index_pairs(100):
        own, other = (len(example.spans["item_query"]) for example in (pair.base, pair.source))
        assert pair.in_base["item_query"] == [len(pair.base.tokens) - 1]
        assert pair.expected == needle(pair.base, other)
        assert pair.expected not in (needle(pair.base, own), needle(pair.source, other))


def test_the_study_finds_an_index_that_is_worked_out_anew(monkeypatch):
    context = replace(targeted_counter(), settings=StudySettings(pairs=25, layers=(2,)))
    index = replace(context.task.causal_variables()[0], offsets=(0,))
    monkeypatch.setattr(context.task, "causal_variables", lambda: [index])
    study = suite_of("counting").studies["variables"]
    results = results_of(study, context)

    verdicts = judge_studies([study], {"variables": results}, [RUN]).summary["verdict"]
    assert list(verdicts[:3]) == ["holds", "does not hold", "holds"]
    (row,) = study.derive(results)["variables_verdicts.csv"].to_dict("records")
    assert (row["verdict"], row["after_the_swap"]) == ("holds", "worked out anew at the next step")
    assert results.select("stays_put")["value"].item() > 0.95
    assert results.select("control_accuracy", control="untrained")["high"].item() < 0.5
    assert "worked out anew" in " ".join(study.explanation(results, "thinking"))
    assert sum(isinstance(block, Chart) for block in study.show(results)) == 4


@pytest.mark.parametrize(("reads_text", "fate"), [(False, "in the state"), (True, "by the text alone")])
def test_a_value_that_lasts_is_told_from_one_that_is_read_back(monkeypatch, reads_text, fate):
    context, pairs = targeted_counter(), index_pairs(60)

    def generate(starts, decoding, edits):
        wholes = [pair.changed if edits or reads_text else pair.unchanged for pair in pairs]
        return [whole.tokens[len(start.tokens) :] for whole, start in zip(wholes, starts, strict=True)]

    monkeypatch.setattr(context.subject, "generate", generate)
    subspace = alignment.Subspace(alignment.Spot("resid_post", "item_query", 2), torch.ones(1, 96))
    rows = writing_on.write_on(
        context.subject, context.task, context.subject.clean_runs([("resid_post", 2)]), subspace, pairs
    )
    assert fate in writing_on.fate(pd.DataFrame(writing_on.estimates_of(rows.assign(variable="index"))))
    assert rows["to_the_end"].mean() == 1


class Sums(toylab.CustomTask):
    examples: int = 100

    def tokens(self):
        return list("01234")

    def sample(self, rng):
        return self.solved(rng.choices("01234", k=5), 0, [])

    def solved(self, digits, total, trace):
        for digit in digits[len(trace) :]:
            total = (total + int(digit)) % 5
            trace = [*trace, str(total)]
        return toylab.Problem(digits, trace[-1], trace, needles=range(5))

    def causal_variables(self, mode):
        def then(problem, step, total):
            return self.solved(problem.prompt, total, problem.trace[:step])

        def total(problem, step):
            return int(problem.trace[step - 1]) if step else None

        return [toylab.Variable("total", "the sum so far", at="item_query", value=total, then=then)]


@functools.cache
def sums():
    kind = task_class_of(Sums)
    settings = kind.Settings()
    return kind.from_record(kind.training_data(settings, "thinking").record(), settings, "thinking")


def test_a_task_of_one_s_own_is_searched_in_a_recurrent_state_too(hardly_any_steps):
    task = sums()
    for pair in Drawer(task, task.causal_variables()[0], task.examples("evaluation")).differing(20):
        digit = pair.base.problem.prompt[len(pair.base.spans["item"])]
        assert task.spell(pair.expected) == [str((pair.source_value + int(digit)) % 5)]

    model = Decoder(ModelSettings(layers=2, heads=2, width=8, mixer="gru"), len(task.vocabulary), [])
    results = results_of(Variables(), Context(Subject(ToyBackend(model)), task, StudySettings(pairs=10)))
    assert set(results.table("variables_search.csv")["site"]) == {"resid_post", "state", "all_states"}
    assert list(Variables().derive(results)["variables_verdicts.csv"]["verdict"]) == ["does not hold"]
    assert all(weight.grad is None for weight in model.parameters())


def test_a_swap_of_all_recurrent_states_is_the_same_when_the_model_writes():
    task, spot = sums(), alignment.Spot("all_states", "item_query", 2)
    pairs = Drawer(task, task.causal_variables()[0], task.examples("evaluation")).differing(5)
    model = Decoder(ModelSettings(layers=2, heads=2, width=8, mixer="gru", init_std=0.5), len(task.vocabulary), [])
    subject = Subject(ToyBackend(model))
    sample = alignment.Sample.read(subject.clean_runs([("all_states", 2)]), pairs, [spot])
    subspace = alignment.Subspace(spot, torch.arange(48.0).view(3, 16).sin())
    ((_, _, logits, _),) = sample.passes([sample.swap(subspace)], list(range(5)))
    read = {"y": toylab.Read("logits", sample.where(spot))}
    edited, clean = subject.run_each([pair.base for pair in pairs], read, [sample.as_condition(subspace), []])["y"]
    torch.testing.assert_close(logits[0], edited, atol=1e-4, rtol=1e-3)
    assert not edited.allclose(clean, atol=1e-2)


def test_a_variable_that_is_read_from_the_trace_is_found_in_the_token(monkeypatch):
    monkeypatch.setattr("toylab.studies.variables.STEPS", 10)
    run = toylab.load_run("reference/swaps/thinking")
    results = results_of(Variables(), Context(run.subject, run.task_with(length=4), StudySettings(pairs=15)))
    (row,) = Variables().derive(results)["variables_verdicts.csv"].to_dict("records")
    assert (row["spot"], row["verdict"]) == ("the token's own embedding at item content", "holds")
    assert "by the text alone" in row["after_the_swap"]


def test_a_variable_may_not_change_what_is_already_written():
    task = sums()
    (total,) = task.causal_variables()
    rewriting = replace(total, then=lambda example, step, value: example.output[2:])
    with pytest.raises(toylab.UserError, match="changes tokens that are written"):
        Drawer(task, rewriting, task.examples("evaluation")).differing(20)


def test_a_pair_that_a_rival_explains_is_not_drawn(monkeypatch):
    task = sums()
    (total,) = task.causal_variables()
    monkeypatch.setattr(task, "causal_variables", lambda: [total, replace(total, name="twin")])
    with pytest.raises(toylab.study.NotMeasurable, match="rivals"):
        Drawer(task, total, task.examples("evaluation")).differing(2)


@pytest.mark.parametrize("mode", ["thinking", "nonthinking"])
def test_the_variables_of_boxes_give_the_right_output_with_their_own_values(mode):
    task = toylab.load_run(f"reference/boxes/{mode}").task
    examples = task.examples("selection")[:40]
    for variable in task.causal_variables():
        for pair in Drawer(task, variable, examples).differing(20):
            assert len(pair.expected) == 1  # Several objects could rightly come in another order.
        moments = [(example, step) for example in examples for step in range(len(example.spans[variable.at]))]
        values = [(example, step, variable.value(example, step)) for example, step in moments]
        outputs = [(variable.then(*each), each[0].output) for each in values if each[2] is not None]
        assert {said == right for said, right in outputs if said is not None} == {True}


@pytest.mark.parametrize("mode", ["bullet", "nonthinking"])
def test_a_pretrained_model_is_searched_for_the_index(hardly_any_steps, mode):
    text = tiny_tokenizer()
    tokenizer = PretrainedChatTokenizer(text, HfSettings("tiny"), mode)
    settings = NeedlesSettings(lengths=(300,), counts=(2, 3), seeds=12)
    task = NeedlesTask(settings, mode, tokenizer, PassageBuilder(Haystack(None), functools.partial(encode, text)))
    (index,) = task.causal_variables()
    for pair in Drawer(task, index, task.examples("evaluation")).differing(10):
        due = task.names(pair.unchanged, "needle")[pair.source_value - 1] if mode == "bullet" else pair.source_value
        assert str(due).endswith(task.text(pair.expected).strip())

    context = Context(
        Subject(TransformersBackend(tiny_model("qwen3"), 2048)), task, StudySettings(pairs=2, layers=(2,))
    )
    results = results_of(suite_of("needles").studies["variables"], context)
    assert results.select("interchange_accuracy")["value"].item() == 0
