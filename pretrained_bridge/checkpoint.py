"""A checkpoint on the Hub or in a folder. All that can be known without its weights comes first.

Code in a checkpoint's folder is never run, no kernel is fetched, and weights are read from safetensors alone.
"""

import copy
import importlib.util
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrained_bridge import adapter, memory
from pretrained_bridge.adapter import Adapter
from pretrained_bridge.memory import Quantization
from pretrained_bridge.precision import automatic_dtype, keep_int8_rows_apart
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.source import WEIGHTS, Source, explained
from pretrained_bridge.tokenizer import load_tokenizer
from toylab.budget import free_disk_bytes
from toylab.devices import choose_device
from toylab.errors import UserError
from toylab.subject.hollow import Shape

UNLIMITED = 2**30
HOST = torch.device("cpu")


class Checkpoint:
    """One mode's model.

    Attributes:
        name: Its name on the Hub, or its folder.
        config: Its configuration, with any YaRN that was asked for.
        max_positions: The length of its context.
        device: Where it runs; or, if it is spread over several, where it starts.
        dtype: The precision in which it runs.
        parameters: How many weights it has.
    """

    def __init__(self, hf: HfSettings, mode: str, device: torch.device) -> None:
        self._hf = hf
        self._source = Source(*hf.checkpoint(mode))
        self.name = self._source.name
        self._weights, self._adapter = _weights_and_adapter(self._source, hf)
        self.config = _read_config(self._weights)
        self._family = _family(self.name, self.config)
        self.max_positions = self._set_context()
        self.device = _device(hf, device)
        self._quantization = self._find_quantization()
        with explained(self.name), torch.device("meta"):
            self._without_weights = self._family.from_config(copy.deepcopy(self.config))
        self.parameters: int = self._without_weights.num_parameters()
        if self._adapter:
            self._adapter.check(self._without_weights)
        if hf.dtype == "auto":
            self.dtype = automatic_dtype(self.device, self.parameters, self._quantization is not None)
        else:
            self.dtype = getattr(torch, hf.dtype)

    @property
    def vocabulary_size(self) -> int:
        """How many tokens have an embedding."""
        return self.config.get_text_config().vocab_size

    @property
    def can_stretch(self) -> bool:
        """Whether YaRN can lengthen its context."""
        return "rope_theta" in (getattr(self.config.get_text_config(), "rope_parameters", None) or {})

    @cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerFast:
        return load_tokenizer(Source(self._hf.tokenizer) if self._hf.tokenizer else self._source)

    def stop_tokens(self) -> list[int]:
        """The ids at which the model's own configuration ends generation."""
        config: Any = self.config.get_text_config()
        with suppress(OSError):
            revision = self._weights.revision or "main"
            config = transformers.GenerationConfig.from_pretrained(self._weights.name, revision=revision)
        tokens = getattr(config, "eos_token_id", None)
        return [tokens] if isinstance(tokens, int) else list(tokens or ())

    def version(self) -> str:
        """Changes whenever the weights do."""
        weights = self._weights.version("config.json")
        return f"{weights} with the adapter {self._source.version(adapter.CONFIG)}" if self._adapter else weights

    def describe(self) -> str:
        """Which model this is."""
        model = f"{self.name} ({self.config.model_type})"
        if self._adapter:
            base = "the weights beside it" if self._weights == self._source else self._weights.name
            return f"{model}, a LoRA adapter merged into {base}"
        if self._hf.adapter and Adapter.found_in(self._source):
            return f"{model}, whose weights include the adapter beside them"
        return model

    def check_memory(self, tokens: int, shorter: str) -> None:
        """Refuse weights and an input of so many tokens that cannot fit. `shorter` is a remedy for the input."""
        weights = memory.weight_bytes(self._without_weights, self.dtype, self._quantization)
        one_input = memory.input_bytes(self.config, self.dtype, tokens)
        spreads = self._hf.spreads and self.device.type == "cuda"
        free = memory.free_bytes_of_every_gpu() if spreads else memory.free_bytes(self.device)
        if spreads and not self._quantization:  # Such weights, and nothing else, can wait on the host.
            free += min(memory.free_bytes(HOST), int(weights))
        if weights + one_input <= free:
            return
        remedies = {
            "hf.dtype=bfloat16": self.dtype == torch.float32,
            "hf.quantize": not self._quantization and not self._adapter,
            "hf.device_map=auto": self.device.type == "cuda" and not spreads,
            "hf.url, to ask a server": True,
        }
        settings = " or ".join(remedy for remedy, helps in remedies.items() if helps)
        advice = f"{shorter}, or set {settings}" if weights < free else f"Set {settings}"
        raise UserError(
            f"{self.name} needs at least {(weights + one_input) / 1e9:.1f} GB for this, of which its weights take "
            f"{weights / 1e9:.1f}, and {free / 1e9:.1f} GB are free. {advice}."
        )

    def check_download(self) -> None:
        """Refuse weights from the Hub that its cache has no room for."""
        if self._weights.is_folder:
            return
        snapshot = self._weights.file("config.json").parent
        stated = self.config.dtype
        dtype = stated if isinstance(stated, torch.dtype) else torch.float16  # The least that it is likely to be.
        saved = None if self._hf.quantize else self._quantization
        missing = memory.weight_bytes(self._without_weights, dtype, saved)
        missing -= sum(file.stat().st_size for file in snapshot.glob("*.safetensors"))
        if missing > (free := free_disk_bytes(snapshot)):
            raise UserError(
                f"{self._weights.name} has {missing / 1e9:.1f} GB still to download, and the Hub's cache has "
                f"{free / 1e9:.1f} GB free. Free some space, or set HF_HOME to a folder on a larger disk."
            )

    def host_bytes(self) -> float:
        """What its weights take of the host's memory, if they run there."""
        if self.device.type != "cpu":
            return 0
        return memory.weight_bytes(self._without_weights, self.dtype, self._quantization)

    def shape(self) -> Shape:
        """The model as a dry run needs it."""
        text, layers = self.config.get_text_config(), memory.attention_by_layer(self.config)
        if len(layers) < text.num_hidden_layers:
            raise UserError(f"Some layers of {self.name} have no attention, so dry_run cannot plan it. Leave that out.")
        spreads = self._hf.spreads and self.device.type == "cuda"
        neurons = getattr(text, "intermediate_size", None)
        return Shape(
            width=text.hidden_size,
            heads=layers[1].heads,
            neurons=neurons if isinstance(neurons, int) else 4 * text.hidden_size,
            vocabulary_size=self.vocabulary_size,
            max_positions=self.max_positions,
            keys={n: torch.empty(layer.key_heads, layer.head_size, dtype=self.dtype) for n, layer in layers.items()},
            windows={n: layer.window for n, layer in layers.items()},
            last_writer=len(layers) - (getattr(text, "num_kv_shared_layers", None) or 0),
            block_parameters=self._without_weights.get_decoder().num_parameters(exclude_embeddings=True),
            weight_bytes=memory.weight_bytes(self._without_weights, self.dtype, self._quantization),
            device=self.device,
            free_bytes=memory.free_bytes_of_every_gpu() if spreads else memory.free_bytes(self.device),
        )

    def load(self) -> transformers.PreTrainedModel:
        options: dict[str, Any] = {}
        if self._hf.quantize:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_8bit=self._hf.quantize == "int8",
                load_in_4bit=self._hf.quantize == "nf4",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=self.dtype,
            )
        if self._hf.adapter:
            # Where peft is installed, transformers applies any adapter that it finds. So it is sent to look elsewhere.
            options["adapter_kwargs"] = {"subfolder": "no-adapter"}
        with explained(self._weights.name):
            model, loading = self._family.from_pretrained(
                self._weights.name,
                revision=self._weights.revision,
                config=self.config,
                dtype=self.dtype,
                device_map=self._hf.device_map or self.device,
                trust_remote_code=False,
                use_safetensors=True,
                use_kernels=False,  # On a GPU it would fetch code from the Hub, and fail on a node without a network.
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
                **options,
            )
        self._check_loading(loading)
        if self._adapter:
            self._adapter.merge_into(model)
        keep_int8_rows_apart(model)
        return model.requires_grad_(False)

    def has_room_for_untrained(self) -> bool:
        """It is made on one device, and is never quantized."""
        return memory.weight_bytes(self._without_weights, self.dtype, None) <= memory.free_bytes(self.device)

    def untrained(self) -> transformers.PreTrainedModel:
        """The same architecture with random weights, which are the same each time."""
        gpus = [self.device] if self.device.type == "cuda" else []  # By default it would open every GPU.
        with torch.random.fork_rng(gpus), self.device:
            torch.default_generator.manual_seed(0)
            if gpus:
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(0)
            model = self._family.from_config(copy.deepcopy(self.config), dtype=self.dtype)
        return model.eval().requires_grad_(False)

    def _set_context(self) -> int:
        """Writes any YaRN into the configuration, and returns the context's length."""
        hf, text = self._hf, self.config.get_text_config()
        positions = hf.max_positions or getattr(text, "max_position_embeddings", None) or UNLIMITED
        if positions > getattr(text, "n_positions", UNLIMITED):
            raise UserError(f"{self.name} has a table of {text.n_positions} positions. Leave out hf.max_positions.")
        if not hf.yarn:
            return positions
        if not self.can_stretch:
            raise UserError(f"{self.name} has no single set of rotary angles to stretch. Leave out hf.yarn.")
        yarn = {"rope_type": "yarn", "factor": hf.yarn, "original_max_position_embeddings": positions}
        text.rope_parameters = text.rope_parameters | yarn
        text.max_position_embeddings = int(hf.yarn * positions)
        return text.max_position_embeddings

    def _find_quantization(self) -> Quantization | None:
        asked = self._hf.quantize
        configs = (self.config, self.config.get_text_config())
        saved = next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None)
        if asked and saved:
            raise UserError(f"{self._weights.name} is quantized already. Leave out hf.quantize.")
        if (asked or saved) and self._adapter:
            raise UserError(
                f"The adapter in {self.name} cannot be merged into quantized weights. Use its base in full precision, "
                "or merge it with peft's merge_and_unload and give that model."
            )
        if asked and not importlib.util.find_spec("bitsandbytes"):
            raise UserError("hf.quantize needs bitsandbytes, which is not installed. Run: pip install bitsandbytes")
        if asked:
            return Quantization.asked_for(asked)
        return Quantization.saved_with(saved) if saved else None

    def _check_loading(self, loading: dict[str, Any]) -> None:
        """transformers fills whatever it cannot load with random numbers."""
        if loading["missing_keys"]:
            raise UserError(
                f"{self._weights.name} has no weights for {min(loading['missing_keys'])}, which would be random. "
                "Use a whole checkpoint of a language model."
            )
        if loading["mismatched_keys"]:
            weight, saved, expected = min(loading["mismatched_keys"])
            raise UserError(
                f"In {self._weights.name}, {weight} has the shape {list(saved)}, and config.json says "
                f"{list(expected)}. Save the model again with save_pretrained."
            )


