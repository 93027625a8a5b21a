"""Can the running index and the final count be read from the residual stream, beyond what position gives away?

1. Read each target's states in every layer, teacher-forced, in passages of mixed length if the task can resize them.
2. Choose a layer by cross-validation on the selection split.
3. Fit three probes there, and in every other layer, and test them on the evaluation split.
4. Hold each against three baselines: shuffled labels, position alone, and the untrained model.
5. Describe the layout: principal components, and the noise between adjacent labels (Eq. 1).

Mixed lengths would add noise of their own to the final count, so that is measured at the passages' own length. With
no trace, where claims rest on it, it gets three times the blocks.

In brief, as at each checkpoint, there is only the nearest-centroid classifier (NCC), with no baselines and no layout.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import ClassVar

import pandas as pd

from toylab.methods import intervals, probes
from toylab.methods.probes import Probe, States
from toylab.papers.counting.methods.findings import MARGIN, RATIO_MARGIN, Mode, nonthinking, stored_estimates, thinking
from toylab.papers.counting.methods.geometry import (
    adjacent_noise,
    along_class_means,
    noise_ratios,
    principal_components,
)
from toylab.papers.counting.methods.states import (
    FINAL_COUNT,
    RUNNING_INDEX,
    TARGETS,
    Sample,
    counted_span,
    mixes_lengths,
    position_only,
    probed_examples,
    read_samples,
    sample_size,
    with_more_blocks,
)
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    StatesKept,
    Study,
    Table,
    Tables,
    charts,
    facets,
    matching,
    measured,
    stack,
    wording,
)
from toylab.subject import Subject
from toylab.tasks import SPLITS, Span

PREDICTIONS = "geometry.csv"
SELECTION = "geometry_selection.csv"
COMPONENTS = "geometry_pca.csv"
NOISE = "geometry_noise.csv"
NOISE_PARTS = "geometry_noise_parts.csv"
NOISE_RATIOS = "geometry_noise_ratio.csv"
VERDICTS = "geometry_probes.csv"

PROBES: tuple[Probe, ...] = ("ncc", "logistic", "ridge")
BASELINES = {"shuffled": "shuffled labels", "position_only": "position alone", "untrained": "the untrained model"}
"""Each baseline's column, and its words."""
Splits = tuple[Sample, Sample]
"""The states to fit, and those held out."""


def _probe(mode: Mode, target: str, probe: str = "ncc") -> Quantity:
    return mode("chosen_layer", target=target, probe=probe, readout="probe")


def _beats(baseline: str, mode: Mode, target: str, probe: str = "ncc") -> Rule:
    gain = mode("gain", target=target, probe=probe, readout=baseline)
    return Rule(f"The probe beats {BASELINES[baseline]}", gain, above=0)


def _suggests_jitter(results: Results, group: str) -> str:
    by_position = results.select("chosen_layer", group=group, target=FINAL_COUNT, probe="ncc", readout="position_only")
    if (by_position["value"] > 0.9).all():
        return "study.mixed_lengths=true and task.trace=jittered part the count from position"
    return "the state may hold it as the trace's length, unless task.trace=jittered"


