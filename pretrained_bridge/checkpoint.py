"""A checkpoint on the Hub or in a folder. All that can be known without its weights comes first."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import safetensors
import torch
import transformers

from pretrained_bridge.settings import HfSettings
from toylab.errors import UserError

UNLIMITED = 2**30
BITS = {"int8": 8, "nf4": 4}
NO_SAFETENSORS = re.compile(r"file named model\.safetensors|safetensors conversion")
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """A refused download surfaces as a connection error, with the real status among its causes."""
    try:
        yield
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot load {name}: its weights are damaged ({error}). Copy or fetch them again.") from None
    except (OSError, ValueError) as error:
        statuses, cause = set(), error
        while cause is not None:
            statuses.add(getattr(getattr(cause, "response", None), "status_code", None))
            cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
        if NO_SAFETENSORS.search(str(error)):
            reason = (
                "it has no weights in the safetensors format, and other formats can run code. Choose another "
                "hf.revision, or convert weights that you trust with save_pretrained and give that folder"
            )
        elif statuses & {401, 403}:
            reason = "it is gated, private or misspelt. Check the name, accept its licence, and run `hf auth login`"
        elif 404 in statuses:
            reason = "the Hub has no such model or revision. Check hf.name and hf.revision"
        else:
            first = re.split(r"(?<=\.)\s", str(error).strip())[0].rstrip(".")
            reason = f"{first}. Give a Hub id, or a folder that save_pretrained wrote"
        raise UserError(f"Cannot load {name}: {reason}.") from None


def _check_place(name: str, revision: str | None) -> None:
    is_folder = Path(name).is_dir()
    if not is_folder and not HUB_NAME.fullmatch(name):
        raise UserError(f"Cannot load {name}: there is no such folder. Give one that save_pretrained wrote.")
    if is_folder and revision not in (None, "main"):
        raise UserError(f"{name} is a folder, which has no revisions. Leave out hf.revision.")


def load_tokenizer(name: str, revision: str | None = None) -> transformers.PreTrainedTokenizerFast:
    _check_place(name, revision)
    # Mistral's own tokenizer, which is preferred wherever mistral-common is installed, reports no characters.
    options = {"trust_remote_code": False, "mistral_format": False}
    with _explained(f"the tokenizer of {name}"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, revision=revision, **options)
    # A folder without a tokenizer's files gives one that has only special tokens.
    if not tokenizer.is_fast or tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise UserError(f"{name} has no tokenizer that reports characters. Use a copy with a tokenizer.json.")
    return tokenizer


class Checkpoint:
    """Code in a checkpoint's folder is never run, and weights are read from safetensors alone."""

    def __init__(self, hf: HfSettings, mode: str, device: torch.device) -> None:
        self._hf, self.device = hf, device
        self.name, self._revision = hf.checkpoint(mode)
        _check_place(self.name, self._revision)
        with _explained(self.name):
            self.config = transformers.AutoConfig.from_pretrained(
                self.name, revision=self._revision, trust_remote_code=False
            )
        text = self.config.get_text_config()
        self.max_positions = hf.max_positions or getattr(text, "max_position_embeddings", None) or UNLIMITED
        self.stretches = "rope_theta" in (getattr(text, "rope_parameters", None) or {})
        """Whether YaRN can lengthen its context."""
        if self.max_positions > getattr(text, "n_positions", UNLIMITED):
            raise UserError(f"{self.name} has a table of {text.n_positions} positions. Leave out hf.max_positions.")
        if hf.yarn:
            if not self.stretches:
                raise UserError(f"{self.name} has no single set of rotary angles to stretch. Leave out hf.yarn.")
            yarn = {"rope_type": "yarn", "factor": hf.yarn, "original_max_position_embeddings": self.max_positions}
            text.rope_parameters = text.rope_parameters | yarn
            text.max_position_embeddings = self.max_positions = int(hf.yarn * self.max_positions)
        # bfloat16 can be 40 times slower than float32 on a CPU.
        automatic = "bfloat16" if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "float32"
        self.dtype: torch.dtype = getattr(torch, automatic if hf.dtype == "auto" else hf.dtype)
        if hf.device_map not in (None, "cpu") and device.type == "cpu" and torch.cuda.device_count():
            raise UserError(f"hf.device_map={hf.device_map} would use a GPU, and device=cpu forbids it. Drop one.")
        if hf.quantize and not importlib.util.find_spec("bitsandbytes"):
            raise UserError("hf.quantize needs bitsandbytes, which is not installed. Run: pip install bitsandbytes")

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerFast:
        return load_tokenizer(self.name, self._revision)

    def stop_tokens(self) -> list[int]:
        source: Any = self.config.get_text_config()
        with suppress(OSError):
            source = transformers.GenerationConfig.from_pretrained(self.name, revision=self._revision or "main")
        tokens = getattr(source, "eos_token_id", None)
        return [tokens] if isinstance(tokens, int) else list(tokens or ())

    def version(self) -> str:
        """The Hub's commit, or the sizes and times of a folder's files."""
        folder = Path(self.name)
        if not folder.is_dir():
            return Path(
                str(transformers.utils.cached_file(self.name, "config.json", revision=self._revision))
            ).parent.name
        files = [path for path in sorted(folder.iterdir()) if path.is_file()]
        return str([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])

    @property
    def _family(self) -> Any:
        if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        raise UserError(f"{self.name} is a {self.config.model_type} model, and not a decoder. Choose a language model.")

    def memory_shortfall(self, tokens: int) -> str | None:
        """Says so if the weights and one input's keys and values cannot fit. A pass needs a little more."""
        weights = self.parameters * BITS.get(self._hf.quantize or "", 8 * self.dtype.itemsize) / 8
        text = self.config.get_text_config().to_dict()
        heads = text.get("num_attention_heads") or 1
        kv_width = (text.get("num_key_value_heads") or heads) * (
            text.get("head_dim") or text.get("hidden_size", 0) // heads
        )
        needed = weights + 2 * tokens * text.get("num_hidden_layers", 0) * kv_width * self.dtype.itemsize
        free = self._free_bytes()
        if needed <= free:
            return None
        return f"{self.name} needs at least {needed / 1e9:.1f} GB for this, and {free / 1e9:.1f} GB are free."

    def _free_bytes(self) -> int:
        """Asking a GPU opens a context on it, so only those that will hold weights are asked."""
        host = psutil.virtual_memory().available
        if self.device.type == "cpu":
            return host
        if not self._hf.device_map:
            return torch.cuda.mem_get_info(self.device)[0]
        return host + sum(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count()))

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"):
            return self._family.from_config(self.config).num_parameters()

    def load(self) -> transformers.PreTrainedModel:
        options = {}
        if self._hf.quantize:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_8bit=self._hf.quantize == "int8",
                load_in_4bit=self._hf.quantize == "nf4",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=self.dtype,
            )
        with _explained(self.name):
            model, loading = self._family.from_pretrained(
                self.name,
                revision=self._revision,
                config=self.config,
                dtype=self.dtype,
                device_map=self._hf.device_map or self.device,
                trust_remote_code=False,
                use_safetensors=True,
                use_kernels=False,  # On a GPU it would fetch code from the Hub, and fail on a node without a network.
                output_loading_info=True,
                **options,
            )
        if loading["missing_keys"]:
            raise UserError(
                f"{self.name} has no weights for {min(loading['missing_keys'])}, which would be random. "
                "Use a whole checkpoint of a language model."
            )
        return model.requires_grad_(False)

    def untrained(self) -> transformers.PreTrainedModel:
        gpus = [self.device] if self.device.type == "cuda" else []  # By default it would open every GPU.
        with torch.random.fork_rng(gpus), self.device:
            torch.default_generator.manual_seed(0)
            if gpus:
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(0)
            return self._family.from_config(self.config, dtype=self.dtype).eval().requires_grad_(False)
