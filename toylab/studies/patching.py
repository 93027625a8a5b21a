"""Where does the difference between two inputs lie? Clean states, put into a corrupted run one place at a time."""

from collections.abc import Iterator
from typing import ClassVar

from toylab.circuits import patch_layers
from toylab.study import (
    Block,
    Chart,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Study,
    Tables,
    charts,
    estimates,
    facets,
    intervals,
    stack,
)
from toylab.tasks import contrasts_of

ROWS = "patching.csv"
CONTRASTS = "patching_contrasts.jsonl"
KEYS = ("contrast", "place", "layer")


class Patching(Study):
    name = "patching"
    title = "Activation patching"
    teacher_forced = True
    measures: ClassVar = {"restored": Measure("share of the clean run's logit difference that is restored", by=KEYS)}

    def measure(self, context: Context) -> Tables:
        subject = context.subject
        frames = []
        for contrast in contrasts_of(context.task, "evaluation", context.settings.pairs):
            with context.attempt(f"The contrast {contrast.name}"):
                rows = patch_layers(subject, *contrast.columns, spans=contrast.spans)
                frames.append(rows.assign(contrast=contrast.name, description=contrast.description))
        if not frames:
            raise NotMeasurable("The model tells no kind of pair apart, so there is nothing to restore.")
        rows = stack(frames)
        return {ROWS: rows.drop(columns="description"), CONTRASTS: rows[["contrast", "description"]].drop_duplicates()}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        return estimates(tables[ROWS], "restored", intervals.bootstrap_mean, by=KEYS)

    def show(self, results: Results) -> Iterator[Block]:
        for about in results.table(CONTRASTS).drop_duplicates("contrast").itertuples():
            where = {"contrast": about.contrast}
            yield Chart(
                f"patching_{about.contrast}",
                f"Patching the residual stream: {charts.words(about.contrast)}",
                f"{about.description} The corrupted run gets the clean run's states at one span, after one layer. "
                "Each span is patched whole, so spans may share tokens, the last one among them. "
                "At 0 it is unchanged, and at 1 it prefers the clean prediction as much as the clean run does.",
                "patching_summary.csv",
                facets(results, "restored", x="layer", hue="place", where=where, ylabel="share restored"),
            )
