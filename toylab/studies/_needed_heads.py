"""The part of `ablation` that names heads by what breaks without them, and not by where they look.

Each head of a small model is held at its mean. A head is needed if that costs `LEAST_LOSS` of accuracy on the
selection split, and the evaluation split confirms a loss.
"""

from collections.abc import Iterator

import pandas as pd

from toylab.methods.intervals import NO_DATA, paired_change, proportion, without_interval
from toylab.study import Block, Chart, Measure, Results, Row, Table, charts, measured, outcomes, wording

FILE = "ablation_heads.csv"
LEAST_LOSS = 0.1
MOST_NAMED = 4
MOST_NAMED_OF_A_SEED = 3
SCORE_OF = {"answer": "B_h", "next needle": "T_h"}
LOOKS = {"B_h": "over all the needles", "T_h": "from each step of the trace to the needle that is due"}
MEASURES = {
    **Measure.each(
        ["assay", "head"],
        accuracy_without_head="accuracy with the head held at its mean",
        loss_without_head="accuracy lost when the head is held at its mean",
        invalid_without_head="the share of invalid outputs with the head held at its mean",
    ),
    **Measure.each(
        ["assay"],
        needed_heads="the number of heads that are each needed",
        needed_retrievers="the number of needed heads whose attention score beats its control",
        top_head_loss="accuracy lost when the top head by attention is held at its mean",
    ),
}


def estimate(rows: pd.DataFrame) -> Iterator[Row]:
    for assay, own in rows.groupby("assay", sort=False):
        worst_first = own.sort_values("selection_loss", ascending=False, kind="stable")
        heads = dict(list(worst_first.groupby("head", sort=False)))
        any_head = next(iter(heads.values()))
        if not outcomes.beats_chance(any_head.assign(correct=any_head["clean_correct"])):
            yield measured("needed_heads", NO_DATA, assay=assay, detail=outcomes.AT_CHANCE)
            continue
        needed = []
        for head, part in heads.items():
            keys = {"assay": assay, "head": head}
            loss = paired_change(part["clean_correct"].astype(float) - part["correct"].astype(float), part["block"])
            yield measured("loss_without_head", loss, **keys)
            yield measured("accuracy_without_head", proportion(part["correct"], part["block"]), **keys)
            yield measured("invalid_without_head", proportion(~part["valid"], part["block"]), **keys)
            if part["is_top"].any():
                yield measured("top_head_loss", loss, assay=assay, detail=head)
            if part["selection_loss"].iloc[0] >= LEAST_LOSS and loss.low > 0:
                needed.append(str(head))
        retrievers = [head for head in needed if heads[head]["retrieves"].any()]
        for measure, named in (("needed_heads", needed), ("needed_retrievers", retrievers)):
            count = without_interval(len(named), len(heads))
            yield measured(measure, count, assay=assay, detail=" ".join(named) or None)


def names(results: Results, measure: str, run: str, assay: str) -> list[str]:
    """The heads that a run's estimate is about, the most needed first."""
    rows = results.per_run(measure, run=run, assay=assay).dropna(subset="value")
    return " ".join(rows.get("detail", pd.Series()).dropna()).split()


def explanation(results: Results, group: str, assay: str) -> Iterator[str]:
    """Which heads an assay needs, and whether the top head by attention is among them."""
    score = SCORE_OF[assay]
    rows = results.per_run("needed_heads", group=group, assay=assay)
    runs = list(rows.dropna(subset="value")["run"])
    seeds = sum(run.group == group for run in results.runs)
    if not runs:
        yield f"The {assay} was not shown to beat a constant guess, so no head can be named as needed for it."
    elif seeds == 1:
        yield _of_one_run(results, runs[0], assay)
        yield from _where_they_look(results, runs[0], assay, score)
        yield from _of_its_top_head(results, runs[0], assay, score)
    else:
        yield _of_seeds(results, runs, seeds, assay)
        yield from _of_their_top_heads(results, runs, assay, score)


def _value(results: Results, measure: str, run: str, assay: str, head: str) -> float:
    return float(results.per_run(measure, run=run, assay=assay, head=head)["value"].item())


def _left(results: Results, run: str, assay: str, head: str) -> str:
    return wording.share(_value(results, "accuracy_without_head", run, assay, head))


def _of_one_run(results: Results, run: str, assay: str) -> str:
    needed = names(results, "needed_heads", run, assay)
    if not needed:
        least = wording.share(results.per_run("accuracy_without_head", run=run, assay=assay)["value"].min())
        return f"No single head was shown to be needed for the {assay}: without any one, at least {least} are right."
    shown = needed[:MOST_NAMED]
    first, *others = shown
    left = _left(results, run, assay, first)
    sentence = f"The {assay} relies {'most ' * bool(others)}on head {first}: without it, {left} of cases are right."
    if others:
        more = [f"{len(needed) - len(shown)} more"] * (len(needed) > len(shown))
        each = [f"{head} ({_left(results, run, assay, head)} without it)" for head in others]
        sentence += f" It also needs {wording.listed([*each, *more])}."
    if spoiling := [head for head in shown if _spoils_the_format(results, run, assay, head)]:
        sentence += f" Without {wording.listed(spoiling, 'or')}, much of that loss is malformed output."
    return sentence


