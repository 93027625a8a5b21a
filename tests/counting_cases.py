"""Models and tables on which the counting paper's claims are true, and others on which they only seem so."""

import functools
from dataclasses import asdict

import numpy as np
import pandas as pd
from planted import found
from proofs import estimated_from, results_of
from support import STUDIES

from toylab.methods.probes import States
from toylab.papers.counting.methods.geometry import adjacent_noise, noise_ratios

BLOCKS, COUNTS = 30, range(1, 6)
INPUTS = pd.DataFrame([(block, count) for block in range(BLOCKS) for count in COUNTS], columns=["block", "count"])
INPUTS["input"] = INPUTS.index


def case(make):
    """Makes a case from a function of settings. It is worked out when first called, and named after them."""

    @functools.cache
    def with_settings(*arguments, **options):
        lazy = functools.cache(lambda: make(*arguments, **options))
        lazy.__name__ = f"{make.__name__}{[getattr(each, '__name__', each) for each in arguments]}{options or ''}"
        return lazy

    return with_settings


@case
def both(*cases):
    return functools.reduce(dict.__or__, (each() for each in cases))


@case
def run(study, model, **options):
    own = found(model, study, **options)
    return results_of(STUDIES[study], {own.results.runs[0].mode: (own.tables, own.estimates)})


@case
def altered(study, model, names, change, **options):
    """A planted model's tables, with those named as another kind of model would have filled them."""
    own = found(model, study, **options)
    tables = own.tables | {name: change(own.tables[name].copy()) for name in names.split()}
    return estimated_from(STUDIES[study], **{own.results.runs[0].mode: tables})


def share_of_blocks(rows, share):
    return rows["block"] < np.round(np.asarray(share) * BLOCKS)


@case
def accuracies(**modes):
    """For each mode, the accuracy at the smallest count and at the largest; and what long passages take off."""

    def table(smallest, largest, lost_when_long=0):
        rows = INPUTS.merge(pd.Series([1000, 20_000], name="length"), how="cross")
        share = np.interp(rows["count"], [1, 5], [smallest, largest]) - lost_when_long * (rows["length"] > 1000)
        rows = rows.assign(answer=0, correct=share_of_blocks(rows, share), exact_trace=None)
        return {"behavior.csv": rows}

    return estimated_from(STUDIES["behavior"], **{mode: table(*shares) for mode, shares in modes.items()})


@case
def always_says_one():
    """As much better at small counts as a model can be."""
    rows = INPUTS.assign(answer=1, correct=INPUTS["count"] == 1, exact_trace=None)
    return estimated_from(STUDIES["behavior"], nonthinking={"behavior.csv": rows})


def guesses(share):
    """Labels of `INPUTS` that are right in this share of the blocks, and else as far off as a random one."""
    return INPUTS["count"].where(share_of_blocks(INPUTS, share), (INPUTS["count"] + 1) % 5 + 1)


def probed(count=1.0, index=1.0, position=0.2, means=(1, 2, 3, 4, 5), spreads=(0.1,) * 5):
    """The geometry study's tables, for probes with these accuracies and answer states that lie on a line."""
    shares = {"final count": count, "running index": index}
    baselines = {"shuffled": guesses(0.2), "untrained": guesses(0.2), "position_only": guesses(position)}
    rows = [
        INPUTS.assign(target=target, probe=probe, layer=1, label=INPUTS["count"], prediction=guesses(s), **baselines)
        for target, s in shares.items()
        for probe in ("ncc", "ridge")
    ]
    labels, blocks = INPUTS[["count", "block"]].to_numpy().T
    states = np.random.default_rng(0).normal(np.take(means, labels - 1), np.take(spreads, labels - 1), (2, len(labels)))
    ratios = noise_ratios(list(adjacent_noise(*(States(split[:, None], labels, blocks) for split in states)).values()))
    return {
        "geometry.csv": pd.concat(rows),
        "geometry_selection.csv": pd.DataFrame(
            {"target": shares.keys(), "layer": 1, "cross_validated": 1, "chosen": True}
        ),
        "geometry_noise_ratio.csv": pd.DataFrame(
            {"target": "final count", "layer": 1, "part": part} | asdict(ratio) for part, ratio in ratios.items()
        ),
    }


