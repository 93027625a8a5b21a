"""Where does the difference between two inputs lie? Clean states, put into a corrupted run one place at a time."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from toylab.circuits import patch_layers
from toylab.errors import NotMeasurable
from toylab.methods.intervals import bootstrap_mean
from toylab.report import Block, Chart
from toylab.study import charts
from toylab.study.results import Results, Tables
from toylab.study.study import Context, Row, Study, measured, stack
from toylab.tasks.pairs import contrasts_of


class Patching(Study):
    name = "patching"
    title = "Activation patching"
    teacher_forced = True
    measures: ClassVar[Mapping[str, str]] = {"restored": "share of the clean run's logit difference that is restored"}

    def measure(self, context: Context) -> Tables:
        subject, frames = context.subject, []
        for contrast in contrasts_of(context.task, "evaluation", context.settings.pairs):
            with context.attempt(f"The contrast {contrast.name}"):
                rows = patch_layers(subject, *contrast.columns, spans=contrast.spans)
                frames.append(rows.assign(contrast=contrast.name, description=contrast.description))
        if not frames:
            raise NotMeasurable("The model tells no kind of pair apart, so there is nothing to restore.")
        rows = stack(frames)
        contrasts = rows[["contrast", "description"]].drop_duplicates()
        return {"patching.csv": rows.drop(columns="description"), "patching_contrasts.jsonl": contrasts}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (contrast, place, layer), rows in tables["patching.csv"].groupby(
            ["contrast", "place", "layer"], sort=False
        ):
            estimate = bootstrap_mean(rows["restored"], rows["block"])
            yield measured("restored", estimate, contrast=contrast, place=place, layer=layer)

    def show(self, results: Results) -> Iterator[Block]:
        for contrast in results.table("patching_contrasts.jsonl").drop_duplicates("contrast").itertuples():
            groups = results.groups_with("restored", contrast=contrast.contrast)
            figure, (panels,) = charts.grid(1, len(groups))
            for group, axes in zip(groups, panels, strict=True):
                rows = results.select("restored", contrast=contrast.contrast, group=group)
                charts.lines(axes, rows, "layer", "place", share=False)
                charts.label(axes, group, y="share restored")
            yield Chart(
                f"patching_{contrast.contrast}",
                f"Patching the residual stream: {charts.words(contrast.contrast)}",
                f"{contrast.description} The corrupted run gets the clean run's states at one span, after one layer. "
                "At 0 it is unchanged, and at 1 it prefers the clean prediction as much as the clean run does.",
                "patching_summary.csv",
                figure,
            )