def _spoils_the_format(results: Results, run: str, assay: str, head: str) -> bool:
    invalid = results.per_run("invalid_without_head", run=run, assay=assay)["value"]
    added = _value(results, "invalid_without_head", run, assay, head) - invalid.min()
    return bool(added >= _value(results, "loss_without_head", run, assay, head) / 2)


def _is_spare(results: Results, run: str, assay: str) -> bool:
    """Whether the top head by attention is shown to cost little. Failing to show that it is needed is not enough."""
    is_needed = set(names(results, "top_head_loss", run, assay)) & set(names(results, "needed_heads", run, assay))
    return not is_needed and bool((results.per_run("top_head_loss", run=run, assay=assay)["high"] < LEAST_LOSS).any())


def _where_they_look(results: Results, run: str, assay: str, score: str) -> Iterator[str]:
    named = names(results, "needed_heads", run, assay)[:MOST_NAMED]
    if heads := [head for head in named if head in names(results, "needed_retrievers", run, assay)]:
        yield f"{wording.listed(heads)} {'look' if len(heads) > 1 else 'looks'} {LOOKS[score]}."


def _of_its_top_head(results: Results, run: str, assay: str, score: str) -> Iterator[str]:
    """A reader who knows the paper will take it for the head that matters, so its cost is always given."""
    for top in names(results, "top_head_loss", run, assay):
        if [top] == names(results, "needed_heads", run, assay)[:1]:
            yield f"The attention score {score} points at {top} too."
        else:
            spare = ", which is not needed by itself" * _is_spare(results, run, assay)
            left = _left(results, run, assay, top)
            yield f"The attention score {score} points at {top}{spare}: without it, {left} are right."


def _of_seeds(results: Results, runs: list[str], seeds: int, assay: str) -> str:
    needed = {run: heads for run in runs if (heads := names(results, "needed_heads", run, assay))}
    untested = f" ({seeds - len(runs)} did not beat a constant guess, or gave nothing to test)" * (seeds > len(runs))
    if not needed:
        return f"No single head was shown to be needed for the {assay} in any of {seeds} seeds{untested}."
    cases = []
    for run, heads in list(needed.items())[: wording.MOST_SEEDS]:
        shown = [f"{head} ({_left(results, run, assay, head)})" for head in heads[:MOST_NAMED_OF_A_SEED]]
        more = [f"{len(heads) - len(shown)} more"] * (len(heads) > len(shown))
        cases.append(f"{wording.listed([*shown, *more])} in {wording.seed_of(results, run)}")
    others = "; the table has the other seeds" * (len(needed) > len(cases))
    return (
        f"In {len(needed)} of {seeds} seeds{untested}, the {assay} relies on particular heads. With the share that is "
        f"right without each, they are {'; '.join(cases)}{others}."
    )


def _of_their_top_heads(results: Results, runs: list[str], assay: str, score: str) -> Iterator[str]:
    if tops := {run: top for run in runs for top in names(results, "top_head_loss", run, assay)}:
        needed = sum(top in names(results, "needed_heads", run, assay) for run, top in tops.items())
        spare = sum(_is_spare(results, run, assay) for run in tops)
        counts = {"is needed": needed, "is not needed by itself": spare}
        if shown := [f"{verdict} in {wording.counted(count, 'seed')}" for verdict, count in counts.items() if count]:
            yield f"The head that the attention score {score} points at {wording.listed(shown)}."


def show(results: Results) -> Iterator[Block]:
    losses = results.per_run("loss_without_head")
    if losses.empty:
        return
    firsts = losses[losses["run"].isin([run.name for run in results.first_runs()])]
    if parts := list(firsts.groupby(["run", "assay"], sort=False)):
        figure, panels = charts.wrapped_grid(len(parts), 2.3)
        for axes, ((run, assay), own) in zip(panels, parts, strict=True):
            places = own["head"].str.extract(r"L(?P<layer>\d+)H(?P<head>\d+)").astype(int)
            cells = places.assign(value=own["value"]).pivot_table("value", "layer", "head")
            charts.heatmap(axes, cells, top=1, numbers=True, quantity="accuracy lost")
            charts.label(axes, f"{run}: the {assay}")
        yield Chart(
            "ablation_heads",
            "What breaks without each head",
            "The accuracy that is lost when one head is held at its mean, at the token that asks for the answer or "
            "the next needle. Heads differ between seeds, so each group's first run is shown.",
            FILE,
            figure,
        )
    needed = [
        results.per_run("accuracy_without_head", run=run, assay=assay, head=head)
        for run, assay in losses[["run", "assay"]].drop_duplicates().itertuples(index=False)
        for head in names(results, "needed_heads", run, assay)
    ]
    if needed:
        yield Table(
            "The heads that are needed",
            charts.readable(pd.concat(needed), ["run", "assay", "head"]),
            "ablation_by_run.csv",
            f"Each costs at least {LEAST_LOSS:.0%} of the cases on the selection split, and the evaluation split "
            "confirms a loss. The numbers are the evaluation split's.",
        )
