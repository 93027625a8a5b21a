"""One direction for the position of GPT-2's indirect object, beside TransformerLens's `fit_das`, in one process.

python -m benchmarks.variables_peer [PAIRS]        # needs TransformerLens 4.5

Both learn on the same pairs, in the stream after L9. Each is started afresh with more and more training, until its
direction reaches the accuracy that Makelov et al. report, and only that last run counts. It includes reading the
sentences. Directions are scored, untimed, on other pairs. The peer is called as its manual shows, with
the rate and the batch size that got there soonest of those tried: 0.01, 0.03 and 0.1, and 2, 8 and 32.
"""

import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import fit_das

from benchmarks.harness import DEVICE, machine
from examples.gpt2_variable import LAYER, other_position
from pretrained_bridge import Pretrained, load_pretrained
from toylab.devices import keep_freed_memory
from toylab.subject import Subject
from toylab.variables.alignment import STEPS, Basis, Interchange, Sample, Spot, Subspace, gives_expected, learn

MODEL, SPOT, GOAL = "openai-community/gpt2", Spot("resid_post", "last", LAYER), 0.74
FORM = "Then, {first} and {second} went to the {place}. {giver} gave a {thing} to"
"""One form, so that the peer needs no padding."""
HELD_OUT = 256
OUR_STEPS, THEIR_STEPS = (4, 8, 16, 32), (16, 32, 48, 64)
THEIR_RATE, THEIR_BATCH = 0.01, 8


def pairs_of(lm: Pretrained, count: int, seed: int) -> list[Interchange]:
    bases, sources, expected, _ = other_position(lm, count, seed, [FORM])
    last = {SPOT.place: [len(bases[0].tokens) - 1]}
    return [Interchange(b, s, (token,), last, last, 0) for b, s, token in zip(bases, sources, expected, strict=True)]


def sample_of(subject: Subject, pairs: Sequence[Interchange]) -> Sample:
    return Sample.read(subject.clean_runs([(SPOT.site, SPOT.layer)]), pairs, [SPOT])


def theirs(model: Any, pairs: Sequence[Interchange], epochs: int) -> Basis:
    bases = torch.tensor([pair.base.tokens for pair in pairs], device=DEVICE)
    sources = torch.tensor([pair.source.tokens for pair in pairs], device=DEVICE)
    last = torch.full((len(pairs),), bases.shape[1] - 1)
    found = fit_das(
        model,
        f"blocks.{LAYER - 1}.hook_out",
        bases,
        sources,
        torch.tensor([pair.expected[0] for pair in pairs]),
        lambda tokens: model(tokens)[:, -1],
        rank=1,
        base_positions=last,
        source_positions=last,
        epochs=epochs,
        batch_size=THEIR_BATCH,
        lr=THEIR_RATE,
    )
    return found.basis.T.cpu()


def seconds_to_goal(name: str, fit: Callable[[int], Basis], amounts: Iterable[int], held_out: Sample) -> float:
    """On one thread, CPU time, which other work on the machine disturbs less. NaN if the goal is never reached."""
    clock = time.process_time if DEVICE.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    for amount in amounts:
        began = clock()
        basis = fit(amount)
        seconds = clock() - began
        accuracy = gives_expected(held_out, [held_out.swap(Subspace(SPOT, basis))]).double().mean()
        print(f"{name}={amount}: {seconds:.1f} s, accuracy {accuracy:.3f}", flush=True)
        if accuracy >= GOAL:
            return seconds
    return math.nan


if __name__ == "__main__":
    keep_freed_memory()
    count, lm = int(sys.argv[1]) if len(sys.argv) > 1 else 128, load_pretrained(MODEL)
    bridge = TransformerBridge.boot_transformers(MODEL, device=DEVICE).eval()
    training, held_out = pairs_of(lm, count, seed=0), sample_of(lm.subject, pairs_of(lm, HELD_OUT, seed=1))
    print(f"{machine()}; {count} pairs of {len(training[0].base.tokens)} tokens")

    def ours(steps: int) -> Basis:
        return learn(sample_of(lm.subject, training), SPOT, 1, steps).basis

    soonest = seconds_to_goal("toylab, steps", ours, OUR_STEPS, held_out)
    usual = seconds_to_goal("toylab, steps", ours, [STEPS], held_out)
    epochs = [math.ceil(steps * THEIR_BATCH / count) for steps in THEIR_STEPS]
    peer = seconds_to_goal("fit_das, epochs", partial(theirs, bridge, training), epochs, held_out)
    print(f"To {GOAL}, toylab is {peer / soonest:.1f} times as fast, and with its usual steps {peer / usual:.1f}.")
