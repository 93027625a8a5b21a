"""Do the top heads matter more than other heads of their layers?

1. Rank the heads on the selection split: by T_h if the trace names the needles, and otherwise by B_h.
2. Zero each head alone, to find those that only keep the output's format. No control set includes one.
3. Remove the top k heads, by zeroing and by their mean. Controls have as many heads in each layer.
4. See whether later heads make up for the loss, and whether the successor-like head does work of its own.
5. In a small model, hold each head at its mean, to find those that are needed wherever they look. A head is
   needed if that costs a tenth of the selection split's cases, and the evaluation split confirms a loss.

Zeroing can break the format, and then says little of what a head is for. The measures `intact_*` are of the first
method that the format survives: zero, the mean, or for a small model's bank its output on another input (resampling).

The means are over the selection split. The measures `bank_*` are of the largest bank whose heads all show some
retrieval, as the top head is taken to, and whose control sets share no head with it. In a model of over 64 heads, banks
double in size, and only the top heads are tried alone.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from toylab.methods import control_heads, last_tokens, mean_ablate, mean_activations, read_layers
from toylab.methods.attention import score_heads_each
from toylab.methods.head_scores import SCORES, head_scores, rank_heads, retrieval_ranking, retrieving, taking_part
from toylab.methods.intervals import NO_DATA, bootstrap_mean, proportion
from toylab.studies import _needed_heads as needed_heads
from toylab.studies.behavior import score_outputs
from toylab.study import (
    Block,
    Chart,
    Conditions,
    Context,
    Measure,
    Note,
    NotMeasurable,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    estimates,
    facets,
    identify,
    matching,
    measured,
    outcomes,
    stack,
    sweep,
    wording,
)
from toylab.study.study import COARSE, FEW_HEADS
from toylab.subject import Condition, Head, Onward, zero_heads
from toylab.subject.interventions import Positions, head_list
from toylab.tasks import Example, Span, Split, Task, background

__all__ = ["METHODS", "Ablation", "needed_heads"]

BANKS = "ablation.csv"
FORMAT = "ablation_format.csv"
REPAIR = "ablation_repair.csv"
RESAMPLED = "ablation_resampled.csv"
SUCCESSOR = "ablation_successor.csv"
SUCCESSOR_AT_MEAN = "ablation_successor_mean.csv"
SUMMARY = "ablation_summary.csv"
METHODS = ("zero", "mean")
ROLES = ("selected", "control")
BREAKS_FORMAT = 0.5
"""A head breaks the format if zeroing it spoils this share of the valid outputs."""
RESCUED = 0.9
"""It does nothing else if a constant in its place restores this share of the clean predictions."""
FEW_CONTROLS = 2
"""Where work is saved, the most control sets for a bank that no claim is about."""
SCREENED_SHARE = 0.1
"""There, each head is first zeroed on this share of the selection split. It gets all of it if it spoils an output."""
FEWEST_SCREENED = 10
MOST_LISTED = 8
"""A larger bank is named by its size, and not head by head."""


class Ablation(Study):
    name = "ablation"
    title = "Head ablation"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    explains = "which heads are needed"
    measures: ClassVar = {
        **needed_heads.MEASURES,
        **Measure.each(["assay", "method", "k", "role"], **outcomes.RATES),
        "effect": Measure("accuracy without control heads minus without the top k", by=["assay", "method", "k"]),
        **Measure.each(
            ["assay", "method"],
            bank_effect="accuracy without control heads minus without the top bank",
            bank_wrong_effect="well-formed wrong outputs without the top bank minus without control heads",
            bank_final_effect="final accuracy without control heads minus without the top bank",
            bank_invalid="the share of invalid outputs without the top bank",
            bank_final_invalid="the share of outputs with no final answer without the top bank",
        ),
        "bank_accuracy": Measure("accuracy without the top bank, or without its controls", ["assay", "method", "role"]),
        "invalid_when_zeroed": Measure("the share of outputs made invalid by zeroing the head", by=["head"]),
        "restored_by_constant": Measure("the share of predictions restored by a constant", by=["head"]),
        "repair": Measure("summed attention score", by=["k", "part"]),
        "successor": Measure("the share of outputs", by=["role", "outcome"]),
        "successor_effect": "accuracy without another head of its layer minus without the top head by U_h",
        "successor_wrong_effect": "well-formed wrong outputs without the top head by U_h minus without another",
        **Measure.each(
            ["removed"],
            intact_effect="accuracy without control heads minus without these, by a method that spares the format",
            intact_wrong_effect="well-formed wrong outputs without these heads minus without controls, by that method",
            intact_invalid="the share of invalid outputs without these heads, by that method",
        ),
    }

    def measure(self, context: Context) -> Tables:
        ablations = HeadAblations(context.remembering())
        tables = {}
        with context.attempt("Ablation of the top heads"):
            tables[BANKS], tables[FORMAT] = ablations.banks()
            banks = _claimed_banks(tables[BANKS])
            if ablations.is_small and banks and all(map(_breaks_the_format, banks.values())):
                tables[RESAMPLED] = ablations.resampled(banks["zero"])
        if ablations.is_small and not context.brief:
            tables[needed_heads.FILE] = ablations.alone()
        if not context.settings.side_ablations:
            return tables
        with context.attempt("Self-repair"):
            tables[REPAIR] = ablations.repair()
        if context.has(Span.ITEM) and context.has(Span.ITEM_QUERY):
            with context.attempt("Ablation of the successor-like head"):
                tables[SUCCESSOR] = ablations.successor("zero")
                if ablations.is_small and _breaks_the_format(tables[SUCCESSOR]):
                    tables[SUCCESSOR_AT_MEAN] = ablations.successor("mean")
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if BANKS in tables:
            yield from _dose_estimates(tables[BANKS])
            yield from _bank_estimates(tables[BANKS], tables.get(RESAMPLED))
        if FORMAT in tables:
            yield from _format_estimates(tables[FORMAT])
        if REPAIR in tables:
            yield from _repair_estimates(tables[REPAIR])
        if SUCCESSOR in tables:
            yield from _successor_estimates(tables[SUCCESSOR], tables.get(SUCCESSOR_AT_MEAN))
        if needed_heads.FILE in tables:
            yield from needed_heads.estimate(tables[needed_heads.FILE])

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        counts = results.per_run("needed_heads", group=group)
        for assay in counts["assay"].unique() if len(counts) else ():
            yield from needed_heads.explanation(results, group, assay)
        # Where no single head is needed, or none was tried alone, the top heads may still be needed together.
        for bank in results.select("bank_effect", group=group, method="mean").dropna(subset="value").itertuples():
            if not (matching(counts, {"assay": bank.assay})["value"] > 0).any():
                keys = {"group": group, "method": "mean"}
                left, control = (wording.percent(results.select("bank_accuracy", role=role, **keys)) for role in ROLES)
                heads = bank.detail if len(results.per_run("bank_effect", **keys)) == 1 else "each seed's own"
                yield (
                    f"Without the heads that attention ranks first ({heads}), the {bank.assay} is right in {left} of "
                    f"cases, against {control} without as many others."
                )

    def doubts(self, results: Results, group: str) -> Iterator[str]:
        if wording.has_value(results.select("needed_heads", group=group)):
            yield (
                "“Without” a head means with its output held at its mean where the model is asked. That misses heads "
                "that work at earlier tokens, or that stand in for each other."
            )
        elif wording.has_value(results.select("bank_effect", group=group, method="mean")):
            yield "Heads were chosen by their attention and held at their mean. Others may matter more."

    def findings(self, results: Results, group: str) -> Iterator[str]:
        keys = {"group": group, "method": "zero"}
        if not wording.has_value(effect := results.select("bank_effect", **keys)):
            return

        def against_control(method: str) -> list[str]:
            rows = [results.select("bank_accuracy", group=group, method=method, role=role) for role in ROLES]
            return [wording.percent(own) for own in rows]

        zeroed, zeroed_control = against_control("zero")
        at_mean, at_mean_control = against_control("mean")
        sentence = (
            f"With {wording.detail(results, 'bank_effect', **keys)} zeroed, the {effect['assay'].item()} is right in "
            f"{zeroed} of cases, against {zeroed_control} with as many other heads zeroed. Holding them at their mean "
            f"instead gives {at_mean} against {at_mean_control}."
        )
        if (invalid := results.select("bank_invalid", **keys))["value"].item() >= outcomes.MOST_INVALID:
            sentence += f" Zeroing breaks the format too: {wording.percent(invalid)} of outputs are invalid."
        yield sentence

    def show(self, results: Results) -> Iterator[Block]:
        yield from needed_heads.show(results)
        if groups := results.groups_with("accuracy"):
            yield _dose_chart(results, groups, self.cited("ablation", "Removing the top heads"))
            shown = ("bank_effect", "bank_wrong_effect", "bank_final_effect", "bank_invalid")
            banks = pd.concat(map(results.select, shown))
            banks = banks.sort_values("group", kind="stable").rename(columns={"detail": "bank"})
            yield Table(
                "The largest bank with controls of its own",
                charts.readable(banks, ["group", "assay", "method", "bank"]),
                SUMMARY,
                "The bank is the most top heads that all show some retrieval, and for which each layer still has as "
                "many others to be their controls. "
                "Zeroing also moves the stream off its usual values, so an effect that is gone under mean ablation "
                "need not be the heads' own.",
            )
            yield _format_table(results)
        if len(repair := results.select("repair")):
            yield Table(
                "Self-repair",
                charts.readable(repair, ["group", "k", "part"]),
                REPAIR,
                "The summed score that the top k heads had (lost), and the change in the summed score of the "
                "remaining heads in later layers once those are zeroed (regained), teacher-forced.",
            )
        if results.groups_with("successor"):
            yield Chart(
                "ablation_successor",
                self.cited("ablation_successor", "The successor-like head"),
                "Free-running outputs with the head of highest U_h zeroed in each generated item, against each "
                "other head of its layer. If it does work of its own, its bars are the lowest.",
                SUMMARY,
                facets(results, "successor", "outcome", "role", kind="bars", share=True, ylabel="share of outputs"),
            )


# The experiments. Every choice of heads is made on the selection split.


@dataclass(frozen=True)
class Assay:
    """A question that is put to the model while some of its heads are removed."""

    name: str
    score: str
    """The attention score that ranks the heads."""
    most_heads: tuple[int, int]
    """The most that are removed from a small model, and from a large one."""
    prefixes: Callable[[Task, Sequence[Example]], list[Example]]
    """Cuts the examples off where the question is put."""
    outcome: Callable[..., list[pd.DataFrame]]
    where: Callable[[Sequence[Example]], Positions | Onward]
    """The tokens at which the heads are removed."""


def _assay_for(context: Context) -> Assay:
    if context.has(Span.ITEM_CONTENT) and context.has(Span.ITEM_SOURCE):
        prefixes = _through_last_retrieval if context.task.lists_every_needle else _through_middle_retrieval
        return Assay("next needle", "T_h", (8, 128), prefixes, outcomes.next_needles, _from_the_query_on)
    return _answer_assay(context)


def _answer_assay(context: Context) -> Assay:
    where = last_tokens if context.task.answer_settled_at_query else _from_the_query_on
    return Assay("answer", "B_h", (4, 32), _through_answer_query, outcomes.answers, where)


def _through_answer_query(task: Task, examples: Sequence[Example]) -> list[Example]:
    return outcomes.through_answer_query(examples)


def _through_last_retrieval(task: Task, examples: Sequence[Example]) -> list[Example]:
    """A trace up to the query for the last item that is due, if two or more are, whatever it then answers."""
    prefixes = []
    for example in examples:
        items_due = len(task.gold(example).spans[Span.ITEM])
        queries = example.ends(Span.ITEM_QUERY)
        if 2 <= items_due <= len(queries):
            prefixes.append(example.through(queries[items_due - 1]))
    if not prefixes:
        raise NotMeasurable("The model never writes a whole trace of two items or more.")
    return prefixes


def _through_middle_retrieval(task: Task, examples: Sequence[Example]) -> list[Example]:
    """Where a trace need not list every needle, up to the query for its middle item."""
    prefixes = []
    for example in examples:
        if len(queries := example.ends(Span.ITEM_QUERY)) >= 2:
            prefixes.append(example.through(queries[len(queries) // 2]))
    if not prefixes:
        raise NotMeasurable("The model never writes two items.")
    return prefixes


def _from_the_query_on(prefixes: Sequence[Example]) -> Onward:
    return Onward(last_tokens(prefixes))


class HeadAblations:
    """The experiments on one model, which share its ranking of heads."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.subject = context.subject
        self.selection = context.examples("selection")
        self._own_examples = cache(context.own_examples)
        self.assay = _assay_for(context)
        self.query = SCORES[self.assay.score].query
        self.scores = head_scores(self.subject, self.selection)
        self.top = retrieval_ranking(self.scores, self.assay.score)[: context.most_heads(*self.assay.most_heads)]
        self.retrievers = max(1, len(taking_part(self.scores, self.assay.score)))
        self.is_small = len(self.subject.heads) <= FEW_HEADS
        powers_of_two = [2**exponent for exponent in range(len(self.top).bit_length())]
        self.doubling_sizes = sorted({*powers_of_two, len(self.top)})

    def banks(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The top k heads against their controls, and each head alone as a test of the format."""
        selection = self._prefixes("selection")
        evaluation = self._prefixes("evaluation")
        # A long passage has its commonest token hundreds of times.
        averaged = _first_few(self.selection) if self.context.saves_work else self.selection
        constants = mean_activations(self.subject, averaged, "v", _commonest_background(averaged))
        tried = self.subject.heads if self.is_small else sorted(self.top)
        kinds = dict.fromkeys(map(str, tried), "ordinary")
        if suspects := self._suspects(selection, tried) if self.context.saves_work else tried:
            kinds |= _kinds(self._each_head(selection, suspects, constants))
        format_only = [head for head in self.subject.heads if kinds.get(str(head)) == "format only"]
        # Only heads that break the format are reported, and in a large model the others would cost most of the study.
        tested = [head for head in tried if self.is_small or head == self.top[0] or kinds[str(head)] != "ordinary"]
        each_head = self._each_head(evaluation, tested, constants)
        each_head["kind"] = each_head["head"].map(kinds)
        return self._top_heads(evaluation, format_only), each_head

    def resampled(self, bank: pd.DataFrame) -> pd.DataFrame:
        """The sets of heads in these rows, each with its output on another input, which is drawn at random."""
        prefixes = self._prefixes("evaluation")
        order = np.random.default_rng(0).permutation(len(prefixes))
        donors = np.empty_like(order)
        donors[order] = np.roll(order, 1)
        outputs = {n: own[donors] for n, own in read_layers(self.subject, prefixes, "z", last_tokens(prefixes)).items()}
        where = self.assay.where(prefixes)
        conditions = [
            (labels, mean_ablate(head_list(labels["heads"].split()), where, outputs))
            for labels in bank[["role", "heads"]].drop_duplicates().to_dict("records")
        ]
        return sweep(self.context, prefixes, conditions, self.assay.outcome)

    def alone(self) -> pd.DataFrame:
        """Each head held at its mean. After a trace, the answer may need other heads than the next needle does."""
        answer = _answer_assay(self.context)
        frames = []
        for assay in [self.assay] if self.assay.name == answer.name else [self.assay, answer]:
            with self.context.attempt(f"Each head's part in the {assay.name}"):
                chosen_on, rows = (self._at_their_means(assay, split) for split in ("selection", "evaluation"))
                shares = chosen_on.groupby("head")[["clean_correct", "correct"]].mean()
                rows["selection_loss"] = rows["head"].map(shares["clean_correct"] - shares["correct"]).round(9)
                rows["is_top"] = (rows["head"] == str(self.top[0])) & (assay is self.assay)
                rows["retrieves"] = rows["head"].isin(map(str, retrieving(self.scores, assay.score)))
                frames.append(rows.assign(assay=assay.name))
        return stack(frames)

    def _at_their_means(self, assay: Assay, split: Split) -> pd.DataFrame:
        prefixes = assay.prefixes(self.context.task, self._own_examples(split))
        means = mean_activations(self.subject, self.selection, "z", SCORES[assay.score].query)
        where = assay.where(prefixes)
        conditions = [({"head": str(head)}, mean_ablate([head], where, means)) for head in self.subject.heads]

        def against_clean(rows: pd.DataFrame, clean: pd.DataFrame) -> Row:
            return {"clean_correct": clean["correct"]}

        return sweep(self.context, prefixes, conditions, assay.outcome, against_clean)

    def repair(self) -> pd.DataFrame:
        """With the top k heads zeroed, the summed score of the heads that could react: those in later layers."""
        examples = self.context.examples("evaluation")
        sizes = self.doubling_sizes
        if self.context.saves_work:
            sizes = sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]})
        conditions = [zero_heads(self.top[:k], self.query) for k in (0, *sizes)]
        scores = score_heads_each(self.subject, examples, {"score": SCORES[self.assay.score]}, conditions)
        without_top = {k: own["score"].values for k, own in zip((0, *sizes), scores, strict=True)}

        def summed(heads: Sequence[Head], k: int) -> np.ndarray:
            return without_top[k][:, [self.subject.heads.index(head) for head in heads]].sum(axis=1)

        inputs = identify(examples)[["block", "input"]].assign(score=self.assay.score)
        frames = []
        for k in sizes:
            removed = self.top[:k]
            later = [head for head in self.subject.heads if head.layer > min(removed).layer and head not in removed]
            if later:
                sums = {"removed": summed(removed, 0), "clean": summed(later, 0), "ablated": summed(later, k)}
                frames.append(inputs.assign(**sums, k=k))
        if not frames:
            raise NotMeasurable("The top heads are all in the last layer, so no head can react to their removal.")
        return stack(frames)

    def successor(self, method: str) -> pd.DataFrame:
        """The head with the highest U_h, and each other head of its layer, removed at the end of each generated item.

        No rule finds the end of an item of several tokens while it is being written, so there it is every token.
        """
        examples = self.context.examples("evaluation")
        top = rank_heads(self.scores, "U_h")[0]
        controls = control_heads([top], self.subject.heads, most=self._controls(is_claimed=self.is_small))
        prompts = [example.prompt() for example in examples]
        where = Onward(last_tokens(prompts), after=_token_before_each_item_end(examples))
        banks = [("clean", []), ("selected", [top]), *(("control", heads) for heads in controls)]
        remove = partial(zero_heads, where=where)
        if method == "mean":
            means = mean_activations(self.subject, self.selection, "z", [e.ends(Span.ITEM) for e in self.selection])
            remove = partial(mean_ablate, where=where, outputs=means)
        conditions = [({"role": role, "heads": _names(heads)}, remove(heads)) for role, heads in banks]
        return sweep(self.context, examples, conditions, _whole_outputs)

    def _controls(self, is_claimed: bool) -> int:
        """The most control sets for a bank."""
        most = self.context.settings.controls
        if is_claimed or not self.context.saves_work or most <= FEW_CONTROLS:
            return most
        self.context.notes.append(COARSE)
        return FEW_CONTROLS

    def _has_own_controls(self, k: int, format_only: Sequence[Head]) -> bool:
        """Whether the top k heads have a control that shares no head with them."""
        controls = control_heads(self.top[:k], self.subject.heads, format_only, most=1)
        return any(set(heads).isdisjoint(self.top[:k]) for heads in controls)

    def _suspects(self, prefixes: Sequence[Example], heads: Sequence[Head]) -> Sequence[Head]:
        """The heads whose zeroing spoils any valid output of the first few inputs."""
        few = _first_few(prefixes)
        where = self.assay.where(few)
        conditions = [({"head": str(head)}, zero_heads([head], where)) for head in heads]
        rows = sweep(self.context, few, conditions, self.assay.outcome, lambda _, clean: {"was_valid": clean["valid"]})
        if rows["was_valid"].mean() < 0.5:  # Too few outputs could show it.
            return heads
        spoiling = set(rows.loc[rows["was_valid"] & ~rows["valid"], "head"])
        return [head for head in heads if str(head) in spoiling]

    def _prefixes(self, split: Split) -> list[Example]:
        return self.assay.prefixes(self.context.task, self._own_examples(split))

    def _top_heads(self, prefixes: Sequence[Example], format_only: Sequence[Head]) -> pd.DataFrame:
        where = self.assay.where(prefixes)
        means = mean_activations(self.subject, self.selection, "z", self.query)
        some_sizes = sorted({*self.doubling_sizes, min(self.retrievers, len(self.top))})
        conditions: Conditions = [({"method": "clean", "k": 0, "role": "clean", "heads": ""}, [])]
        sizes = range(1, len(self.top) + 1) if self.is_small else some_sizes
        claimed = max((k for k in sizes if k <= self.retrievers and self._has_own_controls(k, format_only)), default=0)
        for k in sizes:
            bank = self.top[:k]
            controls = control_heads(bank, self.subject.heads, format_only, self._controls(is_claimed=k == claimed))
            for role, heads in [("selected", bank), *(("control", heads) for heads in controls)]:
                labels = {"k": k, "role": role, "heads": _names(heads)}
                labels["selected"] = len(set(heads) & set(bank))
                labels["format_only"] = len(set(heads) & set(format_only))
                conditions.append(({"method": "zero", **labels}, zero_heads(heads, where)))
                conditions.append(({"method": "mean", **labels}, mean_ablate(heads, where, means)))
        rows = self._swept(prefixes, conditions, claimed)
        return rows.assign(assay=self.assay.name, retrievers=self.retrievers)

    def _swept(self, prefixes: Sequence[Example], conditions: Conditions, claimed: int) -> pd.DataFrame:
        """A trace goes on to its answer. That is long, so where work is saved it does only for the claimed bank."""
        if self.assay.score != "T_h":
            return sweep(self.context, prefixes, conditions, self.assay.outcome)
        to_the_end = partial(self.assay.outcome, to_the_end=True)
        if not self.context.saves_work:
            return sweep(self.context, prefixes, conditions, to_the_end)
        whole = [(labels, edits) for labels, edits in conditions if labels["k"] in (0, claimed)]
        if short := [(labels, edits) for labels, edits in conditions if labels["k"] not in (0, claimed)]:
            self.context.notes.append(COARSE)
        parts = [sweep(self.context, prefixes, *own) for own in ((whole, to_the_end), (short, self.assay.outcome))]
        return stack(parts).sort_values("k", kind="stable", ignore_index=True)

    def _each_head(
        self, prefixes: Sequence[Example], heads: Sequence[Head], constants: Mapping[int, Tensor]
    ) -> pd.DataFrame:
        """Each head zeroed, and then rescued: with one value vector at every position, that vector is its output."""
        where = self.assay.where(prefixes)
        conditions: Conditions = []
        for head in heads:
            conditions.append(({"head": str(head), "method": "zero"}, zero_heads([head], where)))
            conditions.append(({"head": str(head), "method": "constant"}, mean_ablate([head], where, constants)))

        def against_clean(rows: pd.DataFrame, clean: pd.DataFrame) -> Row:
            unchanged = (rows["prediction"] == clean["prediction"]).fillna(False)
            return {"clean_valid": clean["valid"], "unchanged": unchanged}

        return sweep(self.context, prefixes, conditions, self.assay.outcome, against_clean)


def _first_few(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[: max(FEWEST_SCREENED, round(SCREENED_SHARE * len(examples)))]


def _whole_outputs(
    context: Context, examples: Sequence[Example], conditions: Sequence[Condition]
) -> list[pd.DataFrame]:
    """For each condition, what the model writes from the prompt on, as the task scores it."""
    task = context.task
    generated = context.subject.generate_each([example.prompt() for example in examples], task.decoding, conditions)
    due = [repr(task.score(gold, gold.output).answer) for gold in map(task.gold, examples)]
    return [score_outputs(task, examples, outputs).assign(due=due) for outputs in generated]


def _names(heads: Sequence[Head]) -> str:
    return " ".join(map(str, heads))


def _token_before_each_item_end(examples: Sequence[Example]) -> int | None:
    """The separator, if every item is one separator and one token."""
    separators = {
        example.tokens[query] if end == query + 1 else None
        for example in examples
        for query, end in zip(example.ends(Span.ITEM_QUERY), example.ends(Span.ITEM), strict=False)
    }
    return separators.pop() if len(separators) == 1 else None


def _kinds(each_head: pd.DataFrame) -> dict[str, str]:
    """Whether each head is ordinary, serves the format only, or serves the format and the content."""
    shares = each_head[each_head["clean_valid"]].groupby(["head", "method"])[["valid", "unchanged"]].mean()
    kinds = dict.fromkeys(each_head["head"], "ordinary")
    for head in shares.index.unique("head"):
        if 1 - shares.loc[(head, "zero"), "valid"] >= BREAKS_FORMAT:
            is_rescued = shares.loc[(head, "constant"), "unchanged"] >= RESCUED
            kinds[head] = "format only" if is_rescued else "format and content"
    return kinds


def _commonest_background(examples: Sequence[Example]) -> list[list[int]]:
    """Where the commonest token that is no needle stands in each passage."""
    backgrounds = [background(example) for example in examples]
    if not any(backgrounds):  # A prompt may be all needles.
        backgrounds = [list(range(example.prompt_length)) for example in examples]
    pairs = list(zip(examples, backgrounds, strict=True))
    tokens = Counter(example.tokens[position] for example, positions in pairs for position in positions)
    commonest, _ = tokens.most_common(1)[0]
    return [
        [position for position in positions if example.tokens[position] == commonest] for example, positions in pairs
    ]


# The estimates.


def _with_role(rows: pd.DataFrame, role: str) -> pd.DataFrame:
    return rows[rows["role"] == role]


def _breaks_the_format(rows: pd.DataFrame) -> bool:
    return bool((~_with_role(rows, "selected")["valid"]).mean() >= outcomes.MOST_INVALID)


def _intact_estimates(by_method: Mapping[str, pd.DataFrame | None], informative: bool, removed: str) -> Iterator[Row]:
    """The format alone chooses the method, which is the `detail`. The size of the effect has no say."""
    tried = [(method, rows) for method, rows in by_method.items() if rows is not None]
    method, rows = next(((method, rows) for method, rows in tried if not _breaks_the_format(rows)), tried[-1])
    selected = _with_role(rows, "selected")
    for row in outcomes.damage(selected, _with_role(rows, "control"), informative, "intact_", removed=removed):
        yield {"detail": method} | row
    yield measured("intact_invalid", proportion(~selected["valid"], selected["block"]), removed=removed, detail=method)


def _dose_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    """Every size of bank, with the controls that overlap it least."""
    clean = _with_role(rows, "clean")
    informative = outcomes.beats_chance(clean)
    clean_rates = list(outcomes.rates(clean, role="clean"))
    for (assay, method, k), bank in rows[rows["k"] > 0].groupby(["assay", "method", "k"], sort=False):
        keys = {"assay": assay, "method": method, "k": k}
        for role, part in bank.groupby("role", sort=False):
            yield from outcomes.rates(part, **keys, role=role)
        yield from (rate | keys for rate in clean_rates)
        yield outcomes.effect("effect", _with_role(bank, "control"), _with_role(bank, "selected"), informative, **keys)


def _claimed_banks(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By method, the rows of the largest bank of retrieval heads whose controls share no head with it, if there is one.

    Other heads would bring damage of their own, to the bank or to its controls.
    """
    is_apart = (rows["role"] == "selected") | (rows["selected"] == 0)
    usable = rows[is_apart & (rows["k"] <= rows["retrievers"])]
    largest = _with_role(usable, "control")["k"].max()
    return (
        {} if pd.isna(largest) else {method: matching(usable, {"k": largest, "method": method}) for method in METHODS}
    )


def _bank_estimates(rows: pd.DataFrame, resampled: pd.DataFrame | None) -> Iterator[Row]:
    informative = outcomes.beats_chance(_with_role(rows, "clean"))
    assay = rows["assay"].iloc[0]
    if not (banks := _claimed_banks(rows)):
        reason = "the top head's layer has no other head"
        yield from (measured("bank_effect", NO_DATA, assay=assay, method=method, detail=reason) for method in METHODS)
        yield measured("intact_invalid", NO_DATA, removed="bank", detail=reason)
        return
    yield from _intact_estimates({**banks, "resample": resampled}, informative, "bank")
    for method, bank in banks.items():
        keys = {"assay": assay, "method": method}
        selected = _with_role(bank, "selected")
        control = _with_role(bank, "control")
        names = selected["heads"].iloc[0].split()
        heads = wording.listed(names) if len(names) <= MOST_LISTED else f"the top {len(names)} heads"
        for row in outcomes.damage(selected, control, informative, "bank_", **keys):
            yield {"detail": heads} | row
        if "final_correct" in rows:
            lacks_answer = ~selected["final_valid"].astype(bool)
            yield outcomes.effect("bank_final_effect", control, selected, informative, "final_correct", **keys)
            yield measured("bank_final_invalid", proportion(lacks_answer, selected["block"]), **keys)
        yield measured("bank_invalid", proportion(~selected["valid"], selected["block"]), **keys)
        for role in ROLES:
            accuracy = next(outcomes.rates(_with_role(bank, role), **keys, role=role))
            yield accuracy | {"measure": "bank_accuracy"}


def _format_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    breaking = rows[(rows["kind"] != "ordinary") & rows["clean_valid"]]
    for (head, method, kind), part in breaking.groupby(["head", "method", "kind"]):
        if method == "zero":
            yield measured("invalid_when_zeroed", proportion(~part["valid"], part["block"]), head=head, detail=kind)
        else:
            yield from estimates(part, {"restored_by_constant": "unchanged"}, proportion, head=head, detail=kind)


def _repair_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    for k, part in rows.groupby("k"):
        yield measured("repair", bootstrap_mean(part["removed"], part["block"]), k=k, part="lost")
        yield measured("repair", bootstrap_mean(part["ablated"] - part["clean"], part["block"]), k=k, part="regained")


def _successor_estimates(rows: pd.DataFrame, at_mean: pd.DataFrame | None) -> Iterator[Row]:
    shown = ["correct", "exact_trace", "valid"]
    for role, part in rows.groupby("role", sort=False):
        shares = part.groupby(["block", "input"])[shown].mean().reset_index()
        for outcome in shown:
            yield from estimates(shares, {"successor": outcome}, proportion, role=role, outcome=outcome)
    informative = outcomes.beats_chance(_with_role(rows, "clean"))
    yield from outcomes.damage(_with_role(rows, "selected"), _with_role(rows, "control"), informative, "successor_")
    yield from _intact_estimates({"zero": rows, "mean": at_mean}, informative, "successor")


# The report.


def _format_table(results: Results) -> Block:
    rows = pd.concat([results.per_run("invalid_when_zeroed"), results.per_run("restored_by_constant")])
    if rows.empty:
        if matching(results.table(FORMAT), {"clean_valid": True}).empty:
            return Note("No clean output is valid, so heads that break the format cannot be told apart.")
        return Note("No single head breaks the format when zeroed.")
    rows = rows.sort_values(["run", "head"]).rename(columns={"detail": "serves"})
    return Table(
        "Heads that break the format",
        charts.readable(rows, ["run", "head", "serves"]),
        FORMAT,
        "Zeroing one of these spoils most outputs. If a constant value vector restores the clean predictions, the "
        "head serves the format only, and no control set includes it.",
    )


def _dose_chart(results: Results, groups: list[str], title: str) -> Chart:
    figure, panels = charts.grid(len(groups), len(METHODS) + 1, height=2.5)
    for group, (*accuracies, invalid) in zip(groups, panels, strict=True):
        for method, axes in zip(METHODS, accuracies, strict=True):
            rows = results.select("accuracy", group=group, method=method)
            charts.lines(axes, rows, "k", "role")
            charts.label(axes, f"{group}: {method} ablation", "heads removed", f"{rows['assay'].iloc[0]} accuracy")
        rows = results.select("invalid", group=group, role="selected")
        charts.lines(invalid, rows.assign(method=rows["method"] + " ablation"), "k", "method")
        charts.label(invalid, f"{group}: selected heads", "heads removed", "share of invalid outputs")
    return Chart(
        "ablation",
        title,
        "Heads are ranked by T_h if the trace names the needles, and otherwise by B_h. Controls have as many heads "
        "in each layer, and overlap a large bank where they must. Where outputs turn invalid, the format broke.",
        SUMMARY,
        figure,
    )
