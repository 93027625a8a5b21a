"""Answer-state transplants between adjacent counts of one block, on teacher-forced prefixes: Appendix G.3."""

from collections.abc import Iterator

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.patching import read_layers
from toylab.studies import outcomes
from toylab.studies.study import Context, Row
from toylab.subject import Condition, Replace


def answer_transplants(context: Context) -> Iterator[pd.DataFrame]:
    """A frame for each donor, scope and layer, after one for the unpatched targets.

    The control's donor has the target's own count and comes from the next block. It is scored against the same
    source, so it shows how much agreement any foreign state brings.
    """
    subject, asked = context.subject, outcomes.through_answer_query(context.examples("evaluation"))
    index = {(example.group, example.labels["count"]): i for i, example in enumerate(asked)}
    groups = list(dict.fromkeys(example.group for example in asked))
    next_group = dict(zip(groups, groups[1:] + groups[:1], strict=True))
    pairs = [
        (target, index[group, other], index.get((next_group[group], count), target))
        for (group, count), target in index.items()
        for other in (count - 1, count + 1)
        if (group, other) in index
    ]
    if not pairs:
        raise NotMeasurable("It needs two adjacent counts.")
    targets, sources, controls = (list(column) for column in zip(*pairs, strict=True))
    donors = {"adjacent count": sources} | ({"same count": controls} if len(groups) > 1 else {})

    states, updates = (read_layers(subject, asked, site, "answer_query") for site in ("resid_post", "attn_out"))
    labels: list[Row] = [{"donor": "none", "scope": "none", "layer": 0}]
    conditions: list[Condition] = [[]]
    for donor, rows in donors.items():
        patches = [Replace("resid_post", "answer_query", layer, states[layer][rows]) for layer in subject.layers]
        for layer in context.swept_layers():
            scopes = {
                "state": patches[layer - 1 : layer],
                "cumulative": patches[:layer],
                "attention only": [Replace("attn_out", "answer_query", layer, updates[layer][rows])],
            }
            blocks = {"donor_block": [asked[row].group for row in rows]}
            labels += [
                blocks | {"donor": donor, "scope": scope, "layer": layer, "layers_above": subject.layers[-1] - layer}
                for scope in scopes
            ]
            conditions += scopes.values()

    (clean,) = outcomes.answers(context, asked, [[]])
    source = clean.iloc[sources].reset_index(drop=True)
    frames = outcomes.answers(context, [asked[target] for target in targets], conditions)
    both_correct = source["correct"] & frames[0]["correct"]
    for frame, label in zip(frames, labels, strict=True):
        rows = frame.assign(
            source_count=source["count"], both_correct=both_correct, source_prediction=source["prediction"], **label
        )
        # Where the source gives no answer, there is nothing to agree with.
        yield rows[source["valid"]].assign(
            agrees=(rows["prediction"] == rows["source_prediction"]).fillna(False).astype(bool)
        )
