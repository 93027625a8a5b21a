"""Can a label be read from the states at a span, beyond what position and the tokens themselves give away?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import ClassVar, get_args

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.errors import UserError, unknown_name
from toylab.methods import intervals
from toylab.methods.label_probes import BASELINES, INDEX, Kind, Label, Probing, SpanEnds
from toylab.study import (
    Block,
    Chart,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    StatesKept,
    Study,
    Table,
    Tables,
    charts,
    stack,
)
from toylab.subject import Subject
from toylab.subject.arguments import example_list, require_subject, whole_numbers
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

MOST_CLASSES = 100
"""A label with more values than this is probed for as a number."""
MOST_PANELS = 12
SCORES = {"logistic": "balanced_accuracy", "ridge": "r_squared"}


def probe(
    subject: Subject,
    fit: Sequence[Example],
    held_out: Sequence[Example],
    label: Label,
    span: str = Span.ANSWER_QUERY,
    *,
    kind: Kind = "logistic",
    site: str = "resid_post",
    layers: Sequence[int] | None = None,
    untrained: Subject | None = None,
) -> pd.DataFrame:
    """Fit a linear probe for a label in each layer, and score it on other examples, beside its baselines.

    The baselines are the same probe fitted on `shuffled` labels, a guess from the token's position (`position_only`),
    and the same probe on how often each token has occurred so far and which token this is (`bag_of_tokens`).

    Args:
        subject: The model.
        fit: The examples to fit on, such as the selection split.
        held_out: Other examples to score on. Intervals need five groups among them.
        label: One of the examples' labels; `"index"`, which numbers the runs of the span from 1; or a function of an
            example that gives one number, or one for each run.
        span: The state is read at the last token of each run of this span.
        kind: `"logistic"` takes the label for a class, and `"ridge"` for a number.
        site: Where in a layer to read.
        layers: By default all. Layer 0 is the embedding.
        untrained: The same model before training, for one more baseline. A run has it as `run.untrained`.

    Returns:
        A row for each `layer`, `measure` and `readout`, with its `value`, its 95% interval from `low` to `high`, and
        `n`. The measure `balanced_accuracy`, or `r_squared`, is there for the `probe` and for each baseline. `gain` is
        the probe's lead over its strongest baseline, which `detail` names.

    >>> run = toylab.load_run("reference/counting/thinking")
    >>> fit, held_out = run.task.examples("selection")[:50], run.task.examples("evaluation")[:50]
    >>> scores = toylab.probe(run.subject, fit, held_out, "index", "item_content", layers=[1])
    >>> scores.query("readout == 'position_only'")["value"].item()  # A trace's k-th item always stands in one place.
    1.0
    """
    require_subject(subject)
    if untrained is not None:
        require_subject(untrained)
    if not isinstance(span, str) or not (isinstance(label, str) or callable(label)):
        raise UserError("A probe takes the name of one label, or a function of an example, and the name of one span.")
    if kind not in get_args(Kind):
        raise unknown_name("kind of probe", kind, get_args(Kind))
    known = SpanEnds(example_list(fit, "fit"), span)
    unknown = SpanEnds(example_list(held_out, "held_out"), span)
    if shared := unknown.shared_with(known):
        raise UserError(f"{shared} of the examples to score on are also fitted on. Keep the two apart.")
    chosen = [] if layers is None else list(dict.fromkeys(whole_numbers(layers, "layers")))
    probing = Probing(subject, known, unknown, site, chosen or subject.layers, untrained)
    return pd.DataFrame(_estimates(probing.predictions(label, kind), kind))


def plot_probe(scores: pd.DataFrame) -> Figure:
    """Draw a probe and its baselines, layer by layer.

    Args:
        scores: What `probe` returned.

    Returns:
        The figure, which shows itself in Jupyter.

    >>> run = toylab.load_run("reference/counting/thinking")
    >>> fit, held_out = run.task.examples("selection")[:50], run.task.examples("evaluation")[:50]
    >>> toylab.plot_probe(toylab.probe(run.subject, fit, held_out, "count", kind="ridge")).savefig("probe.png")
    """
    figure, ((axes,),) = charts.grid(1, 1)
    _draw(axes, scores, "The probe and its baselines")
    return figure


def _draw(axes: Axes, scores: pd.DataFrame, title: str) -> None:
    rows = scores[scores["measure"] != "gain"]
    charts.lines(axes, rows, "layer", "readout", share=set(rows["measure"]) == {SCORES["logistic"]})
    charts.label(axes, title)


def _estimates(predictions: pd.DataFrame, kind: str) -> Iterator[Row]:
    """In each layer: the probe's score, each baseline's, and the probe's lead over the strongest of those."""
    score = intervals.r_squared if kind == "ridge" else intervals.balanced_accuracy
    gain = intervals.r_squared_gain if kind == "ridge" else intervals.balanced_accuracy_gain
    for layer, rows in predictions.groupby("layer"):
        truth, blocks = rows["truth"], rows["block"]
        own = {"layer": layer, "measure": SCORES[kind]}
        yield own | {"readout": "probe"} | asdict(score(truth, rows["prediction"], blocks))
        baselines = {name: score(truth, rows[name], blocks) for name in BASELINES if name in rows}
        for name, estimate in baselines.items():
            yield own | {"readout": name} | asdict(estimate)
        if scored := [name for name, estimate in baselines.items() if not math.isnan(estimate.value)]:
            strongest = max(scored, key=lambda name: baselines[name].value)
            lead = gain(truth, rows["prediction"], rows[strongest], blocks)
            yield {"layer": layer, "measure": "gain", "readout": "probe", **asdict(lead), "detail": strongest}


