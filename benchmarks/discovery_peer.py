"""From pairs to a faithful circuit of GPT-2's indirect objects, beside auto-circuit, in one process.

python -m benchmarks.discovery_peer [PAIRS]        # needs auto-circuit 1.0 and TransformerLens 2

The corrupted sentences have three other names, so neither side can skip a common prefix. Both rank edges by five
gradients on half of the pairs, and then look among the strongest parts for a circuit whose faithfulness there is within
0.025 of 1. toylab grows a set of nodes. auto-circuit bisects over numbers of edges, on its smaller graph that has no
token positions. It does not prune, so toylab's pruning is left out. Each circuit is tested, untimed, on the other half.
"""

import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import AblationType
from auto_circuit.utils.ablation_activations import src_ablations
from auto_circuit.utils.graph_utils import patch_mode, patchable_model
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

from benchmarks.harness import DEVICE, machine
from examples.gpt2_circuits import indirect_objects
from pretrained_bridge import load_pretrained
from toylab.circuits.attribution import rank_edges
from toylab.circuits.edge_patching import EdgePatcher
from toylab.circuits.graph import Node
from toylab.circuits.pairs import Pairs, partition
from toylab.circuits.rebuilding import parts_of
from toylab.circuits.recording import Recording
from toylab.circuits.search import MOST_EDGES, grow, rank_nodes
from toylab.devices import keep_freed_memory
from toylab.subject import Subject

STEPS, TOLERANCE = 5, 0.025
SIZES = [round(2 ** (half / 2)) for half in range(14, 30)]
Result = tuple[float, int, int, float]
"""Seconds, the edges of the circuit and of the model, and held-out faithfulness."""


def clock() -> float:
    """On one thread, CPU time, which other work on the machine disturbs less."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if DEVICE.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def ours(subject: Subject, searched: Pairs, held_out: Pairs) -> Result:
    def patcher_of(pairs: Pairs) -> EdgePatcher:
        return EdgePatcher(Recording.of(subject, parts_of(subject), pairs, partition(pairs.clean)))

    def edges_among(nodes: Sequence[Node]) -> int:
        wiring = patcher.recording.graph.wiring_among(nodes)
        return sum(len(senders) for inputs in wiring.values() for senders in inputs.values())

    began = clock()
    patcher = patcher_of(searched)
    nodes, _ = grow(patcher, rank_nodes(rank_edges(patcher.recording, STEPS, MOST_EDGES)), TOLERANCE)
    seconds, patcher = clock() - began, patcher_of(held_out)
    every = edges_among(patcher.recording.graph.nodes())
    return seconds, edges_among(nodes), every, patcher.run_among(nodes).faithfulness


def lens_model(stock: Any) -> Any:
    """The same weights in TransformerLens, set up as auto-circuit's own loader does it."""
    config = stock.config
    shape = {
        "n_layers": config.n_layer,
        "d_model": config.n_embd,
        "n_heads": config.n_head,
        "n_ctx": config.n_positions,
    }
    lens = HookedTransformerConfig(
        **shape,
        d_head=config.n_embd // config.n_head,
        d_vocab=config.vocab_size,
        act_fn="gelu_new",
        init_weights=False,
        device=str(DEVICE),
    )
    model = HookedTransformer(lens)
    model.load_and_process_state_dict(convert_gpt2_weights(stock, lens))
    lens.use_attn_result = lens.use_attn_in = lens.use_split_qkv_input = lens.use_hook_mlp_in = True
    model = model.eval().requires_grad_(False)
    return patchable_model(model, factorized=True, slice_output="last_seq", separate_qkv=True, device=DEVICE)


def theirs(model: Any, searched: Pairs, held_out: Pairs) -> Result:
    def tensors(pairs: Pairs) -> Sequence[torch.Tensor]:
        clean, corrupted = (torch.tensor([e.tokens for e in each]) for each in (pairs.clean, pairs.corrupted))
        return [each.to(DEVICE) for each in (clean, corrupted, *pairs.metric.tokens.split(1, dim=1))]

    def tester(pairs: Pairs) -> Callable[[int], float]:
        clean, corrupted, right, wrong = tensors(pairs)

        @torch.inference_mode()
        def metric(tokens: torch.Tensor) -> float:
            logits = model(tokens)[model.out_slice]
            return float((logits.gather(1, right) - logits.gather(1, wrong)).mean())

        high, low = metric(clean), metric(corrupted)
        ablations = src_ablations(model, corrupted, AblationType.RESAMPLE)

        def faithfulness(size: int) -> float:
            for wrapper in model.dest_wrappers:
                wrapper.patch_mask.data = (scores[wrapper.module_name].abs() < strengths[size - 1]).float()
            with patch_mode(model, ablations):
                return (metric(clean) - low) / (high - low)

        return faithfulness

    began = clock()
    clean, corrupted, right, wrong = tensors(searched)
    loader = PromptDataLoader(PromptDataset(clean, corrupted, right, wrong), None, 0, batch_size=len(searched))
    scores = mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", integrated_grad_samples=STEPS - 1)
    strengths = torch.cat([each.flatten() for each in scores.values()]).abs().sort(descending=True).values
    faithfulness = tester(searched)
    size = SIZES[bisect_left(SIZES[:-1], True, key=lambda size: faithfulness(size) >= 1 - TOLERANCE)]
    return clock() - began, size, len(strengths), tester(held_out)(size)


if __name__ == "__main__":
    keep_freed_memory()
    count, lm = int(sys.argv[1]) if len(sys.argv) > 1 else 40, load_pretrained("openai-community/gpt2")
    everything = Pairs.checked(lm.subject, *indirect_objects(lm, count, other_names=True))
    halves = everything.only(range(count // 2)), everything.only(range(count // 2, count))
    with torch.no_grad():
        results = {"toylab": ours(lm.subject, *halves)}
    results["auto-circuit"] = theirs(lens_model(lm.subject.backend.model), *halves)  # type: ignore[attr-defined]
    print(f"{machine()}; {count} pairs of {len(everything.clean[0].tokens)} tokens")
    for name, (seconds, edges, every, faithfulness) in results.items():
        speed = f"{seconds:.1f} s, {results['auto-circuit'][0] / seconds:.1f} times as fast"
        print(f"{name}: {speed}; {edges:,} of {every:,} edges, faithfulness {faithfulness:.3f}")
