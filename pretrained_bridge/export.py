"""Writes a run as a stock transformers model and tokenizer, and reads back what else the run needs."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from pretrained_bridge.stock_model import checked_stock_model, stock_model
from toylab.config import RunConfig
from toylab.errors import UserError
from toylab.runs import RunFolder
from toylab.settings import parse_settings, plain
from toylab.tasks.task import Task
from toylab.tasks.vocabulary import BOS, EOS, PAD, Vocabulary
from toylab.trained import Run

RECORD = "toylab.json"
"""The run's settings and held-out inputs, so that the export can be studied as the run is."""


def export_run(run: Run, folder: str | Path) -> None:
    """Write a run as a stock transformers model and tokenizer. It is refused unless the logits are the same.

    With rotary positions the model is GPT-NeoX, or Persimmon if it has QK-norm. With learned positions or none, and
    no QK-norm, it is GPT-2. The tokenizer adds nothing, so write `<BOS>` in the text.

    Args:
        run: What `load_run` returns.
        folder: A new or empty folder, or an earlier export, which is replaced.

    >>> import tempfile, toylab
    >>> folder = tempfile.mkdtemp()
    >>> export_run(toylab.load_run("reference/counting/thinking"), folder)
    >>> transformers.AutoConfig.from_pretrained(folder).model_type
    'persimmon'
    """
    folder = Path(folder).expanduser()
    if RunFolder(folder).exists():
        raise UserError(f"{folder} is a run's own folder. Export to a new one.")
    is_taken = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if is_taken and not is_export(folder):
        raise UserError(
            f"{folder} is taken by files that are no export, and could be replaced. Export to a new folder."
        )
    stock = checked_stock_model(run.model)
    config = {key: value for key, value in plain(run.config).items() if key in ("seed", "task", "model")}
    record = {"config": config | {"mode": run.mode}, "task": run.folder.task()}
    folder.mkdir(parents=True, exist_ok=True)
    # Written first, so that an export that was cut short can be made again.
    (folder / RECORD).write_text(json.dumps(record), encoding="utf-8")
    stock.save_pretrained(folder)
    stock_tokenizer(run.task.vocabulary, run.config.model.max_positions).save_pretrained(folder)


@dataclass(frozen=True)
class Export:
    """What an export's folder records of its run."""

    config: RunConfig
    task: Task

    def untrained(self) -> transformers.PreTrainedModel:
        return stock_model(self.config.untrained(self.task.vocabulary))


def is_export(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_export(folder: Path, task: str) -> Export:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        config = parse_settings(RunConfig, record["config"])
        export = Export(config, config.kind.from_record(record["task"], config.task, config.modes[0]))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"task={task} needs a folder that export wrote, and {folder} is none. Use task=needles or task=boxes."
        ) from None
    if config.task.name != task:
        raise UserError(f"{folder} was trained on another task than {task}. Use task={config.task.name}.")
    return export


def stock_tokenizer(vocabulary: Vocabulary, max_positions: int) -> transformers.PreTrainedTokenizerFast:
    """Each tag, word or character is one token, and nothing is added: write `<BOS>` in the text."""
    tokens = vocabulary.tokens
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}))
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    words = "|".join(map(re.escape, longest_first))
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
