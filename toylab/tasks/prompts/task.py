"""The rows of a file of prompts as a task, in one pretrained model's tokens.

An output is right if it begins with the answer, as whole words. Behaviour is measured on every row. For the other
studies the rows are divided into a selection and an evaluation split, with related rows on one side.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random

from toylab.errors import NotMeasurable, UserError
from toylab.tasks.custom.problem_task import BLOCK, CANDIDATES, MOST_OWN_SPANS, differences
from toylab.tasks.data import Split
from toylab.tasks.example import AnyExample, Example
from toylab.tasks.pairs import Contrast, Pair
from toylab.tasks.prompts.file import CHANGED, Answer, PromptFile, PromptsSettings, Row
from toylab.tasks.registry import register_task
from toylab.tasks.spans import Span
from toylab.tasks.task import Audience, Decoding, Mode, Posed, Score, Task, Workload
from toylab.tasks.text import ChatTokenizer, Encoded, continuation, example_from_text

SPARE_TOKENS = 4
"""Beyond the longest answer, to see that its last word has ended."""
FEWEST_BLOCKS = 10
"""A small split gets smaller blocks, so that it still has intervals."""
UNSPACED = r"\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
"""The scripts that put no space between words."""
NO_SPACE = re.compile(
    rf"""\d\0\d | [-+*/=(\[{{<$#@_"'\u201c{UNSPACED}]\0 | \0[.,:;!?%)\]}}'{UNSPACED}]""",
    re.VERBOSE,
)
"""Where an answer follows its prompt directly. It is matched to the two with a NUL between them."""
WORD_GOES_ON = re.compile(rf"(?<=[^\W{UNSPACED}])[^\W{UNSPACED}] | (?<=\d)[.,]\d", re.VERBOSE)
BEFORE_THE_ANSWER = re.compile(r"\s*(\*\*)?")
"""Chat models like bold type."""


@dataclass(frozen=True)
class PromptExample(Example):
    row: Row = field(kw_only=True)
    wrong: tuple[int, ...] = field(kw_only=True)
    """The tokens of the row's wrong answer, if it has one."""
    corrupted: tuple[int, ...] = field(kw_only=True)
    """Those of its corrupted prompt."""


class PromptsTask(Task):
    """Its examples have the row's labels; `input`, the row's number; `count`, of the needles; and `solution`, the id
    of the answer's first token."""

    name = "prompts"
    about = "The prompts and their answers are a user's own, from a file. An output must begin with the answer."
    Settings = PromptsSettings
    modes = ("nonthinking",)
    shorter = "Shorten the longest prompts of task.path"
    tokenizer: ChatTokenizer

    @classmethod
    def for_pretrained(cls, settings: PromptsSettings, mode: Mode, audience: Audience) -> Posed:
        file = PromptFile(settings)
        task = cls(settings, file, audience)
        (every,) = task.cells()
        facts = {
            "prompts": f"{len(every):,} rows of {file.path.name} ({file.digest})",
            "asked as": "a user's message" if audience.chat else "text to be continued",
            **{f"label {name}": _numbered(values) for name, values in file.categories.items()},
        }
        if file.unused_columns:
            facts["columns not used"] = ", ".join(file.unused_columns)
        longest = max(example.prompt_length for example in every) + task.decoding.max_tokens
        return Posed(task, facts, longest, Workload.of(every), Workload.of(every), list(task._warnings()))

    def __init__(self, settings: PromptsSettings, file: PromptFile, audience: Audience) -> None:
        self.settings, self._file = settings, file
        self.tokenizer, self._chat = audience.tokenizer, audience.chat
        rows = _without_repeats(file)
        self._examples: dict[Split, list[PromptExample]] = {}
        first_block = 0
        for split, blocks in _blocks_by_split(rows, settings, file).items():
            numbered = enumerate(blocks, start=first_block)
            self._examples[split] = [self._example(row, number) for number, block in numbered for row in block]
            first_block += len(blocks)
        self._all = [*self._examples["evaluation"], *self._examples["selection"]]
        self._by_text = {example.row.prompt: example for example in self._all}
        longest = max(max(len(example.output), len(example.wrong)) for example in self._all)
        in_answers = {token for example in self._all for token in example.output}
        self.decoding = Decoding(longest + SPARE_TOKENS, self.tokenizer.stop - in_answers)

    def examples(self, split: Split) -> Sequence[PromptExample]:
        return self._examples[split]

    def cells(self) -> Iterator[Sequence[PromptExample]]:
        """Nothing is chosen in measuring behaviour, so it can use both splits."""
        yield self._all

    # From a row to tokens.

    def _example(self, row: Row, block: int) -> PromptExample:
        with self._file.blaming(row.number, row.line):
            text = self._asked(row.prompt)
            whole = {Span.PASSAGE.value: range(len(text))}
            prompt = example_from_text(self.tokenizer, text, {**row.spans, **whole}, self._frame(text))
            answer = self._answer_tokens(row.prompt, row.answer)
            wrong = () if row.wrong is None else self._answer_tokens(row.prompt, row.wrong)
            corrupted = self.tokenizer.encode(self._framed(row.corrupted)).tokens if row.corrupted else ()
        length, needles = prompt.prompt_length, prompt.spans.get(Span.NEEDLE, [])
        spans = {**prompt.spans, Span.NEEDLE: needles, Span.ANSWER: [range(length, length + len(answer))]}
        labels = {"count": len(needles), **row.labels, "solution": answer[0], "input": row.number}
        return PromptExample(
            prompt.tokens + answer,
            length,
            spans,
            labels,
            block,
            spell=self.spell,
            row=row,
            wrong=wrong,
            corrupted=corrupted,
        )

    def _asked(self, prompt: str) -> str:
        """Tokenizers put a space in front of the next word, so one that ends a prompt belongs to the answer."""
        return prompt.rstrip() if self._chat else prompt.rstrip(" ")

    def _frame(self, text: str) -> tuple[str, str]:
        before, after = self.tokenizer.frame(text.lstrip() if self._chat else text)
        if self._chat:
            return before, after
        return "" if text.startswith(before) else before, ""

    def _framed(self, prompt: str) -> str:
        text = self._asked(prompt)
        before, after = self._frame(text)
        return before + text + after

    def _answer_tokens(self, prompt: str, answer: Answer) -> tuple[int, ...]:
        if isinstance(answer, str):
            return continuation(self.tokenizer, self._framed(prompt), self._gap(prompt, answer) + answer.strip())
        if self._chat:
            raise UserError("Its answer is a token's id, which is due right after the prompt. Add hf.chat=false.")
        if answer >= 2**32 or not self.spell([answer])[0]:
            raise UserError(f"The model has no token {answer}. Give the answers as text, or in this model's ids.")
        return (answer,)

    def _gap(self, prompt: str, answer: str) -> str:
        """What stands between the prompt, as it is asked, and the answer's first character."""
        if self._chat:
            return ""
        written = prompt[len(self._asked(prompt)) :] + answer[: len(answer) - len(answer.lstrip())]
        if written:
            return re.sub(" +", " ", written)
        if self.settings.space != "auto":
            return " " if self.settings.space else ""
        return "" if prompt[-1].isspace() or NO_SPACE.search(f"{prompt[-1]}\0{answer[0]}") else " "

    # Judging an output.

    def with_output(self, example: AnyExample, output: Sequence[int]) -> AnyExample:
        start = example.prompt_length
        pieces = self._pieces(example, output)
        said = _first_words("".join(pieces), len(self._text_due(example).split()))
        answer = [Encoded.of_pieces(output[: len(pieces)], pieces).covering(said, start)] if said else []
        spans = {**example.spans, Span.ANSWER: answer}
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """Of an output that is neither the right nor the wrong answer, as many words count as the right one has."""
        assert isinstance(example, PromptExample)
        row, text = example.row, "".join(self._pieces(example, output))

        def gives(answer: Answer | None) -> bool:
            if isinstance(answer, int):
                return tuple(output[:1]) == (answer,)
            return answer is not None and _begins_with(text, answer.strip())

        # Of "New" and "New York", an output that begins with both gives the longer.
        given = max(filter(gives, (row.answer, row.wrong)), key=lambda each: len(str(each).strip()), default=None)
        correct = given == row.answer
        if given is None:
            words = _first_words(text, len(self._text_due(example).split()))
            answer = text[words.start : words.stop] or None
        else:
            answer = self._as_text(given)
        return Score(correct, answer, None, {"wrong_answer": given is not None and not correct, "other": given is None})

    def _pieces(self, example: Example, output: Sequence[int]) -> list[str]:
        """The text of an output's tokens, without the one that ends it."""
        said = output[:-1] if output and output[-1] in self.decoding.stop else output
        return self.spell([example.tokens[example.prompt_length - 1], *said])[1:]

    def _text_due(self, example: Example) -> str:
        return self._as_text(example.row.answer) if isinstance(example, PromptExample) else ""

    def _as_text(self, answer: Answer) -> str:
        text = answer if isinstance(answer, str) else self.spell([answer])[0]
        return text.strip() or text

    # Pairs.

    def contrasts(self, split: Split, count: int) -> list[Contrast]:
        examples = self.examples(split)
        candidates: Iterator[Pair | None]
        if any(example.corrupted for example in self._all):
            partner, candidates = "the row's own", map(self._own_pair, examples)
            if not any(map(self._wrong_of, self._all)):
                raise NotMeasurable("A corrupted prompt needs the answer to measure against, in a column wrong.")
        else:
            partner, candidates = "the most similar row of its length that has another answer", _similar(examples)
        pairs = list(islice(filter(None, candidates), count))
        own_spans = [name for name in self._file.rows[0].spans if name != Span.NEEDLE][:MOST_OWN_SPANS]
        wanted = (*own_spans, CHANGED, Span.NEEDLE.value)
        spans = tuple(name for name in wanted if any(pair.clean.spans.get(name) for pair in pairs))
        description = (
            f"The corrupted input is {partner}, and the model predicts the first token in which the right and the "
            "wrong answer differ."
        )
        return [Contrast("answer", description, spans, pairs)]

    def _own_pair(self, example: PromptExample) -> Pair | None:
        return _pair(example, example.corrupted, self._wrong_of(example))

    def _wrong_of(self, example: PromptExample) -> tuple[int, ...]:
        """The row's wrong answer, or else the right one of the row whose prompt is its corrupted one."""
        twin = self._by_text.get(example.row.corrupted or "")
        return example.wrong or (twin.output if twin else ())

    def _warnings(self) -> Iterator[str]:
        name, first = self._file.path.name, self._file.rows[0]
        if isinstance(first.answer, int):
            yield (
                f"The answers of {name} are token ids, and for this model that of row 1 is "
                f"{self.spell([first.answer])[0]!r}. If that is wrong, they are another tokenizer's."
            )
        kept = {example.row.number for example in self._all}
        if repeats := [row.number for row in self._file.rows if row.number not in kept]:
            yield f"{_rows(repeats)} of {name}: left out, as an earlier row has the same prompt."
        if any(example.corrupted for example in self._all):
            unpaired = sorted(example.row.number for example in self._all if not self._own_pair(example))
            if unpaired:
                yield (
                    f"{_rows(unpaired)} of {name}: left out of patching and discovery. A pair needs a corrupted prompt "
                    "of just as many tokens, and a wrong answer that differs from the right one in a token."
                )


def _without_repeats(file: PromptFile) -> list[Row]:
    """A prompt that came twice would count as two trials, and could be in both splits."""
    by_prompt: dict[str, Row] = {}
    for row in file.rows:
        first = by_prompt.setdefault(row.prompt.rstrip(" "), row)
        if str(first.answer).strip() != str(row.answer).strip():
            with file.blaming(row.number, row.line):
                raise UserError(f"Row {first.number} has the same prompt, with another answer. Keep one.")
    return list(by_prompt.values())


def _blocks_by_split(rows: Sequence[Row], task: PromptsSettings, file: PromptFile) -> dict[Split, list[list[Row]]]:
    """Rows of one `group` stay together, and so do two that are each other's corrupted prompt."""
    corrupted_of = {row.prompt: row.corrupted for row in rows}
    related: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.prompt):
        twin = row.corrupted if row.corrupted and corrupted_of.get(row.corrupted) == row.prompt else row.prompt
        family = related[row.group or min(row.prompt, twin)]
        family.append(row)
        if row.split != family[0].split:
            with file.blaming(row.number, row.line):
                raise UserError(f"Row {family[0].number} is of its group or is its twin. Give both one split.")
    families = Random(task.seed).sample(list(related.values()), len(related))

    if rows[0].split:
        selection = [family for family in families if family[0].split == "selection"]
        evaluation = [family for family in families if family[0].split == "evaluation"]
    else:
        edge = int(task.selection * len(families))
        selection, evaluation = families[:edge], families[edge:]
    if not evaluation:
        raise UserError(f"No row of {file.path} is left for evaluation. Lower task.selection, or change its splits.")

    def blocks(families: Sequence[list[Row]]) -> list[list[Row]]:
        size = 1 if rows[0].group else min(BLOCK, max(1, len(families) // FEWEST_BLOCKS))
        starts = range(0, len(families), size)
        return [[row for family in families[start : start + size] for row in family] for start in starts]

    return {"selection": blocks(selection), "evaluation": blocks(evaluation)}


def _similar(examples: Sequence[PromptExample]) -> Iterator[Pair | None]:
    """Each example with the most similar one of its length that has another answer."""
    by_length: dict[int, list[PromptExample]] = defaultdict(list)
    for example in examples:
        by_length[example.prompt_length].append(example)
    for clean in examples:
        others = (other for other in by_length[clean.prompt_length] if other.output != clean.output)
        if candidates := list(islice(others, CANDIDATES)):
            partner = min(candidates, key=lambda other: differences(clean, other))
            yield _pair(clean, partner.prompt().tokens, clean.wrong or partner.output)


def _pair(clean: PromptExample, corrupted: tuple[int, ...], wrong: tuple[int, ...]) -> Pair | None:
    """Both prompts, followed by any tokens that the right and the wrong answer begin with alike."""
    differing = [index for index, (a, b) in enumerate(zip(clean.output, wrong, strict=False)) if a != b]
    if len(corrupted) != clean.prompt_length or not differing:
        return None
    shared = differing[0]
    changed = [range(at, at + 1) for at, token in enumerate(corrupted) if token != clean.tokens[at]]
    if not changed:
        return None
    cut = clean.through(clean.prompt_length + shared - 1)
    cut = replace(cut, spans={**cut.spans, CHANGED: changed})
    twin = replace(cut, tokens=corrupted + cut.output)
    return Pair(cut, twin, right=(clean.output[shared],), wrong=(wrong[shared],))


def _begins_with(text: str, answer: str) -> bool:
    """The output "Maryland" does not begin with the answer "Mary", nor "4.5" with "4"."""
    start = _start_of_answer(text)
    return text.startswith(answer, start) and not WORD_GOES_ON.match(text, start + len(answer))


def _first_words(text: str, count: int) -> range:
    """The characters of so many words of the output's first line, without the punctuation after them."""
    start = _start_of_answer(text)
    found = re.compile(rf"\S+(?: +\S+){{0,{max(count - 1, 0)}}}").match(text, start)
    words = found[0] if found else ""
    return range(start, start + len(words.rstrip(".,:;!?*") or words))


def _start_of_answer(text: str) -> int:
    return len(text) - len(BEFORE_THE_ANSWER.sub("", text, count=1))


def _rows(numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:5]))
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"Row {shown}" if len(numbers) == 1 else f"Rows {shown}{more}"


def _numbered(values: Sequence[str]) -> str:
    shown = ", ".join(f"{number} is {value[:40]}" for number, value in enumerate(values[:20]))
    return shown + (", and so on in sorted order" if len(values) > 20 else "")


register_task(PromptsTask)
