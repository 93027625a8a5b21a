"""Attention patterns and head maps that show themselves in Jupyter."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from toylab.errors import UserError
from toylab.report import Attention, AttentionExample, charts
from toylab.report.panels import Panels
from toylab.subject import EVERYWHERE, Condition, Head, Read, Subject
from toylab.subject.arguments import example_list, require_subject
from toylab.subject.interventions import head_list
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

MOST_WEIGHTS = 5_000_000
"""A viewer holds its weights, at about three bytes each."""


class Spelling(Protocol):
    def spell(self, tokens: Sequence[int]) -> list[str]: ...


def view_attention(
    subject: Subject,
    task: Spelling,
    examples: Example | Sequence[Example],
    heads: Sequence[Head] | None = None,
    queries: str | None = None,
    marked: str = Span.NEEDLE,
    edits: Condition = (),
) -> Attention:
    """An interactive view of where heads attend. It shows itself in Jupyter, and `save` writes it as a page.

    Args:
        subject: The model.
        task: Whatever writes its tokens as text, with a method `spell`.
        examples: One example, or several to choose from.
        heads: The heads to choose from. It opens on the first. By default, all.
        queries: The span from whose tokens attention is shown. By default, every token.
        marked: The span whose tokens are outlined, and whose weight is added up.
        edits: Edits in force during the pass.

    Returns:
        The viewer. The `weights` of each of its `examples` are `[query, head, token]`.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> example = run.task.examples("evaluation")[0]
    >>> view_attention(run.subject, run.task, example, [toylab.Head(2, 1)], queries="item_query").heads
    ['L2H1']
    """
    require_subject(subject)
    examples = example_list(examples)
    if not subject.heads:
        raise UserError("This model has no attention to view.")
    heads = subject.heads if heads is None else head_list(heads) or subject.heads
    if unknown := [head for head in heads if head not in subject.heads]:
        raise UserError(f"The model has no head {unknown[0]}. Its last is {subject.heads[-1]}, counting from 1.")
    if marked != Span.NEEDLE and not any(example.spans.get(marked) for example in examples):
        raise UserError(f"No example has a span '{marked}' to mark. Name another as marked.")
    queries = None if queries == EVERYWHERE else queries
    asked = [example.positions(queries) if queries else list(range(len(example.tokens))) for example in examples]
    if not all(asked):
        raise UserError(f"An example has no span '{queries}' to attend from. Name another as queries.")
    size = len(heads) * sum(len(rows) * len(example.tokens) for rows, example in zip(asked, examples, strict=True))
    if size > MOST_WEIGHTS:
        raise UserError(f"That is {size:,} weights, and a viewer holds {MOST_WEIGHTS:,}. Name fewer heads or queries.")

    reads = {str(head.layer): Read("attention", asked, head.layer) for head in heads}
    layers = subject.run(examples, reads, edits)
    weights = torch.stack([layers[str(layer)][:, :, head - 1] for layer, head in heads], dim=2).detach().float().cpu()
    views = [
        AttentionExample(
            f"example {index + 1}",
            task.spell(example.tokens),
            rows,
            weights[index, : len(rows), :, : len(example.tokens)].numpy(),
            example.positions(marked),
            opening_query(example, rows),
        )
        for index, (example, rows) in enumerate(zip(examples, asked, strict=True))
    ]
    return Attention("Attention", [str(head) for head in heads], views)


def opening_query(example: Example, among: Sequence[int]) -> int | None:
    """Where a viewer has most to show: the query of the trace's middle item, or else that of the answer."""
    for span in (Span.ITEM_QUERY, Span.ANSWER_QUERY):
        if ends := [end for end in example.ends(span) if end in among]:
            return ends[len(ends) // 2]
    return None


def head_map(values: ArrayLike, quantity: str = "score", chance: float = 0.0) -> Panels:
    """A heat map of one number for each head. It shows itself in Jupyter, and `savefig` writes it.

    Args:
        values: An array `[layer, head]`, or `[example, layer, head]` to be averaged. NaN is no data.
        quantity: What the numbers are, for the colour bar.
        chance: The value that is drawn white. If some lie below zero, the scale is red below `chance`.

    Returns:
        A matplotlib figure. Layers and heads count from 1.

    >>> head_map([[0.1, 0.9], [0.2, 0.0]], "accuracy lost").axes[0].get_ylabel()
    'layer'
    """
    array = np.asarray(values.detach().float().cpu() if isinstance(values, torch.Tensor) else values, dtype=float)
    if array.ndim not in (2, 3) or not array.size:
        raise UserError(f"A head map needs [layer, head] or [example, layer, head], not the shape {array.shape}.")
    if array.ndim == 3:
        array = np.ma.masked_invalid(array).mean(axis=0).filled(np.nan)
    layers, heads = array.shape
    cells = pd.DataFrame(array, pd.RangeIndex(1, layers + 1, name="layer"), pd.RangeIndex(1, heads + 1, name="head"))
    figure, ((axes,),) = charts.grid(1, 1)
    charts.heatmap(axes, cells, numbers=True, quantity=quantity, chance=chance, signed=bool((array < 0).any()))
    return figure
