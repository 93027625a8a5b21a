"""A task of one's own in a pretrained model's tokens, from the text that its `as_text` gives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from toylab.errors import UserError
from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.custom.problems import Problems, check_names
from toylab.tasks.custom.task import BLOCK
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import SPLITS, Decoding, Mode, Score, Split
from toylab.tasks.text import REASONING_STYLES, Encoded, continuation, tokens_before
from toylab.tasks.text_form import Audience, Posed, TextForm

ANSWER_LABEL = "Answer:"
INSTRUCTION = f"\nWork it out step by step, and end with exactly this line:\n{ANSWER_LABEL} <answer>\n"
ANSWER_LINES = {
    "nonthinking": re.compile(r"\A\s*(\S(?:.*\S)?)"),
    "thinking": re.compile(rf"{ANSWER_LABEL}[ *]*([^\s*](?:.*[^\s*])?)", re.IGNORECASE),
}
SPARE_TOKENS = {"nonthinking": 16, "thinking": 256}
"""How much longer than the longest right output a model's may be."""


class CustomForm(TextForm):
    def pose(self, settings: CustomTask, mode: Mode, audience: Audience) -> Posed:
        return Posed.of(TextTask(settings, mode, audience), "problems", settings.name)


class TextTask:
    """The answer is the first line of an output; with a trace, it is what follows `Answer:` on its line."""

    def __init__(self, settings: CustomTask, mode: Mode, audience: Audience) -> None:
        self._settings, self._mode, self._chat, self._tokenizer = settings, mode, audience.chat, audience.tokenizer
        problems = Problems(settings)
        selection, evaluation = (problems.held_out(split) for split in SPLITS)
        self._problems = [*selection, *evaluation]
        self._texts = [_checked(settings.as_text(problem), settings.name) for problem in self._problems]
        if mode == "thinking" and not any(text.trace for text in self._texts):
            raise UserError(f"as_text of {settings.name} gives no trace. Give it one, or use mode=nonthinking.")
        examples = [self._example(index) for index in range(len(self._problems))]
        self._examples = {"selection": examples[: len(selection)], "evaluation": examples[len(selection) :]}
        longest = max(len(example.output) for example in examples)
        self.decoding = Decoding(longest + SPARE_TOKENS[mode], self._tokenizer.stop)

    def examples(self, split: Split) -> Sequence[Example]:
        return self._examples[split]

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self._tokenizer.pieces(tokens)

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        """The items are those steps of the right trace that the output has, word for word and in order."""
        start = example.prompt_length
        text, encoded = self._written(example, output)
        answer, trace_end = self._answer(text)
        spans = dict(example.spans)
        spans[Span.ANSWER] = [encoded.covering(answer, start)] if answer else []
        spans[Span.ANSWER_QUERY] = tokens_before(spans[Span.ANSWER])
        if self._mode == "thinking":
            problem = self._texts[example.labels["input"]]
            steps = list(_steps_in(text[:trace_end], problem))
            spans[Span.TRACE] = [encoded.covering(range(trace_end), start)] if trace_end else []
            spans[Span.ITEM] = [encoded.covering(whole, start) for _, whole, _ in steps]
            spans[Span.ITEM_CONTENT] = [encoded.covering(content, start) for _, _, content in steps]
            spans[Span.ITEM_QUERY] = tokens_before(spans[Span.ITEM_CONTENT])
            spans[Span.ITEM_SOURCE] = [spans[Span.NEEDLE][index] for index, _, _ in steps if problem.needles]
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """A line that the model did not get to finish is no answer."""
        index = example.labels["input"]
        text, _ = self._written(example, output)
        place, trace_end = self._answer(text)
        ended = bool(output) and output[-1] in self._tokenizer.stop
        truncated = not ended and not (place and "\n" in text[place.stop :])
        answer = text[place.start : place.stop] if place and not truncated else None
        correct = answer is not None and bool(self._settings.judge_text(self._problems[index], answer))
        errors = {
            "wrong": answer is not None and not correct,
            "unparsable": answer is None and not truncated,
            "truncated": truncated,
        }
        if self._mode == "nonthinking":
            return Score(correct, answer, None, errors)
        return Score(correct, answer, text[:trace_end].split() == self._trace(self._texts[index]).split(), errors)

    def _written(self, example: Example, output: Sequence[int]) -> tuple[str, Encoded]:
        """An output's text, without the token that ends it."""
        said = output[:-1] if output and output[-1] in self._tokenizer.stop else output
        pieces = self.spell([example.tokens[example.prompt_length - 1], *said])[1:]
        return "".join(pieces), Encoded.of_pieces(said, pieces)

    def _answer(self, text: str) -> tuple[range | None, int]:
        """The characters of the answer, and where the trace ends. Plain text may run on to further problems."""
        if any(style.is_open(text) for style in REASONING_STYLES):
            return None, len(text)
        reasoned = max(0, *(text.rfind(style.closing) for style in REASONING_STYLES))
        found = list(ANSWER_LINES[self._mode].finditer(text, reasoned))
        if not found:
            return None, len(text)
        line = found[-1] if self._chat else found[0]
        return range(*line.span(1)), line.start()

    def _trace(self, problem: Problem) -> str:
        opening, closing = self._tokenizer.reasoning
        return opening + "".join(map("".join, problem.steps)).strip() + closing

    def _example(self, index: int) -> Example:
        problem, tokenizer = self._texts[index], self._tokenizer
        question, reply = "".join(problem.prompt), "".join(problem.answer_tokens)
        if self._mode == "thinking":
            question, reply = question + INSTRUCTION, f"{self._trace(problem)}{ANSWER_LABEL} {reply.strip()}"
        if self._chat:  # Templates trim a message.
            question, reply = question.rstrip(), reply.lstrip()
        before, after = tokenizer.frame(question)
        text = before + question + (after if self._chat else "")
        encoded = tokenizer.encode(text)

        edges = accumulate(map(len, problem.prompt), initial=len(before))
        pieces = [encoded.covering(range(*pair)) for pair in pairwise(edges)]
        places = {**problem.spans, Span.NEEDLE: problem.needles}
        spans = {name: [pieces[place] for place in each] for name, each in places.items()}
        spans[Span.PASSAGE] = [range(pieces[0].start, pieces[-1].stop)]
        prompt = Example(
            encoded.tokens, len(encoded.tokens), spans, {"input": index}, index // BLOCK, spell=tokenizer.pieces
        )
        gold = self.with_output(prompt, continuation(tokenizer, text, reply) + tokenizer.end_of_turn)
        if not (answer := gold.positions(Span.ANSWER)):
            raise UserError(f"as_text of {self._settings.name} gave an answer that cannot be read back: {reply!r}.")
        own = {**self._problems[index].labels, **problem.labels}
        labels = {"count": len(problem.needles), **own, "solution": gold.tokens[answer[0]], "input": index}
        return replace(gold, labels=labels)


