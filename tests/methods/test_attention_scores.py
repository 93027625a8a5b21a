import numpy as np
import pytest
from support import random_model, small_data, task_of

from toylab.methods.attention import Broad, Paired, attention_rows, favours, score_heads
from toylab.methods.head_scores import head_scores
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.example import Example


@pytest.mark.parametrize(
    ("masses", "expected"),
    [([0.2, 0.2, 0.2], 0.6), ([0.6, 0, 0], 0.2), ([0.3, 0.3, 0], 0.4), ([0, 0, 0], 0)],
)
def test_broad_score_rewards_mass_and_coverage(masses, expected):
    assert Broad("", "")(np.array([[masses]], dtype=float)) == pytest.approx([expected])


def test_spans_of_several_tokens():
    task = task_of(small_data())
    subject = Subject(ToyBackend(random_model(task.vocabulary)))
    spans = {"target": [range(2, 5), range(9, 11)], "query": [range(14, 17), range(20, 22)]}
    examples = [Example(example.tokens, 12, spans, {}, 0) for example in task.examples("selection")[:5]]
    rows = attention_rows(subject, examples, [[16, 21]] * 5, subject.heads)
    scores = score_heads(subject, examples, {"paired": Paired("query", "target"), "none": Paired("query", "absent")})
    expected = (rows[:, 0, :, 2:5].sum(-1) + rows[:, 1, :, 9:11].sum(-1)) / 2
    np.testing.assert_allclose(scores["paired"].values, expected, atol=1e-5)
    np.testing.assert_allclose(scores["paired"].chance, (3 / 17 + 2 / 22) / 2)
    assert np.isnan(scores["none"].values).all()


def test_a_favourite_target_counts_and_a_tie_shares_the_credit():
    sharp, even, stuck = np.eye(4), np.full((4, 4), 0.25), np.eye(4)[[0, 0, 0, 0]]
    assert favours(np.stack([sharp, even, stuck], axis=1), [0, 1, 2, 3]).tolist() == [1, 0.25, 0.25]


def test_a_control_is_never_more_attention_than_there_is():
    """Ten needles and one ordinary token: ten times that token's share would pass 1 for some heads."""
    vocabulary = small_data().vocabulary
    subject = Subject(ToyBackend(random_model(vocabulary, init_std=0.5)))
    needles = [range(at, at + 1) for at in range(2, 12)]
    example = Example(tuple(range(13)), 13, {"needle": needles, "answer_query": [range(12, 13)]}, {}, 0)
    weights = attention_rows(subject, [example], [[12]], subject.heads)[0, 0]
    assert (10 * weights[:, 1] > 1).any()
    expected = np.minimum(10 * weights[:, 1], weights[:, 1:12].sum(axis=1))
    assert head_scores(subject, [example])["control"].to_numpy() == pytest.approx(expected, abs=1e-5)
