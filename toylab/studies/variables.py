"""Which algorithm does the model run? Each variable that the task states is looked for, swapped, and followed.

1. Draw pairs that tell the variable from its rivals: from the selection split to learn and to choose, and from the
   evaluation split to report.
2. Learn a subspace for each place, layer and rank, and choose one. It may lie in the token's embedding, in the stream
   or in recurrent states.
3. Hold it against the controls, and see that a swap between inputs of the same value leaves all else as it was.
4. Swap once, and let the model write on.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

import pandas as pd
import torch

from toylab.errors import UserError
from toylab.report.panels import Panels
from toylab.reporting import doing
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    estimates,
    facets,
    intervals,
    matching,
    measured,
    stack,
    wording,
)
from toylab.study.claims import Verdict
from toylab.subject.resuming import ALL_STATES, CleanRuns
from toylab.tasks import Example, Variable
from toylab.variables import evidence, writing_on
from toylab.variables.alignment import RANKS, STEPS, Sample, Spot, States, Subspace, earliest, search
from toylab.variables.drawing import Drawer, Drawn

__all__ = ["Variables", "is_carried", "is_held", "is_recomputed"]

TRIALS, SEARCH, ALIKE = "variables.csv", "variables_search.csv", "variables_alike.csv"
WRITING, STATES, CHOSEN = "variables_writing.csv", "variables_states.csv", "variables_chosen.jsonl"
VERDICTS, SUMMARY = "variables_verdicts.csv", "variables_summary.csv"
SITES = ("embed", "resid_post", "state")
SITE_WORDS = {
    "embed": "the token's own embedding",
    "resid_post": "the stream after L{}",
    "state": "the recurrent state of L{}",
    ALL_STATES: "the recurrent states of all layers",
}
TO_LEARN, TO_CHOOSE, TO_REPORT = 6, 2, 3
"""How many pairs each takes, in multiples of `study.pairs`."""
MOST_COLOURS = 12


def is_held(variable: str, text: str, **claim: Any) -> Claim:
    """The claim that the model holds a variable. The keywords are those of `Claim`."""
    main, *rivals = evidence.rules(variable)
    claim.setdefault("phrase", "the share of pairs in which a swap of its subspace gives what is expected")
    return Claim(text, main.measure, above=main.above, beyond=rivals, **claim)


def is_carried(variable: str, text: str, **claim: Any) -> Claim:
    """The claim that a swapped value lasts beyond the next step, in the state and not only in the text."""
    lasts, in_state, _ = writing_on.rules(variable)
    claim.setdefault("phrase", "the share of swapped traces whose second step still follows the swap")
    return Claim(text, lasts.measure, above=lasts.above, beyond=[in_state], **claim)


def is_recomputed(variable: str, text: str, **claim: Any) -> Claim:
    """The claim that the step after a swapped one goes back to the input's own value."""
    *_, undone = writing_on.rules(variable)
    claim.setdefault("phrase", "the share of swapped traces whose second step is their own again")
    return Claim(text, undone.measure, above=undone.above, **claim)