@case
def probes(thinking=(), nonthinking=()):
    """Each mode's settings for `probed`, as pairs."""
    tables = {"thinking": probed(**dict(thinking)), "nonthinking": probed(**dict(nonthinking))}
    return estimated_from(STUDIES["geometry"], **tables)


@case
def transfers(thinking=0.9, position=0.2, cka=0.99):
    """Thinking keeps this accuracy on other needles, and Non-thinking keeps half."""

    def tables(on_flowers):
        keys = {"target": "final count", "layer": 1, "label": INPUTS["count"], "position_only": guesses(position)}
        rows = [
            INPUTS.assign(**keys, variant=variant, probe=probe, prediction=guesses(share))
            for variant, share in {"as fitted": 1, "flower": on_flowers}.items()
            for probe in ("ncc", "logistic")
        ]
        alike = {"target": "running index", "variant": "no cue", "value": cka, "low": cka - 0.01, "high": cka, "n": 50}
        return {"transfer.csv": pd.concat(rows), "transfer_cka.csv": pd.DataFrame([alike])}

    return estimated_from(STUDIES["transfer"], thinking=tables(thinking), nonthinking=tables(0.5))


EARLY, LATE, PEAKED = (0.1, 0.9, 0.9, 0.9, 0.9), (0.1, 0.1, 0.1, 0.9, 0.9), (0.1, 0.9, 0.6, 0.3, 0.3)


@case
def training(successor=EARLY, targeted=LATE, count=EARLY, accuracy=LATE, index=PEAKED, position=0.2):
    """Curves over five checkpoints."""

    def curve(values, **keys):
        steps = pd.DataFrame({"step": range(0, 500, 100), "value": values, "n": 100, **keys})
        return steps.assign(low=steps["value"] - 0.05, high=steps["value"] + 0.05)

    curves = [
        curve(successor, study="heads", measure="top_score", score="U_h"),
        curve(targeted, study="heads", measure="top_score", score="T_h"),
        curve(accuracy, study="behavior", measure="accuracy"),
    ]
    for target, values in {"final count": count, "running index": index}.items():
        for measure, own in {"by_layer": values, "cross_validated": values, "is_chosen": 1}.items():
            curves.append(curve(own, study="geometry", measure=measure, target=target, layer=1))
    by_position = INPUTS.assign(label=INPUTS["count"], position_only=guesses(position))
    by_position = by_position.assign(at_peak=guesses(max(index[1:-1])), at_end=guesses(index[-1]), peak_step=100)
    tables = {"dynamics.csv": pd.concat(curves, ignore_index=True), "dynamics_position.csv": by_position}
    return estimated_from(STUDIES["dynamics"], thinking=tables)


@case
def in_series(restored=0.0, retrieval=0.3, answer=0.5, together=0.5, controls=()):
    """Errors with the needles restored, and then with the retrieval, the answer's state or both cut.

    `controls` pairs conditions with their errors, where an orthogonal removal changes those.
    """
    errors = {"O": 0.6, "S Ra Aa": together} | dict.fromkeys(["S", "S Ro", "S Ao", "S Ro Ao"], restored)
    errors |= dict.fromkeys(["S Ra", "S Ra Ao"], retrieval) | dict.fromkeys(["S Aa", "S Ro Aa"], answer)
    errors |= dict(controls)
    rows = pd.concat(INPUTS.assign(condition=name, error=error, stages="") for name, error in errors.items())
    return estimated_from(STUDIES["serial"], nonthinking={"serial.csv": rows})