def _checked(given: object, name: str) -> Problem:
    if not isinstance(given, Problem):
        raise UserError(f"as_text of {name} gave a {type(given).__name__}. Return a toylab.Problem.")
    pieces = [*given.prompt, *given.answer_tokens, *(piece for step in given.steps for piece in step)]
    if not given.prompt or not all(isinstance(piece, str) and piece for piece in pieces):
        raise UserError(f"as_text of {name} gave a piece that is empty, or is no text. Make each a string.")
    if len("".join(given.answer_tokens).strip().splitlines()) != 1:
        raise UserError(f"as_text of {name} gave an answer that is not one line of text. Make it one.")
    if not all(0 <= place < len(given.prompt) for each in (given.needles, *given.spans.values()) for place in each):
        raise UserError(f"as_text of {name} gave a needle or a span outside its prompt. Count its pieces from 0.")
    if given.needles and given.trace and len(given.needles) != len(given.trace):
        raise UserError(f"as_text of {name} needs one needle for each step of its trace, or none. Correct it.")
    check_names(given, name)
    return given


def _steps_in(text: str, problem: Problem) -> Iterator[tuple[int, range, range]]:
    """For each step that is found: its index, its characters, and those of its last word."""
    searched = 0
    for index, step in enumerate(problem.steps):
        said = "".join(step).strip()
        if said and (found := re.compile(rf"(?<!\w){re.escape(said)}(?!\w)").search(text, searched)):
            words = [word.span() for word in re.compile(r"\w+").finditer(text, *found.span())] or [found.span()]
            searched = found.end()
            yield index, range(*found.span()), range(*words[-1])
