"""Grokking on modular addition: the training set is learnt at once, and the rule only much later.

python examples/grokking.py             # Settings of train.py may follow, such as optim.weight_decay=0.
"""

import sys
from itertools import product
from random import Random

import matplotlib.pyplot as plt

import toylab


@toylab.register
class ModularAddition(toylab.CustomTask):
    """The prompt is two numbers, and the answer is their sum modulo a prime. Training sees a fixed share of pairs."""

    name = "modular"
    modulus: int = 41
    trained_share: float = 0.5

    def tokens(self):
        return range(self.modulus)

    def fixed_splits(self, rng: Random):
        # a + b and b + a stay together: a model that ignores the order would get one right from the other.
        pairs = [{(a, b), (b, a)} for a, b in product(range(self.modulus), repeat=2) if a <= b]
        rng.shuffle(pairs)
        first = round(self.trained_share * len(pairs))
        second = first + (len(pairs) - first) // 4
        parts = {"training": pairs[:first], "selection": pairs[first:second], "evaluation": pairs[second:]}
        return {
            split: [toylab.Problem([a, b], (a + b) % self.modulus) for orders in part for a, b in sorted(orders)]
            for split, part in parts.items()
        }


if __name__ == "__main__":
    model = ["model.layers=1", "model.width=64", "model.heads=4", "model.mlp_ratio=4"]
    optim = ["optim.muon_lr=null", "optim.lr=0.003", "optim.weight_decay=1", "optim.schedule=constant"]
    train = ["train.steps=4000", "train.batch_size=256", "train.evaluations=50", "train.eval_blocks=20"]
    settings = ["task=modular", "mode=nonthinking", *model, *optim, *train, "wandb.mode=disabled"]
    run = toylab.train([*settings, *sys.argv[1:]], out="runs/grokking")

    curves = run.metrics[["train/accuracy", "accuracy"]].dropna().set_axis(["training set", "held out"], axis=1)
    for name, curve in curves.items():
        print(f"{name}: {curve.iloc[-1]:.1%} at the end; first above 95% at step {curve[curve > 0.95].index.min()}")
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    curves.plot(ax=axes, ylabel="accuracy", ylim=(-0.03, 1.03))
    figure.savefig("runs/grokking/grokking.png")
