"""A tiny random model of each transformers family, with every feature that an adapter could drop."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.records import NAMES, Record

VOCABULARY = 600
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 12}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
FAMILIES = {
    "llama": GROUPED | {"num_attention_heads": 6, "hidden_size": 36},
    "qwen2": {"num_key_value_heads": 1, "use_sliding_window": True, **SLIDING},
    "qwen3": GROUPED | {"rope_parameters": YARN},
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED
    | SLIDING
    | {"query_pre_attn_scalar": 5, "attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | SLIDING | {"query_pre_attn_scalar": 5},
    "gemma4_text": GROUPED
    | SLIDING
    | {
        "global_head_dim": 16,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 2.0,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"use_parallel_residual": False},
    "persimmon": {},
}
TEMPLATE = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def randomised(config, family=transformers.AutoModelForCausalLM):
    """Every parameter is random, so that a forgotten bias or gain shows."""
    torch.manual_seed(0)
    model = family.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn(parameter.shape)
    return model


def tiny_model(family, **changes):
    return randomised(transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes))


@functools.cache
def _trained(kind):
    words = [str(Record(domain, name, 77)) for domain, names in NAMES.items() for name in names[:3]] * 20
    tokenizer, special = (
        Tokenizer(models.BPE(byte_fallback=kind != "bytes")),
        ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>"],
    )
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # As Llama's, which puts a space before the first word.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 2, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([Haystack(None).text(0, 20_000), *words], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer.to_str()


def tiny_tokenizer(kind="bytes", template=TEMPLATE):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(kind)), bos_token="<s>", eos_token="</s>", chat_template=template
    )


def saved(folder, family="qwen3", template=TEMPLATE, **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer(template=template).save_pretrained(folder)
    return folder
