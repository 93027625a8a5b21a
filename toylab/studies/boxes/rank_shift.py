"""Does REMOVE suppress an object in its box alone, or everywhere? Section 4.2.1 and Appendix H.2."""

from collections.abc import Iterator

import pandas as pd

from toylab.methods.intervals import bootstrap_mean
from toylab.methods.readout import read_out
from toylab.methods.significance import same_distribution
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.boxes.common import DesignedStudy, asked, boxes_of, nonthinking, object_tokens, solved_trials
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, measured, stack

SCOPES = ("queried", "irrelevant")
LARGEST_SHIFT = 20


class RankShift(DesignedStudy):
    name = "rank_shift"
    title = "Rank shifts after REMOVE"
    spans = ("answer_query",)
    teacher_forced = True
    claims = (
        Claim(
            "REMOVE suppresses its object in the queried box",
            "Figure 6",
            nonthinking("excess", scope="queried", of="rank"),
            above=0,
        ),
        Claim(
            "It does so when another box is queried",
            "Figure 6",
            nonthinking("excess", scope="irrelevant", of="rank"),
            above=0,
        ),
    )

    def measure(self, context: Context) -> Tables:
        frames = []
        for scope in SCOPES:
            with context.attempt(f"REMOVE on the {scope} box"):
                frames.append(self._shifts(context, scope))
        return {"rank_shift.csv": stack(frames)}

    def _shifts(self, context: Context, scope: str) -> pd.DataFrame:
        trials = solved_trials(context, "removal_pairs", "evaluation", [f"{scope} after"], times=5)
        stories = [example.story for example in trials.examples[f"{scope} after"]]
        tokens = object_tokens(boxes_of(context), [story.mentioned for story in stories])
        before, after = (
            read_out(context.subject, asked(trials.examples[f"{scope} {t}"]), tokens) for t in ("before", "after")
        )
        logits, ranks = (after.logit - before.logit)[0].tolist(), (after.rank - before.rank)[0].tolist()
        return pd.DataFrame(
            {
                "trial": trial,
                "scope": scope,
                "role": "removed" if name == removed else "target" if name in story.answer else "rest",
                "logit": logits[trial][index],
                "rank": ranks[trial][index],
            }
            for trial, (story, removed) in enumerate(zip(stories, trials.objects["removed"], strict=True))
            for index, name in enumerate(story.mentioned)
        )

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for scope, rows in tables["rank_shift.csv"].groupby("scope", sort=False) if tables else ():
            rows = rows.assign(rank=rows["rank"].clip(-LARGEST_SHIFT, LARGEST_SHIFT))
            removed, other = rows[rows["role"] == "removed"], rows[rows["role"] != "removed"]
            for of in ("logit", "rank"):
                for role, part in (
                    ("removed", removed),
                    ("target", rows[rows["role"] == "target"]),
                    ("all other", other),
                ):
                    yield measured("shift", bootstrap_mean(part[of], part["trial"]), scope=scope, of=of, role=role)
                excess = removed.set_index("trial")[of] - other.groupby("trial")[of].mean()
                detail = f"p = {same_distribution(removed[of], other[of]):.1g}"
                yield measured("excess", bootstrap_mean(excess, excess.index), scope=scope, of=of, detail=detail)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("shift")
        figure, panels = charts.grid(len(groups), 2)
        for group, row in zip(groups, panels, strict=True):
            for of, axes in zip(("logit", "rank"), row, strict=True):
                charts.bars(axes, results.select("shift", group=group, of=of), "scope", "role", share=False)
                charts.label(axes, group, "the box of the REMOVE", f"change of {of}")
        yield Chart(
            "rank_shift",
            "Logits and ranks, with a REMOVE less without it (the paper's Figure 6)",
            f"A rank that grows is a token that sinks; its change is clipped at {LARGEST_SHIFT}. A removed object that "
            "sinks though another box is queried is suppressed globally. With Thinking, the gold trace is given.",
            "rank_shift_summary.csv",
            figure,
        )
        yield Table(
            "The removed object less all others",
            charts.readable(results.select("excess"), ["group", "scope", "of", "detail"]),
            "rank_shift.csv",
            "Paired within each story. Each run's p is Mann and Whitney's, as in the paper; it takes a story's objects "
            "as independent, which the interval does not.",
        )
