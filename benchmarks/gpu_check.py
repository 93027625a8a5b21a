"""Tests and times the CUDA path of training, analysis and the bridge against the CPU's, and writes a table.

python -m benchmarks.gpu_check [training] [graphs] [analysis] [bridge]

It downloads nothing. The tests run the same checks, at a small size, on a simulated GPU.
"""

import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import toylab
from benchmarks.harness import preset
from pretrained_bridge import export_run, load_pretrained
from pretrained_bridge.self_check import checked_backend
from toylab import EVERYWHERE, Add, Edit, Example, Head, Read, Subject, knock_out, zero_heads
from toylab.jobs.overrides import Arguments
from toylab.jobs.request import read_request
from toylab.jobs.sweep import StopRequest
from toylab.jobs.training import Job
from toylab.tasks.corpus import load_corpus
from toylab.tasks.task import Decoding, Sampling
from toylab.training.curriculum import STEPS_BETWEEN_CHECKS
from toylab.training.hardware import choose_hardware
from toylab.training.randomness import seeded
from toylab.training.step import Stepper

TABLE = Path("runs/gpu-check.csv")
REFERENCE = "reference/counting/thinking"
QUIET = ("corpus=letters", "wandb.mode=disabled", "train.track=[]", "train.checkpoints=1", "train.evaluations=1")
ROUNDING = {"fp32": 2e-3, "bf16": 0.1}
"""The relative difference from the CPU's float32 that each precision may make."""