HOLDS_COUNT = Claim(
    "After a trace, the answer query holds the count",
    _probe(thinking, FINAL_COUNT),
    above=0.5,
    beyond=[_beats(baseline, thinking, FINAL_COUNT) for baseline in BASELINES],
    caveat=_suggests_jitter,
    id="answer_query_holds_count",
    phrase="how often a probe reads the count at the answer query",
    paper="0.99",
)
EASIER_WITH_THINKING = replace(
    HOLDS_COUNT,
    text="The final count is easier to decode with Thinking",
    minus=_probe(nonthinking, FINAL_COUNT),
    above=0,
    margin=MARGIN,
    id="count_easier_with_thinking",
    phrase="how much more often a probe reads the count with Thinking",
    paper="0.75 (99% against 24%)",
)
COUNT_OVER_INDEX = replace(
    HOLDS_COUNT,
    text="Thinking separates the final count better than the running index",
    minus=_probe(thinking, RUNNING_INDEX),
    above=0,
    margin=MARGIN,
    id="count_clearer_than_index",
    phrase="how much more often a probe reads the final count than the running index",
    paper="0.68 (99% against 31%)",
)
NEEDLES_HOLD_INDEX = Claim(
    "Needle states encode the running index",
    _probe(nonthinking, RUNNING_INDEX, "ridge"),
    above=0.5,
    beyond=[_beats(baseline, nonthinking, RUNNING_INDEX, "ridge") for baseline in BASELINES],
    id="needles_hold_index",
    phrase="how well a line through the needles' states predicts their index (R squared)",
    paper="R squared 0.91 and 0.83",
)
COMPACT = Claim(
    "Trace items hold the running index more compactly than needles do",
    _probe(thinking, RUNNING_INDEX),
    minus=_probe(nonthinking, RUNNING_INDEX),
    above=0,
    margin=MARGIN,
    beyond=[_beats(baseline, thinking, RUNNING_INDEX) for baseline in BASELINES],
    id="items_are_compact",
    phrase="how much more often a probe reads the index from trace items than from needles",
    main=True,
    paper="0.52 (98% against 46%)",
)
NOISE_GROWS = Claim(
    "Without a trace, larger counts are harder to tell apart",
    nonthinking("noise_ratio", target=FINAL_COUNT, part="noise"),
    above=1,
    margin=RATIO_MARGIN,
    needs=[_beats("shuffled", nonthinking, FINAL_COUNT)],
    beyond=[_beats("position_only", nonthinking, FINAL_COUNT), _beats("untrained", nonthinking, FINAL_COUNT)],
    id="noise_grows",
    phrase="how many times noisier large counts are than small ones",
    paper="7.9 and 8.6",
)
MEANS_CLOSE_IN = Claim(
    "That is mainly because their means close in",
    nonthinking("noise_ratio", target=FINAL_COUNT, part="closing over spreading"),
    above=1,
    margin=RATIO_MARGIN,
    needs=NOISE_GROWS.needs,
    beyond=[replace(NOISE_GROWS.rule, text="The noise grows"), *NOISE_GROWS.beyond],
    id="means_close_in",
    phrase="how many times faster the counts' means close in than their spread grows",
    paper="separation 0.06 and 0.11, spread 0.65 and 1.25",
)


