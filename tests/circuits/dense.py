"""Edge patching the slow and obvious way, for a toy decoder: every head gets a whole stream for each input and span."""

import torch

from toylab.circuits.graph import EMBEDDING, HEAD, LOGITS, MLP, Edge, Node
from toylab.model.hook import Hook


class _Outputs(Hook):
    def __init__(self):
        self.seen = {}

    def visit(self, site, layer, activation):
        self.seen[site, layer] = activation
        return activation


def _seen(module, stream, positions):
    module(stream[None], positions, hook := _Outputs())
    return {site: values[0] for (site, _), values in hook.seen.items()}


def run_densely(model, clean, corrupted, owners, weight, reference=None, embedded=None):
    """The last logits when each edge carries `weight(edge)` of its sender's change, and all that was written.

    `owners` names each position's span. The reference is what was written on the corrupted input.
    """
    positions, spans = torch.arange(len(clean))[None], list(dict.fromkeys(owners))
    if reference is None and clean != corrupted:
        _, reference = run_densely(model, corrupted, corrupted, owners, lambda edge: 1)
    inside = {span: torch.tensor([owner == span for owner in owners])[:, None] for span in spans}
    embedded = model.embed(torch.tensor([clean]), positions, Hook())[0] if embedded is None else embedded
    written, bias = {(0, EMBEDDING, 0): embedded}, 0

    def stream(receiver, name):
        total = bias
        for part, output in written.items():
            before = output if reference is None else reference[part]
            kept = sum(inside[span] * weight(Edge(Node(*part, span), receiver, name)) for span in spans)
            total = total + before + kept * (output - before)
        return total

    for layer, block in enumerate(model.blocks, start=1):
        attention, outputs, dim = block.attn, {}, model.config.head_dim
        for head in range(1, model.config.heads + 1):
            z = 0
            for span in spans:
                node = Node(layer, HEAD, head, span)
                q, k, v = (_seen(attention, block.attn_norm(stream(node, name)), positions)[name] for name in "qkv")
                z = z + inside[span] * attention.rule.attend_causally(q[None], k[None], v[None])[0, :, head - 1]
            outputs[layer, HEAD, head] = z @ attention.out.weight[:, (head - 1) * dim : head * dim].T
        written, bias = written | outputs, bias + attention.out.bias
        if model.config.mlp_ratio:
            read = sum(inside[span] * stream(Node(layer, MLP, 0, span), MLP) for span in spans)
            written[layer, MLP, 0] = block.mlp(block.mlp_norm(read[None]), Hook())[0]
    return model.unembed(stream(Node(len(model.blocks) + 1, LOGITS, 0, "last"), LOGITS)[-1]), written
