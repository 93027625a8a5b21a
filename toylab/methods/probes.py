"""Linear readouts of a label from hidden states, and the baselines to hold them against.

The protocol is that of "Targeted Retrieval, Compact Representations" (Appendices D.2 and G.3): standardise,
project onto 16 whitened principal components, and fit one of three probes in those coordinates:

- `ncc`: the nearest class centroid, without shrinkage (Eq. 10);
- `logistic`: L2 logistic regression with C = 1 and class-balanced weights;
- `ridge`: regression on the label's value, with penalty 1.

Labels are numbers and predictions are floats, so that a prediction that cannot be made is NaN.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, get_args

import numpy as np
import torch
from jaxtyping import Float, Real, Shaped
from numpy.typing import ArrayLike
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist

from toylab.methods.intervals import balanced_accuracy, equal_share_weights, r_squared

Probe = Literal["ncc", "logistic", "ridge"]
Predictions = dict[str, Float[np.ndarray, " m"]]
"""By probe."""
T = TypeVar("T")

COMPONENTS = 16
# States are computed in float32, where variation below this share of their size may be rounding error.
ROUNDING = 1e-5
FEW_AXES = 1 / 12
"""For up to this share of a matrix's eigenvectors, Lanczos's method is faster than finding them all."""


@dataclass(frozen=True, eq=False)
class States:
    """Hidden states with their labels, and the groups that a split must keep together."""

    features: Float[np.ndarray, "n d"]
    labels: Real[np.ndarray, " n"]
    groups: Shaped[np.ndarray, " n"]

    def __post_init__(self) -> None:
        features, labels, groups = np.shape(self.features), np.shape(self.labels), np.shape(self.groups)
        if len(features) != 2 or not features[:1] == labels == groups:
            raise ValueError(f"Expected shapes (n, d), (n,) and (n,), got {features}, {labels} and {groups}.")

    def __getitem__(self, rows: np.ndarray) -> "States":
        return States(self.features[rows], self.labels[rows], self.groups[rows])


@dataclass(frozen=True, eq=False)
class Projection:
    """Standardisation followed by PCA, without the features and directions that hold only rounding error.

    scikit-learn keeps such directions, and whitening then makes their noise as large as the signal.
    """

    mean: Float[np.ndarray, " d"]
    axes: Float[np.ndarray, "d k"]  # In the units of the raw features.
    variances: Float[np.ndarray, " k"]
    total_variance: float

    @classmethod
    def fit(cls, features: Float[np.ndarray, "n d"], components: int, standardise: bool = True) -> "Projection":
        """Find at most `components` axes, each signed so that its largest loading is positive."""
        n, d = features.shape
        mean = features.mean(axis=0, dtype=float)
        centred = features - mean
        spread = np.sqrt(np.einsum("nd,nd->d", centred, centred) / n)
        rounding = ROUNDING * np.hypot(mean, spread)
        varies = spread > rounding
        if not varies.any():
            return cls(mean, np.empty((d, 0)), np.empty(0), 0.0)
        scale = np.divide(1, spread if standardise else 1, out=np.zeros(d), where=varies)
        centred *= scale
        squares, axes = _principal_axes(centred, components)
        real = squares / n > (rounding * scale) ** 2 @ axes**2
        axes = axes[:, real]
        axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(real.sum())])
        return cls(mean, scale[:, None] * axes, squares[real] / (n - 1), ((spread * scale) ** 2).sum() * n / (n - 1))

    def coordinates(self, features: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n k"]:
        return (features - self.mean) @ self.axes

    def whitened(self, features: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n k"]:
        return self.coordinates(features) / np.sqrt(self.variances)


@dataclass(frozen=True, eq=False)
class _Whitened:
    """The states to fit and those to predict, in the whitened components of the former."""

    known: Float[np.ndarray, "n k"]
    labels: Float[np.ndarray, " n"]
    unknown: Float[np.ndarray, "m k"]

    @classmethod
    def of(cls, fit: States, features: Float[np.ndarray, "m d"]) -> "_Whitened":
        if not all(len(states) and np.isfinite(states).all() for states in (fit.features, features)):
            return cls(np.empty((0, 0)), np.empty(0), np.empty((len(features), 0)))
        projection = Projection.fit(fit.features, COMPONENTS)
        return cls(projection.whitened(fit.features), np.asarray(fit.labels, float), projection.whitened(features))

    def read_out(self, probe: Probe) -> Float[np.ndarray, " m"]:
        from sklearn.linear_model import LogisticRegression, Ridge  # Not at the top, as it takes a second.

        classes, index = np.unique(self.labels, return_inverse=True)
        if not len(classes):
            return np.full(len(self.unknown), np.nan)
        if len(classes) == 1 or self.known.shape[1] == 0:
            return np.full(len(self.unknown), self.labels.mean() if probe == "ridge" else classes[0])
        if probe == "ridge":
            return Ridge(alpha=1).fit(self.known, self.labels).predict(self.unknown)
        if probe == "ncc":
            centroids = [self.known[self.labels == label].mean(axis=0) for label in classes]
            return classes[cdist(self.unknown, centroids).argmin(axis=1)]
        with warnings.catch_warnings():
            # With few states in each class, scikit-learn suspects that regression was meant.
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(C=1, class_weight="balanced", max_iter=5000).fit(self.known, index)
        return classes[model.predict(self.unknown)]


def predict(probes: Sequence[Probe], fit: States, features: Float[np.ndarray, "m d"]) -> Predictions:
    """Fit the preprocessing and each probe on `fit` alone, and predict the labels of `features`.

    All predictions are NaN if there is nothing to fit or a state is not finite, as after a divergence.
    """
    return predict_by_layer(probes, {0: fit}, {0: features})[0]


def predict_by_layer(
    probes: Sequence[Probe], fit: Mapping[int, States], features: Mapping[int, Float[np.ndarray, "m d"]]
) -> dict[int, Predictions]:
    """`predict` in each layer, with the layers side by side on the cores."""
    _check_probes(probes)
    whitened = _in_threads(lambda layer: _Whitened.of(fit[layer], features[layer]), fit)
    return {layer: {probe: own.read_out(probe) for probe in probes} for layer, own in zip(fit, whitened, strict=True)}


def ridge_direction(fit: States) -> Float[np.ndarray, " d"]:
    """The unit direction in which the ridge probe's prediction grows fastest; zero if the states do not vary.

    As in Appendix D.2, the features are not standardised first: the direction would go to those that vary least.
    """
    from sklearn.linear_model import Ridge

    projection = Projection.fit(fit.features, COMPONENTS, standardise=False)
    if not len(projection.variances):
        return np.zeros(fit.features.shape[1])
    weights = Ridge(alpha=1).fit(projection.whitened(fit.features), fit.labels).coef_
    direction = projection.axes @ (weights / np.sqrt(projection.variances))
    return direction / (np.linalg.norm(direction) or 1)


def position_baseline(
    probe: Probe, fit_positions: ArrayLike, fit_labels: ArrayLike, positions: ArrayLike
) -> Float[np.ndarray, " m"]:
    """Predict labels from token position alone: what a probe must beat to show more than position.

    This is kernel regression, of the label for `ridge` and of class-balanced class indicators otherwise,
    interpolated between the positions seen. Running the probe on one-hot positions would be weaker: 16
    components cannot hold them, and they do not say which positions are neighbours.
    """
    _check_probes([probe])
    labels, positions = np.asarray(fit_labels, dtype=float), np.asarray(positions, dtype=float)
    if not len(labels):
        return np.full(len(positions), np.nan)
    seen, index = np.unique(np.asarray(fit_positions, dtype=float), return_inverse=True)
    classes = np.unique(labels)
    if probe == "ridge":
        targets, weights = labels[:, None], np.ones(len(labels))
    else:
        targets, weights = (labels[:, None] == classes).astype(float), equal_share_weights(labels)
    if _position_determines_label(index, labels):
        curves = np.empty((len(seen), targets.shape[1]))
        curves[index] = targets
    else:
        curves = _smooth(seen, index, targets, weights)
    scores = np.array([np.interp(positions, seen, curve) for curve in curves.T])
    return scores[0] if probe == "ridge" else classes[scores.argmax(axis=0)]


def shuffled(states: States, seed: int) -> States:
    """The same states with their labels permuted: a probe fitted on these should score at chance."""
    return replace(states, labels=np.random.default_rng(seed).permutation(states.labels))


def cross_validate(probes: Sequence[Probe], states: States, folds: int = 5) -> dict[str, float]:
    """Score the pooled out-of-fold predictions: by balanced accuracy, or for `ridge` by R squared.

    Folds keep whole groups together and refit everything. There are no more folds than groups, and a
    single group gives NaN.
    """
    return cross_validate_by_layer(probes, {0: states}, folds)[0]


def cross_validate_by_layer(
    probes: Sequence[Probe], states_by_layer: Mapping[int, States], folds: int = 5
) -> dict[int, dict[str, float]]:
    """`cross_validate` in each layer, with all layers and folds side by side on the cores."""
    _check_probes(probes)
    splits = [(layer, *rows) for layer, states in states_by_layer.items() for rows in _folds(states, folds)]

    def whiten(split: tuple[int, np.ndarray, np.ndarray]) -> _Whitened:
        layer, fit, held_out = split
        return _Whitened.of(states_by_layer[layer][fit], states_by_layer[layer].features[held_out])

    pooled = {layer: np.full((len(probes), len(states.labels)), np.nan) for layer, states in states_by_layer.items()}
    for (layer, _, held_out), whitened in zip(splits, _in_threads(whiten, splits), strict=True):
        pooled[layer][:, held_out] = [whitened.read_out(probe) for probe in probes]
    return {
        layer: {probe: _score(probe, states, own) for probe, own in zip(probes, pooled[layer], strict=True)}
        for layer, states in states_by_layer.items()
    }


def choose_layer(states_by_layer: Mapping[int, States], ncc: Mapping[int, float] | None = None) -> int:
    """The layer with the best cross-validated NCC; ties go to the better logistic probe, then the earlier.

    A layer that cannot be scored loses to any that can; if none can, the earliest is returned. `ncc` has
    the first of those scores, if they are known.
    """
    if not states_by_layer:
        raise ValueError("There are no layers to choose from.")
    if len(states_by_layer) == 1:
        return next(iter(states_by_layer))
    ncc = ncc or {layer: own["ncc"] for layer, own in cross_validate_by_layer(["ncc"], states_by_layer).items()}
    tied = _best({layer: ncc[layer] for layer in sorted(states_by_layer)})
    if len(tied) == 1:
        return tied[0]
    logistic = {}
    for layer in tied:
        logistic[layer] = cross_validate(["logistic"], states_by_layer[layer])["logistic"]
        if logistic[layer] == 1:  # No later layer can beat it.
            break
    return _best(logistic)[0]


def _best(scores: Mapping[int, float]) -> list[int]:
    """The layers that share the highest score."""
    values = np.nan_to_num(list(scores.values()), nan=-1)
    # Equal accuracies can differ in the last bit when they are sums of different recalls.
    return [layer for layer, value in zip(scores, values, strict=True) if value > values.max() - 1e-12]


def _folds(states: States, folds: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows to fit and those held out, for each fold. A single group gives no folds."""
    from sklearn.model_selection import GroupKFold

    n_groups = len(np.unique(states.groups))
    return list(GroupKFold(min(folds, n_groups)).split(states.labels, groups=states.groups)) if n_groups > 1 else []


