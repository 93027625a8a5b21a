"""Do a phrase's tokens carry a tag that says "exists" or "removed"? Section 4.2.2 and Appendix H.13."""

from collections.abc import Iterator

from toylab.methods.intervals import difference
from toylab.report import Block, Chart
from toylab.studies import charts
from toylab.studies.boxes import probing
from toylab.studies.boxes.common import boxes_of, nonthinking, over_guessing, stories_of, too_weak
from toylab.studies.boxes.tags import TOKENS, tag_sample
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, Study, measured, stack
from toylab.tasks.task import SPLITS

MAIN = {"object": "pair", "box_id": "pair", "cumulative": "every_pair"}


class TagProbesStudy(Study):
    name = "tag_probes"
    title = "Probes of tags"
    teacher_forced = True
    claims = (
        Claim(
            "An object's token carries its tag",
            "Figure 7",
            nonthinking("gain", target="object"),
            above=0,
            unless=too_weak,
        ),
        Claim(
            "A box's token carries the tag", "Figure 7", nonthinking("gain", target="box_id"), above=0, unless=too_weak
        ),
        Claim(
            "The box's tag fades in later operations",
            "Figure 8",
            nonthinking("fading", target="box_id"),
            above=0,
            unless=too_weak,
        ),
        Claim(
            "Tags do not accumulate across phrases",
            "accuracy about 0.33",
            nonthinking("gain", target="cumulative"),
            below=0.05,
            unless=too_weak,
        ),
    )

    def measure(self, context: Context) -> Tables:
        probing.check_worlds(context)
        task, frames = boxes_of(context), []
        for token in TOKENS:
            cumulative = token == "box_id" and not context.brief
            selection, evaluation = (tag_sample(task, stories_of(context, s), token, cumulative) for s in SPLITS)
            with context.attempt(f"The tag on the {token} token"):
                frames.append(probing.probe(context, selection, evaluation))
        return {"tag_probes.csv": stack(frames), "tag_probes_competence.csv": probing.tested_competence(context)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if (table := tables.get("tag_probes.csv")) is None:
            return
        yield from probing.estimates(table, MAIN)
        yield over_guessing(tables.get("tag_probes_competence.csv"))
        for token, rows in table[table["target"].isin(TOKENS)].groupby("target", sort=False):
            rows = matching(rows, {"split": "evaluation", "layer": probing.chosen_layer(rows)})
            for kind, part in rows.groupby("kind"):
                yield measured("by_kind", probing.accuracy(part, "pair"), target=token, kind=kind)
            for curve, kept in ((token, rows), (f"{token}, no MOVE", rows[rows["kind"] != "move"])):
                for phrase, part in kept.groupby("phrase"):
                    yield measured("by_phrase", probing.accuracy(part, "pair"), target=curve, phrase=phrase)
            operations = rows[rows["kind"] != "description"]
            late = operations["phrase"] > operations["phrase"].drop_duplicates().median() - 0.25
            halves = (probing.accuracy(operations[half], "pair") for half in (~late, late))
            yield measured("fading", difference(*halves), target=token)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("by_layer")
        figure, panels = charts.grid(len(groups), len(MAIN))
        for group, row in zip(groups, panels, strict=True):
            for (target, main), axes in zip(MAIN.items(), row, strict=True):
                probing.draw_by_layer(axes, results, group, target, main, [main, "box", "object", "precision"])
        yield Chart(
            "tag_probes",
            "Tags in each layer (the paper's Figures 7 and 39)",
            "Accuracy on the phrase's own pair, on all objects with its box, and on all boxes with its object. An "
            "object comes before its box, so a probe there can get the pair right by tagging every box: see precision.",
            "tag_probes_summary.csv",
            figure,
        )
        yield from probing.summary_tables(results, "tag_probes_summary.csv")
        figure, panels = charts.grid(len(groups), 2)
        for group, (by_phrase, by_kind) in zip(groups, panels, strict=True):
            charts.lines(by_phrase, results.select("by_phrase", group=group), "phrase", "target")
            charts.label(by_phrase, group, "phrase", "accuracy on the pair")
            charts.bars(by_kind, results.select("by_kind", group=group), "kind", "target")
            charts.label(by_kind, group)
        yield Chart(
            "tag_probes_phrases",
            "Tags along the story (the paper's Figures 8 and 28)",
            "At the chosen layer. A moved object's token cannot know which box it leaves and which it enters.",
            "tag_probes_summary.csv",
            figure,
        )
