import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from support import letters, small_data, task_of

from toylab.errors import UserError
from toylab.papers.counting.task.data import CountingData, split_regions
from toylab.papers.counting.task.layout import END_THINK, SEP
from toylab.papers.counting.task.sampler import WindowSampler, maximum_entropy
from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks.corpus import (
    OCCURRENCES,
    SHAKESPEARE_SHA256,
    CorpusSettings,
    load_corpus,
    text_hash,
)

SEEDS = st.integers(0, 2**32)


def rows_of(data, batch):
    """(query, window, output) as lists of spelt tokens."""
    for row in batch.tokens.tolist():
        tokens = [token for token in data.vocabulary.spell(row) if token != "<PAD>"]
        separator = tokens.index("<Sep>")
        assert tokens[:2] == ["<BOS>", "<CountChar>"]
        yield tokens[2:separator], tokens[separator + 1 : batch.output_from], tokens[batch.output_from :]


@given(
    seed=SEEDS,
    step=st.integers(1, 50),
    changes=st.sampled_from([{}, {"set_size": 1, "pool_size": 5}, {"min_count": 3}, {"curriculum": 0.5}]),
)
def test_counts_and_traces_equal_brute_force(seed, step, changes):
    data = small_data(**changes)
    for query, window, output in rows_of(data, data.batch(seed, step, 8, progress=0.3)):
        found = [character for character in window if character in query]
        items = [token for character in found for token in ("<Sep>", character)]
        assert output == ["<Think>", *items, "</Think>", "<Ans>", f"<{len(found)}>", "<EOS>"]
        assert len(found) in data.task.counts
        assert len(window) == data.task.window_at(0.3)


@given(seed=SEEDS, step=st.integers(1, 10_000))
def test_a_batch_depends_on_seed_and_step_alone_and_the_modes_share_it(seed, step):
    batch = small_data().batch(seed, step, 8)
    assert not torch.equal(batch.tokens, small_data().batch(seed, step + 1, 8).tokens)
    assert not torch.equal(batch.tokens, small_data().batch(seed + 1, step, 8).tokens)
    assert torch.equal(batch.tokens, small_data().batch(seed, step, 8).tokens)
    for other in (small_data("nonthinking"), small_data(trace="jittered")):
        assert torch.equal(
            batch.tokens[:, : batch.output_from], other.batch(seed, step, 8).tokens[:, : batch.output_from]
        )


def test_windows_come_from_the_training_region_and_are_permuted_unless_told_not_to():
    plain, permuted = small_data(permute=False), small_data()
    region = letters()[plain.regions["train"]]
    pairs = zip(rows_of(plain, plain.batch(1, 1, 50)), rows_of(permuted, permuted.batch(1, 1, 50)), strict=True)
    for (_, window, _), (_, shuffled, _) in pairs:
        assert "".join(window) in region
        assert sorted(window) == sorted(shuffled) and window != shuffled


def test_counts_sets_and_query_orders_are_uniform():
    data = small_data("nonthinking")
    rows = list(rows_of(data, data.batch(0, 1, 12_000)))
    for values, kinds in (
        ([output[1] for _, _, output in rows], 5),
        ([frozenset(query) for query, _, _ in rows], 20),
        ([tuple(np.argsort(query)) for query, _, _ in rows], 6),
    ):
        frequencies = list(collections.Counter(values).values())
        assert len(frequencies) == kinds
        assert stats.chisquare(frequencies).pvalue > 1e-3


@pytest.mark.parametrize("stretch", [1, 7, 23, 1024])
def test_each_window_of_a_cell_is_equally_likely(stretch, monkeypatch):
    monkeypatch.setattr("toylab.papers.counting.task.sampler.STRETCH", stretch)
    text, pool = np.random.default_rng(0).integers(0, 6, 120), np.array([[0, 1], [2, 3]])
    task = CountingSettings(window=6, max_count=3, set_size=2, pool_size=2)
    sampler = WindowSampler("train", text, pool, task)
    draw = sampler.draw(torch.full((20_000,), 1), torch.Generator().manual_seed(0))
    for index, members in enumerate(pool):
        starts = collections.Counter(draw.start[draw.target_set == index].tolist())
        assert set(starts) == {s for s in range(115) if np.isin(text[s : s + 6], members).sum() == 2}
        assert stats.chisquare(list(starts.values())).pvalue > 1e-3


