"""Many logistic probes on the same states, fitted together.

Each is what scikit-learn's `LogisticRegression(C=1, class_weight="balanced")` would be on states that are centred
and divided by their median deviation. One scale for all features keeps a probe's direction that of the raw states.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.budget import Budget
from toylab.errors import NotMeasurable

ITERATIONS = 40
WORKINGS = 8
"""About how many numbers are held for each state, class and probe."""
LEAST_VARIANCE = 1e-6
"""Beside that of the median feature."""


@dataclass(frozen=True)
class ProbeBank:
    weights: Float[Tensor, "klass probe feature"]
    biases: Float[Tensor, "klass probe"]
    seen: Bool[Tensor, "klass probe"]
    """Whether a probe had any state of a class. If not, it never predicts it."""
    budget: Budget | None = None

    @classmethod
    def fit(
        cls,
        states: Float[Tensor, "state feature"],
        labels: Int[Tensor, "state probe"],
        classes: int,
        budget: Budget | None = None,
    ) -> "ProbeBank":
        if not len(states) or not states.isfinite().all():
            raise NotMeasurable("There are no finite states to fit probes on.")
        labels, mean, spread = labels.to(states.device), states.mean(dim=0), states.std(dim=0, correction=0)
        varies = spread > 1e-5 * mean.abs()
        scale = varies / spread[varies].median() if varies.any() else torch.zeros_like(spread)
        axes, penalties = _well_conditioned((states - mean) * scale)
        inputs = torch.cat([(states - mean) * scale @ axes, torch.ones_like(states[:, :1])], dim=1)
        counts = torch.stack([(labels == klass).sum(dim=0) for klass in range(classes)])
        chunks = (budget or Budget.on(states.device)).chunks(len(states), WORKINGS * counts.numel())
        solution = _minimise(inputs, labels, counts, torch.cat([penalties, penalties.new_zeros(1)]), chunks)
        weights = solution[:, :, :-1] @ axes.T * scale
        return cls(weights, solution[:, :, -1] - weights @ mean, counts > 0, budget)

    def to(self, device: str) -> "ProbeBank":
        return ProbeBank(self.weights.to(device), self.biases.to(device), self.seen.to(device), self.budget)

    def predict(self, states: Float[Tensor, "state feature"]) -> Int[Tensor, "state probe"]:
        biases = self.biases.where(self.seen, -torch.inf)[:, :, None]
        chunks = (self.budget or Budget.on(biases.device)).chunks(len(states), WORKINGS * biases.numel()) or [slice(0)]
        parts = [(self.weights @ states[rows].to(biases).T + biases).max(dim=0).indices.T for rows in chunks]
        return torch.cat(parts).to("cpu", torch.int8)


def majority(labels: Int[Tensor, "state probe"], counted: Bool[Tensor, "state probe"], classes: int) -> Tensor:
    """Each probe's commonest class, among the cells that its accuracy will count."""
    return torch.stack([((labels == klass) & counted).sum(dim=0) for klass in range(classes)]).argmax(dim=0)


def _well_conditioned(centred: Tensor) -> tuple[Float[Tensor, "feature axis"], Float[Tensor, " axis"]]:
    """Axes along which the objective curves about equally, and the L2 penalty along each. Its minimum stays put.

    That minimum has no weight along an axis on which the states do not vary, so those are left out.
    """
    if len(centred) < centred.shape[1]:
        _, spreads, rows = torch.linalg.svd(centred, full_matrices=False)
        variances, axes = spreads.square() / len(centred), rows.T
    else:
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
    varying = variances > LEAST_VARIANCE
    variances, axes = variances[varying], axes[:, varying]
    # A probe that separates its classes has little curvature left from the data, and the penalty's counts for more.
    stretch = (variances + 50 / len(centred)).rsqrt().float()
    return axes.float() * stretch, stretch**2 / len(centred)


def _minimise(
    inputs: Tensor, labels: Tensor, counts: Int[Tensor, "klass probe"], penalties: Tensor, chunks: list[slice]
) -> Tensor:
    """L-BFGS on the sum of all probes' objectives, whose gradient takes two matrix products."""
    classes, probes = counts.shape
    seen = counts > 0
    share = seen / (counts * seen.sum(dim=0)).clamp(min=1)
    parts = [
        (rows, index := part.T.long()[None], share[:, :, None].expand(-1, -1, len(rows)).gather(0, index))
        for rows, part in ((inputs[chunk], labels[chunk]) for chunk in chunks)
    ]
    # With two classes, one logit says it all.
    solution = inputs.new_zeros(1 if classes == 2 else classes, probes, inputs.shape[1])
    never = torch.where(seen, 0.0, -50.0)[:, :, None]

    def objective() -> Tensor:
        solution.grad = solution * penalties
        loss = (solution * solution.grad).sum() / 2
        for rows, index, weight in parts:
            logits = solution @ rows.T
            if classes == 2:
                sign = 1 - 2 * index.float()
                wrong = logits.mul_(sign).clamp_(min=-30)
                loss += torch.dot(torch.nn.functional.softplus(wrong).flatten(), weight.flatten())
                slope = wrong.sigmoid_().mul_(sign)
            else:
                logits = logits.add_(never).sub_(logits.amax(dim=0))
                due = logits.gather(0, index)
                total = logits.clamp_(min=-30).exp_().sum(dim=0)
                loss += torch.dot((total.log() - due).flatten(), weight.flatten())
                slope = logits.div_(total).scatter_add_(0, index, torch.full_like(due, -1))
            solution.grad += slope.mul_(weight) @ rows
        return loss

    with torch.no_grad():
        options = {"max_iter": ITERATIONS, "history_size": 10, "tolerance_change": 1e-5 * probes}
        torch.optim.LBFGS([solution], line_search_fn="strong_wolfe", **options).step(objective)  # type: ignore[arg-type]
    return torch.cat([-solution, solution]) / 2 if classes == 2 else solution
