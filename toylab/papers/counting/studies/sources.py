"""Is the next needle read from the prompt, and the answer from the trace? Claims on the common `sources` study."""

from dataclasses import replace
from typing import ClassVar

from toylab.papers.counting.methods.findings import thinking
from toylab.studies.sources import NEEDLES, TAGGED, TRACE, Sources
from toylab.study import Claim, Results, Rule, wording

BLOCKED = {NEEDLES: "the prompt's needles", TRACE: "the trace"}


def _is_read(text: str, assay: str, source: str, *, id: str, paper: str) -> Claim:
    """The claim that blocking a source harms an assay, and not merely its format."""
    turns_wrong = Rule("Well-formed outputs turn wrong", thinking("wrong_effect", assay=assay, source=source), above=0)
    effect = thinking("effect", assay=assay, source=source)
    phrase = f"accuracy lost by blocking {BLOCKED[source]}, beyond blocking other text"
    return Claim(text, effect, above=0, beyond=[turns_wrong], id=id, paper=paper, phrase=phrase, main=assay == "answer")


def _with_tags_spared(results: Results, group: str) -> str:
    spared = wording.number(results.select("effect", group=group, assay="answer", source=TRACE))
    invalid = results.select("invalid", group=group, assay="answer", source=TAGGED, role="blocked")
    return f"{wording.percent(invalid)} of outputs are invalid; with the tags spared, the effect is {spared}"


NEXT_FROM_PROMPT = _is_read(
    "The next needle is read from the prompt", "next needle", NEEDLES, id="next_from_prompt", paper="96% falls to 21%"
)
NEXT_FROM_TRACE = _is_read(
    "The next needle depends on the trace", "next needle", TRACE, id="next_from_trace", paper="96% falls to 79%"
)
ANSWER_FROM_TRACE = _is_read(
    "The answer is read from the trace", "answer", TRACE, id="answer_from_trace", paper="97% falls to 1%"
)
# Appendix G blocks the toy model's tags with its trace, which can break the format alone.
ANSWER_FROM_TAGGED_TRACE = replace(
    ANSWER_FROM_TRACE,
    measure=thinking("effect", assay="answer", source=TAGGED),
    beyond=[
        Rule("Well-formed outputs turn wrong", thinking("wrong_effect", assay="answer", source=TAGGED), above=0),
        replace(ANSWER_FROM_TRACE.rule, text="The items matter without the tags"),
    ],
    caveat=_with_tags_spared,
    phrase="accuracy lost by blocking the trace and its tags, beyond blocking other text",
    paper="95% falls to 59%",
)
ANSWER_NOT_FROM_PROMPT = Claim(
    "The answer does not need the prompt's needles",
    thinking("effect", assay="answer", source=NEEDLES),
    below=0.05,
    beyond=[Rule("Accuracy stays as it was", thinking("loss", assay="answer", source=NEEDLES), below=0.05)],
    needs=[replace(NEXT_FROM_PROMPT.rule, text="Blocking the needles harms the next needle")],
    id="answer_not_from_prompt",
    phrase="accuracy lost by blocking the prompt's needles, beyond blocking other text",
    paper="95% stays 95%",
)


class ToySources(Sources):
    tasks = ("counting",)
    claims = (NEXT_FROM_PROMPT, NEXT_FROM_TRACE, ANSWER_FROM_TAGGED_TRACE, ANSWER_NOT_FROM_PROMPT)
    in_paper: ClassVar = {"sources": "Figures 39 and 40B"}


class PretrainedSources(Sources):
    tasks = ("needles",)
    claims = (ANSWER_FROM_TRACE, replace(ANSWER_NOT_FROM_PROMPT, paper="97% stays 97%"))
    in_paper: ClassVar = {"sources": "Figure 27"}