class Geometry(Study):
    name = "geometry"
    title = "Count representations"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True
    teacher_forced = True
    selection_tables = (SELECTION,)
    in_paper: ClassVar = {"geometry_noise": "Eq. 1 and Figure 7", "geometry_noise_ratio": "Appendix C.2"}
    measures: ClassVar = {
        **Measure.each(
            ["target", "layer"],
            cross_validated="balanced accuracy of NCC, cross-validated on the selection split",
            is_chosen="whether cross-validation chooses the layer",
        ),
        **Measure.each(
            ["target", "layer", "probe", "readout"],
            by_layer="balanced accuracy, or R squared for ridge",
            gain_by_layer="the probe's score minus a baseline's",
        ),
        **Measure.each(
            ["target", "probe", "readout"],
            chosen_layer="balanced accuracy, or R squared for ridge, at the chosen layer",
            gain="the probe's score minus a baseline's, at the chosen layer",
        ),
        **Measure.each(
            ["target", "label"],
            relative_noise="the spread within two adjacent labels over the separation of their means",
            spread="the standard deviation within two adjacent labels",
            separation="the distance between the means of two adjacent labels",
        ),
        "noise_ratio": Measure("the highest labels over the lowest", by=["target", "part"]),
    }

    def states_kept(self, context: Context, layers: int) -> StatesKept:
        tokens = sample_size(context, "selection") + sample_size(context, "evaluation")
        return StatesKept(in_memory=2 * layers * tokens)  # The untrained model's too.

    def measure(self, context: Context) -> Tables:
        if len({example.labels["count"] for example in context.examples("selection")}) < 2:
            raise NotMeasurable("The task has a single count, so there is nothing to decode.")
        untrained = {}
        if not context.brief:
            with context.attempt("The untrained-model baseline"):
                if context.untrained is None:
                    raise NotMeasurable("There is no untrained copy of this model.")
                untrained = _read_splits(context, context.untrained())

        parts = defaultdict(list)
        for target, (fit, held_out) in _read_splits(context, context.subject).items():
            parts[SELECTION].append(_selection(fit).assign(target=target))
            predictions = _predictions(fit, held_out, untrained.get(target), context.brief)
            parts[PREDICTIONS].append(predictions.assign(target=target))
            if context.brief:
                continue
            for_noise = _at_own_length(context) if target == FINAL_COUNT and mixes_lengths(context) else (fit, held_out)
            for layer in fit.layers:
                points = _components(fit.layers[layer], held_out.layers[layer], held_out.tokens)
                noise = _noise(*(sample.layers[layer] for sample in for_noise))
                for file, rows in {COMPONENTS: points, **noise}.items():
                    parts[file].append(rows.assign(target=target, layer=layer))
        return {file: stack(tables) for file, tables in parts.items()}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        selection = tables[SELECTION]
        for row in selection.itertuples():
            keys = {"target": row.target, "layer": row.layer}
            yield measured("cross_validated", intervals.without_interval(row.cross_validated), **keys)
            yield measured("is_chosen", intervals.without_interval(row.chosen), **keys)

        chosen = selection[selection["chosen"]].set_index("target")["layer"]
        for (target, probe, layer), rows in tables[PREDICTIONS].groupby(["target", "probe", "layer"], sort=False):
            yield from _probe_estimates(rows, target, probe, layer, is_chosen=layer == chosen[target])

        for target, layer in chosen.items():
            noise, parts, ratios = (
                matching(tables.get(file, pd.DataFrame()), {"target": target, "layer": layer})
                for file in (NOISE, NOISE_PARTS, NOISE_RATIOS)
            )
            yield from stored_estimates(noise, "relative_noise", by=["label"], target=target)
            for part in ("spread", "separation"):
                yield from stored_estimates(matching(parts, {"part": part}), part, by=["label"], target=target)
            yield from stored_estimates(ratios, "noise_ratio", by=["part"], target=target)

    def derive(self, results: Results) -> Tables:
        return {VERDICTS: _probe_verdicts(results)}

    def findings(self, results: Results, group: str) -> Iterator[str]:
        keys = {"group": group, "target": FINAL_COUNT, "probe": "ncc"}
        accuracy = results.select("chosen_layer", **keys, readout="probe")
        if not wording.has_value(accuracy):
            return
        layer = wording.detail(results, "chosen_layer", **keys, readout="probe")
        rivals = [BASELINES[name] for name in _unbeaten(results.select("gain", **keys))]
        verdict = f"which is no better than {' or '.join(rivals)}" if rivals else "which beats every baseline"
        share = wording.percent(accuracy)
        yield f"A probe at the answer query in {layer} reads the count in {share} of cases, {verdict}."

    def show(self, results: Results) -> Iterator[Block]:
        yield from _verdict_tables(results)
        yield Chart(
            "geometry_decoding",
            self.cited("geometry_decoding", "Nearest-centroid decoding across layers"),
            "Teacher-forced states, fitted on the selection split. The probe shows something of its own only where "
            "it lies above all three baselines. In passages of one length, position alone can give both labels.",
            "geometry_summary.csv",
            facets(
                results,
                "by_layer",
                x="layer",
                hue="readout",
                col="target",
                where={"probe": "ncc"},
                share=True,
                ylabel="balanced accuracy",
                height=2.4,
            ),
        )
        yield _components_chart(results, self.cited("geometry_pca", "Count geometry"))
        yield _noise_chart(results, self.cited("geometry_noise", "Relative noise between adjacent counts"))
        if len(ratios := results.select("noise_ratio", target=FINAL_COUNT)):
            yield Table(
                self.cited("geometry_noise_ratio", "How the noise grows with the count"),
                charts.readable(ratios, ["group", "part"], "the highest counts over the lowest"),
                NOISE_RATIOS,
                "Root mean squares over the two highest pairs of adjacent counts, over those of the two lowest. Noise "
                "grows if the separation shrinks or the spread grows; closing over spreading is above 1 if the first "
                "does more.",
            )


class PretrainedGeometry(Geometry):
    tasks = ("needles",)
    claims = (NEEDLES_HOLD_INDEX, COMPACT, NOISE_GROWS, MEANS_CLOSE_IN)
    in_paper: ClassVar = {**Geometry.in_paper, "geometry_decoding": "Figure 15", "geometry_pca": "Figure 23"}


class ToyGeometry(Geometry):
    tasks = ("counting",)
    claims = (HOLDS_COUNT, EASIER_WITH_THINKING, COUNT_OVER_INDEX, *PretrainedGeometry.claims)
    in_paper: ClassVar = {**Geometry.in_paper, "geometry_decoding": "Figure 38", "geometry_pca": "Figure 37"}


def _read_splits(context: Context, subject: Subject) -> dict[str, Splits]:
    fit, held_out = (read_samples(subject, probed_examples(context, split), counted_span(context)) for split in SPLITS)
    return {target: (fit[target], held_out[target]) for target in TARGETS}


