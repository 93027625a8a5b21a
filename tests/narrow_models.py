"""A random stand-in for each model that the manual names.

It has the real model's layers, heads, shared keys, windows, soft-caps and context, and runs in the precision that
`hf.dtype=auto` gives the real one on a GPU. Its stream, its heads, its MLP and its vocabulary are narrow.
"""

import functools
import re

import torch
import transformers
from families import tiny_tokenizer
from support import ROOT

from toylab.papers.counting.needles.passage import LABELS
from toylab.papers.counting.needles.prompts import Question, Wording
from toylab.papers.counting.needles.records import NAMES
from toylab.papers.counting.needles.settings import NeedlesSettings

HEAD_SIZE = 4
LEAST_WIDTH = 16
HEARD_LAYERS = 4


def shape(family, layers, heads, key_heads, positions, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "max_position_embeddings": positions}
    return {"model_type": family, **sizes, "num_key_value_heads": key_heads, **more}


GEMMA_4 = {
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_kv_shared_layers": 18,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 2 * HEAD_SIZE,
    "hidden_size_per_layer_input": HEAD_SIZE,
}
IN_FLOAT32 = {
    "openai-community/gpt2": shape("gpt2", 12, 12, 12, 1024),
    "HuggingFaceTB/SmolLM2-135M-Instruct": shape("llama", 30, 9, 3, 8192),
    "HuggingFaceTB/SmolLM2-360M-Instruct": shape("llama", 32, 15, 5, 8192),
}
IN_BFLOAT16 = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": shape("llama", 24, 32, 32, 8192),
    "HuggingFaceTB/SmolLM3-3B": shape("smollm3", 36, 16, 4, 65_536),
    "Qwen/Qwen3-4B": shape("qwen3", 36, 32, 8, 40_960, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": shape("qwen3", 36, 32, 8, 40_960),
    "Qwen/Qwen3-32B": shape("qwen3", 64, 64, 8, 40_960),
    "google/gemma-4-E4B-it": shape("gemma4_text", 42, 8, 2, 131_072, **GEMMA_4),
    "codellama/CodeLlama-13b-hf": shape("llama", 40, 40, 40, 16_384),
}
SHAPES = IN_FLOAT32 | IN_BFLOAT16


@functools.cache
def tokenizer():
    """Each word that the tasks write is one token. So is each stock phrase, which keeps the prompts short."""
    files = [*ROOT.glob("toylab/papers/counting/needles/*.py"), *ROOT.glob("toylab/papers/boxes/task/wording.py")]
    words = {word for file in files for word in re.findall("[A-Za-z]+", file.read_text(encoding="utf-8"))}
    words = sorted({*words, *map(str, range(101)), "2024"})
    trained = tiny_tokenizer().train_new_from_iterator(
        [*words, *(f" {word}" for word in words)], 10_000, show_progress=False
    )
    wordings = [Wording(NeedlesSettings(), mode) for mode in ("nonthinking", "thinking", "bullet")]
    messages = [text for wording in wordings for text in wording.around_passage(Question([], "city", 1), False)]
    lines = {line for text in [*messages, *LABELS["usual"]] for line in text.splitlines() if line}
    of_records = [*(f"In the 2024 {domain} score audit," for domain in NAMES), " received a score of"]
    trained.add_tokens(["<think>", "</think>", *sorted(lines), *of_records])
    return trained


def save(name, folder):
    heads = SHAPES[name]["num_attention_heads"]
    width = LEAST_WIDTH
    if SHAPES[name]["model_type"] in ("llama", "gpt2"):  # These divide their width among their heads.
        width = heads * -(-LEAST_WIDTH // heads)
    narrow = {"hidden_size": width, "intermediate_size": LEAST_WIDTH, "head_dim": HEAD_SIZE}
    tokens = {"vocab_size": len(tokenizer()), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if "hidden_size_per_layer_input" in SHAPES[name]:
        tokens["vocab_size_per_layer_input"] = len(tokenizer())
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[name], **narrow, **tokens)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight_name, weight in model.named_parameters():
        # Gemma 4 begins with attention so sharp that bfloat16 cannot hold it. Its untrained baseline keeps that.
        if weight_name.endswith("q_norm.weight"):
            weight *= 0.2
        # Path patching tries every head before a receiver. So that it ends soon, only early heads have an effect.
        if config.model_type == "llama" and "o_proj" in weight_name and int(weight_name.split(".")[2]) >= HEARD_LAYERS:
            weight.zero_()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
