"""A full training step beside transformers' GPT-NeoX of the same shape, with the same loss and optimizer.

GPT-NeoX has no QK-norm and no Muon, so the small shapes are timed without them. Where toylab compiles, it does
so here for both phases, though `train.compile=auto` spares a first phase as short as the paper's.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.harness import DEVICE, machine, median_seconds, preset
from pretrained_bridge.stock_model import stock_model
from toylab.config import RunConfig
from toylab.model.decoder import Decoder
from toylab.papers.counting.task.data import CountingData
from toylab.tasks.batch import Batch
from toylab.tasks.corpus import CorpusSettings, load_corpus
from toylab.training.hardware import Hardware, choose_hardware
from toylab.training.objective import full_sequence_objective, task_objective, teacher_force
from toylab.training.step import Stepper

PHASES = {"first": 1, "task": 2}


class Peer(nn.Module):
    """The stock model behind our decoder's signature. It too computes only the logits that are needed."""

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.stock = stock_model(model).train()

    def forward(self, tokens: Tensor, keep_from: int) -> Tensor:
        return self.stock(tokens, use_cache=False, logits_to_keep=tokens.shape[1] - keep_from).logits


def peer_step(model: Decoder, config: RunConfig, hardware: Hardware, compiled: bool) -> Callable[[int, Batch], None]:
    peer = Peer(model).to(DEVICE)
    mode = "reduce-overhead" if DEVICE.type == "cuda" else "default"
    losses = torch.compile(teacher_force, mode=mode, dynamic=False) if compiled else teacher_force
    optimizer = torch.optim.AdamW(peer.parameters(), 1e-6, fused=True)
    weights = list(config.train.loss_weights.values())

    def step(number: int, batch: Batch) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        first = number == PHASES["first"]
        objective = full_sequence_objective(batch, len(weights)) if first else task_objective(batch, weights)
        with hardware.autocast():
            terms, _ = losses(peer, batch.tokens, objective.weights, objective.first_target)
        terms[0].backward()
        nn.utils.clip_grad_norm_(peer.parameters(), config.optim.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def matmul_flops(config: RunConfig, batch: Batch, phase: str) -> float:
    """What our step multiplies, forwards and backwards. Work that it skips is not counted."""
    width, (rows, tokens) = config.model.width, batch.tokens[:, 1:].shape
    last = tokens if phase == "first" else tokens + 1 - batch.output_from
    total = 0.0
    for layer in range(1, config.model.layers + 1):
        queries = last if layer == config.model.layers else tokens
        projected = 0 if layer == 1 else queries + 2 * tokens
        attended = queries * (tokens - queries / 2)
        total += width**2 * (projected + queries * (1 + 2 * config.model.mlp_ratio)) + 2 * width * attended
    return 6 * rows * total


def compare(shape: str) -> None:
    small_batch = ["train.batch_size=8"] if shape == "paper" and DEVICE.type == "cpu" else []
    comparable = ["corpus=letters", "model.qk_norm=false", "optim.muon_lr=null", "train.lm_steps=1"]
    config = preset(f"experiment={shape}", *comparable, *small_batch)
    hardware = choose_hardware(config.train, fixed_shapes=config.task.curriculum == 0)
    data = CountingData(load_corpus(CorpusSettings("letters")), config.task, "thinking")
    model = Decoder(config.model, len(data.vocabulary), data.vocabulary.counts)
    train = replace(config.train, compile=hardware.compile)
    steps: dict[str, Callable[[int, Batch], object]] = {
        "eager": peer_step(model, config, hardware, compiled=False),
        "compiled": peer_step(model, config, hardware, compiled=True),
        "toylab": Stepper(model.to(DEVICE), data.components, train, replace(config.optim, lr=1e-6), hardware),
    }
    batch = data.batch(0, 1, config.train.batch_size).to(DEVICE)
    side = 1024 if DEVICE.type == "cpu" else 8192
    square = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16 if hardware.bf16 else torch.float32)
    # The same product, by the library that is faster on some CPUs.
    image = square.view(16, -1, 1, side).permute(0, 3, 1, 2)
    convolve = partial(torch.conv2d, weight=square[:, :, None, None])
    for phase, number in PHASES.items():
        contestants: dict[str, Callable[[], object]] = {who: partial(steps[who], number, batch) for who in steps}
        contestants["matmul"], contestants["convolution"] = partial(torch.mm, square, square), partial(convolve, image)
        seconds = median_seconds(contestants, rounds=5 if small_batch else 40, warmup=1 if DEVICE.type == "cpu" else 3)
        ours, peak = seconds["toylab"], 2 * side**3 / min(seconds["matmul"], seconds["convolution"])
        print(
            f"{shape} shape, batch {config.train.batch_size}, {phase} phase: {ours * 1e3:.1f} ms; "
            f"{seconds['eager'] / ours:.2f} times the eager peer, {seconds['compiled'] / ours:.2f} times the compiled; "
            f"{matmul_flops(config, batch, phase) / ours / peak:.0%} of the {peak / 1e9:.0f} GFLOP/s of a large matmul",
            flush=True,
        )


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ("standard", "paper"):
        compare(name)