class Variables(Study):
    name = "variables"
    title = "Causal variables"
    explains = "which variables the model holds"
    usual_for_runs_only = True
    selection_tables = (SEARCH,)
    measures: ClassVar = {
        **evidence.MEASURES,
        **writing_on.MEASURES,
        **Measure.each(
            ["variable"],
            stays_put="share of right predictions that outlast a swap from another input with the same value",
            chosen_layer="layer of the chosen subspace",
            chosen_rank="rank of the chosen subspace",
        ),
    }

    def check(self, context: Context) -> None:
        context.subject  # noqa: B018  A model that only generates says so first.
        names = [variable.name for variable in context.task.causal_variables()]
        if not names:
            raise NotMeasurable("The task states no variable. Give it a method causal_variables.")
        if len(set(names)) < len(names):
            raise UserError(f"The task's variables are {', '.join(names)}. Give each a name of its own.")

    def measure(self, context: Context) -> Tables:
        splits = [*_divided(context.examples("selection")), context.examples("evaluation")]
        runs, untrained = context.subject.clean_runs(_sites(context)), None
        if context.untrained and not context.brief:
            with context.attempt("The control of the untrained model"):
                untrained = context.untrained().clean_runs(_sites(context))
        found: list[Tables] = []
        for variable in context.task.causal_variables():
            with doing(variable.name), context.attempt(f"The variable {variable.name}"):
                tables = _examined(context, variable, splits, runs, untrained)
                found.append({name: rows.assign(variable=variable.name) for name, rows in tables.items()})
        if not found:
            reasons = " ".join(context.notes)
            context.notes.clear()  # They would be said twice.
            raise NotMeasurable(reasons)
        return {name: stack([tables[name] for tables in found if len(tables[name])]) for name in found[0]}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for chosen in tables[CHOSEN].to_dict("records"):
            own = {"variable": chosen["variable"]}
            yield from evidence.estimates_of(matching(tables[TRIALS], own), chosen["variable"], chosen["is_output"])
            yield measured("chosen_layer", intervals.without_interval(chosen["layer"]), **own)
            yield measured("chosen_rank", intervals.without_interval(chosen["rank"]), **own)
        yield from estimates(tables.get(ALIKE, pd.DataFrame()), "stays_put", intervals.proportion, by="variable")
        yield from writing_on.estimates_of(tables.get(WRITING, pd.DataFrame()))

    def derive(self, results: Results) -> Tables:
        return {VERDICTS: _verdicts(results)}

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        for variable, own in _of_group(results, group):
            if (held := own[own["verdict"] == Verdict.HOLDS]).empty:
                continue
            accuracies = results.per_run("interchange_accuracy", variable=variable).set_index("run")["value"]
            works = wording.share(accuracies[held["run"]].mean())
            spots = held[["rank", "spot"]].drop_duplicates()
            where = f"{wording.counted(spots['rank'].iloc[0], 'dimension')} of {spots['spot'].iloc[0]}"
            if len(spots) > 1:
                where = f"at most {wording.counted(spots['rank'].max(), 'dimension')}, chosen for each seed"
            yield (
                f"The model holds {own['text'].iloc[0]}{_in_seeds(len(held), len(own))}, in {where}: swapping that in "
                f"from another input changes the output as expected in {works} of pairs."
            )
            for fate, count in held["after_the_swap"].value_counts().items():
                if fate not in tuple(Verdict):
                    yield f"The swapped value is {fate}{_in_seeds(count, len(own))}."

    def doubts(self, results: Results, group: str) -> Iterator[str]:
        for _, own in _of_group(results, group):
            text, is_held = own["text"].iloc[0], own["verdict"] == Verdict.HOLDS
            is_output = matching(results.table(CHOSEN), {"text": text})["is_output"].any()
            if len(others := own[~is_held]):
                verdicts = " or ".join(others["verdict"].unique())
                searched = "No subspace before the last layer" if is_output else "No subspace"
                yield f"{searched} was shown to hold {text}{_in_seeds(len(others), len(own))} ({verdicts})."
            if count := (own["after_the_swap"] == Verdict.UNDECIDED).sum():
                yield f"Whether {text} is carried or worked out anew is undecided{_in_seeds(count, len(own))}."
            if is_held.any() and is_output:
                yield f"As {text} is what is written next, its swap may only copy an output that is already settled."

    def show(self, results: Results) -> Iterator[Block]:
        verdicts = _verdicts(results)
        shown = verdicts[["run", "text", "spot", "rank", "verdict", "after_the_swap"]].astype(str)
        yield Table(
            "What each model holds",
            shown.rename(columns={"text": "variable", "spot": "where"}).rename(columns=charts.words),
            VERDICTS,
            "A variable holds if swapping its subspace gives what the algorithm expects in over half of the held-out "
            "pairs, and no control explains that as well.",
            remarks=list(verdicts["remark"]),
        )
        yield Chart(
            "variables_controls",
            "The learnt subspace, and its controls",
            "Each bar is the share of held-out pairs that give what the algorithm expects. The natural change moves "
            "the state only as real states move: if it fails, the subspace may wake a dormant pathway.",
            SUMMARY,
            facets(_beside_controls(results), "accuracy", "control", col="variable", kind="bars", share=True),
        )
        yield Chart(
            "variables_search",
            "Interchange accuracy by layer and rank",
            "On the selection pairs, as a mean over seeds. The smallest rank within 0.02 of the best is chosen, at its "
            "earliest layer. A cell that could not be chosen was learnt for fewer steps, and may be a little low.",
            SEARCH,
            _search_figure(results),
        )
        yield Chart(
            "variables_states",
            "The states in the chosen subspace, coloured by the variable",
            "Held-out inputs, in each group's first run, along the subspace's two main axes. For rank 1, the second "
            "axis is the main one outside it. Values that are no numbers are numbered, the commonest first.",
            STATES,
            _states_figure(results),
        )
        if len(results.select("next_step")):
            known = results.pooled.dropna(subset="value")
            shares = {name: charts.words(name) for name in writing_on.SHARES}
            yield Chart(
                "variables_writing",
                "Writing on after one swap",
                "The swap is in the earliest layer where it works. The first bar is the share of next steps that "
                "follow it, and the others are shares of those. A state that is carried goes on, and one that is "
                "worked out anew goes back. Text alone forces the same next step with no swap.",
                SUMMARY,
                facets(known, shares, "measure", col="variable", kind="bars", share=True, xlabel=" ", ylabel="share"),
            )
        if len(rows := results.select("stays_put")):
            yield Table("Whether all else stays put", charts.readable(rows, ["group", "variable"]), SUMMARY)