def _score(probe: Probe, states: States, predictions: np.ndarray) -> float:
    score = r_squared if probe == "ridge" else balanced_accuracy
    # As one group, the rows get no bootstrap, which would not be used.
    return score(states.labels, predictions, np.zeros(len(predictions))).value


def _in_threads(whiten: Callable[[T], _Whitened], cases: Iterable[T]) -> list[_Whitened]:
    """The components are nearly all of a probe's cost, and numpy lets go of the interpreter while it multiplies."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(whiten, cases))


def _check_probes(probes: Sequence[Probe]) -> None:
    if not set(probes) <= set(get_args(Probe)):
        raise ValueError(f"Expected a list of probes from {get_args(Probe)}, got {probes!r}.")


def _principal_axes(centred: Float[np.ndarray, "n d"], components: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading sums of squares and their unit axes, from the smaller of the two Gram matrices."""
    wide = centred.shape[1] > centred.shape[0]
    gram = centred @ centred.T if wide else centred.T @ centred
    if max(components, COMPONENTS) <= FEW_AXES * len(gram):
        squares, vectors = eigsh(gram, components, which="LA", v0=np.random.default_rng(0).normal(size=len(gram)))
    else:
        squares, vectors = np.linalg.eigh(gram)
    squares, vectors = squares[::-1][:components], vectors[:, ::-1][:, :components]
    return squares, np.linalg.qr(centred.T @ vectors).Q if wide else vectors


