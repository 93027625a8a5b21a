"""Generation by transformers' own loop, for a model whose insides cannot be read or whose states cannot be kept."""

from collections.abc import Sequence
from functools import partial

import torch
import transformers
from torch import Tensor

from pretrained_bridge.backend import TransformersBackend
from pretrained_bridge.layout import unembed
from toylab.model.attention_rule import without_replanning
from toylab.subject import Condition, Subject
from toylab.subject.arguments import token_ids
from toylab.subject.checks import checked_decoding, checked_examples, edit_list
from toylab.subject.journal import Journal, Tensors
from toylab.subject.sampling import choose_tokens, noise_names
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Task


class StockGenerator:
    """A `Generator`. It takes one example at a time, since padding would leak into a recurrent state."""

    def __init__(
        self, model: transformers.PreTrainedModel, max_positions: int, journal: Journal | None, limit: str
    ) -> None:
        self._model, self.max_positions, self._journal, self.limit = model, max_positions, journal, limit
        # The checkpoint's own defaults, such as a repetition penalty, would override ours.
        model.generation_config = transformers.GenerationConfig()

    def generate(self, examples: Sequence[Example], decoding: Decoding) -> list[tuple[int, ...]]:
        outputs = []
        for done, (example, noise) in enumerate(zip(examples, noise_names(examples), strict=True), start=1):
            compute = partial(self._continue, example, decoding, noise)
            if self._journal is None or decoding.force:
                result = compute()
            else:
                result = self._journal.recall(f"{decoding} {noise}", compute)
                self._journal.on_progress(done, len(examples))
            outputs.append(tuple(result["tokens"].tolist()))
        return outputs

    def _continue(self, example: Example, decoding: Decoding, noise: str) -> Tensors:
        start = len(example.tokens)

        def choose(tokens: Tensor, logits: Tensor) -> Tensor:
            chosen = choose_tokens(logits[None], decoding.sampling, [(noise, tokens.shape[1] - start)])
            forced = decoding.force(example, tokens[0, start:].tolist()) if decoding.force else None
            if forced is not None:
                chosen = torch.tensor([token_ids(forced, "What force gave", logits.shape[1])])
            return torch.zeros_like(logits).scatter(1, chosen.to(logits.device), 1)

        prompt = torch.tensor([example.tokens], device=self._model.device)
        # Logits in half precision would tie, and the first token would win.
        unembedding = self._model.get_output_embeddings()
        with without_replanning(), unembedding.register_forward_hook(lambda module, x, _: unembed(module, *x)):
            generated = self._model.generate(  # type: ignore[operator]
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=min(decoding.max_tokens, self.max_positions + 1 - start),
                eos_token_id=sorted(decoding.stop) or None,
                pad_token_id=0,
                logits_processor=[choose],
            )
        return {"tokens": generated[0, start:].cpu()}


class HybridSubject(Subject):
    """With edits, a hybrid is run whole for each token that it writes. Without, its own cache is far faster."""

    def __init__(self, backend: TransformersBackend, memory_mb: float | None, journal: Journal | None) -> None:
        super().__init__(backend, memory_mb, journal)
        self._unedited = StockGenerator(backend.model, backend.max_positions, journal, limit="")

    def generate(
        self, examples: Sequence[Example], decoding: Decoding, edits: Condition = (), *, task: Task | None = None
    ) -> list[tuple[int, ...]]:
        edits, decoding = edit_list(edits), checked_decoding(decoding)
        if edits:
            return super().generate(examples, decoding, edits, task=task)
        return self._unedited.generate(checked_examples(examples, self.backend), decoding)
