"""Sweeps of ablations, beside a plain loop of hooks and beside nnsight, both on the exported model.

Each condition zeroes one thing, and the logits are read at the answer query. All must give the same numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import nnsight
import torch
from torch import Tensor

from benchmarks.harness import DEVICE, machine, median_seconds, preset
from pretrained_bridge.stock_model import stock_model
from toylab.model.decoder import Decoder
from toylab.papers.counting.task.data import CountingData
from toylab.papers.counting.task.task import CountingTask
from toylab.subject import Read, Replace, Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.corpus import CorpusSettings, load_corpus


@dataclass(frozen=True)
class Cut:
    """Zero a head's output, or with no head all of a layer's, at one position."""

    layer: int
    head: int | None
    position: int


class Contest:
    def __init__(self, shape: str, inputs: int) -> None:
        config = preset(f"experiment={shape}", "corpus=letters", "task.evaluation_blocks=100")
        data = CountingData(load_corpus(CorpusSettings("letters")), config.task, "thinking")
        task = CountingTask(data.record(), config.task, "thinking")
        # Inputs of one length, so that the peers need no padding.
        longest = [e for e in task.examples("evaluation") if e.labels["count"] == config.task.max_count][:inputs]
        self.examples = [example.through(example.ends("answer_query")[0]) for example in longest]
        self.tokens = torch.tensor([example.tokens for example in self.examples], device=DEVICE)
        model = Decoder(config.model, len(data.vocabulary), data.vocabulary.counts).requires_grad_(False)
        self.stock, self.wrapped = stock_model(model).to(DEVICE), nnsight.NNsight(stock_model(model).to(DEVICE))
        self.subject, self.head_dim = Subject(ToyBackend(model.to(DEVICE))), config.model.head_dim

    def toylab(self, cuts: list[Cut]) -> Tensor:
        places = {cut.position: [[cut.position]] * len(self.examples) for cut in cuts}
        edits = [Replace("z", places[c.position], c.layer, 0.0, heads=[c.head] if c.head else None) for c in cuts]
        reads = {"logits": Read("logits", "answer_query")}
        return self.subject.run_each(self.examples, reads, [[edit] for edit in edits])["logits"][:, :, 0]

    @torch.no_grad()
    def hooks(self, cuts: list[Cut]) -> Tensor:
        results = []
        for cut in cuts:
            projection = self.stock.get_submodule(self._projection(cut))
            with projection.register_forward_pre_hook(lambda _, inputs, cut=cut: self._zero(inputs[0], cut)):
                results.append(self.stock(self.tokens, use_cache=False, logits_to_keep=1).logits[:, 0])
        return torch.stack(results).cpu()

    @torch.no_grad()
    def nnsight(self, cuts: list[Cut]) -> Tensor:
        results = []
        for cut in cuts:
            projection = self.wrapped.get(self._projection(cut))
            with self.wrapped.trace(self.tokens, use_cache=False, logits_to_keep=1):
                self._zero(projection.input, cut)
                logits = self.wrapped.output.logits[:, 0].save()
            results.append(logits)
        return torch.stack(results).cpu()

    def _projection(self, cut: Cut) -> str:
        return [name for name, _ in self.stock.named_modules() if name.endswith(".dense")][cut.layer - 1]

    def _zero(self, z: Tensor, cut: Cut) -> None:
        columns = slice((cut.head - 1) * self.head_dim, cut.head * self.head_dim) if cut.head else slice(None)
        z[:, cut.position, columns] = 0


def compare(shape: str, inputs: int) -> None:
    contest = Contest(shape, inputs)
    example, subject = contest.examples[0], contest.subject
    (query,) = example.ends("answer_query")
    sweeps = {
        "each head at the answer query": [Cut(layer, head, query) for layer, head in subject.heads],
        "each layer at each item": [Cut(layer, None, end) for layer in subject.layers for end in example.ends("item")],
    }
    for name, cuts in sweeps.items():
        results: dict[str, Tensor] = {}

        def keep(method: Callable[[list[Cut]], Tensor], cuts: list[Cut], results: dict[str, Tensor] = results) -> None:
            results[method.__name__] = method(cuts)

        methods = (contest.toylab, contest.hooks, contest.nnsight)
        for method in methods:
            method(cuts[:1])
        seconds = median_seconds({method.__name__: partial(keep, method, cuts) for method in methods}, 3, warmup=0)
        error = max((results["toylab"] - results[peer]).abs().max().item() for peer in ("hooks", "nnsight"))
        assert error < 1e-4, error
        ours = seconds["toylab"]
        print(
            f"{shape} shape, {inputs} inputs, {name} ({len(cuts)} conditions): {ours * 1e3:.0f} ms; "
            f"{seconds['hooks'] / ours:.1f} times the hooks, {seconds['nnsight'] / ours:.1f} times nnsight; "
            f"logits within {error:.0e}",
            flush=True,
        )


if __name__ == "__main__":
    print(machine())
    compare("quick", inputs=100)
    compare("paper", inputs=2)
