"""Path patching over all heads, beside a plain loop of full passes. Both must give the same numbers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import DEVICE, machine, median_seconds, preset
from toylab.methods.path_patching import PositionLists, Receivers, patch_paths
from toylab.model.decoder import Decoder, Hook
from toylab.papers.boxes.methods.answers import object_tokens
from toylab.papers.boxes.studies.circuit import group_positions
from toylab.papers.boxes.task.data import BoxesData
from toylab.papers.boxes.task.task import BoxesTask
from toylab.study import outcomes
from toylab.subject import Head, Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.example import Example

PLAIN_PASSES = 4


class Recorder(Hook):
    def __init__(self, change: Callable[[str, int, Tensor], Tensor] = lambda site, layer, x: x) -> None:
        self.change, self.seen = change, dict[tuple[str, int], Tensor]()

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        self.seen[site, layer] = self.change(site, layer, activation)
        return self.seen[site, layer]


@torch.no_grad()
def plain_loop(
    model: Decoder,
    examples: Sequence[Example],
    counterfactuals: Sequence[Example],
    where: PositionLists,
    receivers: Receivers | None,
    targets: Tensor,
) -> Tensor:
    """For each head: the clean pass, the counterfactual's, the one with frozen heads, and the patched one."""
    device = model.embedding.weight.device
    tokens, others = (torch.tensor([e.tokens for e in each], device=device) for each in (examples, counterfactuals))
    at = (torch.arange(len(tokens))[:, None], torch.tensor(where))

    def run(inputs: Tensor, hook: Recorder) -> Tensor:
        return model(inputs, keep_from=tokens.shape[1] - 1, hook=hook)[:, 0].log_softmax(dim=1).cpu().gather(1, targets)

    def change_from(sender: Head) -> Tensor:
        before = run(tokens, clean := Recorder())
        run(others, corrupt := Recorder())

        def freeze(site: str, layer: int, x: Tensor) -> Tensor:
            if site == "z":
                x = clean.seen[site, layer].clone()
                if layer == sender.layer:
                    x[*at, sender.head - 1] = corrupt.seen[site, layer][*at, sender.head - 1]
            return x

        direct = run(tokens, frozen := Recorder(freeze))

        def receive(site: str, layer: int, x: Tensor) -> Tensor:
            for head in receivers.heads if receivers and site == receivers.site else ():
                if head.layer == layer:
                    x = x.clone()
                    x[*at, head.head - 1] = frozen.seen[site, layer][*at, head.head - 1]
            return x

        return (run(tokens, Recorder(receive)) if receivers else direct) - before

    return torch.stack([change_from(head) for head in Subject(ToyBackend(model)).heads])


def compare(name: str, trials: int, *overrides: str) -> None:
    config = preset("task=boxes", "mode=nonthinking", "task.worlds=10", *overrides)
    task = BoxesTask.from_record(BoxesData(config.task, config.modes[0]).record(), config.task, config.modes[0])
    model, drawn = config.untrained(task.vocabulary).to(DEVICE), task.trials("renamed_put", "selection", trials)
    examples, counterfactuals = (
        outcomes.through_answer_query(drawn.examples[role]) for role in ("original", "counterfactual")
    )
    targets, last = object_tokens(task, [(name,) for name in drawn.objects["put"]]), config.model.layers
    receivers = {
        "A": None,
        "B": Receivers([Head(last, 1), Head(last, 2)], "q"),
        "C": Receivers([Head(last - 1, 1), Head(last - 1, 2)], "v"),
        "D": Receivers([Head(last - 2, 1), Head(last - 2, 2)], "v"),
    }
    results = {}

    def search(who: str, method: Callable[..., Tensor]) -> None:
        where = group_positions(examples)
        found = [method(examples, counterfactuals, at, receivers[g], targets) for g, at in where.items()]
        results[who] = torch.stack(found)

    methods = {"toylab": partial(patch_paths, Subject(ToyBackend(model))), "plain": partial(plain_loop, model)}
    seconds = median_seconds({who: partial(search, who, method) for who, method in methods.items()}, 3, warmup=0)
    error = (results["toylab"] - results["plain"]).abs().max().item()
    assert error < 1e-4, error
    passes, ratio = (4 * PLAIN_PASSES - 1) / 4, seconds["plain"] / seconds["toylab"]
    print(
        f"{name}, groups A to D, {trials} stories of {len(examples[0].tokens)} tokens: {seconds['toylab']:.2f} s; "
        f"{ratio:.1f} times the plain loop of {passes} passes a head, so {ratio * 7 / passes:.1f} times one of seven; "
        f"within {error:.0e}",
        flush=True,
    )


if __name__ == "__main__":
    print(machine())
    compare("The boxes preset", 200)
    compare("7 boxes, 6 layers of 8 heads", 25, "task.boxes=7", "task.objects=100", "model.layers=6", "model.heads=8")
