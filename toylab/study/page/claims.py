"""The verdicts on a user's claims and on a paper's, overall and seed by seed."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from toylab.report import Block, Note, Table, charts
from toylab.study.claims import Verdict
from toylab.study.verdicts import HOW_TO_READ, Verdicts


def show(verdicts: Verdicts, paper: str | None) -> Iterator[Block]:
    if verdicts.summary.empty:
        return
    yield Note(HOW_TO_READ)
    is_papers = verdicts.summary["paper"] != ""
    for title, claims in (
        ("Your claims", verdicts.summary[~is_papers]),
        ("The paper's findings", verdicts.summary[is_papers]),
    ):
        if claims.empty:
            continue
        if paper and claims["paper"].any():
            yield Note(f"These are the findings of {paper}.")
        seeds = verdicts.by_seed[verdicts.by_seed["claim"].isin(claims["claim"])]
        yield from _show(Verdicts(claims, seeds), title)


def _show(verdicts: Verdicts, heading: str) -> Iterator[Block]:
    several = verdicts.summary["variant"].nunique() > 1
    if several:
        yield _by_variant(verdicts.summary)
    for variant, claims in verdicts.summary.groupby("variant", sort=False):
        of = f" ({variant})" if variant else ""
        judged = claims[claims["verdict"] != Verdict.NOT_MEASURED]
        if len(judged):
            yield replace(_verdicts(judged, f"{heading}{of}"), folded=several)
        seeds = verdicts.by_seed[verdicts.by_seed["variant"] == variant]
        if seeds["seed"].nunique() > 1 and len(judged):
            yield from _by_seed(seeds[seeds["claim"].isin(judged["claim"])], judged, of, several)
        if len(others := claims.drop(judged.index)):
            title = f"{len(others)} of {len(claims)} claims were not measured{of}"
            yield Table(
                title, others[["claim", "verdict", "remark"]], "claims.csv", folded=several or bool(len(judged))
            )


def _by_variant(claims: pd.DataFrame) -> Table:
    judged = claims[claims["claim"].isin(claims.loc[claims["verdict"] != Verdict.NOT_MEASURED, "claim"])]
    seeds = claims.groupby("variant")["seeds"].max()
    names = judged["variant"].map(lambda variant: f"{variant or 'the others'}, n = {seeds[variant]}")
    cells = judged.assign(name=names).pivot(index="claim", columns="name", values="verdict")
    cells = cells.reindex(index=judged["claim"].unique(), columns=names.unique()).rename_axis(index="claim").fillna("")
    return Table("The verdicts side by side", cells, "claims.csv", "n counts the seeds. The numbers are below.")


def _verdicts(claims: pd.DataFrame, title: str) -> Table:
    claims = claims.reset_index(drop=True)
    shown = claims[["claim", "verdict"]].copy()
    if (claims["seeds"] > 1).any():
        shown["holds in [95% interval]"] = [
            f"{claim.holds_in}\n[{claim.share_low:.0%}, {claim.share_high:.0%}]" for claim in claims.itertuples()
        ]
    numbers = charts.readable(claims.assign(runs=claims["seeds"]), []).drop(columns="runs", errors="ignore")
    shown = shown.join(claims[["quantity", "rule"]]).join(numbers)
    remarks = [_remark(claim.paper, claim.remark) for claim in claims.itertuples()]
    return Table(title, shown, "claims.csv", remarks=remarks)


def _remark(paper: str, here: str) -> str:
    if not paper:
        return here
    return f"In the paper: {paper}. Here: {here}" if here else f"In the paper: {paper}."


def _by_seed(seeds: pd.DataFrame, claims: pd.DataFrame, of: str, folded: bool) -> Iterator[Table]:
    # With group_by, two runs of one seed can be in one group, and then their names tell them apart.
    by_name = seeds.duplicated(["claim", "seed"]).any()
    names = seeds["run"] if by_name else "seed " + seeds["seed"].astype(str)
    cells = seeds.assign(name=names).pivot(index="claim", columns="name", values="verdict")
    cells = cells.reindex(index=seeds["claim"].unique(), columns=names.unique())
    yield Table(f"Seed by seed{of}", cells, "claims_by_seed.csv", folded=folded)
    rows = seeds.merge(claims[["claim", "quantity"]], on="claim")
    shown = charts.readable(rows, ["claim", "run", "verdict", "quantity"])
    yield Table(f"The numbers of each seed{of}", shown, "claims_by_seed.csv", folded=True, remarks=list(rows["remark"]))