def test_a_corpus_is_indexed_in_parts_that_miss_no_window_and_say_how_far_they_are(monkeypatch, capsys):
    monkeypatch.setattr("toylab.papers.counting.task.sampler.TALLIED_AT_ONCE", 2048)
    monkeypatch.setattr("toylab.reporting.SECONDS_BETWEEN_LINES", -1)
    text, pool = np.random.default_rng(0).integers(8, size=4096 + 12), np.array([[0, 1], [2, 5]])
    task = CountingSettings(window=12, min_count=2, max_count=5, held_out_counts=(3,), set_size=2, pool_size=2)
    sampler = WindowSampler("train", text, pool, task)
    assert "train region: 50%" in capsys.readouterr().err
    windows = np.lib.stride_tricks.sliding_window_view(text, 12)
    counts = np.stack([np.isin(windows, members).sum(axis=1) for members in pool])
    assert sampler._cell_size.tolist() == [[(row == count).sum() for count in (2, 4, 5)] for row in counts]
    draw = sampler.draw(torch.arange(3).repeat(200), torch.Generator().manual_seed(0))
    assert counts[draw.target_set.numpy(), draw.start.numpy()].tolist() == [2, 4, 5] * 200


def test_proportional_fitting_finds_the_maximum_of_the_entropy():
    feasible = np.array([[1, 1, 0], [1, 1, 1], [1, 1, 1], [1, 0, 1]], dtype=bool)
    rows, columns = np.nonzero(feasible)
    margins = np.array([*(rows == r for r in range(4)), *(columns == c for c in range(2))], dtype=float)
    best = optimize.minimize(
        lambda p: (p * np.log(p)).sum(),
        np.full(len(rows), 0.1),
        bounds=[(1e-9, 1)] * len(rows),
        constraints={"type": "eq", "fun": lambda p: margins @ p - [*[1 / 4] * 4, 1 / 3, 1 / 3]},
        tol=1e-12,
    )
    np.testing.assert_allclose(maximum_entropy(feasible)[feasible], best.x, atol=1e-5)
    assert (maximum_entropy(feasible)[~feasible] == 0).all()


@pytest.mark.parametrize(("corpus", "expected"), [("shakespeare", 0.112), ("letters", 0.13)])
def test_at_the_papers_shape_the_set_alone_barely_predicts_the_count(corpus, expected, request):
    """Rare characters come in bursts in real text only, so in `letters` fewer sets reach the high counts."""
    path = request.getfixturevalue("shakespeare") if corpus == "shakespeare" else None
    text = load_corpus(CorpusSettings(corpus, path))
    data = CountingData(text, CountingSettings(), "nonthinking")
    joint = data.samplers["train"].joint
    np.testing.assert_allclose(joint.sum(axis=0), 0.1)
    np.testing.assert_allclose(joint.sum(axis=1), 0.01)
    assert joint.max(axis=1).sum() == pytest.approx(expected, abs=0.006)
    assert len(data.vocabulary) == 83

    train = collections.Counter(text[data.regions["train"]])
    totals = [sum(train[c] for c in members) / train.total() for members in data.record()["target_sets"]]
    assert np.histogram(totals, bins=20, range=(0, 10 / 256))[0].tolist() == [5] * 20


def test_a_short_bin_borrows_so_the_pool_is_full():
    pool = small_data(set_size=1, pool_size=50).pool
    assert len(np.unique(pool)) == 50


