"""The ablation experiments. Every choice of heads is made on the selection split."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pandas as pd
from torch import Tensor

from toylab.methods.attention import score_heads
from toylab.methods.controls import control_heads
from toylab.methods.patching import mean_ablate, mean_activations
from toylab.methods.readout import last_tokens
from toylab.studies.behavior import score_outputs
from toylab.studies.heads import SCORES, head_scores, rank_heads, retrieval_ranking
from toylab.studies.heads.scores import taking_part
from toylab.study import Context, NotMeasurable, Row, identify, outcomes, stack
from toylab.study.study import FEW_HEADS
from toylab.subject import Condition, Head, Onward, zero_heads
from toylab.subject.interventions import Positions
from toylab.tasks.example import Example
from toylab.tasks.spans import Span, background
from toylab.tasks.task import Split, Task

BREAKS_FORMAT = 0.5
"""A head breaks the format if zeroing it spoils this share of the valid outputs."""
RESCUED = 0.9
"""It does nothing else if a constant in its place restores this share of the clean predictions."""


@dataclass(frozen=True)
class Assay:
    """What is asked, the score that ranks heads for it, and the most heads removed from a small and a large model."""

    name: str
    score: str
    most_heads: tuple[int, int]
    prefixes: Callable[[Task, Sequence[Example]], list[Example]]
    ask: Callable[..., list[pd.DataFrame]]
    where: Callable[[Sequence[Example]], Positions | Onward]


def _through_answer_query(task: Task, examples: Sequence[Example]) -> list[Example]:
    return outcomes.through_answer_query(examples)


def _through_last_retrieval(task: Task, examples: Sequence[Example]) -> list[Example]:
    """A trace up to the query for the last item that is due, if two or more are, whatever it then answers."""
    asked = [
        own.through(own.ends(Span.ITEM_QUERY)[due - 1])
        for own, gold in zip(examples, map(task.gold, examples), strict=True)
        if 2 <= (due := len(gold.spans[Span.ITEM])) <= len(own.spans[Span.ITEM_QUERY])
    ]
    if not asked:
        raise NotMeasurable("The model never writes a whole trace of two items or more.")
    return asked


def _through_middle_retrieval(task: Task, examples: Sequence[Example]) -> list[Example]:
    """Where a trace need not list every needle, up to the query for its middle item."""
    asked = [own.through(ends[len(ends) // 2]) for own in examples if len(ends := own.ends(Span.ITEM_QUERY)) >= 2]
    if not asked:
        raise NotMeasurable("The model never writes two items.")
    return asked


def _from_the_query_on(asked: Sequence[Example]) -> Onward:
    return Onward(last_tokens(asked))


ANSWER = Assay("answer", "B_h", (4, 32), _through_answer_query, outcomes.answers, last_tokens)
WHOLE_ANSWER = replace(ANSWER, where=_from_the_query_on)
NEXT_NEEDLE = Assay("next needle", "T_h", (8, 128), _through_last_retrieval, outcomes.next_needles, _from_the_query_on)
NEXT_ITEM = replace(NEXT_NEEDLE, prefixes=_through_middle_retrieval)


def _assay_for(context: Context) -> Assay:
    task = context.task
    if context.has(Span.ITEM_CONTENT) and context.has(Span.ITEM_SOURCE):
        return NEXT_NEEDLE if task.lists_every_needle else NEXT_ITEM
    return ANSWER if task.answer_settled_at_query else WHOLE_ANSWER


def _names(heads: Sequence[Head]) -> str:
    return " ".join(map(str, heads))


class HeadAblations:
    def __init__(self, context: Context) -> None:
        self.context, self.subject = context, context.subject
        self.selection = context.examples("selection")
        self.assay = _assay_for(context)
        self.query = SCORES[self.assay.score].query
        self.scores = head_scores(self.subject, self.selection)
        self.top = retrieval_ranking(self.scores, self.assay.score)[: context.most_heads(*self.assay.most_heads)]
        self.retrievers = max(1, len(taking_part(self.scores, self.assay.score)))
        self.small = len(self.subject.heads) <= FEW_HEADS
        self.doubling = sorted({len(self.top), *(2**n for n in range(len(self.top).bit_length()))})

    def banks(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The top K heads against their controls, and each head alone as a test of the format."""
        splits: tuple[Split, ...] = ("selection", "evaluation")
        asked = {split: self.assay.prefixes(self.context.task, self.context.own_examples(split)) for split in splits}
        constants = mean_activations(self.subject, self.selection, "v", _commonest_background(self.selection))
        tried = self.subject.heads if self.small else sorted(self.top)
        kinds = _kinds(self._each_head(asked["selection"], tried, constants))
        format_only = [head for head in self.subject.heads if kinds.get(str(head)) == "format only"]
        # Only heads that break the format are reported, and in a large model the others would cost most of the study.
        tested = [head for head in tried if self.small or head == self.top[0] or kinds[str(head)] != "ordinary"]
        each_head = self._each_head(asked["evaluation"], tested, constants)
        each_head["kind"] = each_head["head"].map(kinds)
        return self._top_heads(asked["evaluation"], format_only), each_head

    def _top_heads(self, asked: Sequence[Example], spared: Sequence[Head]) -> pd.DataFrame:
        where = self.assay.where(asked)
        means = mean_activations(self.subject, self.selection, "z", self.query)
        labels: list[Row] = [{"method": "clean", "k": 0, "role": "clean", "heads": ""}]
        conditions: list[Condition] = [[]]
        sizes = sorted({*self.doubling, min(self.retrievers, len(self.top))})
        for k in range(1, len(self.top) + 1) if self.small else sizes:
            controls = control_heads(self.top[:k], self.subject.heads, spared, self.context.settings.controls)
            for role, heads in [("selected", self.top[:k]), *(("control", heads) for heads in controls)]:
                shared, breaking = (len(set(heads) & set(others)) for others in (self.top[:k], spared))
                label = {"k": k, "role": role, "heads": _names(heads), "selected": shared, "format_only": breaking}
                labels += [{"method": method, **label} for method in ("zero", "mean")]
                conditions += [zero_heads(heads, where), mean_ablate(heads, where, means)]
        ask = partial(self.assay.ask, to_the_end=True) if self.assay.score == "T_h" else self.assay.ask
        frames = ask(self.context, asked, conditions)
        rows = stack([frame.assign(**label) for frame, label in zip(frames, labels, strict=True)])
        return rows.assign(assay=self.assay.name, retrievers=self.retrievers)

    def _each_head(
        self, asked: Sequence[Example], heads: Sequence[Head], constants: Mapping[int, Tensor]
    ) -> pd.DataFrame:
        """Each head zeroed, and then rescued: with one value vector at every position, that vector is its output."""
        where = self.assay.where(asked)
        conditions = [
            edits for head in heads for edits in (zero_heads([head], where), mean_ablate([head], where, constants))
        ]
        clean, *frames = self.assay.ask(self.context, asked, [[], *conditions])
        labels = [{"head": str(head), "method": method} for head in heads for method in ("zero", "constant")]
        return stack(
            [
                frame.assign(
                    **label,
                    clean_valid=clean["valid"],
                    unchanged=(frame["prediction"] == clean["prediction"]).fillna(False),
                )
                for frame, label in zip(frames, labels, strict=True)
            ]
        )

    def repair(self) -> pd.DataFrame:
        """With the top K heads zeroed, the summed score of the heads that could react: those in later layers."""
        examples = self.context.examples("evaluation")

        def summed(scores: np.ndarray, heads: Sequence[Head]) -> np.ndarray:
            return scores[:, [self.subject.heads.index(head) for head in heads]].sum(axis=1)

        @cache
        def scores(k: int) -> np.ndarray:
            edits = zero_heads(self.top[:k], self.query)
            return score_heads(self.subject, examples, {"score": SCORES[self.assay.score]}, edits)["score"].values

        who, frames = identify(examples)[["block", "input"]].assign(score=self.assay.score), []
        for k in self.doubling:
            removed = self.top[:k]
            if later := [h for h in self.subject.heads if h.layer > min(removed).layer and h not in removed]:
                sums = {"clean": summed(scores(0), later), "ablated": summed(scores(k), later)}
                frames.append(who.assign(removed=summed(scores(0), removed), **sums, k=k))
        if not frames:
            raise NotMeasurable("The top heads are all in the last layer, so no head can react to their removal.")
        return stack(frames)

    def successor(self) -> Iterator[pd.DataFrame]:
        """The head with the highest U_h, and each other head of its layer, zeroed at the end of each generated item.

        No rule finds the end of an item of several tokens while it is being written, so there it is every token.
        """
        task, examples = self.context.task, self.context.examples("evaluation")
        top = rank_heads(self.scores, "U_h")[0]
        controls = control_heads([top], self.subject.heads, most=self.context.settings.controls)
        prompts = [example.prompt() for example in examples]
        where = Onward(last_tokens(prompts), after=_token_before_each_item_end(examples))
        banks = [("clean", []), ("selected", [top]), *(("control", heads) for heads in controls)]
        generated = self.subject.generate_each(prompts, task.decoding, [zero_heads(heads, where) for _, heads in banks])
        due = [repr(task.score(gold, gold.output).answer) for gold in map(task.gold, examples)]
        for (role, heads), outputs in zip(banks, generated, strict=True):
            yield score_outputs(task, examples, outputs).assign(due=due, role=role, heads=_names(heads))


