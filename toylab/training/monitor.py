"""Loss and accuracy on fixed batches: of training inputs, of validation inputs, and of any named test sets."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from toylab.budget import Budget
from toylab.model import Decoder
from toylab.tasks.batch import FIRST_COMPONENT, UNSUPERVISED, Batch
from toylab.training.objective import count_outputs


@torch.no_grad()
def monitor(model: Decoder, batches: Mapping[str, Batch], device: torch.device) -> dict[str, float]:
    """A batch's name is that of its set, after that of its mode if the run has two, as in `thinking/validation`."""
    metrics = {}
    for name, batch in batches.items():
        rows, length = batch.tokens.shape
        per_token = (16 + 2 * model.config.mlp_ratio) * model.config.width + 3 * model.embedding.num_embeddings
        parts = map(batch.rows, Budget.on(device).chunks(rows, length * per_token))
        sums = torch.stack([_sums(model, part.to(device)) for part in parts]).sum(dim=0)
        right, outputs, output_loss, output_tokens, whole_loss, tokens = sums.tolist()
        metrics[f"{name}/accuracy"] = right / outputs
        metrics[f"{name}/loss"] = output_loss / output_tokens
        mode, slash, inputs = name.rpartition("/")
        metrics[f"{mode}{slash}teacher_forced/{inputs}_loss"] = whole_loss / tokens
    return metrics


def _sums(model: Decoder, batch: Batch) -> torch.Tensor:
    logits = model(batch.tokens[:, :-1]).float()
    entropies = F.cross_entropy(logits.transpose(1, 2), batch.tokens[:, 1:], reduction="none")
    in_output = batch.roles[:, 1:] >= FIRST_COMPONENT
    in_sequence = batch.roles[:, 1:] != UNSUPERVISED
    right, outputs = count_outputs(batch, logits.argmax(dim=2)).flatten()
    of_outputs = [(entropies * in_output).sum(), in_output.sum()]
    of_sequences = [(entropies * in_sequence).sum(), in_sequence.sum()]
    return torch.stack([right, outputs, *of_outputs, *of_sequences])
