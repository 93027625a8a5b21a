"""Answer-state transplants between two counts of one block, on teacher-forced prefixes: Appendices D.3 and G.3."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from toylab.methods.intervals import Estimate, proportion
from toylab.methods.patching import read_layers
from toylab.study import Context, NotMeasurable, Row, Tables, matching, measured, outcomes, stack
from toylab.subject import Condition, Replace
from toylab.tasks.spans import Span

ADJACENT, SAME = "adjacent count", "same count"
SCOPES = ("state", "cumulative", "attention only")
FAR_OFFSETS, FAR_SCOPES = (3, 5), ("state", "from the layer on")


@dataclass(frozen=True)
class Patch:
    """`offset` is the donor's count less the target's. The control's donor has the target's own, in the next block."""

    offset: int
    scope: str
    layer: int


def answer_transplants(context: Context) -> Tables:
    """A row for each patch, target and source. All patches branch from one pass over the targets.

    The control is scored against the same sources, so it shows how much agreement any foreign state brings.
    """
    asked = outcomes.through_answer_query(context.examples("evaluation"))
    donors = _donors([(example.group, example.labels["count"]) for example in asked])
    if 1 not in donors:
        raise NotMeasurable("It needs two adjacent counts.")
    scopes = {offset: SCOPES if abs(offset) <= 1 else FAR_SCOPES for offset in donors}
    patches = [Patch(o, scope, layer) for o in donors for layer in context.swept_layers() for scope in scopes[o]]
    states = {site: read_layers(context.subject, asked, site, Span.ANSWER_QUERY) for site in ("resid_post", "attn_out")}
    last = context.subject.layers[-1]

    def edits(patch: Patch) -> Condition:
        site = "attn_out" if patch.scope == "attention only" else "resid_post"
        first = 1 if patch.scope == "cumulative" else patch.layer
        layers = range(first, (last if patch.scope == "from the layer on" else patch.layer) + 1)
        rows = [donors[patch.offset].get(target, target) for target in range(len(asked))]
        return [Replace(site, Span.ANSWER_QUERY, layer, states[site][layer][rows]) for layer in layers]

    clean, *patched = outcomes.answers(context, asked, [[], *map(edits, patches)])
    near = [_scored(clean, clean, donors[o]).assign(donor="none", scope="none", layer=0) for o in (-1, 1)]
    far = []
    for patch, frame in zip(patches, patched, strict=True):
        keys = {"scope": patch.scope, "layer": patch.layer, "layers_above": last - patch.layer}
        frame = frame.assign(donor_block=[asked[donors[patch.offset].get(i, i)].group for i in frame.index], **keys)
        if abs(patch.offset) > 1:
            far.append(_scored(frame, clean, donors[patch.offset]).assign(apart=abs(patch.offset)))
        elif patch.offset:
            near.append(_scored(frame, clean, donors[patch.offset]).assign(donor=ADJACENT))
        else:
            near += [_scored(frame, clean, donors[offset]).assign(donor=SAME) for offset in (-1, 1)]
    return {"transplant_answer.csv": stack(near), "transplant_apart.csv": stack(far)}


def _donors(inputs: Sequence[tuple[int, int]]) -> dict[int, dict[int, int]]:
    """For each offset that has any, the donor of each target. `inputs` are blocks and counts."""
    index = {place: number for number, place in enumerate(inputs)}
    groups = list(dict.fromkeys(group for group, _ in inputs))
    following = dict(zip(groups, groups[1:] + groups[:1], strict=True))
    donors = {}
    for offset in (sign * size for size in (1, *FAR_OFFSETS) for sign in (-1, 1)):
        donors[offset] = {
            n: index[g, count + offset] for (g, count), n in index.items() if (g, count + offset) in index
        }
    if len(groups) > 1:
        donors[0] = {n: index.get((following[group], count), n) for (group, count), n in index.items()}
    return {offset: found for offset, found in donors.items() if found}


def _scored(frame: pd.DataFrame, clean: pd.DataFrame, sources: dict[int, int]) -> pd.DataFrame:
    """The targets that have a source. Where the source gives no answer, there is nothing to agree with."""
    rows, source = frame.iloc[list(sources)], clean.iloc[list(sources.values())].set_axis(list(sources))
    return rows.assign(
        source_count=source["count"],
        both_correct=source["correct"] & clean["correct"].iloc[list(sources)],
        source_prediction=source["prediction"],
        agrees=(rows["prediction"] == source["prediction"]).to_numpy(bool, na_value=False),
    )[source["valid"]]


def answer_estimates(tables: Tables) -> Iterator[Row]:
    def agreement(trials: pd.DataFrame) -> Estimate:
        return proportion(trials["agrees"], trials["block"])

    rows = tables["transplant_answer.csv"]
    clean = rows[rows["donor"] == "none"]
    unpatched = agreement(clean)
    for (donor, scope, layer), trials in rows[rows["donor"] != "none"].groupby(["donor", "scope", "layer"], sort=False):
        yield measured("agreement", agreement(trials), donor=donor, scope=scope, layer=layer)
        if scope == "state" and len(correct := trials[trials["both_correct"]]):  # Eq. 6
            yield measured("source_count_match", agreement(correct), donor=donor, layer=layer)
        if scope == "attention only":
            yield measured("agreement", unpatched, donor=donor, scope="clean", layer=layer)

    late, control = (matching(rows, {"donor": d, "scope": "state", "layers_above": 1}) for d in (ADJACENT, SAME))
    informative, trial = outcomes.beats_chance(clean.drop_duplicates("input")), ("block", "input", "source_count")
    yield outcomes.effect("late_effect", late, clean, informative, "agrees", trial)
    yield outcomes.effect("late_over_control", late, control, informative, "agrees", trial)

    if "transplant_apart.csv" in tables:
        far = tables["transplant_apart.csv"]
        for (apart, scope, layer), trials in far[far["both_correct"]].groupby(["apart", "scope", "layer"], sort=False):
            yield measured("match_apart", agreement(trials), apart=apart, scope=scope, layer=layer)
        if len(late := matching(far[far["both_correct"]], {"scope": "state", "layers_above": 1})):
            yield measured("late_match_apart", agreement(late))
