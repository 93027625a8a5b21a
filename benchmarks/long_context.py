"""Head scores and ablations at long context, on tiny random models, beside transformers' own forward pass.

Each measure of memory runs in a process of its own.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

from benchmarks.harness import DEVICE, machine, median_seconds
from pretrained_bridge.self_check import checked_backend
from toylab.studies.heads import head_scores
from toylab.subject import Read, Subject, zero_heads
from toylab.tasks.example import Example

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
SHAPES = {
    "qwen3": SHAPE | {"num_hidden_layers": 4},
    "gemma3_text": SHAPE | {"num_hidden_layers": 6, "sliding_window": 1024},
    "llama": SHAPE | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
}


def contestants(family: str, length: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=512, max_position_embeddings=length, **SHAPES[family])
    stock, own = (transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval() for _ in range(2))
    subject, tokens = Subject(checked_backend(own.requires_grad_(False), length)), torch.randint(512, (1, length))
    needles = [range(start, start + 20) for start in range(0, length - 20, length // 10)]
    spans = {"needle": needles, "answer_query": [range(length - 1, length)]}
    examples = [Example(tuple(tokens[0].tolist()), length, spans, {}, 0)]
    ablations = [zero_heads([subject.heads[i % len(subject.heads)]], "answer_query") for i in range(32)]
    return {
        "plain": torch.no_grad()(lambda: stock(tokens.to(DEVICE), use_cache=False, logits_to_keep=1)),
        "scores": lambda: head_scores(subject, examples),
        "ablations": lambda: subject.run_each(examples, {"logits": Read("logits", "answer_query")}, ablations),
    }


def _peak(family: str, length: int, work: str) -> tuple[float, float]:
    def megabytes() -> float:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated() / 1e6
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

    contestant = contestants(family, length)[work]
    before = megabytes()
    contestant()
    return megabytes(), megabytes() - before


def peak(family: str, length: int, work: str = "scores") -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return "{:.0f} MB in all, {:.0f} MB for the work".format(*pool.submit(_peak, family, length, work).result())


if __name__ == "__main__":
    print(machine())
    for work in ("plain", "scores"):
        print(f"Qwen3 at 16,000 tokens, {work}: {peak('qwen3', 16_000, work)}", flush=True)
    for length in (25_000, 50_000, 100_000):
        print(f"Llama at {length:,} tokens, scores: {peak('llama', length)}", flush=True)
    print(f"Gemma 3 with sliding windows at 32,000 tokens, scores: {peak('gemma3_text', 32_000)}", flush=True)
    seconds = median_seconds(contestants("qwen3", 16_000), 3, warmup=0)
    print(
        f"Qwen3 at 16,000 tokens: a plain pass takes {seconds['plain']:.2f} s, scoring all heads "
        f"{seconds['scores'] / seconds['plain']:.2f} times that, and 32 ablations run "
        f"{32 * seconds['plain'] / seconds['ablations']:.1f} times faster than 32 passes"
    )
