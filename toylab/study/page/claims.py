"""The verdicts on a user's claims and on a paper's, overall and seed by seed."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import pandas as pd

from toylab.report import Block, Note, Table, charts
from toylab.study.claims import Verdict
from toylab.study.verdicts import HOW_TO_READ, Verdicts


def show(verdicts: Verdicts, paper: str | None, main: Collection[str]) -> Iterator[Block]:
    """`main` has the texts of the claims that the paper leads with."""
    claims = verdicts.summary
    if claims.empty:
        return
    is_papers = claims["paper"] != ""
    is_main = is_papers & claims["claim"].isin(main)
    leads = bool((claims.loc[is_main, "verdict"] != Verdict.NOT_MEASURED).any())
    if not is_papers.all():
        yield from _show(_only(verdicts, ~is_papers), "Your claims")
    if paper and is_papers.any():
        yield Note(f"These are the findings of {paper}, judged on the models here.")
    if leads:
        yield from _show(_only(verdicts, is_main), "The paper's main findings")
    if leads and (others := is_papers & ~is_main).any():
        yield from _show(_only(verdicts, others), "The paper's other findings", folded=True)
    if not leads and is_papers.any():
        yield from _show(_only(verdicts, is_papers), "The paper's findings")
    yield Note(HOW_TO_READ)


def _only(verdicts: Verdicts, chosen: pd.Series) -> Verdicts:
    claims = verdicts.summary[chosen]
    return Verdicts(claims, verdicts.by_seed[verdicts.by_seed["claim"].isin(claims["claim"])])


def _show(verdicts: Verdicts, heading: str, folded: bool = False) -> Iterator[Block]:
    several = verdicts.summary["variant"].nunique() > 1
    if several:
        yield replace(_by_variant(verdicts.summary, heading), folded=folded)
    folded = folded or several
    for variant, claims in verdicts.summary.groupby("variant", sort=False):
        title = f"{heading} ({variant})" if variant else heading
        judged = claims[claims["verdict"] != Verdict.NOT_MEASURED]
        if len(judged):
            yield replace(_verdicts(judged, f"{title}: {_tally(judged)}" if folded else title), folded=folded)
        seeds = verdicts.by_seed[verdicts.by_seed["variant"] == variant]
        if seeds["seed"].nunique() > 1 and len(judged):
            yield from _by_seed(seeds[seeds["claim"].isin(judged["claim"])], judged, title, folded)
        if len(others := claims.drop(judged.index)):
            yield Table(
                f"{title}: {len(others)} of {len(claims)} claims were not measured",
                others[["claim", "verdict", "remark"]],
                "claims.csv",
                folded=folded or bool(len(judged)),
            )


def _tally(claims: pd.DataFrame) -> str:
    """Such as `12 hold, 1 does not hold, 3 undecided`, so that a folded table hides no failure."""
    counts = claims["verdict"].value_counts()
    plural = {Verdict.HOLDS: "hold", Verdict.FAILS: "do not hold"}
    return ", ".join(
        f"{count} {plural.get(verdict, verdict) if count > 1 else verdict}"
        for verdict in Verdict
        if (count := counts.get(verdict, 0))
    )


def _by_variant(claims: pd.DataFrame, heading: str) -> Table:
    judged = claims[claims["claim"].isin(claims.loc[claims["verdict"] != Verdict.NOT_MEASURED, "claim"])]
    seeds = claims.groupby("variant")["seeds"].max()
    names = judged["variant"].map(lambda variant: f"{variant or 'the others'}, n = {seeds[variant]}")
    cells = judged.assign(name=names).pivot(index="claim", columns="name", values="verdict")
    cells = cells.reindex(index=judged["claim"].unique(), columns=names.unique()).rename_axis(index="claim").fillna("")
    return Table(f"{heading}, side by side", cells, "claims.csv", "n counts the seeds. The numbers are below.")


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


def _by_seed(seeds: pd.DataFrame, claims: pd.DataFrame, title: str, folded: bool) -> Iterator[Table]:
    # With group_by, two runs of one seed can be in one group, and then their names tell them apart.
    by_name = seeds.duplicated(["claim", "seed"]).any()
    names = seeds["run"] if by_name else "seed " + seeds["seed"].astype(str)
    cells = seeds.assign(name=names).pivot(index="claim", columns="name", values="verdict")
    cells = cells.reindex(index=seeds["claim"].unique(), columns=names.unique())
    yield Table(f"{title}, seed by seed", cells, "claims_by_seed.csv", folded=folded)
    rows = seeds.merge(claims[["claim", "quantity"]], on="claim")
    shown = charts.readable(rows, ["claim", "run", "verdict", "quantity"])
    yield Table(f"{title}: each seed's numbers", shown, "claims_by_seed.csv", folded=True, remarks=list(rows["remark"]))