def _token_before_each_item_end(examples: Sequence[Example]) -> int | None:
    """The separator, if every item is one separator and one token."""
    ends = [(e, pair) for e in examples for pair in zip(e.ends(Span.ITEM_QUERY), e.ends(Span.ITEM), strict=False)]
    separators = {example.tokens[query] if end == query + 1 else None for example, (query, end) in ends}
    return separators.pop() if len(separators) == 1 else None


def _kinds(alone: pd.DataFrame) -> dict[str, str]:
    shares = alone[alone["clean_valid"]].groupby(["head", "method"])[["valid", "unchanged"]].mean()
    kinds = dict.fromkeys(alone["head"], "ordinary")
    for head in shares.index.unique("head"):
        if 1 - shares.loc[(head, "zero"), "valid"] >= BREAKS_FORMAT:
            kinds[head] = (
                "format only" if shares.loc[(head, "constant"), "unchanged"] >= RESCUED else "format and content"
            )
    return kinds


def _commonest_background(examples: Sequence[Example]) -> list[list[int]]:
    """Where the commonest token that is no needle stands in each passage."""
    spare = [background(example) for example in examples]
    if not any(spare):  # A prompt may be all needles.
        spare = [list(range(example.prompt_length)) for example in examples]
    pairs = list(zip(examples, spare, strict=True))
    ((token, _),) = Counter(example.tokens[p] for example, positions in pairs for p in positions).most_common(1)
    return [[p for p in positions if example.tokens[p] == token] for example, positions in pairs]