def _at_own_length(context: Context) -> Splits:
    """The final count's states."""
    own = replace(context, settings=replace(context.settings, mixed_lengths=False))
    return _read_splits(own if context.has(Span.ITEM) else with_more_blocks(own), context.subject)[FINAL_COUNT]


def _selection(fit: Sample) -> pd.DataFrame:
    """Each layer's cross-validated score, and whether it is chosen."""
    scores = {layer: own["ncc"] for layer, own in probes.cross_validate_by_layer(["ncc"], fit.layers).items()}
    rows = pd.DataFrame(scores.items(), columns=["layer", "cross_validated"])
    return rows.assign(chosen=rows["layer"] == probes.choose_layer(fit.layers, scores))


def _predictions(fit: Sample, held_out: Sample, untrained: Splits | None, brief: bool) -> pd.DataFrame:
    """A row for each layer, probe and held-out token, with the probe's `prediction` and those of its baselines."""
    used: tuple[Probe, ...] = ("ncc",) if brief else PROBES
    columns = {"prediction": probes.predict_by_layer(used, fit.layers, held_out.features)}
    if not brief:
        shuffled = {layer: probes.shuffled(states, seed=layer) for layer, states in fit.layers.items()}
        columns["shuffled"] = probes.predict_by_layer(used, shuffled, held_out.features)
        by_position: probes.Predictions = {probe: position_only(probe, fit.tokens, held_out.tokens) for probe in used}
        columns["position_only"] = dict.fromkeys(fit.layers, by_position)
    if untrained:
        untrained_fit, untrained_held_out = untrained
        columns["untrained"] = probes.predict_by_layer(used, untrained_fit.layers, untrained_held_out.features)

    tables = []
    for layer in fit.layers:
        for probe in used:
            predicted = {column: by_layer[layer][probe] for column, by_layer in columns.items()}
            tables.append(held_out.tokens.assign(layer=layer, probe=probe, **predicted))
    return stack(tables)


def _components(fit: States, held_out: States, tokens: pd.DataFrame) -> pd.DataFrame:
    components, explained = principal_components(fit.features, held_out.features)
    points = tokens.copy()
    points[["pc1", "pc2", "pc3"]] = components
    points[["means_pc1", "means_pc2"]] = along_class_means(fit, held_out.features)
    return points.assign(explained=explained)


def _noise(fit: States, held_out: States) -> Tables:
    """Between one layer's adjacent labels."""
    pairs = adjacent_noise(fit, held_out)
    ratios = noise_ratios(list(pairs.values()))
    return {
        NOISE: pd.DataFrame({"label": label} | asdict(pair.estimate()) for label, pair in pairs.items()),
        NOISE_PARTS: pd.DataFrame(
            {"label": label, "part": part} | asdict(pair.estimate(part))
            for label, pair in pairs.items()
            for part in ("spread", "separation")
        ),
        NOISE_RATIOS: pd.DataFrame({"part": part} | asdict(ratio) for part, ratio in ratios.items()),
    }


def _probe_estimates(rows: pd.DataFrame, target: str, probe: str, layer: int, is_chosen: bool) -> Iterator[Row]:
    """One probe's score in one layer, each baseline's, and the probe's gain over each."""
    score_of = intervals.r_squared if probe == "ridge" else intervals.balanced_accuracy
    gain_of = intervals.r_squared_gain if probe == "ridge" else intervals.balanced_accuracy_gain
    readouts = {"probe": rows["prediction"]} | {name: rows[name] for name in BASELINES if name in rows}
    for readout, predictions in readouts.items():
        keys = {"target": target, "probe": probe, "readout": readout}
        score = score_of(rows["label"], predictions, rows["block"])
        yield measured("by_layer", score, **keys, layer=layer)
        if is_chosen:
            yield measured("chosen_layer", score, **keys, detail=f"L{layer}")
        if readout in BASELINES:
            gain = gain_of(rows["label"], rows["prediction"], predictions, rows["block"])
            yield measured("gain_by_layer", gain, **keys, layer=layer)
            if is_chosen:
                yield measured("gain", gain, **keys)


def _unbeaten(gains: pd.DataFrame) -> list[str]:
    """The baselines over which a probe's gain has no interval above zero."""
    return list(gains.loc[~(gains["low"] > 0), "readout"])


