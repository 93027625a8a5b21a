"""Each export of the Python API. A class is timed in a call that uses it."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch

import toylab
from benchmarks.features.inputs import SIZES, run_of, task_settings
from benchmarks.features.meter import Row, measure

THINKING = "reference/counting/thinking"


@dataclass(frozen=True)
class Inputs:
    """At size 1, there are 20 examples in each split, and 6 pairs."""

    size: int
    run: toylab.Run
    subject: toylab.Subject
    task: toylab.Task
    selection: list[toylab.Example]
    examples: list[toylab.Example]
    contrast: toylab.Contrast

    @classmethod
    def of(cls, size: int) -> "Inputs":
        run = run_of("counting", "thinking", size)
        selection, examples = list(run.task.examples("selection")), list(run.task.examples("evaluation"))
        return cls(size, run, run.subject, run.task, selection, examples, run.task.contrasts("evaluation", 6 * size)[1])


def read_and_edit(x: Inputs) -> object:
    class Scale(toylab.Edit):
        def combine(self, old: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            return old * value

    at, basis = ("resid_post", toylab.Span.ITEM, 2), torch.eye(x.subject.width)[:3]
    edits = [Scale(*at, 0.5), toylab.Add(*at, 1.0), toylab.Replace(*at, 0.0)]
    edits += [toylab.Remove(*at, 0.0, basis), toylab.Swap(*at, 1.0, basis)]
    conditions = [[], *([edit] for edit in edits), toylab.knock_out(x.subject.heads, toylab.EVERYWHERE, "needle")]
    return x.subject.run_each(x.examples, {"logits": toylab.Read("logits", "answer_query")}, conditions)


def sample_and_score(x: Inputs) -> list[toylab.Score]:
    decoding = toylab.Decoding(24, x.task.decoding.stop, sampling=toylab.Sampling(temperature=1, seed=1))
    edits = toylab.zero_heads([toylab.Head(2, 1)], toylab.Onward("trace"))
    outputs = x.subject.generate([example.prompt() for example in x.examples], decoding, edits, task=x.task)
    return list(map(x.task.score, x.examples, outputs))


def generate_text(x: Inputs) -> list[str]:
    return [x.run.generate(example) for example in x.examples[: 2 * x.size]]


def refuse(x: Inputs) -> None:
    try:
        x.subject.run(x.examples, {"states": toylab.Read("resid_post", "no such span", 1)})
    except toylab.UserError:
        return
    raise AssertionError("The request was not refused.")


@torch.no_grad()
def own_decoder(x: Inputs) -> object:
    class Windowed(toylab.Block):
        def __init__(self, layer: int, config: toylab.ModelSettings) -> None:
            super().__init__(layer, config)
            self.attn, self.mlp = toylab.Attention(layer, config), toylab.MLP(layer, config)
            self.attn.rule = toylab.AttentionRule(scale=0.25, window=32)

    toylab.register(Windowed)
    model = toylab.Decoder(replace(x.run.config.model, block="windowed"), x.subject.vocabulary_size, [])
    return model(torch.tensor([example.prompt().tokens for example in x.examples]), hook=toylab.Hook())


def train_own_task(x: Inputs) -> toylab.Run:
    def so_far(problem: toylab.Problem, step: int) -> int:
        return list(problem.prompt[: step + 1]).count("1") % 2

    def then(problem: toylab.Problem, step: int, parity: int) -> toylab.Problem:
        return replace(problem, answer=["even", "odd"][(parity + list(problem.prompt[step + 1 :]).count("1")) % 2])

    class Parity(toylab.CustomTask):
        length: int = 24

        def causal_variables(self, mode: str) -> list[toylab.Variable]:
            return [toylab.Variable("parity", "the parity so far", at="needle", value=so_far, then=then)]

        def tokens(self) -> list[str]:
            return ["0", "1", "even", "odd"]

        def sample(self, rng: Random) -> toylab.Problem:
            bits = rng.choices("01", k=self.length)
            return toylab.Problem(bits, ["even", "odd"][bits.count("1") % 2], needles=range(self.length))

    toylab.register(Parity)
    settings = ["task=parity", "mode=nonthinking", f"train.steps={10 * x.size}", "train.evaluations=1"]
    return toylab.train([*settings, "wandb.mode=disabled"], out=tempfile.mkdtemp(dir="."))


def analyze_own_study(x: Inputs) -> Path:
    from toylab.study import Measure, estimates, intervals

    class Solved(toylab.Study):
        measures = {"correct": Measure("accuracy", by=["count"])}  # noqa: RUF012
        rule = toylab.Rule("It counts to 1", toylab.Quantity("correct", count=1), above=0.5)
        claims = (toylab.Claim("It counts to 2", toylab.Quantity("correct", count=2), above=0.5, needs=[rule]),)

        def measure(self, context: Any) -> Any:
            return {"solved.csv": toylab.evaluate(context.subject, context.task, context.examples("evaluation"))}

        def estimate(self, tables: Any) -> Any:
            return estimates(tables["solved.csv"], "correct", intervals.proportion, by="count")

    toylab.register(Solved)
    return toylab.analyze(THINKING, [f"study.blocks={5 * x.size}"], study="solved", out=tempfile.mkdtemp(dir="."))


def find_the_count(x: Inputs) -> object:
    counts = [example.tokens[example.ends("answer")[0]] for example in x.examples[::-1]]
    return toylab.find_variable(x.subject, x.examples, x.examples[::-1], counts, layers=[3, 4])


def circuit(x: Inputs) -> toylab.Circuit:
    return toylab.find_circuit(x.subject, *x.contrast.columns, spans=x.contrast.spans)


def attribution(x: Inputs) -> object:
    clean, _, right, wrong = x.contrast.columns
    return toylab.attribute_logits(x.subject, clean, right, wrong)


CALLS: dict[str, Callable[[Inputs], Any]] = {
    "load_run": lambda x: toylab.load_run("reference/boxes/thinking", test_on=task_settings("boxes", x.size)).subject,
    "Run.generate": generate_text,
    "Subject.run_each": read_and_edit,
    "Subject.generate": sample_and_score,
    "UserError": refuse,
    "Decoder": own_decoder,
    "train": train_own_task,
    "analyze": analyze_own_study,
    "evaluate": lambda x: toylab.evaluate(x.subject, x.task, x.examples),
    "head_scores": lambda x: toylab.head_scores(x.subject, x.examples),
    "probe": lambda x: toylab.probe(x.subject, x.selection, x.examples, "index", "item_content"),
    "find_variable": find_the_count,
    "find_circuit": circuit,
    "patch_layers": lambda x: toylab.patch_layers(x.subject, *x.contrast.columns, spans=x.contrast.spans),
    "patch_heads": lambda x: toylab.patch_heads(x.subject, *x.contrast.columns),
    "patch_paths": lambda x: toylab.patch_paths(x.subject, *x.contrast.columns, receivers=[toylab.Head(4, 3)]),
    "attribute_logits": attribution,
    "logit_lens": lambda x: toylab.logit_lens(x.subject, x.contrast.columns[0]),
    "head_tables": lambda x: toylab.head_tables(x.subject, toylab.Head(1, 1), range(4 * x.size), x.task.spell),
    "view_attention": lambda x: toylab.view_attention(x.subject, x.task, x.examples[: x.size])._repr_html_(),
    "head_map": lambda x: _saved(toylab.head_map(torch.rand(4 * x.size, 4))),
}
OF_RESULTS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "rank_heads": ("head_scores", lambda scores: toylab.rank_heads(scores, "T_h")),
    "plot_heads": ("head_scores", lambda scores: _saved(toylab.plot_heads(scores, "T_h"))),
    "plot_probe": ("probe", lambda scores: _saved(toylab.plot_probe(scores))),
    "plot_circuit": ("find_circuit", lambda found: _saved(toylab.plot_circuit(found))),
    "plot_patching": ("patch_heads", lambda table: _saved(toylab.plot_patching(table))),
    "plot_attribution": ("attribute_logits", lambda table: _saved(toylab.plot_attribution(table))),
    "plot_logit_lens": ("logit_lens", lambda table: _saved(toylab.plot_logit_lens(table))),
    "plot_head_tables": ("head_tables", lambda tables: _saved(toylab.plot_head_tables(tables))),
    "plot_measure": ("analyze", lambda report: _saved(toylab.plot_measure(report, "solved/correct", x="count"))),
}
"""Each takes the result of one of the `CALLS`, which is not timed again."""


def _saved(figure: Any) -> None:
    figure.savefig(io.BytesIO(), format="png")


def chosen() -> list[str]:
    used = re.findall(r"\btoylab\.(\w+)", Path(__file__).read_text())
    if missing := set(toylab.__all__) - set(used):
        raise LookupError(f"The benchmark leaves out the exports {sorted(missing)}. Add a call that uses them.")
    return [*CALLS, *OF_RESULTS]


def prepare(name: str) -> Callable[[], Iterator[Row]]:
    small, large = map(Inputs.of, SIZES)

    def rows() -> Iterator[Row]:
        source, use = OF_RESULTS.get(name) or (None, CALLS[name])
        given = {x.size: CALLS[source](x) if source else x for x in (small, large)}
        for size, call in ((small.size, "first"), (small.size, "later"), (large.size, "later")):
            yield {"size": size, "call": call} | measure(partial(use, given[size]), small.subject)

    return rows
