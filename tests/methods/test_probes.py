from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from toylab.methods.probes import Projection, States, choose_layer, cross_validate, position_baseline, predict, shuffled

pytestmark = pytest.mark.filterwarnings("error")

PROBES = ("ncc", "logistic", "ridge")


def planted(seed, n=300, d=24, signal=0.5):
    """Four unbalanced classes in ten groups, with features of very different scales."""
    rng = np.random.default_rng(seed)
    labels = rng.choice([1, 2, 3, 5], size=n, p=[0.4, 0.3, 0.2, 0.1])
    centroids = np.random.default_rng(99).normal(size=(6, d))
    features = (signal * centroids[labels] + rng.normal(size=(n, d)) + 3) * np.geomspace(0.01, 100, d)
    return States(features, labels, np.arange(n) % 10)


def stock_pipeline(probe, components=16):
    readout = {
        "ncc": NearestCentroid(),
        "logistic": LogisticRegression(class_weight="balanced", max_iter=5000),
        "ridge": Ridge(),
    }
    return make_pipeline(StandardScaler(), PCA(components, whiten=True, svd_solver="full"), readout[probe])


@pytest.mark.parametrize(("n", "d", "components"), [(300, 24, 16), (40, 90, 16), (300, 5, 5), (12, 30, 11)])
def test_predictions_match_scikit_learn(n, d, components):
    fit, features = planted(0, n, d), planted(1, 200, d).features
    predictions = predict(PROBES, fit, features)
    for probe in PROBES:
        expected = stock_pipeline(probe, components).fit(fit.features, fit.labels).predict(features)
        np.testing.assert_allclose(predictions[probe], expected, atol=1e-8)


@pytest.mark.parametrize(("n", "offset"), [(300, 0), (300, 1000), (30, 1000)])
def test_rounding_error_is_not_whitened_into_signal(n, offset):
    rng = np.random.default_rng(0)
    latent, mixing = rng.normal(size=(n + 200, 2)), rng.normal(size=(2, 40))
    labels = np.digitize(latent[:n, 0], [-0.5, 0.5])
    features = (latent @ mixing + offset).astype(np.float32)
    predictions = predict(PROBES, States(features[:n], labels, np.arange(n)), features[n:])
    for probe in PROBES:
        expected = stock_pipeline(probe, 2).fit(latent[:n], labels).predict(latent[n:])
        np.testing.assert_allclose(predictions[probe], expected, atol=1e-3)


@pytest.mark.parametrize(("n", "d"), [(400, 250), (250, 400)])
@pytest.mark.parametrize("kind", ["noisy", "low rank", "equal variances"])
def test_the_components_of_wide_states_are_those_of_a_full_decomposition(n, d, kind):
    features = np.random.default_rng(0).normal(size=(n, d))
    if kind == "low rank":
        features = features[:, :3] @ features[:3]
    if kind == "equal variances":
        features = np.tile(np.eye(10), (n // 10, d // 10))
    projection = Projection.fit(features, 16)
    rank = {"noisy": 16, "low rank": 3, "equal variances": 9}[kind]
    stock = make_pipeline(StandardScaler(), PCA(rank, whiten=True, svd_solver="full")).fit_transform(features)
    whitened = projection.whitened(features)
    assert whitened.shape == stock.shape
    np.testing.assert_allclose(whitened @ whitened.T, stock @ stock.T, atol=1e-7)


def test_a_feature_constant_in_the_fit_is_ignored():
    fit, features = planted(0), planted(1).features
    padded = replace(fit, features=np.column_stack([fit.features, np.full(300, 0.1)]))
    predictions = predict(PROBES, padded, np.column_stack([features, np.arange(300)]))
    for probe, expected in predict(PROBES, fit, features).items():
        np.testing.assert_allclose(predictions[probe], expected)


def test_constant_features_predict_a_constant():
    labels = np.array([2, 2, 3, 5])
    features = np.full((4, 3), 0.1, dtype=np.float32)
    features[3] = np.nextafter(features[3], 1)
    predictions = predict(PROBES, States(features, labels, np.arange(4)), features)
    assert {probe: set(values) for probe, values in predictions.items()} == {
        "ncc": {2},
        "logistic": {2},
        "ridge": {3},
    }


@pytest.mark.parametrize("n", [1, 20])
def test_a_single_class_is_always_predicted(n):
    fit = replace(planted(0, n), labels=np.full(n, 7))
    for predictions in predict(PROBES, fit, planted(1, 3).features).values():
        assert predictions.tolist() == [7, 7, 7]


@pytest.mark.parametrize(("classes", "repeats"), [(10, 5), (22, 1)])
def test_separate_classes_are_recovered(classes, repeats):
    labels = np.tile(np.arange(classes), repeats)
    features = np.eye(10)[labels] if classes == 10 else np.random.default_rng(0).normal(size=(classes, 30))
    for predictions in predict(["ncc", "logistic"], States(features, labels, labels), features).values():
        np.testing.assert_array_equal(predictions, labels)


def test_no_data_is_nan():
    states = planted(0)
    diverged = replace(states, features=states.features * np.inf)
    for fit, features in [(planted(0, 0), states), (diverged, states), (states, diverged)]:
        for predictions in predict(PROBES, fit, features.features).values():
            np.testing.assert_array_equal(predictions, np.full(300, np.nan))
    assert predict(["ridge"], states, states.features[:0])["ridge"].shape == (0,)
    np.testing.assert_array_equal(position_baseline("ncc", [], [], [3]), [np.nan])
    for unusable in (diverged, planted(0, 0), replace(states, groups=np.zeros(300))):
        assert np.isnan(list(cross_validate(PROBES, unusable).values())).all()


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="shapes"):
        States(np.zeros((3, 2)), np.zeros(4), np.zeros(3))
    with pytest.raises(ValueError, match="svm"):
        predict(["svm"], planted(0), planted(1).features)
    with pytest.raises(ValueError, match="no layers"):
        choose_layer({})


@pytest.mark.parametrize(("n_groups", "folds"), [(10, 5), (3, 3)])
def test_cross_validation_matches_scikit_learn(n_groups, folds):
    states = replace(planted(0), groups=np.arange(300) % n_groups)
    for probe, score in cross_validate(PROBES, states).items():
        pooled = cross_val_predict(
            stock_pipeline(probe), states.features, states.labels, groups=states.groups, cv=GroupKFold(folds)
        )
        metric = r2_score if probe == "ridge" else balanced_accuracy_score
        assert score == pytest.approx(metric(states.labels, pooled))


def test_shuffled_labels_give_chance():
    states = planted(0, n=1000, signal=2)
    control = shuffled(states, seed=0)
    assert sorted(control.labels) == sorted(states.labels)
    np.testing.assert_array_equal(control.labels, shuffled(states, seed=0).labels)
    assert (control.labels != shuffled(states, seed=1).labels).any()
    assert min(cross_validate(PROBES, states).values()) > 0.9
    assert cross_validate(PROBES, control) == pytest.approx({"ncc": 0.25, "logistic": 0.25, "ridge": 0}, abs=0.05)


def test_labels_that_only_identify_the_group_give_chance():
    leaky, honest = [], []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(16), 5)
        features = rng.normal(size=(16, 15))[groups]
        honest.append(cross_validate(["ncc"], States(features, groups % 2, groups))["ncc"])
        leaky.append(cross_validate(["ncc"], States(features, groups % 2, np.arange(80)))["ncc"])
    assert np.mean(leaky) > 0.95
    assert np.mean(honest) == pytest.approx(0.5, abs=0.12)


