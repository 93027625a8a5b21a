"""Each claim of the entity-tracking paper holds on tables in which it is true, and on none of its decoys.

test_planted_boxes.py has the verdicts on whole models.
"""

import itertools
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from proofs import Proof, estimated_from, unproven, verdict_on
from support import TRACKING

from toylab.papers.boxes.studies.failures import PROMPTS
from toylab.papers.boxes.studies.subspace import LABELS
from toylab.papers.boxes.task.designs import SCENARIOS

FAILS, CONFOUNDED, UNMEASURED = "does not hold", "confounded", "not measured"
BLOCKS, TRIALS = range(8), np.arange(100)
SPLITS = ("selection", "evaluation")


def case(study):
    """Makes a function that gives a study's tables into one whose `(**changes)` give cases."""

    def decorate(tables):
        estimated = cache(lambda **changes: estimated_from(TRACKING[study], nonthinking=tables(**changes)))
        return lambda **changes: partial(estimated, **changes)

    return decorate


def some(share):
    return 100 * share > TRIALS


def competence(right):
    return pd.DataFrame({"block": TRIALS % 10, "first_token": some(right), "guess": 0.3})


@case("behavior")
def behavior(untouched=0.9, touched=0.4, first_token=0.95, empty=None):
    kinds = [(0, 1, untouched), (1, 1, touched), *([] if empty is None else [(1, 0, empty)] * 2)]
    rows = pd.concat(
        pd.DataFrame({"block": TRIALS % 10, "operations": 1, "local_operations": local, "size": size}).assign(
            answer="pen", correct=some(right), first_token=some(first_token) * 1.0 if size else np.nan
        )
        for local, size, right in kinds
    )
    constants = dict.fromkeys(("hits", "claimed", "present", "top_k", "logit", "rank", "correct_by_nouns"), 1)
    return {"behavior.csv": rows.assign(**constants, exact_trace=None, guess=0.3, only="put").reset_index(drop=True)}


def probed(target, masks, sizes, layers, bag=None, majority=None, **keys):
    """A probe's counts, given each class's recall in each layer and for the two baselines."""
    majority = majority or [1, *[0] * (len(sizes) - 1)]
    readouts = [("probe", layer, recalls) for layer, recalls in enumerate(layers, start=1)]
    readouts += [("majority", None, majority), ("bag of tokens", None, bag or majority)]
    rows = []
    for (readout, layer, recalls), split, block in itertools.product(readouts, ("validation", "evaluation"), BLOCKS):
        right = np.round(np.multiply(sizes, recalls))
        row = {"block": block, "target": target, "split": split, "readout": readout, "layer": layer, **keys}
        row |= {"hits": sum(right[1:]), "claimed": sum(right[1:]) + sizes[0] - right[0], "present": sum(sizes[1:])}
        row |= {f"right_in_class_{klass}": count for klass, count in enumerate(right)}
        row |= {f"size_of_class_{klass}": count for klass, count in enumerate(sizes)}
        for mask in masks:
            first = int(mask == "elsewhere")
            row |= {f"{mask}_right": sum(right[first:]), f"{mask}_cells": sum(sizes[first:])}
        rows.append(row)
    return pd.DataFrame(rows)


@case("state_probes")
def states(local=(0.6, 1), prior=(0.6, 0.8), bag=0.6, elsewhere=0.52, at_operation=0.6, first_token=0.9, solved=True):
    """There are three boxes, so one box's state leaves a guess between two."""

    def held(target, recalls, bag=0.6):
        layers = [(recall, recall) for recall in recalls]
        return probed(target, ["non_trivial"], [800, 200], layers, (bag, bag), operations=1, correct=True)

    everywhere = probed("global", ["non_trivial", "elsewhere"], [400, 600], [(1, elsewhere)] * 2, correct=True)
    rows = [held("local", local, bag), held("prior 1", prior), held("after an operation", [at_operation] * 2)]
    table = pd.concat([*rows, everywhere], ignore_index=True).assign(boxes=3)
    table["correct"] = solved | (table["split"] != "evaluation")
    return {"state_probes.csv": table, "state_probes_competence.csv": competence(first_token)}


