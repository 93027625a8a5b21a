"""A LoRA adapter as peft saves it, merged into its base model's weights whether or not peft is installed.

Only plain LoRA on linear maps is merged. Any other kind is refused, since leaving out a part would give another model.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pretrained_bridge.source import Source, explained
from toylab.errors import UserError

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
KNOWN_OPTIONS = {
    *("peft_type", "lora_alpha", "use_rslora", "init_lora_weights", "base_model_name_or_path", "revision"),
    # The tensors' names and shapes show what these did.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "fan_in_fan_out"),
    # These change nothing once it is trained.
    *("task_type", "inference_mode", "lora_dropout", "eva_config", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size"),
}
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""Others, such as PiSSA, also change the base model's weights."""


@dataclass(frozen=True)
class Adapter:
    """`options` are those of its `adapter_config.json`."""

    source: Source
    options: dict[str, Any]

    @classmethod
    def found_in(cls, source: Source) -> "Adapter | None":
        with explained(source.name):
            path = transformers.utils.find_adapter_config_file(source.name, revision=source.revision)
            return None if path is None else cls(source, json.loads(source.file(CONFIG).read_bytes()))

    def base(self) -> Source:
        """The model that it was trained on."""
        name = self.options.get("base_model_name_or_path") or ""
        remedy = f"Put that model's folder or Hub id under base_model_name_or_path in its {CONFIG}."
        if not name:
            raise UserError(f"{self.source.name} is an adapter that does not name its base model. {remedy}")
        try:
            base = Source(name, self.options.get("revision"))
        except UserError:
            raise UserError(f"{self.source.name} is an adapter for {name}, which is not here. {remedy}") from None
        if Adapter.found_in(base):
            raise self._refusal(f"its base, {name}, has an adapter too")
        return base

    def check(self, model: transformers.PreTrainedModel) -> None:
        """Refuse an adapter that `merge_into` would. The model needs no weights."""
        list(self._updates(model))

    @torch.no_grad()
    def merge_into(self, model: transformers.PreTrainedModel) -> None:
        for weight, left, right in self._updates(model):
            if weight.is_meta:
                raise self._refusal("hf.device_map has left some weights off the device")
            weight.copy_(weight.float() + left.to(weight.device) @ right.to(weight.device))

    def _updates(self, model: transformers.PreTrainedModel) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each weight that changes, and the two matrices whose product is added to it."""
        self._check_options()
        tensors = self._tensors()
        modules = dict(model.named_modules())
        for name in [key.removesuffix(DOWN) for key in tensors if key.endswith(DOWN)]:
            module = modules.get(name.removeprefix(PREFIX))
            if not isinstance(module, nn.Linear | Conv1D) or name + UP not in tensors:
                raise self._refusal(f"the model has no linear map {name.removeprefix(PREFIX)}")
            if module.weight is getattr(model.get_input_embeddings(), "weight", None):
                raise self._refusal("it changes the unembedding, which is also the embedding")
            down, up = tensors.pop(name + DOWN).float(), tensors.pop(name + UP).float()
            rank = len(down)
            scale = self.options.get("lora_alpha", 8) / (rank**0.5 if self.options.get("use_rslora") else rank)
            left, right = (down.T, up.T) if isinstance(module, Conv1D) else (up, down)
            if (len(left), right.shape[1]) != module.weight.shape:
                raise UserError(f"The adapter {self.source.name} was made for a model of another shape than its base.")
            yield module.weight, scale * left, right
        if tensors:
            raise self._refusal(f"it also holds {min(tensors).removeprefix(PREFIX)}")

    def _check_options(self) -> None:
        unknown = {option for option, value in self.options.items() if value and option not in KNOWN_OPTIONS}
        if self.options.get("peft_type") != "LORA":
            unknown = {"peft_type"}
        elif self.options.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS:
            unknown = {"init_lora_weights"}
        if unknown:
            raise self._refusal(f"it is not plain LoRA ({min(unknown)} is {self.options.get(min(unknown))})")

    def _tensors(self) -> dict[str, Tensor]:
        if not self.source.has_any(TENSORS):
            raise self._refusal(f"it has no {TENSORS}, and other formats can run code")
        with explained(self.source.name):
            return safetensors.torch.load_file(self.source.file(TENSORS))

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"The adapter in {self.source.name} cannot be merged here: {reason}. Merge it with peft's "
            "merge_and_unload, save the model and its tokenizer to a new folder, and give that."
        )