def _probe_verdicts(results: Results) -> pd.DataFrame:
    """Each probe beside its baselines, at the chosen layer and then at each. An unbeaten baseline confounds it."""
    probe_keys = ["group", "target", "probe"]
    rows = []
    for score, gain, keys in (
        ("chosen_layer", "gain", probe_keys),
        ("by_layer", "gain_by_layer", [*probe_keys, "layer"]),
    ):
        gains = results.select(gain).groupby(keys)
        for values, readouts in results.select(score).groupby(keys, sort=False):
            scores = readouts.set_index("readout")
            unbeaten = _unbeaten(gains.get_group(values))
            row = dict(zip(keys, values, strict=True))
            row["layer"] = f"L{row['layer']:g}" if "layer" in keys else "chosen"
            row |= scores.loc["probe", ["value", "low", "high", "n"]].to_dict()
            row |= scores["value"].reindex(list(BASELINES)).to_dict()
            row["verdict"] = "confounded" if unbeaten else "beats its baselines"
            row["unbeaten"] = " ".join(unbeaten)
            rows.append(row)
    return pd.DataFrame(rows)


def _verdict_tables(results: Results) -> Iterator[Table]:
    verdicts = _probe_verdicts(results)
    is_chosen = verdicts["layer"] == "chosen"
    layers = [
        wording.detail(results, "chosen_layer", group=row.group, target=row.target, probe=row.probe, readout="probe")
        for row in verdicts[is_chosen].itertuples()
    ]
    yield Table(
        "Probes at the layer chosen by cross-validation",
        _readable(verdicts[is_chosen].assign(layer=layers)),
        VERDICTS,
        "The baselines are the same probe on shuffled labels, a readout of token position alone, and the same probe "
        "on the untrained model. A probe that does not beat each of them, with an interval above zero, is confounded.",
    )
    yield Table("Probes at every layer", _readable(verdicts[~is_chosen]), VERDICTS, folded=True)


def _readable(verdicts: pd.DataFrame) -> pd.DataFrame:
    quantities = {"ncc": "balanced accuracy", "logistic": "balanced accuracy", "ridge": "R squared"}
    scores = verdicts.assign(measure=verdicts["probe"])
    shown = charts.readable(scores, ["group", "target", "probe", "layer"], quantities)
    for baseline in BASELINES:
        shown[charts.words(baseline)] = [None if pd.isna(value) else f"{value:.3f}" for value in verdicts[baseline]]
    return shown.assign(verdict=verdicts["verdict"].to_numpy())


def _components_chart(results: Results, title: str) -> Chart:
    runs = [run for run in results.first_runs() if len(results.per_run("by_layer", run=run.name))]
    points = results.table(COMPONENTS)
    selection = results.table(SELECTION)
    figure, panels = charts.grid(len(runs), len(TARGETS), height=3.3)
    for run, row in zip(runs, panels, strict=True):
        for target, axes in zip(TARGETS, row, strict=True):
            keys = {"run": run.name, "target": target}
            layer = matching(selection, keys | {"chosen": True})["layer"].item()
            states = matching(points, keys | {"layer": layer})
            charts.classes(axes, states, "means_pc1", "means_pc2")
            heading = f"{run.group}: {target}, L{layer} (n = {len(states)})"
            charts.label(axes, heading, "PC1 of the class means", "PC2 of the class means")
    return Chart(
        "geometry_pca",
        title,
        "Evaluation states of each group's first run, on the first two principal components of the selection split's "
        "class means. Colour is the label, and the numbered means are joined in order. The table also has the "
        "components of the states themselves, which the tokens' identity can dominate.",
        COMPONENTS,
        figure,
    )


def _noise_chart(results: Results, title: str) -> Chart:
    shown = [
        ("relative_noise", RUNNING_INDEX),
        ("relative_noise", FINAL_COUNT),
        ("separation", FINAL_COUNT),
        ("spread", FINAL_COUNT),
    ]
    figure, panels = charts.grid(2, 2, height=2.4)
    for (measure, target), axes in zip(shown, panels.flat, strict=True):
        rows = results.select(measure, target=target)
        charts.lines(axes, rows, "label", share=False)
        charts.label(axes, target, "label n, against n + 1", charts.words(measure))
        typical = rows["value"].quantile(0.9)
        if 0 < typical < float("inf"):
            axes.set_ylim(0, 2 * typical)  # A ratio's interval is unbounded where two means nearly meet.
    return Chart(
        "geometry_noise",
        title,
        "Relative noise is the spread within two adjacent labels over the separation of their means, at the chosen "
        "layer: above 0.5 they overlap widely. The parts are in each model's own units. Axes cut long intervals.",
        "geometry_summary.csv",
        figure,
    )
