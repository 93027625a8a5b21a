"""Counting under the four kinds of position encoding, tested at lengths that training never showed.

python examples/positions.py            # Settings of train.py may follow, such as mode=thinking.
"""

import sys

import matplotlib.pyplot as plt

import toylab

TASK = ["mode=nonthinking", "task.window=24", "task.max_count=5", "task.evaluation_blocks=60"]
TRAINING = ["train.steps=2500", "optim.schedule=wsd", "optim.decay_steps=400"]
SETTINGS = [*TASK, *TRAINING, "train.evaluations=4", "train.track=[]", "wandb.mode=disabled"]

figure, axes = plt.subplots(figsize=(6.5, 3), layout="constrained")
for positions in ("rope", "none", "learned", "alibi"):
    run = toylab.train([*SETTINGS, f"model.positions={positions}", *sys.argv[1:]], out=f"runs/positions/{positions}")
    trained = run.config.task.window
    accuracy = {}
    for factor in (0.5, 1, 1.25, 1.5, 2, 3):
        window = round(factor * trained)
        task = run.task_with(window=window)  # The run's own target sets and counts, in fresh passages.
        accuracy[window] = toylab.evaluate(run.subject, task, task.examples("evaluation"))["correct"].mean()
    print(positions, ", ".join(f"{window} characters {share:.1%}" for window, share in accuracy.items()))
    axes.plot(list(accuracy), list(accuracy.values()), marker="o", label=positions)

axes.axhline(1 / run.config.task.max_count, color="0.5", linestyle=":", label="chance")
axes.axvspan(min(accuracy) - 1, trained, color="0.92", zorder=0, label="lengths trained on")
axes.set(xlabel="characters in the passage", ylabel="accuracy", ylim=(-0.03, 1.03))
figure.legend(loc="outside right upper")
figure.savefig("runs/positions/positions.png")