@case("tag_probes")
def tags(early=0.98, late=0.8, bag=0.2, earlier=0.34, earlier_bag=0.34, moves_late=False, first_token=0.9):
    """Nine pairs in ten exist, and the probes always find those. The numbers are the recall of the removed ones."""
    phrases = [(5, "remove", early), (6, "remove", late)]
    if moves_late:
        phrases += [(5, "move", 0.4), *[(6, "move", 0.4)] * 5]
    rows = [
        probed(token, ["pair"], [0, 900, 100], [(0, 1, recall)], (0, 1, bag), (0, 1, 0), phrase=phrase, kind=kind)
        for token in ("object", "box_id")
        for phrase, kind, recall in phrases
    ]
    # On the pairs so far, always answering "exists" beats any of these probes.
    cumulative = probed("cumulative", ["every_pair"], [300, 900, 100], [[earlier] * 3], [earlier_bag] * 3, (0, 1, 0))
    table = pd.concat([*rows, cumulative], ignore_index=True)
    return {"tag_probes.csv": table, "tag_probes_competence.csv": competence(first_token)}


@case("circuit")
def circuits(described=("1", "2", "3", "4"), put=("1", "2", "5", "6"), circuit=0.95, ceiling=1, without=0.3):
    """Each group's heads are digits, of eight heads."""
    scores, kept = [], []
    for target, groups in (("description", described), ("put", put)):
        variants = [("model", None, 1), ("ceiling", None, ceiling), ("circuit", None, circuit)]
        variants += [("random", None, 0.1), ("nothing", None, 0.1)]
        for group, heads in zip("ABCD", groups, strict=True):
            keys = {"target": target, "heads": group, "layer": 1}
            scores += [keys | {"head": head, "chosen": str(head) in heads} for head in range(1, 9)]
            variants.append(("without a group", group, min(without, circuit) if heads else circuit))
        kept += [
            pd.DataFrame({"trial": TRIALS, "target": target, "kept": name, "heads": group, "top_k": some(right)})
            for name, group, right in variants
        ]
    return {"circuit.csv": pd.DataFrame(scores), "circuit_faithfulness.csv": pd.concat(kept, ignore_index=True)}


@case("subspace")
def subspaces(full=0.4, same_order=0, other_mask=0.4, random=0.05):
    patches = [("none", None, 0.05), ("full", None, full), ("same order", None, same_order)]
    patches += [
        (name, label, share) for label in LABELS for name, share in (("learnt", other_mask), ("random", random))
    ]
    rows = [
        pd.DataFrame({"trial": TRIALS, "split": split, "layer": 1, "patch": patch, "learnt_for": label}).assign(
            **dict(zip(LABELS, (some(share), some(share)[::-1], False, False), strict=True))
        )
        for split, (patch, label, share) in itertools.product(SPLITS, patches)
    ]
    masks = pd.DataFrame({"layer": [1], "component": 1, **dict.fromkeys(LABELS, True)})
    return {"subspace.csv": pd.concat(rows, ignore_index=True), "subspace_masks.csv": masks}


@case("rank_shift")
def shifts(queried=5, irrelevant=3, mentioned=0, if_wrong=None, logit=0.0):
    rows = []
    for scope, shift in (("queried", queried), ("irrelevant", irrelevant)):
        right = some(0.5)
        after = np.where(right, shift, shift if if_wrong is None else if_wrong)
        for phrase, own in (("after", after), ("mentioned", mentioned)):
            keys = {"trial": TRIALS, "scope": scope, "phrase": phrase, "correct": right, "query_place": 1, "place": 2}
            rows += [
                pd.DataFrame(keys).assign(role=role, rank=rank, logit=logit * (role == "removed"))
                for role, rank in (("removed", own), ("rest", 0))
            ]
    return {"rank_shift_stories.csv": pd.concat(rows, ignore_index=True)}


@case("erase")
def erasures(object=0.8, box_id=0, exists=0.8, random=0, intruded=False, every_layer=0, found=1):
    single, together = [], []
    cells = {("remove", "object"): object, ("move_out", "object"): object, ("remove", "box_id"): box_id}
    cells |= {("put", "box_id"): exists, ("put", "object"): 0}
    for ((operation, token), works), method in itertools.product(cells.items(), ("tag", "random")):
        success = some(works if method == "tag" else random)
        keys = {"trial": TRIALS, "operation": operation, "token": token, "method": method}
        rows = pd.DataFrame(keys).assign(layer=1, target=success, others=True, success=success, found=some(found))
        rows = rows.assign(intruded=intruded, exact_success=success & (not intruded), neighbour_chance=0.4)
        rows["error"] = np.where(some(0.8), "neighbour", "other")
        single += [rows.assign(split=split) for split in SPLITS]
        together.append(pd.DataFrame(keys).assign(success=some(every_layer) & (method == "tag")))
    return {"erase.csv": pd.concat(single, ignore_index=True), "erase_every_layer.csv": pd.concat(together)}