class Probes(Study):
    name = "probes"
    title = "Probes"
    teacher_forced = True
    measures: ClassVar = Measure.each(
        ["label", "span", "layer", "readout"],
        balanced_accuracy="balanced accuracy of a linear readout",
        r_squared="share of the label's variance that a linear readout explains",
        gain="the probe's lead over its strongest baseline",
    )

    def states_kept(self, context: Context, layers: int) -> StatesKept:
        examples = [*context.examples("selection"), *context.examples("evaluation")]
        spans = context.settings.spans or [Span.ANSWER_QUERY.value]
        tokens = max(sum(len(example.ends(span)) for example in examples) for span in spans)
        return StatesKept(in_memory=2 * len(context.settings.layers or range(layers)) * tokens)  # Untrained too.

    def measure(self, context: Context) -> Tables:
        subject = context.subject
        layers = context.swept_layers()
        fit = context.examples("selection")
        held_out = context.examples("evaluation")
        labels = context.settings.labels or _varied_labels(fit)
        if not labels:
            raise NotMeasurable("No label of the task varies. Give its problems one, or use study.labels=[index].")
        untrained = None
        if context.untrained and not context.brief:
            with context.attempt("The baseline of the untrained model"):
                untrained = context.untrained()
        frames = []
        for span in context.settings.spans or [Span.ANSWER_QUERY.value]:
            with context.attempt(f"The span {span}"):
                probing = Probing(
                    subject, SpanEnds(fit, span), SpanEnds(held_out, span), "resid_post", layers, untrained
                )
                for label in labels:
                    with context.attempt(f"The label {label} at {span}"):
                        classes = len({example.labels.get(label) for example in fit})
                        kind: Kind = "logistic" if classes <= MOST_CLASSES else "ridge"
                        rows = probing.predictions(label, kind, baselines=not context.brief)
                        frames.append(rows.assign(label=label, span=span, kind=kind))
        if not frames:
            raise NotMeasurable("None of the labels can be probed for at these spans.")
        return {"probes.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (label, span, kind), rows in tables["probes.csv"].groupby(["label", "span", "kind"], sort=False):
            for row in _estimates(rows, kind):
                yield {"measure": row["measure"], "label": label, "span": span} | row

    def show(self, results: Results) -> Iterator[Block]:
        yield Table(
            "What the probes add to their baselines",
            charts.readable(results.select("gain"), ["group", "label", "span", "layer", "detail"]),
            "probes_summary.csv",
            "Probes are fitted on the selection split and scored on the evaluation split, with the gold output in "
            "place. The lead is over the baseline that scores best there. A lead shows that the label can be read, "
            "and not that the model uses it.",
        )
        curves = list(results.pooled.groupby(["label", "span", "group"], sort=False))[:MOST_PANELS]
        figure, panels = charts.wrapped_grid(len(curves), height=2.4)
        for ((label, span, group), rows), axes in zip(curves, panels, strict=True):
            _draw(axes, rows, f"{label} at {span}\n{group}")
        reading = (
            "The baselines are the probe on shuffled labels, the token's position alone, how often each token has "
            f"occurred so far, and the untrained model. Up to {MOST_PANELS} probes are drawn; the table has them all."
        )
        yield Chart("probes", "Probes and their baselines", reading, "probes_summary.csv", figure)


def _varied_labels(examples: Sequence[Example]) -> list[str]:
    labels = pd.DataFrame([example.labels for example in examples]).drop(columns=["input", INDEX], errors="ignore")
    return [label for label in labels if labels[label].notna().all() and labels[label].nunique() > 1]