def test_choose_layer_takes_the_best_and_then_the_earliest():
    weak, strong = planted(0, signal=0.2), planted(0, signal=1)
    diverged = replace(weak, features=weak.features * np.nan)
    assert choose_layer({4: strong, 3: strong, 2: weak, 1: diverged}) == 3
    assert choose_layer({2: diverged, 1: diverged}) == 1


def test_choose_layer_uses_logistic_only_among_ties(monkeypatch):
    # Layer 1 has no logistic score to ask for; 0.1 + 0.2 exceeds 0.3 in the last bit.
    scores = {1: {"ncc": 0.2}, 2: {"ncc": 0.1 + 0.2, "logistic": 0.4}, 3: {"ncc": 0.3, "logistic": 0.5}}
    monkeypatch.setattr("toylab.methods.probes.cross_validate_by_layer", lambda probes, layers, folds=5: layers)
    assert choose_layer(scores) == 3


@pytest.mark.parametrize("probe", PROBES)
def test_position_baseline_is_exact_when_position_determines_the_label(probe):
    rng = np.random.default_rng(0)
    label_at, positions = rng.integers(10, size=300), rng.integers(300, size=1100)
    predictions = position_baseline(probe, positions, label_at[positions], positions[::-1])
    np.testing.assert_array_equal(predictions, label_at[positions[::-1]])
    once = np.arange(10)
    np.testing.assert_array_equal(position_baseline(probe, 260 + 2 * once, once, 260 + 2 * once), once)


@pytest.mark.parametrize("spacing", [20, 1000])
def test_position_baseline_nears_the_best_possible_on_a_noisy_cue(spacing):
    rng = np.random.default_rng(0)
    prior = np.arange(10, 0, -1) / 55
    labels = rng.choice(10, size=5600, p=prior)
    positions = np.round(spacing * (labels + rng.normal(size=5600)))
    likelihood = np.exp(-((positions[600:, None] / spacing - np.arange(10)) ** 2) / 2)
    posterior_mean = (likelihood * prior) @ np.arange(10) / (likelihood @ prior)
    for probe, metric, best in [
        ("ncc", balanced_accuracy_score, likelihood.argmax(axis=1)),
        ("ridge", r2_score, posterior_mean),
    ]:
        predictions = position_baseline(probe, positions[:600], labels[:600], positions[600:])
        assert metric(labels[600:], predictions) == pytest.approx(metric(labels[600:], best), abs=0.025)


def test_position_baseline_balances_classes():
    # Class 1 is outnumbered at position 9, but occurs nowhere else.
    positions, labels = [0] * 20 + [9] * 10, [0] * 26 + [1] * 4
    assert position_baseline("logistic", positions, labels, [0, 9]).tolist() == [0, 1]


def test_position_baseline_is_constant_when_position_is():
    assert position_baseline("ridge", [5, 5, 5], [1, 2, 6], [5, 9]) == pytest.approx([3, 3])
    assert len(set(position_baseline("ncc", [5, 5, 5], [1, 2, 6], [1, 5, 9]))) == 1
