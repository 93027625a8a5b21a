"""Writes a run as a stock transformers model and tokenizer.

The paper's decoder is GPT-NeoX with a sequential residual; with QK-norm it is Persimmon.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from einops import rearrange
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from toylab.config import RunConfig
from toylab.errors import UserError
from toylab.model.decoder import Block, Decoder
from toylab.runs import RunFolder
from toylab.settings import parse_settings, plain
from toylab.tasks.task import ToyTask
from toylab.tasks.vocabulary import BOS, EOS, PAD, Vocabulary
from toylab.trained import Run

RECORD = "toylab.json"
"""The run's settings and held-out inputs, so that the export can be studied as the run is."""


def export_run(run: Run, folder: str | Path) -> None:
    if RunFolder(Path(folder)).exists():
        raise UserError(f"{folder} is a run's own folder. Export to a new one.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    stock_model(run.model).save_pretrained(folder)
    stock_tokenizer(run.task.vocabulary, run.config.model.max_positions).save_pretrained(folder)
    config = {key: value for key, value in plain(run.config).items() if key in ("mode", "seed", "task", "model")}
    (Path(folder) / RECORD).write_text(json.dumps({"config": config, "task": run.folder.task()}), encoding="utf-8")


@dataclass(frozen=True)
class Export:
    config: RunConfig
    task: ToyTask

    def untrained(self) -> transformers.PreTrainedModel:
        return stock_model(self.config.untrained(self.task.vocabulary))


def is_export(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_export(folder: Path, task: str) -> Export:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        config = parse_settings(RunConfig, record["config"])
        export = Export(config, config.kind.task(record["task"], config.task, config.mode))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"task={task} needs a folder that export wrote, and {folder} is none. Use task=needles or task=boxes."
        ) from None
    if config.task.name != task:
        raise UserError(f"{folder} was trained on another task than {task}. Use task={config.task.name}.")
    return export


@torch.no_grad()
def stock_model(model: Decoder) -> transformers.PreTrainedModel:
    shape = model.shape
    common = {
        "vocab_size": model.embedding.num_embeddings,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_ratio * shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": shape.max_positions,
        "layer_norm_eps": model.final_norm.eps,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": shape.rope_base,
            "partial_rotary_factor": 1.0,
        },
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": PAD,
    }
    if shape.qk_norm:
        config = transformers.AutoConfig.for_model("persimmon", qk_layernorm=True, **common)
        embedding, attention, final_norm = "embed_tokens", "self_attn", "final_layernorm"
    else:
        config = transformers.AutoConfig.for_model("gpt_neox", use_parallel_residual=False, **common)
        embedding, attention, final_norm = "embed_in", "attention", "final_layer_norm"

    weights = {f"{embedding}.weight": model.embedding.weight}
    weights |= {f"{final_norm}.{kind}": value for kind, value in model.final_norm.state_dict().items()}
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        weights |= {f"layers.{index}.{name}": value for name, value in _block_weights(block, attention).items()}
    stock = transformers.AutoModelForCausalLM.from_config(config)
    stock.base_model.load_state_dict(weights)
    stock.get_output_embeddings().load_state_dict({"weight": model.unembedding()})
    return stock.eval()


def _block_weights(block: Block, attention: str) -> dict[str, Tensor]:
    same = {
        "input_layernorm": block.attn_norm,
        f"{attention}.dense": block.attn.out,
        "post_attention_layernorm": block.mlp_norm,
        "mlp.dense_h_to_4h": block.mlp.up,
        "mlp.dense_4h_to_h": block.mlp.down,
    }
    weights = {f"{name}.{kind}": value for name, module in same.items() for kind, value in module.state_dict().items()}
    for name, norm in (("q_layernorm", block.attn.query_norm), ("k_layernorm", block.attn.key_norm)):
        weights |= {f"{attention}.{name}.{kind}": _half_split(value, 1) for kind, value in norm.state_dict().items()}
    for kind in ("weight", "bias"):
        q, k, v = (getattr(linear, kind) for linear in (block.attn.query, block.attn.key, block.attn.value))
        parts = [_half_split(q, block.config.heads), _half_split(k, block.config.heads), v]
        fused = rearrange(parts, "part (head dim) ... -> (head part dim) ...", head=block.config.heads)
        weights[f"{attention}.query_key_value.{kind}"] = fused
    return weights


def _half_split(rows: Tensor, heads: int) -> Tensor:
    """Our rotary pairs are neighbours; transformers pairs each head's first half with its second."""
    return rearrange(rows, "(head pair side) ... -> (head side pair) ...", head=heads, side=2)


def stock_tokenizer(vocabulary: Vocabulary, max_positions: int) -> transformers.PreTrainedTokenizerFast:
    """Each tag, word or character is one token, and nothing is added: write `<BOS>` in the text."""
    tokens = vocabulary.tokens
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}))
    words = "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True) if len(token) > 1)
    if vocabulary.spaced:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(rf"{words}|\S"), "removed", invert=True)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(rf"{words}|[\s\S]"), "isolated")
        tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=tokens[BOS],
        eos_token=tokens[EOS],
        pad_token=tokens[PAD],
        model_max_length=max_positions,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )
