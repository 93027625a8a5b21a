"""The patching maps and the lenses, against plain hooks and planted weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from circuits.random_pairs import random_pairs, random_subject
from planted import targeted_counter

from toylab import circuits
from toylab.errors import UserError
from toylab.model.hook import Hook
from toylab.subject import Head
from toylab.tasks.vocabulary import EOS


class Swap(Hook):
    """Keeps what it sees, and takes part of one site from another run."""

    def __init__(self, source=None, site=None, index=()):
        self.source, self.site, self.index, self.seen = source, site, (0, *index), {}

    def visit(self, site, layer, activation):
        if (site, layer) == self.site:
            activation = activation.clone()
            activation[self.index] = self.source.seen[self.site][self.index]
        self.seen[site, layer] = activation
        return activation


def restored_by_hooks(subject, pairs, site, index_of):
    def metric(example, hook, right, wrong):
        logits = subject.backend.model(torch.tensor([example.tokens]), hook=hook)[0, -1]
        return float(logits[right].mean() - logits[wrong])

    runs = []
    for clean, corrupted, *answers in zip(*pairs, strict=True):
        ends = metric(clean, source := Swap(), *answers), metric(corrupted, Swap(), *answers)
        runs.append([*ends, metric(corrupted, Swap(source, site, index_of(clean)), *answers)])
    clean, corrupted, patched = np.mean(runs, axis=0)
    return pytest.approx((patched - corrupted) / (clean - corrupted), abs=1e-3)


def test_layer_maps_equal_plain_hooks_by_position_and_by_span():
    subject, even, ragged = random_subject(), random_pairs(ragged=False), random_pairs()
    cells = circuits.patch_layers(subject, *even).groupby(["layer", "place"])["restored"].mean()
    assert len(cells) == 3 * 8
    for (layer, position), value in cells.items():
        site = ("resid_post" if layer else "embed", layer)
        assert value == restored_by_hooks(subject, even, site, lambda _, position=position: [position])
    cells = circuits.patch_layers(subject, *ragged, site="mlp_out").groupby(["layer", "place"])["restored"].mean()
    assert cells[1, "b"] == restored_by_hooks(subject, ragged, ("mlp_out", 1), lambda e: [e.positions("b")])
    assert cells[2, "last"] == restored_by_hooks(subject, ragged, ("mlp_out", 2), lambda _: [-1])


@pytest.mark.parametrize(("site", "where"), [("z", None), ("k", "a")])
def test_head_maps_equal_plain_hooks(site, where):
    subject, pairs = random_subject(), random_pairs()
    cells = circuits.patch_heads(subject, *pairs, site=site, where=where).groupby(["layer", "head"])["restored"].mean()
    for (layer, head), value in cells.items():

        def index(example, head=head):
            return [example.positions(where) if where else slice(None), head - 1]

        assert value == restored_by_hooks(subject, pairs, (site, layer), index)


@pytest.fixture(scope="module")
def progress():
    return targeted_counter().subject, *targeted_counter().task.contrasts("selection", 4)[-1].columns


def only(cells):
    (name,) = cells.index[cells.abs() > 0.01 * cells.abs().max()]
    return name, cells[name]


def test_paths_lead_back_from_the_logits_through_the_planted_heads(progress):
    for receivers, sender in ((None, (3, 3)), ([Head(3, 3)], (2, 2))):
        cells = circuits.patch_paths(*progress, receivers=receivers).groupby(["layer", "head"])["lost"].mean()
        assert only(cells) == (sender, pytest.approx(1, abs=0.01))
    assert circuits.patch_paths(*progress, receivers=[Head(3, 3)], site="v")["lost"].abs().max() < 0.01


def test_attribution_and_the_lens_find_the_head_and_the_layer_that_write_the_answer(progress):
    subject, clean, _, right, wrong = progress
    cells = circuits.attribute_logits(subject, clean, right, wrong).groupby("part")["logit"].mean()
    logits = [subject.backend.model(torch.tensor([example.tokens]))[0, -1] for example in clean]
    margin = np.mean([float(each[good] - each[bad]) for each, good, bad in zip(logits, right, wrong, strict=True)])
    assert only(cells) == ("L3H3", pytest.approx(margin, rel=0.01))
    lens = circuits.logit_lens(subject, clean, right).groupby("layer")[["probability", "rank"]].mean()
    assert lens.loc[2, "probability"] < 0.1
    assert lens.loc[3].tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("changes", [{}, {"positions": "learned"}])
def test_the_qk_table_gives_a_first_layer_heads_attention(changes):
    subject = random_subject(**changes)
    qk, _ = circuits.head_tables(subject, Head(1, 2), distance=3)
    subject.backend.model(torch.tensor([[5, 0, 0, 9]]), hook=(hook := Swap()))
    product = float(hook.seen["q", 1][0, 3, 1] @ hook.seen["k", 1][0, 0, 1])
    assert qk.loc["9", "5"] == pytest.approx(product / 8**0.5, abs=1e-4)


def test_the_ov_table_shows_that_the_planted_head_copies_letters():
    context = targeted_counter()
    _, ov = circuits.head_tables(
        context.subject, Head(3, 3), context.task.vocabulary.encode("abcx"), context.task.spell
    )
    assert (ov / ov.loc["a", "a"]).to_numpy() == pytest.approx(np.diag([1, 1, 1, 0]), abs=0.02)  # LayerNorm centres.
    assert ov.loc["a", "a"] > 0


def test_every_table_has_a_plot(progress):
    subject, clean, _, right, wrong = progress
    layers = circuits.patch_layers(*progress, spans=["item_content"])
    (image,) = circuits.plot_patching(layers).axes[0].images
    assert image.get_array()[-1].tolist() == pytest.approx([0, 0, 1], abs=0.01)
    (image,) = circuits.plot_attribution(circuits.attribute_logits(subject, clean, right, wrong)).axes[0].images
    assert np.unravel_index(image.get_array().argmax(), (3, 5)) == (2, 2)
    mean = circuits.plot_logit_lens(circuits.logit_lens(subject, clean, right)).axes[0].lines[-1]
    assert mean.get_ydata()[-1] == pytest.approx(1)
    assert len(circuits.plot_head_tables(circuits.head_tables(subject, Head(3, 3))).axes) == 2
    with pytest.raises(UserError, match="takes the table that logit_lens returns"):
        circuits.plot_logit_lens(layers)


def test_places_and_heads_that_do_not_exist_are_refused():
    subject, pairs = random_subject(), random_pairs()
    for call, message in (
        (lambda: circuits.patch_heads(subject, *pairs, where="c"), "Unknown span 'c'"),
        (lambda: circuits.patch_paths(subject, *pairs, receivers=[Head(0, 1)]), "from L1H1 to L2H2"),
        (lambda: circuits.patch_paths(subject, *pairs, receivers=[Head(2, 1)], where="b"), "more tokens in some"),
        (lambda: circuits.head_tables(subject, Head(3, 1)), "from L1H1 to L2H2"),
        (lambda: circuits.logit_lens(subject, ["some text"]), "run.example"),
        (lambda: circuits.patch_paths(subject, *pairs, site="k"), "Give receivers"),
        (lambda: circuits.logit_lens(subject, pairs[0][:2], {3, 4}), "a set has no order"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_a_span_is_patched_whole_whatever_else_is_named():
    subject, (clean, *others) = random_subject(), random_pairs()
    clean = [replace(example, spans={**example.spans, "wide": [range(2, 8)]}) for example in clean]
    table = circuits.patch_layers(subject, clean, *others, spans=iter(["a", "wide"]))
    restored = table.query("layer == 1 and place == 'wide'")["restored"].mean()
    assert restored == restored_by_hooks(subject, (clean, *others), ("resid_post", 1), lambda _: [slice(2, 8)])


def test_a_tasks_own_examples_are_read_where_the_answer_is_predicted():
    context = targeted_counter()
    subject, whole = context.subject, context.task.examples("evaluation")[:3]
    cut = [example.through(example.ends("answer_query")[0]) for example in whole]
    answers = [example.tokens[example.positions("answer")[0]] for example in whole]
    for lens in (circuits.logit_lens, circuits.attribute_logits):
        pd.testing.assert_frame_equal(lens(subject, iter(whole), pd.Series(answers)), lens(subject, cut, answers))
    assert circuits.logit_lens(subject, whole, answers).query("layer == 3")["rank"].tolist() == [1, 1, 1]
    unended = [example.through(example.ends("answer")[0]) for example in whole]  # As a file's prompts are.
    for targets in (answers, None):
        pd.testing.assert_frame_equal(*(circuits.logit_lens(subject, each, targets) for each in (unended, cut)))
    assert circuits.logit_lens(subject, unended, EOS).query("layer == 3")["rank"].tolist() == [1, 1, 1]
    with pytest.raises(UserError, match="not their answers"):
        circuits.logit_lens(subject, whole, [example.output[0] for example in whole])

    def finished(examples, answers):
        ends = zip(examples, answers, strict=True)
        return [context.task.with_output(example, (*example.output, *answer, EOS)) for example, answer in ends]

    clean, corrupted, right, wrong = pairs = context.task.contrasts("selection", 2)[0].columns
    table = circuits.patch_heads(subject, finished(clean, right), finished(corrupted, wrong), right, wrong)
    pd.testing.assert_frame_equal(table, circuits.patch_heads(subject, *pairs))