def _weights_and_adapter(source: Source, hf: HfSettings) -> tuple[Source, Adapter | None]:
    """Where the whole weights are, and the adapter that is still to be merged into them."""
    found = Adapter.found_in(source)
    if found and source.has_any(*WEIGHTS):
        if hf.adapter is None:
            raise UserError(
                f"{source.name} holds both whole weights and an adapter, and nothing says whether they include it. "
                "Set hf.adapter=merged if they do, or hf.adapter=unmerged if they are its base."
            )
        return source, found if hf.adapter == "unmerged" else None
    if hf.adapter and not (hf.checkpoints or hf.thinking.name):  # With those, it may be meant for another folder.
        raise UserError(f"{source.name} has no adapter beside whole weights, so hf.adapter cannot apply. Leave it out.")
    return (found.base(), found) if found else (source, None)


def _read_config(source: Source) -> transformers.PreTrainedConfig:
    if source.is_folder and not source.has_any("config.json"):
        inside = sorted(path.parent for path in Path(source.name).glob("*/*config.json"))
        if inside:
            raise UserError(f"{source.name} holds no model. Give a folder in it that does, such as {inside[-1]}.")
    with explained(source.name):
        return transformers.AutoConfig.from_pretrained(source.name, revision=source.revision, trust_remote_code=False)


def _family(name: str, config: transformers.PreTrainedConfig) -> Any:
    """The class that loads it. transformers would also load BERT, or half of BART, as if it were a decoder."""
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if not is_encoder and not config.is_encoder_decoder:
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise UserError(f"{name} is a {config.model_type} model, and not a decoder. Choose one that continues text.")


def _device(hf: HfSettings, device: torch.device) -> torch.device:
    """A device map that names one device decides where the model runs."""
    if hf.device_map not in (None, "cpu") and device.type == "cpu" and torch.cuda.device_count():
        raise UserError(f"hf.device_map={hf.device_map} would use a GPU, and device=cpu forbids it. Drop one.")
    return choose_device(hf.device_map) if hf.device_map and hf.device_map.startswith(("cpu", "cuda")) else device
