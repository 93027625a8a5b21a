"""Does the model know what is in a box? Its whole answers, and its first token."""

from collections.abc import Iterator, Sequence

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import bootstrap_mean, difference, paired_change, pooled_share, proportion
from toylab.methods.readout import read_out
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.boxes.common import asked, boxes_of, nonthinking, object_tokens, stories_of, tally
from toylab.studies.claims import Claim
from toylab.studies.common.behavior import ERROR, TEXT, scored_with_text
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, measured
from toylab.tasks.boxes.task import BoxExample

SHARES = ("accuracy", "precision", "recall", "first_token")


class TrackingBehavior(Study):
    name = "behavior"
    title = "Behaviour"
    claims = (
        Claim(
            "Operations on a box make it harder to track",
            "Table 4",
            nonthinking("cost_of_operations"),
            above=0,
        ),
        Claim(
            "The first token is right more often than the whole answer",
            "0.72 (91% against 19%)",
            nonthinking("first_token_lead"),
            above=0,
        ),
    )

    def measure(self, context: Context) -> Tables:
        task = boxes_of(context)
        examples = stories_of(context, "evaluation") if context.brief else list(task.examples("evaluation"))
        if task.settings.path:  # Nothing is selected here, so both splits of a user's file are scored.
            examples += task.examples("selection")
        outputs = context.generator.generate([example.prompt() for example in examples], task.decoding)
        rows = scored_with_text(task, examples, outputs)
        rows = rows.join(tally(examples, [task.reply(output).answer.objects for output in outputs]))
        if not context.brief:
            with context.attempt("The first token"):
                rows = rows.merge(self._first_tokens(context, examples), on="input", how="left")
        rows["only"] = [_only_kind(example) for example in examples]
        return {"behavior.csv": rows.drop(columns=TEXT), "behavior_outputs.jsonl": rows}

    def _first_tokens(self, context: Context, examples: Sequence[BoxExample]) -> pd.DataFrame:
        if not (filled := [example for example in examples if boxes_of(context).has_first_token(example)]):
            raise NotMeasurable("No queried box holds objects that are single tokens.")
        if long := sum(bool(example.story.answer) for example in examples) - len(filled):
            context.notes.append(f"First-token measures leave out {long} answers with an object of several tokens.")
        due = object_tokens(boxes_of(context), [example.story.answer for example in filled])
        readout = read_out(context.subject, asked(filled), due)
        rows = []
        for example, logits, ranks in zip(filled, readout.logit[0], readout.rank[0].float(), strict=True):
            size = len(example.story.answer)
            measures = {
                "first_token": ranks.min() == 1,
                "top_k": (ranks[:size] <= size).float().mean(),
                "logit": logits[:size].mean(),
                "rank": ranks[:size].mean(),
            }
            rows.append({"input": example.labels["input"]} | {name: float(value) for name, value in measures.items()})
        return pd.DataFrame(rows)

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["behavior.csv"]
        yield from _measures(rows, "")
        yield measured("accuracy_if_not_empty", proportion(rows["correct"].where(rows["size"] > 0), rows["block"]))
        if rows["exact_trace"].notna().any():
            yield measured("exact_trace", proportion(rows["exact_trace"].astype(float), rows["block"]))
        for column in rows.filter(like=ERROR):
            yield measured("error", proportion(rows[column], rows["block"]), kind=column.removeprefix(ERROR))
        for count, part in rows.groupby("local_operations"):
            yield from _measures(part, "_by_operations", operations=count)
        for kind, part in rows.groupby("only"):
            yield from _measures(part, "_by_kind", kind=kind)
        few, many = (rows[chosen] for chosen in (rows["local_operations"] == 0, rows["local_operations"] > 0))
        yield measured("cost_of_operations", difference(*(proportion(p["correct"], p["block"]) for p in (few, many))))
        if "first_token" in rows:
            yield measured("first_token_lead", paired_change(rows["first_token"] - rows["correct"], rows["block"]))

    def show(self, results: Results) -> Iterator[Block]:
        names = (*SHARES, "accuracy_if_not_empty", "exact_trace", "top_k", "logit", "rank")
        yield Table(
            "Answers and first tokens",
            charts.readable(pd.concat([results.select(name) for name in names]), ["group", "measure", "runs", "n"]),
            "behavior.csv",
            "Accuracy, precision and recall are of the set of objects in a free-running answer. The rest are of the "
            "right objects as the next token, for boxes that are not empty, and after the gold trace if there is one.",
        )
        figure, panels = charts.grid(2, len(SHARES), height=2.4)
        for name, by_count, by_kind in zip(SHARES, *panels, strict=True):
            charts.lines(by_count, results.select(f"{name}_by_operations"), "operations")
            charts.label(by_count, name.replace("_", " "), "operations on the queried box")
            charts.bars(by_kind, results.select(f"{name}_by_kind"), "kind")
            charts.label(by_kind, "", "their kind")
            by_kind.tick_params(axis="x", labelsize=7)
        yield Chart(
            "behavior",
            "Tracking for each number and kind of operation (the paper's Table 4)",
            "Only operations that name the queried box count, and a MOVE names two boxes.",
            "behavior_summary.csv",
            figure,
        )


def _only_kind(example: BoxExample) -> str:
    story = example.story
    kinds = {
        phrase.kind if phrase.kind != "move" else "move in" if phrase.target == story.query else "move out"
        for phrase in story.operations
        if story.query in phrase.boxes
    }
    return "mixed" if len(kinds) > 1 else next(iter(kinds), "none")


def _measures(rows: pd.DataFrame, suffix: str, **keys: object) -> Iterator[Row]:
    blocks = rows["block"]
    estimates = {
        "accuracy": proportion(rows["correct"], blocks),
        "precision": pooled_share(rows["hits"], rows["claimed"], blocks),
        "recall": pooled_share(rows["hits"], rows["present"], blocks),
    }
    if "first_token" in rows:
        estimates |= {name: proportion(rows[name], blocks) for name in ("first_token", "top_k")}
        estimates |= {name: bootstrap_mean(rows[name], blocks) for name in ("logit", "rank")}
    return (measured(name + suffix, estimate, **keys) for name, estimate in estimates.items())
