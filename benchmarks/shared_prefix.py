"""Two-shot `behavior` on boxes, beside transformers' batched `generate` on the same weights. Outputs must be the same.

The study also rates the first token, which the peer does not. Arguments: a model's name, and the number of stories.
"""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from benchmarks.harness import DEVICE, machine, median_seconds
from pretrained_bridge import Pretrained, load_pretrained
from toylab.papers.boxes.studies.behavior import TrackingBehavior
from toylab.study.study import Context
from toylab.tasks.task import Task

BATCH_SIZES = (8, 32)
SIZES = ({"boxes": 3, "operations": 1}, {"boxes": 7, "operations": 12})
"""Short stories and the task's default. The gain is at most a prompt's length over that of its own part."""


def stock_outputs(model: Any, task: Task, batch_size: int) -> list[str]:
    """Prompts are sorted by length, so that the peer pads little."""
    prompts, stop = [example.prompt().tokens for example in task.examples("evaluation")], task.decoding.stop
    order, outputs = sorted(prompts, key=len), {}
    for first in range(0, len(order), batch_size):
        batch = order[first : first + batch_size]
        longest = len(batch[-1])
        generated = model.generate(
            torch.tensor([[0] * (longest - len(row)) + list(row) for row in batch], device=DEVICE),
            attention_mask=torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in batch], device=DEVICE),
            do_sample=False,
            max_new_tokens=task.decoding.max_tokens,
            eos_token_id=sorted(stop),
            pad_token_id=0,
        )
        for prompt, tokens in zip(batch, generated[:, longest:].tolist(), strict=True):
            said = len(list(takewhile(lambda token: token not in stop, tokens)))
            outputs[prompt] = "".join(task.spell(tokens[: said + 1]))
    return [outputs[prompt] for prompt in prompts]


def compare(lm: Pretrained, size: dict[str, int], stories: int, rounds: int = 1) -> None:
    task = lm.task("boxes", prompt="two_shot", examples=stories, **size)
    model, outputs = lm.subject.backend.model, {}  # type: ignore[attr-defined]

    def ours() -> None:
        outputs["toylab"] = TrackingBehavior().outputs(Context(lm.subject, task))["output"].tolist()

    def peer(batch_size: int) -> None:
        outputs[f"batches of {batch_size}"] = stock_outputs(model, task, batch_size)

    peers = {f"batches of {size}": partial(peer, size) for size in BATCH_SIZES}
    seconds = median_seconds({"toylab": ours, **peers}, rounds, warmup=0)
    assert all(each == outputs["toylab"] for each in outputs.values()), outputs
    prompts = [example.prompt().tokens for example in task.examples("evaluation")]
    best = min(peers, key=seconds.__getitem__)
    print(
        f"{lm.name}, {size}: {len(prompts)} prompts that share {_shared(prompts)} of "
        f"{sum(map(len, prompts)) / len(prompts):.0f} tokens take {seconds['toylab']:.1f} s; "
        f"{seconds[best] / seconds['toylab']:.1f} times generate at its best, in {best}; the same outputs",
        flush=True,
    )


def _shared(prompts: Sequence[Sequence[int]]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", stories: str = "64") -> None:
    print(machine())
    lm = load_pretrained(name, dtype="float32")
    for size in SIZES:
        compare(lm, size, int(stories))


if __name__ == "__main__":
    main(*sys.argv[1:])
