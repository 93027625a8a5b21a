"""A task of one's own in a pretrained model's tokens, from the text that its `as_text` gives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from toylab.errors import UserError
from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.custom.checks import checked_text
from toylab.tasks.custom.problem_task import BLOCK, CustomExample, ProblemTask, distinct
from toylab.tasks.custom.problems import Problems
from toylab.tasks.example import AnyExample, Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Audience, Decoding, Mode, Score
from toylab.tasks.text import REASONING_STYLES, ChatTokenizer, Encoded, continuation, tokens_before

ANSWER_LABEL = "Answer:"
INSTRUCTION = f"\nWork it out step by step, and end with exactly this line:\n{ANSWER_LABEL} <answer>\n"
ANSWER_LINES = {
    "nonthinking": re.compile(r"\A\s*(\S(?:.*\S)?)"),
    "thinking": re.compile(rf"{ANSWER_LABEL}[ *]*([^\s*](?:.*[^\s*])?)", re.IGNORECASE),
}
SPARE_TOKENS = {"nonthinking": 16, "thinking": 256}
"""How much longer than the longest right output a model's may be."""


@dataclass(frozen=True)
class TextExample(CustomExample):
    text: Problem = field(kw_only=True)
    """What `as_text` makes of its problem."""


class TextTask(ProblemTask):
    """The answer is the first line of an output; with a trace, it is what follows `Answer:` on its line."""

    tokenizer: ChatTokenizer

    def __init__(self, settings: CustomTask, mode: Mode, audience: Audience) -> None:
        self.tokenizer, self._chat = audience.tokenizer, audience.chat
        problems = Problems(settings)
        super().__init__(settings, mode, problems.held_out("selection"), problems.held_out("evaluation"))
        if mode == "thinking" and not any(self._as_text(example.problem).trace for example in self._all):
            raise UserError(f"as_text of {settings.name} gives no trace. Give it one, or use mode=nonthinking.")
        self.decoding = Decoding(self._longest_output + SPARE_TOKENS[mode], self.tokenizer.stop)

    def with_output(self, example: AnyExample, output: Sequence[int]) -> AnyExample:
        """The items are those steps of the right trace that the output has, word for word and in order."""
        start = example.prompt_length
        text, encoded = self._written(example, output)
        answer, trace_end = self._answer(text)
        spans = dict(example.spans)
        spans[Span.ANSWER] = [encoded.covering(answer, start)] if answer else []
        spans[Span.ANSWER_QUERY] = tokens_before(spans[Span.ANSWER])
        if self.mode == "thinking":
            assert isinstance(example, TextExample)
            problem = example.text
            steps = list(_steps_in(text[:trace_end], problem))
            spans[Span.TRACE] = [encoded.covering(range(trace_end), start)] if trace_end else []
            spans[Span.ITEM] = [encoded.covering(whole, start) for _, whole, _ in steps]
            spans[Span.ITEM_CONTENT] = [encoded.covering(content, start) for _, _, content in steps]
            spans[Span.ITEM_QUERY] = tokens_before(spans[Span.ITEM_CONTENT])
            by_place = dict(zip(distinct(problem.needles), spans[Span.NEEDLE], strict=True))
            spans[Span.ITEM_SOURCE] = [by_place[problem.needles[index]] for index, _, _ in steps if by_place]
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """A line that the model did not get to finish is no answer."""
        assert isinstance(example, TextExample)
        text, _ = self._written(example, output)
        place, trace_end = self._answer(text)
        ended = bool(output) and output[-1] in self.tokenizer.stop
        truncated = not ended and not (place and "\n" in text[place.stop :])
        answer = text[place.start : place.stop] if place and not truncated else None
        correct = answer is not None and bool(
            self._problems.maker_of(example.problem).judge_text(example.problem, answer)
        )
        errors = {
            "wrong": answer is not None and not correct,
            "unparsable": answer is None and not truncated,
            "truncated": truncated,
        }
        if self.mode == "nonthinking":
            return Score(correct, answer, None, errors)
        return Score(correct, answer, text[:trace_end].split() == self._trace(example.text).split(), errors)

    def _written(self, example: Example, output: Sequence[int]) -> tuple[str, Encoded]:
        """An output's text, without the token that ends it."""
        said = output[:-1] if output and output[-1] in self.tokenizer.stop else output
        pieces = self.spell([example.tokens[example.prompt_length - 1], *said])[1:]
        return "".join(pieces), Encoded.of_pieces(said, pieces)

    def _answer(self, text: str) -> tuple[range | None, int]:
        """The characters of the answer, and where the trace ends. Plain text may run on to further problems."""
        if any(style.is_open(text) for style in REASONING_STYLES):
            return None, len(text)
        reasoned = max(0, *(text.rfind(style.closing) for style in REASONING_STYLES))
        found = list(ANSWER_LINES[self.mode].finditer(text, reasoned))
        if not found:
            return None, len(text)
        line = found[-1] if self._chat else found[0]
        return range(*line.span(1)), line.start()

    def _trace(self, problem: Problem) -> str:
        opening, closing = self.tokenizer.reasoning
        return opening + "".join(map("".join, problem.steps)).strip() + closing

    def _as_text(self, problem: Problem) -> Problem:
        return checked_text(self._problems.maker_of(problem).as_text(problem), self.name)

    def _example(self, drawn: Problem, index: int) -> TextExample:
        problem, tokenizer = self._as_text(drawn), self.tokenizer
        question, reply = "".join(problem.prompt), "".join(problem.answer_tokens)
        if self.mode == "thinking":
            question, reply = question + INSTRUCTION, f"{self._trace(problem)}{ANSWER_LABEL} {reply.strip()}"
        if self._chat:  # Templates trim a message.
            question, reply = question.rstrip(), reply.lstrip()
        before, after = tokenizer.frame(question)
        text = before + question + (after if self._chat else "")
        encoded = tokenizer.encode(text)

        edges = accumulate(map(len, problem.prompt), initial=len(before))
        pieces = [encoded.covering(range(*pair)) for pair in pairwise(edges)]
        places = {**problem.spans, Span.NEEDLE: distinct(problem.needles)}
        spans = {name: [pieces[place] for place in each] for name, each in places.items()}
        spans[Span.PASSAGE] = [range(pieces[0].start, pieces[-1].stop)]
        tokens, block = encoded.tokens, index // BLOCK
        prompt = TextExample(tokens, len(tokens), spans, {}, block, problem=drawn, text=problem, spell=tokenizer.pieces)
        gold = self.with_output(prompt, continuation(tokenizer, text, reply) + tokenizer.end_of_turn)
        if not (answer := gold.positions(Span.ANSWER)):
            raise UserError(f"as_text of {self.settings.name} gave an answer that cannot be read back: {reply!r}.")
        own = {**drawn.labels, **problem.labels}
        labels = {"count": len(spans[Span.NEEDLE]), **own, "solution": gold.tokens[answer[0]], "input": index}
        return replace(gold, labels=labels)


def _steps_in(text: str, problem: Problem) -> Iterator[tuple[int, range, range]]:
    """For each step that is found: its index, its characters, and those of its last word."""
    searched = 0
    for index, step in enumerate(problem.steps):
        said = "".join(step).strip()
        if said and (found := re.compile(rf"(?<!\w){re.escape(said)}(?!\w)").search(text, searched)):
            words = [word.span() for word in re.compile(r"\w+").finditer(text, *found.span())] or [found.span()]
            searched = found.end()
            yield index, range(*found.span()), range(*words[-1])
