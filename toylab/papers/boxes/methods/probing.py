"""Fits a bank of probes, one for each of many labels of a token, in each layer and on two baselines.

1. A `Sample` says which tokens of one split are read, and has their labels. Class 0 means "not there".
2. Probes are fitted on most blocks of the selection split. The other blocks validate, and the evaluation split tests.
3. Predictions are counted for each block, so a table stays small however many probes there are.

`probe_scores.py` turns the counts into estimates.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.methods import ProbeBank, StoredStates, bags_of_tokens, majority
from toylab.study import Context, NotMeasurable, StatesKept, stack
from toylab.tasks import Example

FITTED_BLOCKS, VALIDATION_BLOCKS = 9, 2
"""The selection split's blocks are dealt out in this ratio."""
TOO_FEW = "There are too few worlds to fit, validate and test probes on."
Rows = Bool[Tensor, " row"]
States = Float[Tensor, "row feature"]


@dataclass(frozen=True)
class Target:
    """What a bank of probes is to predict."""

    labels: Int[Tensor, "row probe"]
    classes: int
    masks: Mapping[str, Bool[Tensor, "row probe"]]
    """Accuracy is counted within each of these. The first is the main one."""
    labelled: Rows | None = None
    """The rows that have labels, if not all do."""
    balanced: str | None = None
    """The mask within which each class is also counted apart, for balanced accuracy."""

    def rows(self, among: Rows) -> Rows:
        """Those of some rows that have labels."""
        return among if self.labelled is None else among & self.labelled


@dataclass(frozen=True)
class Sample:
    """The tokens to probe in one split, with a row for each."""

    examples: Sequence[Example]
    positions: Sequence[Sequence[int]]
    keys: pd.DataFrame
    """Each row's `block`, and whatever else scores are wanted by."""
    targets: Mapping[str, Target]

    def fitted(self) -> Rows:
        """The rows that probes are fitted on, if this is the selection split."""
        if not len(self.keys):
            raise NotMeasurable(TOO_FEW)
        _, block_numbers = np.unique(self.keys["block"], return_inverse=True)
        return torch.tensor(block_numbers % (FITTED_BLOCKS + VALIDATION_BLOCKS) < FITTED_BLOCKS)

    def count(self, name: str, rows: Rows, predicted: Tensor) -> pd.DataFrame:
        """How the predictions of one target fare in these rows, summed for each value of the keys."""
        target = self.targets[name]
        labels = target.labels[rows]
        right = predicted == labels
        present = labels != 0
        cells = {"hits": right & present, "claimed": (predicted != 0).expand_as(right), "present": present}
        for mask, counted in target.masks.items():
            cells[f"{mask}_right"] = right & counted[rows]
            cells[f"{mask}_cells"] = counted[rows]
        if target.balanced:
            for klass in range(target.classes):
                members = (labels == klass) & target.masks[target.balanced][rows]
                cells[f"right_in_class_{klass}"] = right & members
                cells[f"size_of_class_{klass}"] = members
        counts = self.keys[rows.numpy()].assign(**{column: each.sum(dim=1).numpy() for column, each in cells.items()})
        return counts.groupby(list(self.keys), as_index=False).sum()