@case("failures")
def failures(original=0.8, without=0.1, other=0.1, repaired=0.7, random=0.1, intruded=False, found=1):
    played, repairs = [], []
    for scenario, split in itertools.product(SCENARIOS, SPLITS):
        rows = pd.DataFrame({"trial": TRIALS, "scenario": scenario, "split": split, "correct": False})
        for prompt, share in zip(PROMPTS.values(), (original, without, other), strict=True):
            played.append(rows.assign(prompt=prompt, omitted=some(share), hits=1, claimed=1, present=1))
        for method, share in (("tag", repaired), ("random", random)):
            nulled = rows.assign(layer=1, method=method, found=some(found))
            repairs.append(nulled.assign(named=some(share), others=True, intruded=intruded))
    tables = {"failures.csv": played, "failures_repair.csv": repairs}
    return {name: pd.concat(frames, ignore_index=True) for name, frames in tables.items()}


# With as much seen on one side as on the other, an interval always holds zero.
NO_EFFECT = "undecided"
BLIND = {states(local=(0.6, 0.6), prior=(0.6, 0.6)): UNMEASURED, states(first_token=0.1): UNMEASURED}
NO_TAG = {tags(early=0.2, late=0, bag=0): UNMEASURED, tags(first_token=0.1): UNMEASURED}
TAG_DECOYS = {
    tags(early=0, late=0, bag=0): NO_EFFECT,  # Right on 90% of the pairs.
    tags(bag=0.95): CONFOUNDED,
    tags(first_token=0.1): UNMEASURED,
}
CIRCUIT_DECOYS = {
    circuits(described=("1", "", "", ""), put=("1", "", "", "")): FAILS,  # Far better than random heads.
    circuits(circuit=0.3, ceiling=0.3, without=0.1): FAILS,
    circuits(without=0.95): NO_EFFECT,
}
MASK_DECOYS = {subspaces(random=0.4): FAILS, subspaces(same_order=0.4): CONFOUNDED, subspaces(full=0): UNMEASURED}
SHIFT_DECOYS = {
    shifts(mentioned=5): CONFOUNDED,
    shifts(queried=1, irrelevant=1, if_wrong=-1): NO_EFFECT,  # Noise, which leans one way in the stories got right.
}
NULLING_DECOYS = {
    erasures(random=0.8): FAILS,
    erasures(intruded=True): FAILS,
    erasures(object=0, exists=0, found=0.1): UNMEASURED,
}
FAILURE_DECOYS = {
    failures(without=0.8): FAILS,
    failures(original=0.06, without=0, other=0): NO_EFFECT,
    failures(other=0.8): CONFOUNDED,
}
REPAIR_DECOYS = {
    failures(random=0.7): FAILS,
    failures(intruded=True): FAILS,
    failures(repaired=0.1, found=0.1): UNMEASURED,
    failures(original=0.5, without=0.8): UNMEASURED,
}

