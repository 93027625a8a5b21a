"""Where does the difference between clean and corrupted inputs travel? Activation patching, and path patching."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from toylab.circuits.pairs import (
    LAST,
    ROUNDING,
    Pairs,
    TokenIds,
    Unpatchable,
    known_heads,
    partition,
    spelled,
    whole_spans,
)
from toylab.methods import path_patching
from toylab.methods.patching import read_layers
from toylab.subject import EVERYWHERE, Edit, Head, Replace, Subject
from toylab.subject.places import ABSENT, padded
from toylab.subject.values import taken_at
from toylab.tasks.example import Example


def patch_layers(
    subject: Subject,
    clean: Sequence[Example],
    corrupted: Sequence[Example],
    right: TokenIds,
    wrong: TokenIds,
    *,
    spans: Sequence[str] | None = None,
    site: str = "resid_post",
) -> pd.DataFrame:
    """Run the corrupted inputs with the clean activation of one layer at one place, for each layer and place.

    Args:
        subject: The model.
        clean, corrupted, right, wrong: Aligned pairs and their answers, as for `find_circuit`.
        spans: The spans that are patched, each as a whole, even where they overlap. `last` is the last token, and
            `rest` all that are left. By default each position is patched by itself; or, if the pairs differ in
            length, each of the examples' spans.
        site: What is patched, such as `attn_out` or `mlp_out`. With `resid_post`, layer 0 is the embedding.

    Returns:
        A row for each `pair`, `layer` and `place`. `change` is what the patch adds to the metric, in logits.
        The mean of `restored` over the pairs is 0 if the patch does nothing, and 1 if it restores the clean run.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> pairs = run.task.contrasts("selection", 2)[0]
    >>> table = toylab.patch_layers(run.subject, *pairs.columns, spans=pairs.spans)
    >>> round(float(table.query("layer == 0 and place == 'changed'")["restored"].mean()), 2)
    1.0
    """
    pairs = Pairs.checked(subject, clean, corrupted, right, wrong)
    lengths = {len(example.tokens) for example in pairs.clean}
    by_position = spans is None and len(lengths) == 1
    places: Mapping[Any, list[list[int]]] = (
        {position: [[position]] * len(pairs) for position in range(min(lengths))}
        if by_position
        else whole_spans(pairs.clean, spans)
    )
    gap, before = _gap(subject, pairs)
    everywhere = _positions(pairs, None)
    sources = {layer: (site, values) for layer, values in read_layers(subject, pairs.clean, site, everywhere).items()}
    if site == "resid_post":
        sources = {0: ("embed", read_layers(subject, pairs.clean, "embed", everywhere, [0])[0]), **sources}
    # Before the first token that differs, a patch puts back what is there already.
    first_change = min(changed[0] for changed in pairs.changed())
    cells: list[dict[str, Any]] = []
    patches: dict[int, list[Edit]] = {}
    for layer, (name, values) in sources.items():
        for place, where in places.items():
            table = padded(where, ABSENT)
            if table.max() >= first_change:
                patches[len(cells)] = [Replace(name, where, layer, taken_at(values, table))]
            cells.append({"layer": layer, "place": place})
    changes = torch.zeros(len(cells), len(pairs))
    changes[list(patches)] = pairs.metric.under(subject, pairs.corrupted, list(patches.values())) - before
    rows = _table(pairs, cells, change=changes, restored=changes / gap)
    if by_position:
        rows["token"] = rows["place"].map(dict(enumerate(spelled(pairs.clean[0], pairs.clean[0].tokens))))
    return rows


def patch_heads(
    subject: Subject,
    clean: Sequence[Example],
    corrupted: Sequence[Example],
    right: TokenIds,
    wrong: TokenIds,
    *,
    where: str | None = None,
    site: str = "z",
) -> pd.DataFrame:
    """Run the corrupted inputs with one head's clean activation, for each head.

    Args:
        subject: The model.
        clean, corrupted, right, wrong: Aligned pairs and their answers, as for `find_circuit`.
        where: A span of the clean examples, or `last`. By default, every token.
        site: `z` for the head's output, or `q`, `k` or `v`.

    Returns:
        A row for each `pair`, `layer` and `head`, with `change` and `restored` as from `patch_layers`.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> pairs = run.task.contrasts("selection", 2)[0]
    >>> list(toylab.patch_heads(run.subject, *pairs.columns, where="last"))
    ['pair', 'block', 'layer', 'head', 'change', 'restored']
    """
    pairs = Pairs.checked(subject, clean, corrupted, right, wrong)
    head_sites = [name for name, each in subject.backend.sites.items() if each.axes == ("head", "dim")]
    if site not in head_sites:
        raise Unpatchable(f"The site '{site}' has no vector for each head. Choose from: {', '.join(head_sites)}.")
    positions = _positions(pairs, where)
    gap, before = _gap(subject, pairs)
    values = read_layers(subject, pairs.clean, site, positions)
    patches = [[Replace(site, positions, layer, values[layer], heads=[head])] for layer, head in subject.heads]
    changes = pairs.metric.under(subject, pairs.corrupted, patches) - before
    return _table(pairs, [head._asdict() for head in subject.heads], change=changes, restored=changes / gap)


def patch_paths(
    subject: Subject,
    clean: Sequence[Example],
    corrupted: Sequence[Example],
    right: TokenIds,
    wrong: TokenIds,
    *,
    receivers: Sequence[Head] | None = None,
    site: Literal["q", "k", "v"] = "q",
    where: str = LAST,
) -> pd.DataFrame:
    """Run the clean inputs with one head's corrupted output, on the paths to some receivers that pass no other head.

    This is the path patching of "Interpretability in the Wild": MLPs on the way are recomputed.

    Args:
        subject: The model.
        clean, corrupted, right, wrong: Aligned pairs and their answers, as for `find_circuit`.
        receivers: The heads that receive the change. By default it goes to the logits.
        site: Whether it enters their queries, keys or values.
        where: The span at which the sender writes and the receivers read, equally long in all pairs.

    Returns:
        A row for each `pair` and sender (`layer`, `head`). `change` is what the patch adds to the metric, in logits.
        The mean of `lost` over the pairs is 0 if the paths carry nothing, and 1 if they carry the whole difference.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> pairs = run.task.contrasts("selection", 2)[0]
    >>> list(toylab.patch_paths(run.subject, *pairs.columns, receivers=[toylab.Head(3, 1)], site="q"))
    ['pair', 'block', 'layer', 'head', 'change', 'lost']
    """
    pairs = Pairs.checked(subject, clean, corrupted, right, wrong)
    positions = _positions(pairs, where)
    if site not in ("q", "k", "v"):
        raise Unpatchable(f"A head receives through q, k or v, not '{site}'.")
    if len({len(row) for row in positions}) > 1:
        raise Unpatchable(f"The span '{where}' has more tokens in some pairs than in others. Choose another.")
    if receivers is None and positions != _positions(pairs, LAST):
        raise Unpatchable("Only the last token has paths straight to the logits. Name receivers, or leave out `where`.")
    if receivers is None and site != "q":
        raise Unpatchable(f"site='{site}' is an input of the receivers, and none is named. Give receivers too.")
    into = None if receivers is None else path_patching.Receivers(known_heads(subject, receivers, "receivers"), site)
    gap, _ = _gap(subject, pairs)
    each = path_patching.patch_paths(subject, pairs.clean, pairs.corrupted, positions, into, pairs.metric.tokens)
    changes = (each * pairs.metric.weights).sum(dim=2)
    return _table(pairs, [head._asdict() for head in subject.heads], change=changes, lost=-changes / gap)


def _gap(subject: Subject, pairs: Pairs) -> tuple[float, Float[Tensor, " pair"]]:
    """By how much the clean runs beat the corrupted ones on average, and the metric of the corrupted ones."""
    clean, corrupted = pairs.ends(subject)
    if abs(gap := float((clean - corrupted).mean())) <= ROUNDING:
        raise Unpatchable("On average the metric does not differ between clean and corrupted. Check right and wrong.")
    return gap, corrupted


def _positions(pairs: Pairs, span: str | None) -> list[list[int]]:
    """Of a span of the clean examples, of `last` or `rest`, or by default of every token."""
    if not isinstance(span, str | None):
        raise Unpatchable("where takes the name of one span. To patch other tokens, make them a span of the examples.")
    if span is None or span == EVERYWHERE:
        return [list(range(len(example.tokens))) for example in pairs.clean]
    if any(example.spans.get(span) for example in pairs.clean):
        return [example.positions(span) for example in pairs.clean]
    if span not in (places := partition(pairs.clean, [span])):
        raise Unpatchable(f"The span '{span}' has no tokens in these examples. Choose another.")
    return places[span]


def _table(pairs: Pairs, cells: Sequence[Mapping[str, Any]], **columns: Float[Tensor, "cell pair"]) -> pd.DataFrame:
    """A row for each pair and cell."""
    rows = pairs.identify().merge(pd.DataFrame(cells), how="cross")
    return rows.assign(**{name: values.T.flatten().double().numpy() for name, values in columns.items()})
