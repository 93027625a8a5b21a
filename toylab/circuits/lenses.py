"""Reads a model's states and weights in terms of its vocabulary. These describe; only patching shows what is used."""

from collections.abc import Callable, Iterable, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from toylab.circuits.graph import EMBEDDING, HEAD, MLP, Node
from toylab.circuits.pairs import (
    Metric,
    TokenIds,
    Unpatchable,
    before_answers,
    checked_examples,
    known_heads,
    spelled,
)
from toylab.circuits.rebuilding import agrees, not_a_sum, parts_of, require_direct_path, require_linear_readout
from toylab.methods.readout import last_tokens
from toylab.subject import Head, Read, Subject
from toylab.subject.arguments import require_subject, whole_number, whole_numbers
from toylab.subject.parts import Parts
from toylab.subject.sites import stream_after
from toylab.tasks.example import Example

MOST_TOKENS = 1024
CHECKED_TOKENS = 8
"""A head's tables are held against real passes over so many of their tokens."""


@torch.no_grad()
def attribute_logits(
    subject: Subject, examples: Sequence[Example], right: TokenIds, wrong: TokenIds | None = None
) -> pd.DataFrame:
    """Direct logit attribution: what each head and MLP adds to the logits after the last token, by no other path.

    The last norm is held at its scale in the whole run, so an example's rows add up to its logit, before any soft cap.

    Args:
        subject: The model.
        examples: They end with the token from which the prediction is made. One that holds its answer already, as a
            task's own do, is read at its answer query.
        right: For each example, a token id, or several whose logits are averaged.
        wrong: If given, the logit of these is subtracted.

    Returns:
        A row for each `example` and `part`, with its `layer`, `head` and `logit`. The embedding and the sum of all
        biases are layer 0.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> clean, _, right, wrong = run.task.contrasts("selection", 2)[0].columns
    >>> toylab.attribute_logits(run.subject, clean, right, wrong)["part"].unique()[:3].tolist()
    ['embedding', 'L1H1', 'L1H2']
    """
    examples = checked_examples(subject, examples)
    metric, parts = Metric.of(subject, len(examples), right, wrong), parts_of(subject)
    nodes, written, final = _written_at_the_end(subject, parts, before_answers(examples, metric))
    tokens, weights = metric.tokens.to(subject.device), metric.weights.to(subject.device)
    require_linear_readout(parts, subject, final, tokens)

    normalised = parts.normalised_within(written, final)
    normalised[-1] += parts.final_norm(torch.zeros_like(final))
    direction = (parts.output_vectors(tokens) * weights[:, :, None]).sum(dim=1)
    logits = (normalised * direction).sum(dim=2)
    logits[-1] += (parts.output_biases(tokens) * weights).where(weights != 0, 0).sum(dim=1)

    names = [(node.part, node.layer, node.head or None) for node in nodes] + [("biases", 0, None)]
    table = pd.DataFrame({"example": range(len(examples))})
    table = table.merge(pd.DataFrame(names, columns=["part", "layer", "head"]).astype({"head": "Int64"}), how="cross")
    return table.assign(logit=logits.T.flatten().double().cpu().numpy())


def _written_at_the_end(
    subject: Subject, parts: Parts, examples: Sequence[Example]
) -> tuple[list[Node], Float[Tensor, "node+1 example width"], Float[Tensor, "example width"]]:
    """The nodes; what each adds to the last token's stream, and then what all biases add; and the sum of it all."""
    last = last_tokens(examples)
    reads = {"embed": Read("embed", last), "final": Read("resid_post", last, subject.layers[-1])}
    for layer, block in parts.blocks.items():
        reads[f"z {layer}"] = Read("z", last, layer)
        if block.mlp:
            reads[f"mlp_out {layer}"] = Read("mlp_out", last, layer)
    states = {name: values[:, 0].to(subject.device) for name, values in subject.run(examples, reads).items()}

    nodes, outputs, biases = [Node(0, EMBEDDING, 0, "")], [states["embed"]], torch.zeros_like(states["embed"])
    for layer, block in parts.blocks.items():
        nodes += [Node(layer, HEAD, head, "") for head in range(1, block.heads + 1)]
        outputs += block.head_outputs(states[f"z {layer}"]).unbind()
        if block.output_bias is not None:
            biases += block.output_bias.to(biases)
        if block.mlp:
            nodes.append(Node(layer, MLP, 0, ""))
            outputs.append(states[f"mlp_out {layer}"])
    written = torch.stack([*outputs, biases])
    if not agrees(written.sum(dim=0), states["final"], parts):
        raise not_a_sum("their outputs do not add up to its last state")
    return nodes, written, states["final"]