PROOFS = [
    Proof(
        "Operations on a box make it harder to track",
        behavior(),
        {behavior(touched=0.9, empty=0): NO_EFFECT, behavior(untouched=0.1, touched=0, first_token=0.1): UNMEASURED},
    ),
    Proof(
        "The first token is right more often than the whole answer",
        behavior(),
        {
            behavior(untouched=0.95, touched=0.95): FAILS,
            behavior(untouched=0, touched=0, first_token=0.1): UNMEASURED,
        },
    ),
    Proof(
        "The last token holds the queried box's state",
        states(),
        {states(local=(0.8, 0.8)): FAILS, states(bag=1): FAILS, states(first_token=0.1): UNMEASURED},
    ),
    Proof("It does not hold the state of all boxes", states(), {states(elsewhere=0.95): FAILS, **BLIND}),
    Proof("An operation's box does not hold that box's state", states(), {states(at_operation=0.95): FAILS, **BLIND}),
    Proof(
        "No layer holds the prior state better than the final one",
        states(),
        {states(prior=(0.9, 0.95)): FAILS, **BLIND},  # The prior state comes first, and is best in a layer with both.
    ),
    Proof("An object's token carries its tag", tags(), TAG_DECOYS),
    Proof("A box's token carries the tag", tags(), TAG_DECOYS),
    Proof("The box's tag fades in later operations", tags(), {tags(late=0.98, moves_late=True): FAILS, **NO_TAG}),
    Proof(
        "Tags do not accumulate across phrases",
        tags(),
        {tags(earlier=0.65): FAILS, tags(earlier=0.97, earlier_bag=0.95): UNMEASURED, **NO_TAG},
    ),
    Proof("Four groups of heads fetch a described object", circuits(), CIRCUIT_DECOYS),
    Proof("Four groups of heads fetch a put object", circuits(), CIRCUIT_DECOYS),
    Proof(
        "The two circuits share more of A and B than of C and D",
        circuits(),
        {
            circuits(put=("5", "6", "3", "4")): FAILS,
            circuits(described=("123456", "123456", "1", "2"), put=("345678", "345678", "1", "3")): CONFOUNDED,
            circuits(circuit=0.3, ceiling=0.3, without=0.1): UNMEASURED,
        },
    ),
    Proof(
        "The last token carries the object's place in the story",
        subspaces(),
        {subspaces(full=0): FAILS, subspaces(same_order=0.4): CONFOUNDED},
    ),
    Proof("The subspace of a described object's place serves a put one", subspaces(), MASK_DECOYS),
    Proof("The subspace of a put object's place serves a described one", subspaces(), MASK_DECOYS),
    Proof("REMOVE suppresses its object in the queried box", shifts(), {shifts(queried=0): FAILS, **SHIFT_DECOYS}),
    Proof("It does so when another box is queried", shifts(), {shifts(irrelevant=0): FAILS, **SHIFT_DECOYS}),
    Proof("Without the remove tag on its token, a removed object returns", erasures(), NULLING_DECOYS),
    Proof("So does an object that was moved out", erasures(), NULLING_DECOYS),
    Proof(
        "The remove tag on the box's token is idle",
        erasures(),
        {
            erasures(box_id=0.8): FAILS,
            erasures(every_layer=0.8): FAILS,
            erasures(object=0, exists=0): UNMEASURED,
            erasures(found=0.1): UNMEASURED,
        },
    ),
    Proof("Without the exist tag on the box's token, a put object is lost", erasures(), NULLING_DECOYS),
    Proof("A REMOVE from the wrong box loses the object", failures(), FAILURE_DECOYS),
    Proof("Removing one of two namesakes loses the other", failures(), FAILURE_DECOYS),
    Proof("An object that is removed and put back is lost", failures(), FAILURE_DECOYS),
    Proof("Nulling the remove tag repairs the first", failures(), REPAIR_DECOYS),
    Proof("Nulling the remove tag repairs the second", failures(), REPAIR_DECOYS),
]


@pytest.mark.parametrize("proof", PROOFS, ids=str)
def test_a_claim_holds_where_it_is_true_and_on_no_decoy(proof):
    proof.check(TRACKING)


def test_wrong_objects_after_nulling_are_shared_out_by_kind_and_drawn():
    results = erasures(intruded=True)()["erase"]
    shares = results.select("error", token="object").set_index("kind")["value"]
    assert shares.to_dict() == {"enumeration": 0, "neighbour": 0.8, "other": 0.2}
    assert "erase_errors" in [getattr(block, "name", None) for block in TRACKING["erase"].show(results)]


def test_repairs_are_drawn_for_each_scenario():
    charts = {getattr(block, "name", None): block for block in TRACKING["failures"].show(failures()()["failures"])}
    (axes,) = charts["failures_repair"].figure.axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([0.7] * 6)


@pytest.mark.parametrize(("rank", "logit", "said"), [(-1, -3.0, True), (-1, 0.0, False), (5, -3.0, False)])
def test_a_verdict_on_rank_says_so_where_only_the_logit_falls(rank, logit, said):
    row = verdict_on(shifts(queried=rank, logit=logit)(), "REMOVE suppresses its object in the queried box", TRACKING)
    assert ("its logit does fall, by 3 more" in row["remark"]) == said


def test_the_prior_state_is_not_judged_without_right_answers_and_says_why():
    row = verdict_on(states(solved=False)(), "No layer holds the prior state better than the final one", TRACKING)
    assert row["verdict"] == UNMEASURED and "gets no test story right" in row["remark"]


def test_every_claim_has_its_proof():
    assert not unproven(TRACKING, PROOFS)
