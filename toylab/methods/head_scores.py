"""Each head's broad, targeted and successor-like attention, beside what an indifferent head would score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pandas as pd

from toylab.errors import UserError, unknown_name
from toylab.methods.attention import Broad, HeadScore, Paired, Scores, Total, favours, score_heads
from toylab.subject import Condition, Head, Subject, Unreachable
from toylab.subject.arguments import example_list, require_subject
from toylab.tasks.example import Example
from toylab.tasks.spans import Span, background

SCORES: dict[str, HeadScore] = {
    "B_h": Broad(Span.ANSWER_QUERY, Span.NEEDLE),
    "T_h": Paired(Span.ITEM_QUERY, Span.ITEM_SOURCE),
    "U_h": Paired(Span.ITEM, Span.ITEM_QUERY),
}
LEAST_EXCESS = {"B_h": 0.02, "T_h": 0.2}
"""A head retrieves only if its score exceeds its control by this much."""
SLIGHT_EXCESS = 0.02
"""A head takes some part in retrieval if its score exceeds its control by this much."""
ORDINARY, CANDIDATE = "ordinary text", "candidate"
CONTROLS: dict[str, dict[str, HeadScore]] = {
    "B_h": {"mass": Total(Span.ANSWER_QUERY, Span.NEEDLE), ORDINARY: Total(Span.ANSWER_QUERY, ORDINARY)},
    "T_h": {CANDIDATE: Total(Span.ITEM_QUERY, CANDIDATE)},
    "U_h": {},
}


def head_scores(subject: Subject, examples: Sequence[Example], edits: Condition = ()) -> pd.DataFrame:
    """Score where every head attends, teacher-forced.

    B_h is attention spread over all needles from the answer query. With a trace, T_h is attention from each item's
    query to that item's needle, and U_h from each item back to its query.

    Args:
        subject: The model.
        examples: Examples with the spans `needle` and `answer_query`, or with those of a trace.
        edits: Edits in force during the pass.

    Returns:
        A row for each `score`, example, `layer` and `head`, with its `value`. `chance` is the score of a head that
        attends evenly. `control` is the head's own score if it treated the needles as ordinary text (B_h), or all
        needles alike (T_h). `coverage` is the share of the needles over which B_h's mass is spread. `picks` is the
        share of the `queries` at which the right needle gets more attention than any other.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> scores = toylab.head_scores(run.subject, run.task.examples("selection")[:5])
    >>> list(scores["score"].unique())
    ['B_h', 'T_h', 'U_h']
    """
    require_subject(subject)
    examples = example_list(examples)
    names = [name for name, score in SCORES.items() if any(e.spans.get(score.query) for e in examples)]
    if not names:
        raise Unreachable("No example has a span to attend from: answer_query, or a trace's item_query or item.")
    wanted = {key: score for name in names for key, score in {name: SCORES[name], **CONTROLS[name]}.items()}
    marked = list(map(_with_control_spans, examples))
    found = score_heads(subject, marked, wanted, edits)

    inputs = pd.DataFrame([{"block": example.group, **example.labels} for example in examples])
    inputs["needles"] = [len(example.spans[CANDIDATE]) for example in marked]
    layers, heads = np.tile(np.array(subject.heads).T, len(examples))
    rows = inputs.loc[inputs.index.repeat(len(subject.heads))].assign(layer=layers, head=heads)
    frames = []
    for name in names:
        values = found[name].values
        chance = found[name].chance[:, None]
        columns = {"value": values, "chance": chance, "control": chance}
        if name == "B_h":
            columns |= _broad_controls(marked, found)
        elif name == "T_h":
            columns |= _targeted_controls(marked, found[CANDIDATE])
        flat = {key: np.broadcast_to(column, values.shape).ravel() for key, column in columns.items()}
        frames.append(rows.assign(score=name, **flat))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def rank_heads(scores: pd.DataFrame, score: str) -> list[Head]:
    """All heads by their mean score, best first. Ties go to the earlier head.

    Args:
        scores: What `head_scores` returns.
        score: "B_h", "T_h" or "U_h".

    Returns:
        Each `Head(layer, head)` of the model, counting from 1.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> scores = toylab.head_scores(run.subject, run.task.examples("selection")[:5])
    >>> sorted(toylab.rank_heads(scores, "T_h")) == run.subject.heads
    True
    """
    means = rows_of(scores, score).groupby(["layer", "head"])["value"].mean()
    if means.isna().any():
        raise Unreachable(
            f"{means.isna().sum()} of the {len(means)} heads have no {score}, so they cannot be ranked. "
            "Either no example has the span that it attends to, or the model's attention is not finite."
        )
    return _best_first(means)


def rank_by_excess(scores: pd.DataFrame, score: str) -> list[Head]:
    """All heads by how far their mean score exceeds its control."""
    return _best_first(_means(scores, score)["excess"])


def retrieval_ranking(scores: pd.DataFrame, score: str) -> list[Head]:
    """`rank_heads`, but heads that beat their control come first: an even head can outscore one that retrieves."""
    means = _means(scores, score)
    first = set(_retrieving(means, score))
    return sorted(_best_first(means["value"]), key=lambda head: head not in first)


def retrieving(scores: pd.DataFrame, score: str) -> list[Head]:
    """The heads whose score beats its control by enough to be called retrieval."""
    return _retrieving(_means(scores, score), score)


def _retrieving(means: pd.DataFrame, score: str) -> list[Head]:
    retrieves = means["excess"] > LEAST_EXCESS.get(score, np.inf)
    if score == "B_h":
        retrieves &= means["value"] > 2 * means["control"]
    return _best_first(means.loc[retrieves, "value"])


def taking_part(scores: pd.DataFrame, score: str) -> list[Head]:
    """`retrieval_ranking`, up to the first head that shows no sign of retrieval."""
    excess = _means(scores, score)["excess"]
    return list(takewhile(lambda head: excess[head] > SLIGHT_EXCESS, retrieval_ranking(scores, score)))


def rows_of(scores: pd.DataFrame, score: str) -> pd.DataFrame:
    if not isinstance(scores, pd.DataFrame) or "score" not in scores:
        raise UserError("scores takes the table that head_scores returns.")
    rows = scores[scores["score"].isin([str(score)])]
    if rows.empty:
        raise unknown_name("score for these examples", str(score), scores["score"].unique())
    return rows


def with_excess(rows: pd.DataFrame) -> pd.DataFrame:
    """A lone needle leaves a head nothing to choose, so T_h has no excess there."""
    no_choice = rows["score"].isin(["T_h"]) & (rows["needles"] < 2)
    return rows.assign(excess=(rows["value"] - rows["control"]).mask(no_choice))


def profiles(subject: Subject, examples: Sequence[Example], heads: Mapping[str, Sequence[Head]]) -> pd.DataFrame:
    """On the inputs with the most needles, each needle's mean share of some heads' attention to the needles."""
    most = max(len(example.spans.get(Span.NEEDLE, ())) for example in examples)
    fullest = [example for example in examples if len(example.spans.get(Span.NEEDLE, ())) == most]
    found = score_heads(subject, fullest, {score: Total(SCORES[score].query, Span.NEEDLE) for score in heads})
    rows = []
    for score, shown in heads.items():
        masses = [own for own in found[score].masses if own is not None]
        for head in shown:
            for query in range(min(most, max(map(len, masses), default=0))):
                weights = np.array([own[query, subject.heads.index(head)] for own in masses if query < len(own)])
                shares = (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)).mean(axis=0)
                keys = {"score": score, "head": str(head), "query": query + 1, "n": len(weights)}
                rows += [keys | {"needle": needle, "share": share} for needle, share in enumerate(shares, start=1)]
    return pd.DataFrame(rows)


def _means(scores: pd.DataFrame, score: str) -> pd.DataFrame:
    return with_excess(rows_of(scores, score)).groupby(["layer", "head"])[["value", "control", "excess"]].mean()


def _best_first(means: pd.Series) -> list[Head]:
    return [Head(int(layer), int(head)) for layer, head in means.sort_values(ascending=False, kind="stable").index]


def _with_control_spans(example: Example) -> Example:
    """Adds the runs of background, and each distinct place that an item could be read from."""
    ordinary = set(background(example))
    following = {position + 1 for position in ordinary}
    firsts = sorted(ordinary - following)
    stops = sorted(following - ordinary)
    candidates = dict.fromkeys([*example.spans.get(Span.NEEDLE, ()), *example.spans.get(Span.ITEM_SOURCE, ())])
    added = {ORDINARY: list(map(range, firsts, stops)), CANDIDATE: list(candidates)}
    return replace(example, spans={**example.spans, **added})


def _broad_controls(examples: Sequence[Example], found: dict[str, Scores]) -> dict[str, np.ndarray]:
    """The control is the mass that as many ordinary tokens get, which is B_h's most for needles that are like them."""
    needles = np.array([len(example.positions(Span.NEEDLE)) for example in examples])
    ordinary = np.array([len(example.positions(ORDINARY)) for example in examples])
    mass = found["mass"].values
    as_many = found[ORDINARY].values * (needles / np.maximum(ordinary, 1))[:, None]
    return {
        # Where needles outnumber ordinary tokens, they can get no more than the two have together.
        "control": np.minimum(as_many, mass + found[ORDINARY].values),
        "coverage": found["B_h"].values / np.maximum(mass, 1e-30),
    }


def _targeted_controls(examples: Sequence[Example], on_candidates: Scores) -> dict[str, np.ndarray]:
    """The control is the mean mass on a candidate, which is T_h for a head that treats them all alike."""
    control, picks, queries = np.full((3, *on_candidates.values.shape), np.nan)
    for index, (example, masses) in enumerate(zip(examples, on_candidates.masses, strict=True)):
        if masses is not None and (sources := example.spans.get(Span.ITEM_SOURCE, ())[: len(masses)]):
            right = [example.spans[CANDIDATE].index(source) for source in sources]
            at_queries = masses[: len(right)]
            control[index] = at_queries.mean(axis=(0, 2))
            picks[index] = favours(at_queries, right)
            queries[index] = len(right)
    return {"control": control, "picks": picks, "queries": queries}