@given(length=st.integers(4_000, 10**7), window=st.integers(1, 300))
def test_regions_are_80_10_10_with_guards_between(length, window):
    train, validation, test = split_regions(length, window).values()
    assert (train.start, test.stop) == (0, length)
    assert validation.start - train.stop == test.start - validation.stop == window - 1
    sizes = np.array([region.stop - region.start for region in (train, validation, test)])
    np.testing.assert_allclose(sizes, sizes.sum() * np.array([0.8, 0.1, 0.1]), atol=2)


def test_held_out_blocks_are_disjoint_complete_and_from_the_test_region():
    data = small_data(selection_blocks=20, evaluation_blocks=60)
    record = data.record()
    rows = record["selection"] + record["evaluation"]
    assert [(row["block"], row["count"]) for row in rows] == list(itertools.product(range(80), range(1, 6)))
    assert len(record["selection"]) == 100
    for key in ("start", "window"):
        assert len({(frozenset(row["query"]), row[key]) for row in rows}) == len(rows)
    for row in rows:
        assert row["start"] >= data.regions["test"].start
        assert sorted(letters()[row["start"] : row["start"] + 24]) == sorted(row["window"])
        assert sum(character in row["query"] for character in row["window"]) == row["count"]


def test_held_out_inputs_follow_the_tasks_seed_and_not_the_mode():
    assert small_data().record() == small_data("nonthinking").record()
    assert small_data().record()["target_sets"] != small_data(seed=5).record()["target_sets"]


def test_control_traces():
    def first_with_two(trace):
        data = small_data(trace=trace)
        return next(output for _, _, output in rows_of(data, data.batch(0, 1, 30)) if output[-2] == "<2>")

    a, b = first_with_two("paper")[2:5:2]
    assert first_with_two("numbered")[1:-4] == ["<1>", "<Sep>", a, "<2>", "<Sep>", b]
    assert first_with_two("filler")[1:-4] == ["<Sep>", "<Fill>", "<Sep>", "<Fill>"]
    assert [token for token in first_with_two("jittered") if token != "<Fill>"] == first_with_two("paper")


@pytest.mark.parametrize(("trace", "expected"), [("paper", 1.0), ("jittered", 0.2)])
def test_jitter_puts_a_position_only_classifier_at_chance(trace, expected):
    from sklearn.tree import DecisionTreeClassifier

    task = task_of(small_data(trace=trace, selection_blocks=20, evaluation_blocks=60))
    fit, test = (
        ([e.ends("answer_query") for e in task.examples(split)], [e.labels["count"] for e in task.examples(split)])
        for split in ("selection", "evaluation")
    )
    assert DecisionTreeClassifier().fit(*fit).score(*test) == pytest.approx(expected, abs=0.03)


def test_the_end_of_a_jittered_trace_is_the_cue_that_the_docs_say():
    from sklearn.tree import DecisionTreeClassifier

    data = small_data(trace="jittered", window=64, max_count=10)
    fit, test = (
        ((tokens == END_THINK).nonzero()[:, 1:], (tokens == SEP).sum(dim=1) - 1)
        for tokens in (data.batch(0, step, 5_000).tokens for step in (1, 2))
    )
    assert DecisionTreeClassifier().fit(*fit).score(*test) == pytest.approx(0.47, abs=0.02)


def test_forced_fillers_are_outside_the_loss():
    data = small_data(trace="jittered")
    batch = data.batch(0, 1, 30)
    assert torch.equal(batch.roles == 0, batch.tokens == data.vocabulary.filler)


def test_letters_has_shakespeares_characters_at_their_frequencies(shakespeare):
    text = load_corpus(CorpusSettings("shakespeare", shakespeare))
    assert text_hash(text) == SHAKESPEARE_SHA256
    assert collections.Counter(text) == OCCURRENCES == collections.Counter(load_corpus(CorpusSettings("letters")))


def test_a_failed_download_is_an_error_and_never_other_text(monkeypatch):
    def offline(url, known_hash, *_):
        assert known_hash == SHAKESPEARE_SHA256
        raise ConnectionError

    monkeypatch.setattr("pooch.retrieve", offline)
    with pytest.raises(UserError, match=r"corpus\.path=FILE"):
        load_corpus(CorpusSettings("shakespeare"))
