"""Addition of several digits, with and without a scratchpad, tested on longer numbers than it was trained on.

python examples/addition.py             # Settings of train.py may follow, such as seed=2.
"""

import sys
from random import Random

import matplotlib.pyplot as plt

import toylab


@toylab.register
class Addition(toylab.CustomTask):
    """Add two equally long numbers. The scratchpad goes from the right: two digits, their sum's digit, the carry.

    prompt  4 7 + 8 5
    trace   7 5 2 1, 4 8 3 1
    answer  1 3 2
    """

    shortest: int = 1
    longest: int = 4

    def tokens(self):
        return "0123456789+"

    def sample(self, rng: Random) -> toylab.Problem:
        digits = rng.randint(self.shortest, self.longest)
        first, second = rng.choices(range(10), k=digits), rng.choices(range(10), k=digits)
        steps, carry = [], 0
        for a, b in zip(reversed(first), reversed(second), strict=True):
            carry, digit = divmod(a + b + carry, 10)
            steps.append([a, b, digit, carry])
        answer = [carry, *(digit for _, _, digit, _ in reversed(steps))]
        return toylab.Problem([*first, "+", *second], answer, trace=steps, labels={"digits": digits})


if __name__ == "__main__":
    settings = ["task=addition", "model.width=64", "model.heads=4", "train.steps=2000", "wandb.mode=disabled"]
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    for mode, name in {"thinking": "with a scratchpad", "nonthinking": "without"}.items():
        run = toylab.train([f"mode={mode}", *settings, *sys.argv[1:]], out=f"runs/addition/{mode}")
        trained = run.config.task.longest
        accuracy = {}
        for digits in range(2, trained + 4):
            task = run.task_with(shortest=digits, longest=digits, examples=min(200, run.config.task.examples))
            accuracy[digits] = toylab.evaluate(run.subject, task, task.examples("evaluation"))["correct"].mean()
        print(name, ", ".join(f"{digits} digits {share:.1%}" for digits, share in accuracy.items()))
        axes.plot(list(accuracy), list(accuracy.values()), marker="o", label=name)
    axes.axvspan(1.5, trained + 0.5, color="0.92", zorder=0, label="lengths trained on")
    axes.set(xlabel="digits in each number", ylabel="held-out sums that are right", ylim=(-0.03, 1.03))
    axes.legend()
    figure.savefig("runs/addition/addition.png")
