"""Does Non-thinking retrieve all needles at once, and Thinking one at a time? Claims on the common `heads` study."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from toylab.papers.counting.methods.findings import Mode, nonthinking, thinking
from toylab.studies.heads import LEAST_EXCESS, Heads
from toylab.study import Claim, Results, Rule, wording


def _top_head(score: str, results: Results, group: str) -> str:
    rows = results.select("top_score", group=group, score=score)
    return f"{rows['detail'].item()} has {score} {wording.number(rows)}"


def _is_learnt(mode: Mode, score: str) -> Rule:
    return Rule("It scores higher than any head did at the start", mode("gain_over_initial", score=score), above=0)


BROAD = Claim(
    "Non-thinking retrieves broadly",
    nonthinking("excess", score="B_h"),
    above=LEAST_EXCESS["B_h"],
    also=[
        Rule("Needles get twice what ordinary text does", nonthinking("over_twice_control", score="B_h"), above=0),
        Rule("It covers most of the needles", nonthinking("coverage", score="B_h"), above=0.5),
    ],
    caveat=partial(_top_head, "B_h"),
    id="broad_retrieval",
    phrase="the best head's attention to the needles (B_h), beyond what ordinary text gets",
    main=True,
    paper="Figure 2, coverage 0.81",
)
TARGETED = Claim(
    "Thinking retrieves one needle at a time",
    thinking("excess", score="T_h"),
    above=LEAST_EXCESS["T_h"],
    also=[Rule("It mostly favours the right needle, at every count", thinking("worst_picks", score="T_h"), above=0.5)],
    caveat=partial(_top_head, "T_h"),
    id="targeted_retrieval",
    phrase="the best head's attention to the needle that is due (T_h), beyond an even share",
    main=True,
    paper="Figure 4",
)
LEARNT_BROAD = replace(
    BROAD,
    text="Non-thinking develops broad retrieval",
    also=[*BROAD.also, _is_learnt(nonthinking, "B_h")],
    paper="Figure 35A",
)
LEARNT_TARGETED = replace(
    TARGETED,
    text="Thinking develops targeted retrieval",
    also=[*TARGETED.also, _is_learnt(thinking, "T_h")],
    paper="Figure 35B",
)
SHALLOW = Claim(
    "Broad retrieval is shallow",
    nonthinking("first_layer_lead", score="B_h"),
    above=0,
    needs=["broad_retrieval"],
    id="broad_is_shallow",
    phrase="how much better the first layer's best broad head is than any later one",
    paper="first layer",
)
DEEP = Claim(
    "Targeted retrieval is deep",
    thinking("last_layer_lead", score="T_h"),
    above=0,
    needs=["targeted_retrieval"],
    id="targeted_is_deep",
    phrase="how much better the last layer's best targeted head is than any earlier one",
    paper="last layer",
)
SUCCESSOR = Claim(
    "Thinking develops successor-like attention",
    thinking("gain_over_initial", score="U_h"),
    above=0.1,
    also=[Rule("U_h is large", thinking("top_score", score="U_h"), above=0.3)],
    caveat=partial(_top_head, "U_h"),
    id="successor_attention",
    phrase="how much the best head's attention back to its query (U_h) grew in training",
    paper="Figure 41D",
)


class ToyHeads(Heads):
    tasks = ("counting",)
    claims = (LEARNT_BROAD, SHALLOW, LEARNT_TARGETED, DEEP, SUCCESSOR)
    in_paper: ClassVar = {"heads": "Figure 35", "heads_profile": "Figures 2A and 4A"}


class PretrainedHeads(Heads):
    tasks = ("needles",)
    from_scratch = False
    claims = (BROAD, TARGETED)
    in_paper: ClassVar = {"heads": "Figures 14 and 21", "heads_profile": "Figures 2A and 4A"}