class Probing:
    """The probes at one kind of token: its samples in both splits, and the counts that have been made so far."""

    def __init__(self, selection: Sample, evaluation: Sample) -> None:
        fitted = selection.fitted()
        tested = torch.ones(len(evaluation.keys), dtype=torch.bool)
        if fitted.all() or not len(tested):
            raise NotMeasurable(TOO_FEW)
        self.selection, self.evaluation = selection, evaluation
        self.targets = {name: target for name, target in selection.targets.items() if target.rows(fitted).any()}
        self._fitted = {name: target.rows(fitted) for name, target in self.targets.items()}
        self._validated = {name: target.rows(~fitted) for name, target in self.targets.items()}
        self._tested = {name: evaluation.targets[name].rows(tested) for name in self.targets}
        self.counts: list[pd.DataFrame] = []

    def fit(self, context: Context, name: str, selection: States, evaluation: States, **labels: object) -> ProbeBank:
        """Fit one target's probes on these states, and count their predictions under these labels."""
        target, fitted = self.targets[name], self._fitted[name]
        bank = ProbeBank.fit(selection[fitted], target.labels[fitted], target.classes, context.subject.budget)
        on_validation = bank.predict(selection[self._validated[name]])
        on_evaluation = bank.predict(evaluation[self._tested[name]])
        self._count(name, on_validation, on_evaluation, **labels)
        return bank

    def fit_baselines(self, context: Context) -> None:
        """What is known without the model: each probe's commonest class, and a probe on the tokens so far."""
        vocabulary = sorted({token for example in self.selection.examples for token in example.tokens})
        selection = bags_of_tokens(self.selection.examples, self.selection.positions, vocabulary)
        evaluation = bags_of_tokens(self.evaluation.examples, self.evaluation.positions, vocabulary)
        for name, target in self.targets.items():
            fitted, main_mask = self._fitted[name], next(iter(target.masks.values()))
            commonest = majority(target.labels[fitted], main_mask[fitted], target.classes)
            self._count(name, commonest, commonest, readout="majority")
            self.fit(context, name, selection.to(context.subject.device), evaluation, readout="bag of tokens")

    def _count(self, name: str, on_validation: Tensor, on_evaluation: Tensor, **labels: object) -> None:
        validation = self.selection.count(name, self._validated[name], on_validation)
        evaluation = self.evaluation.count(name, self._tested[name], on_evaluation)
        self.counts.append(validation.assign(target=name, split="validation", **labels))
        self.counts.append(evaluation.assign(target=name, split="evaluation", **labels))


def probe(
    context: Context,
    probings: Sequence[Probing],
    on_fit: Callable[[str, int, ProbeBank], None] = lambda target, layer, bank: None,
) -> pd.DataFrame:
    """Counts of right and wrong predictions, for each target, readout, layer, split and value of the samples' keys.

    The probings must be of the same examples, which the model then reads once for all of them.
    """
    layers = context.swept_layers()
    selection = _states_by_layer(context, [probing.selection for probing in probings], layers)
    evaluation = _states_by_layer(context, [probing.evaluation for probing in probings], layers)
    for layer, of_selection, of_evaluation in zip(layers, selection, evaluation, strict=True):
        for index, probing in enumerate(probings):
            for name in probing.targets:
                bank = probing.fit(
                    context, name, of_selection[index], of_evaluation[index], readout="probe", layer=layer
                )
                on_fit(name, layer, bank)
    for probing in probings:
        probing.fit_baselines(context)
    return stack([counts for probing in probings for counts in probing.counts])


def one_layer(tokens: int) -> StatesKept:
    """What `probe` needs for so many tokens: a layer's states on disk, and in memory both whole and by sample."""
    return StatesKept(in_memory=2 * tokens, on_disk=tokens)


def check_blocks(context: Context) -> None:
    """Refuse a selection split that leaves no block to validate on."""
    if len({example.group for example in context.task.examples("selection")}) <= FITTED_BLOCKS:
        raise NotMeasurable(TOO_FEW)


def _states_by_layer(context: Context, samples: Sequence[Sample], layers: Sequence[int]) -> Iterator[list[States]]:
    """For one layer after another, the states of each of these samples of the same examples."""
    examples = samples[0].examples
    positions: list[list[int]] = [[] for _ in examples]
    sample_of_row: list[int] = []
    for example, where in enumerate(positions):
        for index, sample in enumerate(samples):
            where += sample.positions[example]
            sample_of_row += [index] * len(sample.positions[example])
    owners = torch.tensor(sample_of_row)
    stored = StoredStates(context.subject, examples, positions, layers)

    def of_each_sample(states: States) -> list[States]:
        return [states[owners == index] for index in range(len(samples))]

    return (of_each_sample(stored[layer]) for layer in layers)