def _position_determines_label(index: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each position has a single label, and not merely because positions seldom recur."""
    label_at = np.empty(index.max() + 1)
    label_at[index] = labels
    steps = np.diff(label_at)
    monotone = (steps >= 0).all() or (steps <= 0).all()
    recurring = len(labels) >= 2 * len(label_at)
    return bool((label_at[index] == labels).all() and (monotone or recurring))


def _smooth(
    seen: Float[np.ndarray, " positions"],
    index: np.ndarray,
    targets: Float[np.ndarray, "n k"],
    weights: Float[np.ndarray, " n"],
) -> Float[np.ndarray, "positions k"]:
    """Gaussian-weighted mean targets at each position, at the width with the least leave-one-out error."""
    # The last column carries the weight, by which the others are divided.
    rows = np.column_stack([weights[:, None] * targets, weights])
    sums = np.zeros((len(seen), rows.shape[1]))
    np.add.at(sums, index, rows)
    squared_gaps = (seen[:, None] - seen) ** 2
    prior = 1e-9 * rows.mean(axis=0)  # A row with no neighbour in reach is predicted by the overall mean.

    def leave_one_out_error(smoothed: np.ndarray) -> float:
        others = smoothed[index] - rows + prior
        return weights @ ((others[:, :-1] / others[:, -1:] - targets) ** 2).sum(axis=1)

    widths = np.geomspace(0.25, np.ptp(seen) + 1, 16)
    best = min((np.exp(-squared_gaps / (2 * width**2)) @ sums for width in widths), key=leave_one_out_error)
    return best[:, :-1] / best[:, -1:]
