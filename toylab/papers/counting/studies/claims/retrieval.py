"""Broad and targeted retrieval: the heads, their ablation, and what the trace and the answer read."""

from dataclasses import replace
from functools import partial

from toylab.papers.counting.studies.claims.modes import nonthinking, thinking
from toylab.studies.ablation import METHODS
from toylab.studies.heads import LEAST_EXCESS
from toylab.studies.sources import NEEDLES, TAGGED, TRACE
from toylab.study import Claim, Quantity, Results, Rule, wording
from toylab.study.outcomes import MOST_INVALID


def _top_head(score: str, results: Results, group: str) -> str:
    rows = results.select("top_score", group=group, score=score)
    return f"{rows['detail'].item()} has {score} {wording.number(rows)}"


def _learnt(quantity: Quantity) -> Rule:
    return Rule("It scores higher than any head did at the start", quantity, above=0)


BROAD = Claim(
    "Non-thinking retrieves broadly",
    nonthinking("excess", score="B_h"),
    paper="Figure 2, coverage 0.81",
    above=LEAST_EXCESS["B_h"],
    also=(
        Rule("Needles get twice what ordinary text does", nonthinking("over_twice_control", score="B_h"), above=0),
        Rule("It covers most of the needles", nonthinking("coverage", score="B_h"), above=0.5),
    ),
    caveat=partial(_top_head, "B_h"),
)
TARGETED = Claim(
    "Thinking retrieves one needle at a time",
    thinking("excess", score="T_h"),
    paper="Figure 4",
    above=LEAST_EXCESS["T_h"],
    also=(Rule("It mostly favours the right needle, at every count", thinking("worst_picks", score="T_h"), above=0.5),),
    caveat=partial(_top_head, "T_h"),
)
LEARNT_BROAD = replace(
    BROAD,
    text="Non-thinking develops broad retrieval",
    paper="Figure 35A",
    also=(*BROAD.also, _learnt(nonthinking("gain_over_initial", score="B_h"))),
)
LEARNT_TARGETED = replace(
    TARGETED,
    text="Thinking develops targeted retrieval",
    paper="Figure 35B",
    also=(*TARGETED.also, _learnt(thinking("gain_over_initial", score="T_h"))),
)
SUCCESSOR = Claim(
    "Thinking develops successor-like attention",
    thinking("gain_over_initial", score="U_h"),
    paper="Figure 41D",
    above=0.1,
    also=(Rule("U_h is large", thinking("top_score", score="U_h"), above=0.3),),
    caveat=partial(_top_head, "U_h"),
)
SHALLOW = Claim(
    "Broad retrieval is shallow",
    nonthinking("first_layer_lead", score="B_h"),
    paper="first layer",
    above=0,
    needs=(LEARNT_BROAD,),
)
DEEP = Claim(
    "Targeted retrieval is deep",
    thinking("last_layer_lead", score="T_h"),
    paper="last layer",
    above=0,
    needs=(LEARNT_TARGETED,),
)
TOY_HEADS = (LEARNT_BROAD, SHALLOW, LEARNT_TARGETED, DEEP, SUCCESSOR)
PRETRAINED_HEADS = (BROAD, TARGETED)


def _bank(results: Results, group: str) -> str:
    return f"the bank is {wording.detail(results, 'bank_effect', group=group, method='zero')}"


def _turns_wrong(quantity: Quantity) -> Rule:
    return Rule("Well-formed outputs turn wrong", quantity, above=0)


def _bank_matters(text: str, paper: str, mechanism: Claim, assay: str, outcome: str = "bank") -> Claim:
    zeroed, at_mean = (partial(Quantity, mode=mechanism.modes, assay=assay, method=m) for m in METHODS)
    return Claim(
        text,
        zeroed(f"{outcome}_effect"),
        paper=paper,
        above=0,
        beyond=(
            Rule("Mean ablation does harm too", at_mean(f"{outcome}_effect"), above=0),
            _turns_wrong(zeroed("bank_wrong_effect")),
        ),
        needs=(mechanism, Rule("The format survives", zeroed(f"{outcome}_invalid"), below=MOST_INVALID, exact=True)),
        caveat=_bank,
    )


TO_THE_ANSWER, TO_THE_NEXT = "Broad heads matter to the answer", "Targeted heads matter to the next needle"
_valid = thinking("successor", role="selected", outcome="valid")
TOY_ABLATION = (
    _bank_matters(TO_THE_ANSWER, "0.08 (7% against 15%)", LEARNT_BROAD, "answer"),
    _bank_matters(TO_THE_NEXT, "0.08 (85% against 93%)", LEARNT_TARGETED, "next needle"),
    Claim(
        "The successor-like head matters to the count",
        thinking("successor_effect"),
        paper="45% against 79% to 94%",
        above=0,
        beyond=(_turns_wrong(thinking("successor_wrong_effect")),),
        needs=(SUCCESSOR, Rule("The format survives", _valid, above=1 - MOST_INVALID, exact=True)),
    ),
)
PRETRAINED_ABLATION = (
    _bank_matters(TO_THE_ANSWER, "Figure 3C", BROAD, "answer"),
    _bank_matters(TO_THE_NEXT, "0.50 and 0.73", TARGETED, "next needle"),
    _bank_matters("Targeted heads matter to the count", "0.63 and 0.43", TARGETED, "next needle", "bank_final"),
)


def _is_read(text: str, paper: str, assay: str, source: str, *rivals: Rule) -> Claim:
    beyond = (_turns_wrong(thinking("wrong_effect", assay=assay, source=source)), *rivals)
    return Claim(text, thinking("effect", assay=assay, source=source), paper=paper, above=0, beyond=beyond)


def _without_tags(results: Results, group: str) -> str:
    spared = wording.number(results.select("effect", group=group, assay="answer", source=TRACE))
    invalid = results.select("invalid", group=group, assay="answer", source=TAGGED, role="blocked")
    return f"{wording.percent(invalid)} of outputs are invalid; with the tags spared, the effect is {spared}"


FROM_PROMPT = _is_read("The next needle is read from the prompt", "96% falls to 21%", "next needle", NEEDLES)
NOT_FROM_PROMPT = Claim(
    "The answer does not need the prompt's needles",
    thinking("effect", assay="answer", source=NEEDLES),
    paper="95% stays 95%",
    below=0.05,
    beyond=(Rule("Accuracy stays as it was", thinking("loss", assay="answer", source=NEEDLES), below=0.05),),
    needs=(replace(FROM_PROMPT.rule, text="Blocking the needles harms the next needle"),),
)
FROM_TRACE = "The answer is read from the trace"
_items_matter = Rule("The items matter without the tags", thinking("effect", assay="answer", source=TRACE), above=0)
TOY_SOURCES = (
    FROM_PROMPT,
    _is_read("The next needle depends on the trace", "96% falls to 79%", "next needle", TRACE),
    replace(_is_read(FROM_TRACE, "95% falls to 59%", "answer", TAGGED, _items_matter), caveat=_without_tags),
    NOT_FROM_PROMPT,
)
PRETRAINED_SOURCES = (
    _is_read(FROM_TRACE, "97% falls to 1%", "answer", TRACE),
    replace(NOT_FROM_PROMPT, paper="97% stays 97%"),
)
