"""Do the needles' states, put back into a prompt without needles, bring the count back? Eq. 5.

1. Corrupt each prompt: ordinary text takes the needles' place.
2. After one layer, give the corrupted run the clean run's states at the needles, and see how much error goes.
3. As controls, do so at the needles' ends alone, and at as much ordinary text.
4. In reverse, give the clean run the corrupted states, and see how much error comes.

Each layer and patch costs a pass over each prompt. So in a deep model the needles are restored at a few layers, and at
more where the selection split shows the effect to change most. The other patches get three layers.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import bootstrap_mean
from toylab.papers.counting.methods.findings import nonthinking, without_copy
from toylab.papers.counting.methods.pathway import (
    LEAST_ERROR,
    ORDINARY,
    SCREENED_INPUTS,
    TRIAL,
    PathwayStudy,
    corrupted,
    error_removed,
    expected_counts,
    fullest_inputs,
    in_parts,
    patches,
)
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    Results,
    Row,
    Rule,
    Tables,
    estimates,
    facets,
    outcomes,
    stack,
    sweep,
)
from toylab.subject import Replace
from toylab.tasks import Example, Span

ROWS = "restoration.csv"
COARSE_LAYERS = 5
FINE_LAYERS = 2
CONTROL_LAYERS = 3

CLAIMS = (
    Claim(
        "Shallow needle states restore the count",
        nonthinking("early_effect"),
        above=LEAST_ERROR,
        beyond=[Rule("They do more than ordinary text", nonthinking("early_over_ordinary"), above=0)],
        needs=[Rule("Taking the needles out spoils the count", nonthinking("damage"), above=LEAST_ERROR)],
        caveat=lambda *_: "such a state still holds its token, so this comes close to putting the needle back",
        id="shallow_states_restore",
        phrase="how much error goes when the needles' states are restored after the first layer",
        paper="0.47 to 0.50",
    ),
    Claim(
        "Deep needle states restore less",
        nonthinking("fading"),
        above=LEAST_ERROR,
        needs=["shallow_states_restore"],
        id="deep_states_restore_less",
        phrase="how much more error goes when they are restored early than late",
        paper="0.47 to under 0.05",
    ),
)


class Restoration(PathwayStudy):
    name = "restoration"
    title = "Restoring the needles"
    claims = CLAIMS
    measures: ClassVar = {
        "error": Measure("the expected count's error, |E - N| / N", by=["patch"]),
        "effect": Measure("the error that a patch removes, or adds if it is reversed", by=["patch", "layer"]),
        "damage": "the error without the needles minus with them",
        "early_effect": "the error removed by restoring the needles after the first layer",
        "early_over_ordinary": "the error removed by restoring the needles minus by restoring ordinary text",
        "fading": "the error removed after the first layer minus after the last that later tokens can read",
    }

    def measure(self, context: Context) -> Tables:
        prefixes = outcomes.through_answer_query(context.examples("evaluation"))
        layers = context.swept_layers()
        context.note_reach(layers)
        for_needles, for_controls = _layers_to_try(context, layers)
        parts = in_parts(context, prefixes, len(for_needles))
        rows = stack([_both_ways(context, part, for_needles, for_controls) for part in parts])
        rows["effect"] = rows["effect"].where(rows["layer"].notna())
        rows["reaches"] = rows["layer"].isin(context.subject.reaching_layers)
        return {ROWS: rows}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[ROWS]
        unpatched = rows[rows["layer"].isna()]
        yield from estimates(unpatched, "error", bootstrap_mean, by="patch")
        yield from estimates(rows, "effect", bootstrap_mean, by=["patch", "layer"])

        errors = unpatched.pivot(index=TRIAL, columns="patch", values="error")
        contrasts = {"damage": errors["corrupted"] - errors["clean"]}
        if len(reaching := rows[rows["reaches"]]):
            effects = reaching.pivot(index=TRIAL, columns=["patch", "layer"], values="effect")
            first, last = reaching["layer"].min(), reaching["layer"].max()
            contrasts["early_effect"] = effects["needles", first]
            contrasts["early_over_ordinary"] = effects["needles", first] - effects["ordinary text", first]
            if last > first:
                contrasts["fading"] = effects["needles", first] - effects["needles", last]
        for measure, by_trial in contrasts.items():
            yield from estimates(by_trial.reset_index(name=measure), measure, bootstrap_mean)

    def show(self, results: Results) -> Iterator[Block]:
        effects = without_copy(results.select("effect"), "patch", "needle ends", of="needles")
        yield Chart(
            "restoration",
            "Needle span patching (the paper's Figure 3B)",
            "How much error goes when clean states enter the corrupted prompt, or comes when it is reversed. The "
            "controls are ordinary text, and the needles' ends if a needle has several tokens.",
            "restoration_summary.csv",
            facets(effects, "effect", x="layer", hue="patch", ylabel="error removed, or added"),
        )
        yield Chart(
            "restoration_unpatched",
            "The error with no patch",
            "If the two prompts' bars are alike, the model was not counting, and there is nothing to restore.",
            "restoration_summary.csv",
            facets(results, "error", x="patch", kind="bars", xlabel="prompt", ylabel="error, |E - N| / N"),
        )


def _layers_to_try(context: Context, layers: list[int]) -> tuple[list[int], list[int]]:
    """For the needles, and for the other patches. Both have the first and the last layer that the claims compare."""
    reaching = [layer for layer in layers if layer in context.subject.reaching_layers]
    coarse = context.coarse(reaching, COARSE_LAYERS)
    if coarse == reaching:
        return layers, layers
    removed = error_removed(context, fullest_inputs(context)[:SCREENED_INPUTS], coarse)
    start, stop = max(pairwise(coarse), key=lambda gap: abs(removed[gap[0]] - removed[gap[1]]))
    fine = context.coarse(range(start, stop + 1), FINE_LAYERS + 2)
    return sorted({*coarse, *fine}), context.coarse(coarse, CONTROL_LAYERS)


def _both_ways(
    context: Context, clean: Sequence[Example], layers: Sequence[int], control_layers: Sequence[int]
) -> pd.DataFrame:
    """The corrupted prompts with clean states, and then the clean prompts with corrupted states."""
    corrupt = [corrupted(example) for example in clean]
    needles = [example.positions(Span.NEEDLE) for example in corrupt]
    controls = {
        "needle ends": [example.ends(Span.NEEDLE) for example in corrupt],
        "ordinary text": [example.positions(ORDINARY) for example in corrupt],
    }
    restoring = {("needles", layer): needles for layer in layers}
    restoring |= {(patch, layer): where for patch, where in controls.items() for layer in control_layers}
    spoiling = {("needles, reversed", layer): needles for layer in control_layers}
    restored = sweep(
        context,
        corrupt,
        [({"patch": "corrupted"}, []), *_conditions(patches(context, clean, restoring))],
        outcome=expected_counts,
        against_clean=lambda rows, unpatched: {"effect": unpatched["error"] - rows["error"]},
    )
    spoilt = sweep(
        context,
        clean,
        [({"patch": "clean"}, []), *_conditions(patches(context, corrupt, spoiling))],
        outcome=expected_counts,
        against_clean=lambda rows, unpatched: {"effect": rows["error"] - unpatched["error"]},
    )
    return stack([restored, spoilt])


def _conditions(edits: Mapping[tuple[str, int], Replace]) -> Conditions:
    return [({"patch": patch, "layer": layer}, [edit]) for (patch, layer), edit in edits.items()]
