"""All probes of a layer together, beside one scikit-learn fit for each, on the states of a run of the boxes task.

python -m benchmarks.probes RUN
"""

import sys

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.harness import machine, median_seconds
from toylab.methods import ProbeBank, StoredStates
from toylab.papers.boxes.methods.answers import boxes_task, stories_of
from toylab.papers.boxes.methods.probing import Target
from toylab.papers.boxes.methods.tags import tag_sample
from toylab.papers.boxes.studies.state_probes import at_the_query
from toylab.study.study import StudySettings
from toylab.trained import load_run


def one_by_one(states: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
    known, unknown = ((x - states.mean(dim=0)) / states.std(dim=0, correction=0).median() for x in (states, unknown))
    probe = LogisticRegression(C=1, class_weight="balanced", max_iter=1000)
    return torch.tensor(np.array([probe.fit(known.numpy(), y).predict(unknown.numpy()) for y in labels.T.numpy()])).T


def compare(name: str, states: Tensor, target: Target, fitted: Tensor) -> None:
    known, labels, unknown = states[fitted].cpu(), target.labels[fitted], states[~fitted].cpu()
    predicted: dict[str, Tensor] = {}
    contestants = {
        "toylab": lambda: predicted.update(toylab=ProbeBank.fit(known, labels, target.classes).predict(unknown)),
        "scikit-learn": lambda: predicted.update(peer=one_by_one(known, labels, unknown)),
    }
    seconds = median_seconds(contestants, 1, warmup=0)
    counted = next(iter(target.masks.values()))[~fitted]
    ours, theirs = ((predicted[who] == target.labels[~fitted])[counted].float().mean() for who in ("toylab", "peer"))
    print(
        f"{name}: {labels.shape[1]} probes on {len(known):,} states in {seconds['toylab']:.2f} s, "
        f"{seconds['scikit-learn'] / seconds['toylab']:.1f} times scikit-learn; "
        f"accuracy {ours:.3f} against {theirs:.3f}",
        flush=True,
    )


if __name__ == "__main__":
    print(machine())
    context = load_run(sys.argv[1]).context(StudySettings())
    task, stories, layer = boxes_task(context), stories_of(context, "selection"), context.subject.layers[-2]
    ProbeBank.fit(torch.randn(8, 2), torch.arange(8)[:, None] % 2, 2)  # The first fit imports much of torch.
    for sample, names in (
        (at_the_query(task, stories, [True] * len(stories)), ("local", "global")),
        (tag_sample(task, stories, "box_id"), ("box_id",)),
    ):
        for name in names:
            states = StoredStates(context.subject, sample.examples, sample.positions, [layer])[layer]
            compare(name, states, sample.targets[name], sample.fitted())