# Measuring.


def _divided(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Three quarters to learn on, and a quarter to choose on: whole groups, if there are enough."""
    groups = list(dict.fromkeys(example.group for example in examples))
    numbers = [groups.index(example.group) for example in examples] if len(groups) >= 4 else range(len(examples))
    numbered = list(zip(numbers, examples, strict=True))
    return [each for number, each in numbered if number % 4], [each for number, each in numbered if not number % 4]


def _examined(
    context: Context,
    variable: Variable,
    splits: Sequence[Sequence[Example]],
    runs: CleanRuns,
    untrained: CleanRuns | None,
) -> Tables:
    size = context.settings.pairs
    learning, choosing, reporting = (Drawer(context.task, variable, examples) for examples in splits)
    to_learn, to_report = learning.differing(TO_LEARN * size), reporting.differing(TO_REPORT * size)
    training = Sample.read(runs, to_learn, _spots(context, variable, to_learn))
    # A token that is always the same has nothing to swap in its embedding.
    if not (spots := [spot for spot in training.bases if training.differences(spot).any()]):
        raise NotMeasurable("Wherever it is searched for, each base and its source have the same state.")
    selection = Sample.read(runs, choosing.differing(TO_CHOOSE * size), spots)
    subspace, tried = search(training, selection, RANKS, STEPS)

    spot = subspace.spot
    evaluation = Sample.read(runs, to_report, [spot])
    values = [(pair.base_value, pair.source_value) for pair in to_learn]
    trials = evidence.trials(subspace, training, evaluation, STEPS, values, untrained)
    chosen = {"text": variable.text, "is_output": variable.is_output, **spot._asdict(), "rank": len(subspace.basis)}
    first = earliest(subspace, tried, training, STEPS)
    written = writing_on.write_on(context.subject.remembering(), context.task, runs, first, to_report)
    return {
        TRIALS: trials,
        SEARCH: tried,
        CHOSEN: pd.DataFrame([chosen | {"basis": subspace.basis.tolist()}]),
        ALIKE: evidence.stays_put(runs, subspace, reporting.alike(TO_REPORT * size)),
        STATES: _coordinates(subspace, evaluation.sources[spot], to_report),
        WRITING: written.assign(layer=first.spot.layer),
    }


def _sites(context: Context) -> list[tuple[str, int]]:
    """The sites and layers to search. If `study.layers` names some, the embeddings are not among them."""
    subject = context.subject
    swept = context.swept_layers() if context.settings.layers else [0, *subject.layers]
    sites = [(site, layer) for site in SITES for layer in subject.layers_with(site) if layer in swept]
    # Each recurrent layer carries its own state on, so they may share a variable that none of them holds alone.
    recurrent = subject.layers_with("state")
    if len(recurrent) > 1 and set(recurrent) <= set(swept):
        sites.append((ALL_STATES, recurrent[-1]))
    return sites


def _spots(context: Context, variable: Variable, pairs: Sequence[Drawn]) -> list[Spot]:
    """The stream after the last layer reaches no later token, and holds the output in any model."""
    spots: list[Spot] = []
    for place, (site, layer) in product(variable.places, _sites(context)):
        predicts = any(len(pair.base.tokens) - 1 in pair.in_base[place] for pair in pairs)
        is_last = (site, layer) == ("resid_post", context.subject.layers[-1])
        if not is_last or (predicts and not variable.is_output):
            spots.append(Spot(site, place, layer))
    if not spots:
        raise NotMeasurable("Only the last layer is to be searched, and it could show nothing.")
    return spots


def _coordinates(subspace: Subspace, states: States, pairs: Sequence[Drawn]) -> pd.DataFrame:
    """The sources' states along the subspace's two main axes; or along its only one, and the main one outside it."""
    basis, states = subspace.basis, states.flatten(1)
    states = states - states.mean(dim=0)
    inside = states @ basis.T @ basis
    axes = [_main_axes(inside)[: len(basis)], _main_axes(states - inside)]
    x, y = torch.cat(axes)[:2] @ states.T
    return pd.DataFrame({"value": [str(pair.source_value) for pair in pairs], "x": x, "y": y}).drop_duplicates()


def _main_axes(centred: torch.Tensor) -> torch.Tensor:
    return torch.linalg.svd(centred, full_matrices=False).Vh


# Showing.


def _verdicts(results: Results) -> pd.DataFrame:
    """A row for each run and variable."""
    rows = []
    for chosen in results.table(CHOSEN).to_dict("records"):
        keys = {"run": chosen["run"], "variable": chosen["variable"]}
        found = matching(results.estimates, keys)
        verdict, remark = evidence.verdict(found)
        if chosen["is_output"]:
            remark += " It is what is written next, so no pair tells it from a copy of the source's output."
        spot = f"{SITE_WORDS[chosen['site']].format(chosen['layer'])} at {charts.words(chosen['place'])}"
        about = {"text": chosen["text"], "spot": spot, "rank": chosen["rank"]}
        fate = writing_on.fate(found) if verdict == Verdict.HOLDS else Verdict.NOT_MEASURED.value
        rows.append(keys | about | {"verdict": verdict.value, "after_the_swap": fate, "remark": remark.strip()})
    columns = ["run", "variable", "text", "spot", "rank", "verdict", "after_the_swap", "remark"]
    return pd.DataFrame(rows, columns=columns)


def _of_group(results: Results, group: str) -> list[tuple[Any, pd.DataFrame]]:
    """Each variable, with its verdicts in a group's runs."""
    verdicts = _verdicts(results)
    runs = [run.name for run in results.runs if run.group == group]
    return list(verdicts[verdicts["run"].isin(runs)].groupby("variable", sort=False))


def _in_seeds(count: int, seeds: int) -> str:
    return f" in {count} of {seeds} seeds" if seeds > 1 else ""


def _beside_controls(results: Results) -> pd.DataFrame:
    learnt = results.select("interchange_accuracy").assign(control="learnt subspace")
    return pd.concat([learnt, results.select("control_accuracy")]).assign(measure="accuracy")


def _search_figure(results: Results) -> Panels:
    rows = results.table(SEARCH)
    rows = rows.assign(group=rows["run"].map({run.name: run.group for run in results.runs}))
    rows = rows.replace({"site": {"embed": "resid_post"}})  # They are the stream after no layer.
    parts = list(rows.groupby(["group", "variable", "site", "place"], sort=False))
    figure, panels = charts.wrapped_grid(len(parts))
    for axes, ((group, variable, site, place), own) in zip(panels, parts, strict=True):
        cells = own.pivot_table(index="rank", columns="layer", values="accuracy")
        charts.heatmap(axes, cells, top=1, numbers=True, quantity="interchange accuracy")
        charts.label(axes, f"{group}: {variable}\n{site} at {place}")
    return figure


def _states_figure(results: Results) -> Panels:
    groups = {run.name: run.group for run in results.first_runs()}
    rows = results.table(STATES)
    parts = list(rows[rows["run"].isin(groups)].groupby(["run", "variable"], sort=False))
    figure, panels = charts.wrapped_grid(len(parts), height=3.2)
    for axes, ((run, variable), own) in zip(panels, parts, strict=False):
        label = pd.to_numeric(own["value"], errors="coerce")
        if label.isna().any():
            commonest = own["value"].value_counts().index[:MOST_COLOURS]
            label = own["value"].map({value: number for number, value in enumerate(commonest, start=1)})
        charts.classes(axes, own.assign(label=label).dropna(subset="label"), "x", "y")
        charts.label(axes, f"{groups[str(run)]}: {variable}", "first axis", "second axis")
    return figure