def logit_lens(subject: Subject, examples: Sequence[Example], targets: TokenIds | None = None) -> pd.DataFrame:
    """What the model would predict after the last token, if each layer's state went straight to the output.

    Args:
        subject: The model.
        examples: They end with the token from which the prediction is made. One that holds its answer already, as a
            task's own do, is read at its answer query.
        targets: For each example, the token id to follow, or several. By default, the model's own prediction.

    Returns:
        A row for each `example` and `layer`, where 0 is the embedding: the targets' total `probability`, the `rank`
        of the best of them, from 1, and the `top` token.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> clean, *_ = run.task.contrasts("selection", 2)[0].columns
    >>> int(toylab.logit_lens(run.subject, clean)["rank"].iloc[-1])
    1
    """
    examples = checked_examples(subject, examples)
    metric = None if targets is None else Metric.of(subject, len(examples), targets, None, "targets")
    examples = before_answers(examples, metric)
    last = last_tokens(examples)
    streams = [stream_after(layer) for layer in (0, *subject.layers)]
    readings = subject.run(examples, {str(layer): Read(site, last, layer) for site, layer in streams})
    states = torch.cat(list(readings.values()), dim=1)  # [example, layer, width]
    rows = []
    for index, example in enumerate(examples):
        logits = subject.unembed(states[index])
        if logits.isnan().any():
            raise Unpatchable("The model's logits are not finite, so no token has a rank. Use another checkpoint.")
        if metric is None:
            followed = logits[-1].argmax()[None]
        else:
            followed = metric.tokens[index][metric.weights[index] > 0].unique()
        best = logits[:, followed].amax(dim=1, keepdim=True)
        columns = {
            "probability": logits.softmax(dim=1)[:, followed].sum(dim=1).tolist(),
            "rank": (1 + (logits > best).sum(dim=1)).tolist(),
            "top": spelled(example, logits.argmax(dim=1).tolist()),
        }
        rows.append(pd.DataFrame({"example": index, "layer": range(len(logits)), **columns}))
    return pd.concat(rows, ignore_index=True)


@torch.no_grad()
def head_tables(
    subject: Subject,
    head: Head,
    tokens: Iterable[int] | None = None,
    spell: Callable[[Sequence[int]], list[str]] | None = None,
    *,
    distance: int = 1,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A head's QK and OV tables over tokens, as in "A Mathematical Framework for Transformer Circuits".

    The head reads bare embeddings. That is all that it reads in layer 1; in a later layer it is the direct path alone.

    Args:
        subject: The model.
        head: `Head(layer, head)`, counting from 1.
        tokens: Up to 1,024 token ids. By default, the whole vocabulary.
        spell: Names the tokens, as `run.task.spell` does. By default they keep their ids.
        distance: How far the key lies before the query, which rotary positions make matter.

    Returns:
        QK, the product that a query (row) and a key (column) add to the attention logit, before any bias by distance;
        and OV, what full attention on a token (row) adds to each token's logit (column), if the stream is of unit size.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> qk, ov = toylab.head_tables(run.subject, toylab.Head(1, 1), range(3), run.task.spell)
    >>> list(qk.index)
    ['<PAD>', '<BOS>', '<EOS>']
    """
    require_subject(subject)
    ids = list(range(subject.vocabulary_size)) if tokens is None else whole_numbers(tokens, "tokens")
    if not 0 < len(ids) <= MOST_TOKENS or not all(0 <= token < subject.vocabulary_size for token in ids):
        raise Unpatchable(f"Give 1 to {MOST_TOKENS:,} tokens, as ids from 0 to {subject.vocabulary_size - 1}.")
    ((layer, number),), distance = known_heads(subject, [head], "head"), whole_number(distance, "distance")
    if not 0 <= distance < subject.max_positions:
        raise Unpatchable(f"The distance must be from 0 to {subject.max_positions - 1}, not {distance}.")
    parts = parts_of(subject)
    block, repeated = parts.blocks[layer], [Example((token,) * (distance + 1), 0, {}, {}, 0) for token in ids]
    finals = require_direct_path(parts, subject, repeated[:CHECKED_TOKENS], layer)
    promoted = torch.tensor(ids, device=subject.device)
    require_linear_readout(parts, subject, finals, promoted.expand(len(finals), -1))

    # Each token is embedded twice: as a key at position 0, and as a query `distance` later.
    embedded = subject.run(repeated, {"x": Read("embed", [[0, distance]] * len(ids))})["x"].to(subject.device)
    keys, queries = block.attention_norm(embedded).unbind(dim=1)
    start = torch.zeros(len(ids), dtype=torch.long, device=subject.device)
    q = block.project("q", queries, start + distance, number)[:, 0]
    k, v = (block.project(site, keys, start, number)[:, 0] for site in ("k", "v"))
    z = v.new_zeros(len(ids), block.heads, v.shape[1])
    z[:, number - 1] = v
    unit = torch.ones_like(keys)  # A stream of unit size, whose mean is zero.
    unit[:, ::2] = -1
    written = parts.normalised_within(block.head_outputs(z)[number - 1], unit)
    names = spell(ids) if spell else [str(token) for token in ids]

    def table(values: Tensor, rows: str, columns: str) -> pd.DataFrame:
        return pd.DataFrame(values.cpu().numpy(), pd.Index(names, name=rows), pd.Index(names, name=columns))

    qk = subject.backend.rules[layer].scale * q @ k.T
    return table(qk, "query", "key"), table(written @ parts.output_vectors(promoted).T, "attended", "promoted")
