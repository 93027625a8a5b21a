"""Generation and an ablation sweep, beside transformers' batched `generate` on the same weights.

The weights are random, so an output ends where its prompt's length in a seeded table says: both sides are told through
their own way of forcing a token. The peer is warmed, gets the best of a few batch sizes, and is timed both eager and
compiled. Its compiling is not counted, and our making of graphs is.

In half precision a random model's outputs soon part ways, whoever writes them. So each side is also judged by a plain
pass of the stock model over its own outputs: how many of its tokens does that pass find the likeliest?

Arguments: any of the cases' names, and `eager` to leave the compiled peer out.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks.harness import DEVICE, machine
from pretrained_bridge.backend import TransformersBackend
from toylab import Decoding, Example, Head, Onward, Subject, zero_heads
from toylab.devices import keep_freed_memory
from toylab.model.attention_rule import without_replanning

Outputs = list[list[tuple[int, ...]]]

STOP = 1
JUDGED_OUTPUTS = 8
ON_GPU = DEVICE.type == "cuda"
QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SMOLLM2_135M = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}


@dataclass(frozen=True)
class Case:
    """Uneven outputs are log-normal, with a median of a third of `max_tokens`. The peer tries each of `batch_sizes`."""

    prompts: int
    prompt_tokens: int
    max_tokens: int
    uneven: bool
    batch_sizes: tuple[int, ...]
    conditions: int = 0


GPU_CASES = {
    "even": Case(32, 1000, 384, uneven=False, batch_sizes=(32,)),
    "uneven": Case(32, 1000, 384, uneven=True, batch_sizes=(32,)),
    "long": Case(8, 10_000, 384, uneven=True, batch_sizes=(8,)),
    "many": Case(256, 1000, 384, uneven=True, batch_sizes=(128,)),
    "sweep": Case(8, 1000, 32, uneven=False, batch_sizes=(8,), conditions=16),
}
CPU_CASES = {
    "even": Case(16, 64, 32, uneven=False, batch_sizes=(16,)),
    "uneven": Case(32, 64, 96, uneven=True, batch_sizes=(16, 32)),
    "sweep": Case(4, 256, 16, uneven=False, batch_sizes=(4,), conditions=16),
}


def random_model() -> Any:
    family, shape = ("qwen3", QWEN3_8B) if ON_GPU else ("llama", SMOLLM2_135M)
    config = transformers.AutoConfig.for_model(family, **shape)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    model.generation_config = transformers.GenerationConfig()
    return model.eval().requires_grad_(False)


class Trial:
    def __init__(self, model: Any, case: Case, rehearsal: bool = False) -> None:
        """A rehearsal has the same shapes and short outputs. It warms the kernels, and compiles."""
        self.model, self.case = model, case
        rng = np.random.default_rng(0)
        prompts = rng.integers(STOP + 1, model.config.vocab_size, (case.prompts, case.prompt_tokens)).tolist()
        shares = rng.lognormal(np.log(1 / 3), 0.6, case.prompts) if case.uneven else np.ones(case.prompts)
        self.lengths = np.clip(shares * case.max_tokens, 2, 8 if rehearsal else case.max_tokens).astype(int).tolist()
        self.examples = [
            Example(tuple(prompt), len(prompt), {}, {"length": length}, 0)
            for prompt, length in zip(prompts, self.lengths, strict=True)
        ]
        self.subject = Subject(TransformersBackend(model, 2**15))
        heads = self.subject.heads
        chosen = (
            rng.choice(len(heads), 4, replace=False)
            for _ in range(min(case.conditions, 2) if rehearsal else case.conditions)
        )
        self.banks = [[heads[index] for index in bank] for bank in chosen] or [[]]

    def ours(self) -> Outputs:
        def force(example: Example, output: Sequence[int]) -> int | None:
            return STOP if len(output) + 1 == example.labels["length"] else None

        from_the_query_on = Onward([[self.case.prompt_tokens - 1]] * len(self.examples))
        conditions = [zero_heads(bank, from_the_query_on) for bank in self.banks]
        decoding = Decoding(self.case.max_tokens, frozenset({STOP}), force)
        return self.subject.generate_each(self.examples, decoding, conditions)

    def stock(self, batch_size: int, **options: Any) -> Outputs:
        results = []
        for bank in self.banks:
            with self._zeroed(bank, first=-1):
                batches = (slice(first, first + batch_size) for first in range(0, self.case.prompts, batch_size))
                results.append([output for rows in batches for output in self._stock_batch(rows, options)])
        return results

    def share_likeliest(self, outputs: Outputs) -> float:
        """Over some outputs of the last condition, without the tokens that end them."""
        last_of_prompt, hits = self.case.prompt_tokens - 1, []
        for example, output in zip(self.examples[:JUDGED_OUTPUTS], outputs[-1], strict=False):
            tokens = torch.tensor([example.tokens + output[:-1]], device=DEVICE)
            with self._zeroed(self.banks[-1], first=last_of_prompt):
                logits = self.model(tokens, use_cache=False, logits_to_keep=len(output)).logits[0, :-1]
            hits.append(logits.argmax(dim=1) == tokens[0, last_of_prompt + 1 :])
        return float(torch.cat(hits).float().mean())

    @contextmanager
    def _zeroed(self, bank: Sequence[Head], first: int) -> Iterator[None]:
        """Forward hooks that silence these heads, from some token of each pass on."""

        def zero(head: Head, _: object, inputs: tuple[Tensor]) -> None:
            size = self.model.config.head_dim
            inputs[0][:, first:, (head.head - 1) * size : head.head * size] = 0

        with ExitStack() as hooks, without_replanning():
            for head in bank:
                projection = self.model.model.layers[head.layer - 1].self_attn.o_proj
                hooks.enter_context(projection.register_forward_pre_hook(partial(zero, head)))
            yield

    def _stock_batch(self, rows: slice, options: dict[str, Any]) -> list[tuple[int, ...]]:
        prompts = torch.tensor([example.tokens for example in self.examples[rows]], device=DEVICE)
        ends = prompts.shape[1] + torch.tensor(self.lengths[rows], device=DEVICE)

        def force(tokens: Tensor, logits: Tensor) -> Tensor:
            logits[:, STOP] += 1e9 * (ends == tokens.shape[1] + 1)
            return logits

        generated = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=self.case.max_tokens,
            eos_token_id=STOP,
            pad_token_id=STOP,
            logits_processor=[force],
            **options,
        )
        return [tuple(row[: row.index(STOP) + 1]) for row in generated[:, prompts.shape[1] :].tolist()]


def compare(model: Any, name: str, case: Case, compiled: bool) -> None:
    rehearsal, trial = Trial(model, case, rehearsal=True), Trial(model, case)

    def timed(contestant: Callable[[Trial], Outputs]) -> tuple[float, Outputs]:
        contestant(rehearsal)
        began = time.perf_counter()
        outputs = contestant(trial)
        return time.perf_counter() - began, outputs

    ours, outputs = timed(Trial.ours)
    written = sum(len(output) for each in outputs for output in each)
    print(f"{name}: {case}")
    print(
        f"  toylab: {ours:.2f} s, {written / ours:.0f} tokens a second; {trial.share_likeliest(outputs):.1%} likeliest"
    )
    peers = {f"eager, batches of {size}": partial(Trial.stock, batch_size=size) for size in case.batch_sizes}
    if compiled and not case.conditions:  # Each set of hooks would be compiled anew.
        everywhere: Any = transformers.CompileConfig()
        everywhere._compile_all_devices = True
        size = case.batch_sizes[-1]
        peers[f"compiled, batches of {size}"] = partial(
            Trial.stock, batch_size=size, cache_implementation="static", compile_config=everywhere
        )
    for peer, contestant in peers.items():
        seconds, theirs = timed(contestant)
        likeliest = trial.share_likeliest(theirs)
        print(f"  {seconds / ours:.2f} times stock ({peer}: {seconds:.2f} s; {likeliest:.1%} likeliest)", flush=True)


def main(*arguments: str) -> None:
    keep_freed_memory()
    print(machine(), "with the shape of", "Qwen3-8B" if ON_GPU else "SmolLM2-135M")
    cases = GPU_CASES if ON_GPU else CPU_CASES
    model = random_model()
    for name in [name for name in arguments if name != "eager"] or cases:
        compare(model, name, cases[name], compiled="eager" not in arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
