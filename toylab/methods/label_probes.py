"""A linear probe for any label at any span, and what it must beat before it shows anything.

Unlike the paper's protocol in `probes`, it sees every dimension of a state: a label may have more than 16 classes,
or lie in directions that vary little.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

from toylab.errors import NotMeasurable, UserError, unknown_name
from toylab.methods.probes import position_baseline
from toylab.methods.states import bags_of_tokens
from toylab.subject import Read, Subject
from toylab.tasks.example import Example

Kind = Literal["logistic", "ridge"]
Label = str | Callable[[Example], float | Sequence[float]]
"""One of the examples' labels, or `index`; or a function that gives one number, or one for each run of the span."""
INDEX = "index"
"""Stands for the number of a span's run within its example, from 1."""
BASELINES = ("shuffled", "position_only", "bag_of_tokens", "untrained")
PENALTIES = np.geomspace(1e-2, 1e4, 7)


class Unprobeable(UserError, NotMeasurable):
    """These examples cannot train or test this probe."""


@dataclass(frozen=True)
class SpanEnds:
    """The last token of each run of one span in some examples: one row for each."""

    examples: Sequence[Example]
    span: str

    def __post_init__(self) -> None:
        if not any(self.positions):
            raise Unprobeable(f"No example has a span '{self.span}'.")

    @property
    def positions(self) -> list[list[int]]:
        return [example.ends(self.span) for example in self.examples]

    def shared_with(self, other: "SpanEnds") -> int:
        """How many of these examples are among the other's, with the same output, with another, or with none."""
        theirs = {text for example in other.examples for text in other._identities(example)}
        return sum(not theirs.isdisjoint(self._identities(example)) for example in self.examples)

    def _identities(self, example: Example) -> list[tuple[int, ...]]:
        """All that the probed states depend on; and for one of a task's inputs, the prompt alone."""
        if not (ends := example.ends(self.span)):
            return []
        prompt = example.tokens[: example.prompt_length]
        probed = example.tokens[: max(example.prompt_length, max(ends) + 1)]
        return [probed, prompt] if "input" in example.labels else [probed]

    def table(self, label: Label) -> pd.DataFrame:
        """Each row's block, input and position, and as `truth`, its label."""
        rows = []
        for number, (example, ends) in enumerate(zip(self.examples, self.positions, strict=True)):
            who = {"block": example.group, "input": example.labels.get("input", number)}
            values = _values(label, example, len(ends))
            rows += [who | {"position": end, "truth": value} for end, value in zip(ends, values, strict=True)]
        return pd.DataFrame(rows)

    def states(self, subject: Subject, site: str, layers: Sequence[int]) -> dict[int, Float[np.ndarray, "row feature"]]:
        positions = self.positions
        reads = {str(layer): Read("embed" if layer == 0 else site, positions, layer) for layer in layers}
        sizes = np.array(list(map(len, positions)))
        present = np.arange(sizes.max()) < sizes[:, None]
        read = subject.without_journal().run(self.examples, reads)
        return {int(layer): values.flatten(2).numpy()[present] for layer, values in read.items()}


def _values(label: Label, example: Example, runs: int) -> Sequence[float]:
    if callable(label):
        given = np.asarray(label(example))
        is_number = given.dtype.kind in "biuf"
        if given.shape not in ((), (runs,)) or not is_number or not np.isfinite(given).all():
            raise UserError(f"The label's function gave {given}. Give one number, or one for each of {runs} spans.")
        return np.broadcast_to(given.astype(float), runs).tolist()
    if label in example.labels:
        return [example.labels[label]] * runs
    if label == INDEX:
        return range(1, runs + 1)
    raise unknown_name("label", label, [*example.labels, INDEX])


class Probing:
    """Fits on the tokens of some examples, and predicts for those of others. States are read once, for any labels."""

    def __init__(
        self,
        subject: Subject,
        fit: SpanEnds,
        held_out: SpanEnds,
        site: str,
        layers: Sequence[int],
        untrained: Subject | None = None,
    ) -> None:
        self._fit, self._held_out, self._layers = fit, held_out, layers
        models = {"prediction": subject} | ({"untrained": untrained} if untrained else {})
        self._states = {
            name: (fit.states(model, site, layers), held_out.states(model, site, layers))
            for name, model in models.items()
        }

    def predictions(self, label: Label, kind: Kind, baselines: bool = True) -> pd.DataFrame:
        """A row for each layer and held-out token, with the probe's `prediction` and that of each baseline."""
        known, rows = self._fit.table(label), self._held_out.table(label)
        truth = known["truth"].to_numpy(float)
        if len(set(truth)) < 2:
            raise Unprobeable("The label has a single value in the examples to fit on, so there is nothing to decode.")
        if kind == "logistic" and (truth % 1).any():
            raise Unprobeable("The label has fractions, which are no classes. Use the kind ridge.")
        if baselines:
            rows["position_only"] = position_baseline(kind, known["position"], truth, rows["position"])
            rows["bag_of_tokens"] = _fitted(kind, truth, *self._bags())
        frames = []
        for layer in self._layers:
            of_layer = {name: (fit[layer], held_out[layer]) for name, (fit, held_out) in self._states.items()}
            columns = {name: _fitted(kind, truth, *states) for name, states in of_layer.items()}
            if baselines:
                shuffled = np.random.default_rng(layer).permutation(truth)
                columns["shuffled"] = _fitted(kind, shuffled, *of_layer["prediction"])
            frames.append(rows.assign(layer=layer, **columns))
        return pd.concat(frames, ignore_index=True)

    def _bags(self) -> list[np.ndarray]:
        seen = sorted({token for example in self._fit.examples for token in example.tokens})
        return [bags_of_tokens(each.examples, each.positions, seen).numpy() for each in (self._fit, self._held_out)]


def _fitted(kind: Kind, labels: np.ndarray, known: np.ndarray, unknown: np.ndarray) -> Float[np.ndarray, " row"]:
    """NaN if a state is not finite, as after a divergence."""
    # Imported here, as it takes a second.
    from sklearn.linear_model import LogisticRegression, RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not (np.isfinite(known).all() and np.isfinite(unknown).all()):
        return np.full(len(unknown), np.nan)
    model = RidgeCV(PENALTIES) if kind == "ridge" else LogisticRegression(class_weight="balanced", max_iter=1000)
    with warnings.catch_warnings():
        # With few states in each class, scikit-learn suspects that regression was meant.
        warnings.filterwarnings("ignore", "The number of unique classes")
        return make_pipeline(StandardScaler(), model).fit(known.astype(float), labels).predict(unknown.astype(float))
