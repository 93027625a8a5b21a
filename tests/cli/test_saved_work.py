"""A deep model's sweeps are coarse by default, and give their claims what the full grids give."""

from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from families import saved

import toylab
from pretrained_bridge import load_pretrained
from toylab.methods import mean_activations, patching, read_layers
from toylab.papers.counting.studies.restoration import Restoration
from toylab.studies.ablation import Ablation, HeadAblations
from toylab.study import outcomes
from toylab.study.study import COARSE, Context, StudySettings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=17)


@pytest.fixture(scope="module")
def contexts(model):
    """With coarse grids, and with full ones."""
    model = load_pretrained(model, chat=True)
    task = model.task("needles", lengths=[140], counts=[1, 2], seeds=2, selection_seeds=1, max_tokens=1)
    settings = [StudySettings(heads=4, controls=4, full_grids=full) for full in (False, True)]
    return [Context(model.subject, task, own) for own in settings]


def test_restoration_keeps_the_layers_that_its_claims_compare(contexts):
    study = Restoration()
    coarse, full = (study.measure(context)["restoration.csv"] for context in contexts)
    shared = coarse.merge(full, on=["input", "patch", "layer"])
    assert len(shared) == len(coarse) < len(full) / 3
    assert shared["error_x"].tolist() == pytest.approx(shared["error_y"].tolist(), abs=1e-4)
    assert [COARSE in context.notes for context in contexts] == [True, False]

    def claimed(rows):
        found = pd.DataFrame(study.estimate({"restoration.csv": rows}))
        return found.loc[found["measure"].str.match("damage|early|fading"), "value"].tolist()

    assert len(claimed(full)) == 4 and claimed(coarse) == pytest.approx(claimed(full), abs=1e-4)


def test_ablation_keeps_every_control_of_the_bank_that_its_claims_name(contexts):
    coarse, full = (HeadAblations(context).banks()[0] for context in contexts)
    apart = full[(full["role"] == "control") & (full["selected"] == 0)]
    bank = apart.loc[apart["k"] <= apart["retrievers"], "k"].max()
    assert coarse.loc[coarse["k"] == bank, "heads"].tolist() == full.loc[full["k"] == bank, "heads"].tolist() != []
    assert len(coarse) < len(full) and set(coarse["k"]) == set(full["k"])


def test_only_the_claimed_banks_traces_go_on_to_their_answers(model):
    listing = load_pretrained(model, chat=True, mode="bullet")
    task = listing.task("needles", lengths=[140], counts=[2], seeds=2, selection_seeds=1, max_tokens=3)
    ablations = [
        HeadAblations(Context(listing.subject, task, StudySettings(heads=2, controls=1, full_grids=full), trace="gold"))
        for full in (False, True)
    ]
    coarse, full = (own.banks()[0] for own in ablations)
    assert coarse.drop(columns=["final_correct", "final_valid"]).equals(full.filter(regex="^(?!final_)"))
    ended = set(coarse.dropna(subset="final_valid")["k"])
    assert len(ended) == 2 and 0 in ended and set(full.dropna(subset="final_valid")["k"]) == {0, 1, 2}

    def claimed(rows):
        found = pd.DataFrame(Ablation().estimate({"ablation.csv": rows}))
        return found[found["measure"].str.match("bank_|intact_")].reset_index(drop=True)

    assert "bank_final_invalid" in set(claimed(coarse)["measure"])
    pd.testing.assert_frame_equal(claimed(coarse), claimed(full))


def test_a_needle_that_comes_late_is_not_the_next_one_however_long_the_trace_goes_on(model):
    listing = load_pretrained(model, chat=True, mode="bullet")
    task = listing.task("needles", lengths=[140], counts=[2], seeds=2, selection_seeds=1)
    (example,) = task.examples("evaluation")
    prefix = example.through(example.ends("item_query")[-1])
    waffle = task.tokenizer.encode(" well").tokens * 40

    def writing(output):
        def generate_each(prefixes, decoding, conditions):
            return [[output[: decoding.max_tokens]]]

        return SimpleNamespace(task=task, subject=SimpleNamespace(generate_each=generate_each))

    for to_the_end in (False, True):
        for delay, is_next in (((), True), (waffle, False)):
            (rows,) = outcomes.next_needles(writing(delay + prefix.cut_off), [prefix], [[]], to_the_end)
            assert rows["correct"].tolist() == [is_next]


def test_both_splits_are_written_at_once_only_for_the_task_whose_traces_are_kept(model):
    listing = load_pretrained(model, chat=True, mode="bullet")
    task = listing.task("needles", lengths=[140], counts=[2], seeds=3, selection_seeds=1)
    asked = []

    def generate(prompts, decoding):
        asked.append(len(prompts))
        return [prompt.cut_off for prompt in prompts]

    context = Context(SimpleNamespace(generate=generate), task, trace="own", journaled=task)
    for split in ("selection", "evaluation"):
        assert [own.tokens for own in context.examples(split)] == [gold.tokens for gold in task.examples(split)]
    replace(context, task=task.variants()["no cue"]).examples("evaluation")
    assert asked == [3, 3, 2]


def test_the_side_ablations_can_be_left_out(contexts):
    for wanted in (True, False):
        context = replace(contexts[0], settings=StudySettings(heads=1, controls=1, side_ablations=wanted), notes=[])
        tables = Ablation().measure(context)
        assert "ablation.csv" in tables and ("ablation_repair.csv" in tables) == wanted


def test_a_mean_is_taken_a_few_examples_at_a_time(monkeypatch):
    run = toylab.load_run("reference/counting/thinking")
    examples = run.task.examples("selection")[:5]
    where = [example.positions("needle") for example in examples[:-1]] + [[]]
    whole = read_layers(run.subject, examples, "v", where)

    sizes = []

    def watched(subject, examples, *rest):
        sizes.append(len(examples))
        return read_layers(subject, examples, *rest)

    monkeypatch.setattr(patching, "NUMBERS_AT_ONCE", 1)
    monkeypatch.setattr(patching, "read_layers", watched)
    for layer, mean in mean_activations(run.subject, examples, "v", where).items():
        assert torch.allclose(mean, whole[layer].nanmean(dim=(0, 1)), atol=1e-5)
    assert sizes == [1, 1, 1, 1]