@dataclass
class Check:
    """One check's scratch folder, and what it has found."""

    folder: Path
    row: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timed(self, device: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        torch.cuda.synchronize()
        self.row[f"{device}_seconds"] = time.perf_counter() - began

    def compare(self, work: Callable[[str], Sequence[Tensor]], allowed: float) -> None:
        """Do the work on both devices. Each result must agree."""
        with self.timed("cuda"):
            results = work("cuda")
        with self.timed("cpu"):
            expected = work("cpu")
        self.agree(results, expected, allowed)

    def agree(self, results: Sequence[Tensor], expected: Sequence[Tensor], allowed: float) -> None:
        differences = []
        for pair in zip(results, expected, strict=True):
            ours, due = (tensor.detach().cpu().double().nan_to_num(0, 0, 0) for tensor in pair)
            differences.append(float((ours - due).norm() / due.norm()))
        self.row |= {"difference": max(differences), "allowed": allowed}
        assert all(each <= allowed for each in differences), f"The results differ by {differences}."


def gradients(check: Check, precision: str, settings: Sequence[str]) -> None:
    """The loss and the gradient of one batch."""
    config = preset(*QUIET, *settings)
    assert config.corpus is not None
    data = config.kind.training_data(config.task, "thinking", load_corpus(config.corpus))
    batch = data.batch(0, 1, 8)

    def work(device: str) -> list[Tensor]:
        on_cpu = {"precision": "fp32", "compile": False}
        own = {"precision": precision} if device == "cuda" else on_cpu
        train = replace(config.train, device=device, **own)
        hardware = choose_hardware(train, data.fixed_shapes)
        model = config.untrained(data.vocabulary).to(hardware.device)
        stepper = Stepper(model, data.components, train, config.optim, hardware)
        outcome = stepper.backward(batch.to(hardware.device), first_phase=config.train.lm_steps > 0)
        return [outcome.losses, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]

    check.compare(work, ROUNDING[precision])


class Dropping(toylab.Block):
    """It draws random numbers, and keeps a tensor of autograd's from one step to the next."""

    def forward(self, x: Tensor, positions: Tensor, hook: toylab.Hook) -> Tensor:
        self.last = super().forward(x, positions, hook)
        return torch.nn.functional.dropout(self.last, 0.1, self.training)


class Peeking(Dropping):
    """It reads a value on the host, which no CUDA graph can do."""

    def forward(self, x: Tensor, positions: Tensor, hook: toylab.Hook) -> Tensor:
        return super().forward(x / x.abs().max().item(), positions, hook)


def graphed_steps(check: Check, settings: Sequence[str], steps: int, allowed: float, records: bool = True) -> None:
    """Steps that are replayed give the losses and the change in the weights of plain ones, on unpadded batches."""
    toylab.register(Dropping), toylab.register(Peeking)
    config = preset(*settings, "train.device=cuda")
    data = config.kind.training_data(config.task, "thinking", load_corpus(config.corpus) if config.corpus else "")

    def work(cuda_graphs: bool) -> list[Tensor]:
        hardware = choose_hardware(replace(config.train, cuda_graphs=cuda_graphs), data.fixed_shapes)
        model = config.untrained(data.vocabulary).to(hardware.device)
        stepper = Stepper(model, data.components, config.train, config.optim, hardware)
        initial, losses = parameters_to_vector(model.parameters()).detach(), []
        for step in range(1, steps + 1):
            batch = data.batch(0, step, config.train.batch_size, progress=step / steps).to(hardware.device)
            with seeded(hardware.device, step):
                outcome, _ = stepper(step, batch, share=step / config.optim.warmup_steps)
            losses.append(outcome.losses)
        assert stepper.graphed is None or bool(stepper.graphed.recordings) == records, "The graphs are not as due."
        return [torch.stack(losses), parameters_to_vector(model.parameters()) - initial]

    check.agree(work(cuda_graphs=True), work(cuda_graphs=False), allowed)


class Interrupted(Job):
    """A job that is asked to stop halfway."""

    halfway = False

    def advance(self, step: int, row: dict[str, float] | None) -> None:
        super().advance(step, row)
        self.halfway = step >= self.config.train.steps // 2

    def should_stop(self) -> bool:
        return self.halfway


def job(kind: type[Job], *settings: str, out: Path) -> Job:
    arguments = Arguments.of_call("train", [*settings, "train.device=cuda"], {"out": out})
    request = read_request(arguments, arguments.compose(), sweep=None)
    return kind(request, sweep=None, turn=None, stop=StopRequest(None))


def resuming(check: Check, settings: Sequence[str]) -> None:
    """A run that is stopped and resumed ends with the very weights of an unbroken one."""
    broken, whole = check.folder / "broken", check.folder / "whole"
    assert job(Interrupted, *settings, out=broken).run() is None, "The run did not stop."
    weights = []
    for out in (broken, whole):
        assert job(Job, *settings, out=out).run(), "A signal stopped the run."
        weights.append(parameters_to_vector(toylab.load_run(out, device="cpu").model.parameters()))
    check.agree(weights[:1], weights[1:], allowed=0)


class Impatient(Job):
    """A job in which torch raises if a step waits for the GPU, unless that step logs or looks at the mastery."""

    def advance(self, step: int, row: dict[str, float] | None) -> None:
        super().advance(step, row)
        # The first step sets up the optimizers.
        may_wait = not step or (step + 1) % STEPS_BETWEEN_CHECKS == 0 or step + 1 >= self.config.train.steps
        torch.cuda.set_sync_debug_mode("default" if may_wait or self.hardware.compile else "error")


def training(check: Check, settings: Sequence[str], steps: int) -> None:
    """A short run, compiled if the whole one would be. Its loss must fall, and it must open on the CPU."""
    whole = preset(*settings, "train.device=cuda")
    compiles = choose_hardware(whole.train, fixed_shapes=whole.task.curriculum == 0).compile
    short = [f"train.steps={steps}", f"train.compile={compiles}", f"train.log_every={STEPS_BETWEEN_CHECKS}"]
    try:
        with check.timed("cuda"):
            job(Impatient, *settings, *short, out=check.folder).run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    _, first, *_, last = toylab.load_run(check.folder, device="cpu").folder.metrics()
    check.row["cuda_seconds_per_step"] = last["seconds_per_step"]
    # Not the validation loss: that is of the full task, which a curriculum has not reached yet.
    losses = [key for key in first if key.startswith("loss/")]
    assert losses and all(last[key] < first[key] for key in losses), "The training loss did not fall."


def experiments(subject: Subject, examples: Sequence[Example]) -> list[Tensor]:
    """Every way into a model: reads, edits, cached prompts, scores, gradients and generation."""
    push = torch.linspace(-1, 1, subject.width).requires_grad_()
    conditions: list[Sequence[Edit]] = [
        zero_heads([Head(2, 1)], "answer_query"),
        knock_out([Head(2, 2)], "answer_query", keys="needle"),
        [Add("neurons", "needle", 1, 1.0, neurons=[1, 2]), Add("v", EVERYWHERE, 2, 0.1)],
        [Add("resid_post", "needle", 1, push)],
    ]
    reads = {"logits": Read("logits", "answer_query"), "mass": Read("attention", "answer_query", 2, onto="needle")}
    edited = subject.remembering().run_each(examples, reads, conditions)
    (gradient,) = torch.autograd.grad(edited["logits"].square().sum(), push)
    scores = subject.score_each(examples, [[(9,), (9, 12)]] * len(examples), conditions[:2])
    prompts = [example.prompt() for example in examples]
    samplings = (Sampling(0), Sampling(1.0, top_k=20, top_p=0.9))
    outputs = [torch.tensor(subject.generate(prompts, Decoding(4, sampling=sampling))) for sampling in samplings]
    return [*subject.read_all(examples[:1]).values(), *edited.values(), gradient, scores, *outputs]


def reference_examples(count: int) -> Sequence[Example]:
    return toylab.load_run(REFERENCE, device="cpu").task.examples("evaluation")[:count]


def toy_experiments(check: Check, count: int) -> None:
    examples = reference_examples(count)
    check.compare(
        lambda device: experiments(toylab.load_run(REFERENCE, device=device).subject, examples), ROUNDING["fp32"]
    )


def studies(check: Check, run: str, settings: Sequence[str]) -> None:
    """Both devices must measure the same things. One changed token moves an accuracy, so only most must agree."""
    tables = []
    for device in ("cuda", "cpu"):
        with check.timed(device):
            folder = toylab.analyze(run, settings, device=device, out=check.folder / device).parent
        tables.append({path.name: pd.read_csv(path)["value"] for path in sorted(folder.glob("*_by_run.csv"))})
    assert tables[0] and tables[0].keys() == tables[1].keys(), "The devices wrote different tables."
    ours, due = (pd.concat(each) for each in tables)
    check.row |= {"difference": float(((ours - due).abs() / due.abs().clip(lower=1)).quantile(0.9)), "allowed": 0.02}
    assert check.row["difference"] <= check.row["allowed"], "A tenth of the measures differ from the CPU's."


def exported(check: Check, dtype: str, count: int) -> None:
    """Loading through transformers, which includes the self-check."""
    export_run(toylab.load_run(REFERENCE, device="cpu"), check.folder)
    examples = reference_examples(count)

    def work(device: str) -> list[Tensor]:
        subject = load_pretrained(check.folder, device=device, dtype=dtype if device == "cuda" else "float32").subject
        if dtype == "float32":
            return experiments(subject, examples)
        return [subject.run(examples, {"logits": Read("logits", "answer_query")})["logits"]]

    check.compare(work, ROUNDING["fp32" if dtype == "float32" else "bf16"])


def grouped_and_windowed(check: Check, width: int, length: int) -> None:
    """A random Gemma 2, for the masks and kernels that shared keys, a sliding window and a soft cap need."""
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "head_dim": width // 4, "vocab_size": 64}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("gemma2", sliding_window=8, **sizes, **heads)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    spans = {"needle": [range(2, 5)], "answer_query": [range(length - 1, length)]}
    examples = [Example(tuple(row), length, spans, {}, 0) for row in torch.randint(64, (2, length)).tolist()]
    check.compare(
        lambda device: experiments(Subject(checked_backend(model.to(device), 2 * length)), examples), ROUNDING["fp32"]
    )


PAPER, STANDARD = ("experiment=paper", "task.evaluation_blocks=5"), ("experiment=standard", "task.evaluation_blocks=5")
GROWING = (*STANDARD, "task.curriculum=1.0", "train.precision=fp32")
FIXED = (*STANDARD, "task.curriculum=0", "train.compile=false", "train.precision=fp32")
CHECKS: dict[str, Callable[[Check], None]] = {
    "training: gradients of standard, float32": partial(gradients, precision="fp32", settings=STANDARD),
    "training: gradients of paper, bfloat16, compiled if possible": partial(
        gradients, precision="bf16", settings=PAPER
    ),
    "training: 300 steps of standard": partial(training, settings=[*QUIET, *STANDARD], steps=300),
    "training: 100 steps of boxes": partial(training, settings=["task=boxes", *QUIET[1:]], steps=100),
    "training: 300 steps of paper, compiled if possible": partial(
        training, settings=[*QUIET, *PAPER, "train.lm_steps=150"], steps=300
    ),
    "graphs: standard, padded, float32": partial(graphed_steps, settings=GROWING, steps=40, allowed=0.02),
    "graphs: boxes, padded, accumulated": partial(
        graphed_steps, settings=["task=boxes", "train.accumulation=2", "train.precision=fp32"], steps=40, allowed=0.02
    ),
    "graphs: paper, both phases": partial(
        graphed_steps, settings=[*QUIET, *PAPER, "train.lm_steps=10"], steps=20, allowed=0.1
    ),
    "graphs: a block with dropout": partial(
        graphed_steps, settings=[*FIXED, "model.block=dropping"], steps=10, allowed=1e-3
    ),
    "graphs: a block that cannot be recorded": partial(
        graphed_steps, settings=[*FIXED, "model.block=peeking"], steps=10, allowed=1e-3, records=False
    ),
    "graphs: resuming standard": partial(resuming, settings=[*QUIET, *STANDARD, "train.steps=300"]),
    "graphs: resuming at the paper's length": partial(
        resuming, settings=[*QUIET, *STANDARD, "task.curriculum=0", "task.window=256", "train.steps=200"]
    ),
    "analysis: reads, edits and generation": partial(toy_experiments, count=20),
    "analysis: the studies of counting": partial(studies, run="reference/counting", settings=["study.blocks=5"]),
    "analysis: the studies of boxes": partial(studies, run="reference/boxes", settings=["study.blocks=5"]),
    "bridge: an export, float32": partial(exported, dtype="float32", count=20),
    "bridge: an export, bfloat16": partial(exported, dtype="bfloat16", count=20),
    "bridge: grouped heads, a window and a soft cap": partial(grouped_and_windowed, width=256, length=600),
}


def run_checks(checks: dict[str, Callable[[Check], None]], table: Path) -> bool:
    """Whether all passed. A failure does not stop the others, and the table is written after each."""
    rows = []
    table.parent.mkdir(parents=True, exist_ok=True)
    for name, method in checks.items():
        print(f"Checking {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="toylab-") as folder:
            check, result = Check(Path(folder) / "work"), "passed"
            try:
                method(check)
            except Exception as error:
                traceback.print_exc()
                result = f"FAILED: {error}".splitlines()[0]
        rows.append({"check": name, "result": result, **check.row, "gpu": torch.cuda.get_device_name()})
        pd.DataFrame(rows).to_csv(table, index=False)
    print(pd.DataFrame(rows).drop(columns="gpu").to_string(index=False, na_rep="", float_format="{:.3g}".format))
    print(f"On {torch.cuda.get_device_name()}, with torch {torch.__version__}. The table is {table}")
    return all(row["result"] == "passed" for row in rows)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device here, or this torch was built without CUDA. Nothing was checked.")
    beginnings = tuple(sys.argv[1:]) or ""
    sys.exit(not run_checks({name: CHECKS[name] for name in CHECKS if name.startswith(beginnings)}, TABLE))
