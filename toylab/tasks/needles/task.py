"""The needles task as analysis sees it, in one model's tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from toylab.errors import NotMeasurable, UserError
from toylab.tasks.example import Example
from toylab.tasks.haystack import Budgets, background, trace_errors
from toylab.tasks.needles.parsing import COUNT, RECORD, Item, ItemFinder, find_answer
from toylab.tasks.needles.passage import PassageBuilder
from toylab.tasks.needles.prompts import Question, Wording
from toylab.tasks.needles.records import NAMES, draw_records
from toylab.tasks.needles.settings import FIRST_SEED, Domain, NeedlesMode, NeedlesSettings
from toylab.tasks.task import GREEDY, Decoding, Sampling, Score, Split, Task
from toylab.tasks.text import ChatTokenizer, Encoded, continuation

PROMPT_SPANS = ("passage", "needle", "label")


class NeedlesTask:
    """A `HaystackTask`, a `GridTask` and a `VariedTask`.

    The grid's passages hold bare records. Those of `examples`, for the mechanism studies, have labelled slots,
    and without a trace their prompts end with the start of the answer line.
    """

    def __init__(
        self,
        task: NeedlesSettings,
        mode: NeedlesMode,
        codec: ChatTokenizer,
        builder: PassageBuilder,
        sampling: Sampling = GREEDY,
    ) -> None:
        if task.found and mode != "bullet":
            raise UserError(f"task.found changes the lines of mode=bullet, so it cannot apply to mode={mode}.")
        self._task, self._mode, self._codec, self._builder = task, mode, codec, builder
        self._wording = Wording(task, mode)
        self._kinds: tuple[Domain, ...] = (task.domain, "flower") if task.question == "category" else (task.domain,)
        self._finder = ItemFinder([name for kind in self._kinds for name in NAMES[kind]])
        self._pattern = RECORD if task.question == "kth" else COUNT
        self._examples: dict[Split, list[Example]] = {}
        most = task.max_tokens or (64 if mode == "nonthinking" else 4096)
        self.decoding = Decoding(most, codec.stop)
        self.grid_decoding = replace(self.decoding, sampling=sampling)
        self.budgets = Budgets(*(min(most, n) for n in (16 if task.question == "kth" else 4, 32, 96, 512)))
        self.counts_needles = self.lists_every_needle = task.question == "count"

    def examples(self, split: Split) -> Sequence[Example]:
        """Two thirds of the seeds select, and the rest evaluate."""
        seeds, edge = self._task.all_seeds, self._task.seeds * 2 // 3
        if not edge:
            raise NotMeasurable("It needs one seed to select on and another to evaluate on. Raise task.seeds.")
        if split not in self._examples:
            self._examples[split] = [
                example
                for seed in (seeds[:edge] if split == "selection" else seeds[edge:])
                for count in sorted(self._task.counts)
                for example in self._made(seed, count, self._task.studied_length, mechanism=True)
            ]
        return self._examples[split]

    def cells(self) -> Iterator[list[Example]]:
        for length in sorted(self._task.lengths):
            for count in sorted(self._task.counts):
                yield [example for seed in self._task.all_seeds for example in self._made(seed, count, length)]

    def variants(self) -> Mapping[str, Task]:
        others = {str(kind): replace(self._task, domain=kind) for kind in get_args(Domain) if kind != self._task.domain}
        others["no cue" if self._task.cue else "cue"] = replace(self._task, cue=not self._task.cue)
        return {name: NeedlesTask(task, self._mode, self._codec, self._builder) for name, task in others.items()}

    def longest_example(self, mechanisms: bool) -> int:
        """In tokens. The extreme passages are built here, so that any that cannot be is refused at once."""
        task = self._task
        extremes = [(length, False) for length in {min(task.lengths), max(task.lengths)}]
        extremes += [(task.studied_length, True)] * mechanisms
        made = (self._made(seed, max(task.counts), *extreme) for seed in task.all_seeds for extreme in extremes)
        return max(len(example.tokens) for examples in made for example in examples)

    def _made(self, seed: int, count: int, length: int, mechanism: bool = False) -> Iterator[Example]:
        """An example for each kind of record that can be asked about."""
        task, wording, codec = self._task, self._wording, self._codec
        prefilled = mechanism and self._mode == "nonthinking"
        for kind in range(len(self._kinds)):
            question = self._question(seed, count, kind)
            slots = (
                draw_records(seed, task.domain, task.slots) if mechanism and self.counts_needles else question.records
            )
            passage = self._builder.build(seed, length, slots, len(question.records), labelled=mechanism)
            head, tail = wording.around_passage(question, compact=prefilled)
            before, after = codec.frame(head + passage.text + tail)
            text = before + head + passage.text + tail + after + wording.answer_prefix * prefilled
            encoded, start = codec.encode(text), len(before + head)
            runs = {"passage": [range(len(passage.text))], "needle": passage.needles, "label": passage.labels}
            spans = {
                name: [encoded.covering(range(start + r.start, start + r.stop)) for r in runs[name]] for name in runs
            }
            shape = (task.seeds, len(task.lengths), len(task.counts), len(self._kinds))
            number = np.ravel_multi_index(
                (seed - FIRST_SEED, task.lengths.index(length), task.counts.index(count), kind), shape
            )
            labels = {"count": count, "input": int(number), "length": length}
            prompt = Example(encoded.tokens, len(encoded.tokens), spans, labels, seed)
            reply = wording.answer(question) if prefilled else wording.reply(question, codec.reasoning)
            yield self.with_output(prompt, continuation(codec, text[-20:], reply) + codec.end_of_turn)

    def _question(self, seed: int, count: int, kind: int) -> Question:
        task = self._task
        records = draw_records(seed, task.domain, count if self.counts_needles else task.slots)
        if task.question == "category":
            flowers = draw_records(seed, "flower", task.slots)
            order = np.random.RandomState([seed, 5]).permutation(task.slots)
            for slot in order[task.slots - count if kind else count :]:
                records[slot] = flowers[slot]
        return Question(records, self._kinds[kind], count)

    def _question_of(self, example: Example) -> Question:
        return self._question(example.group, example.labels["count"], example.labels["input"] % len(self._kinds))

    def _read(self, example: Example, output: Sequence[int]) -> tuple[Encoded, re.Match[str] | None, list[Item]]:
        """An output's tokens with their characters, its answer and its items. A supplied prefix counts as said."""
        prefix = self._wording.answer_prefix
        pieces = self._codec.pieces(output)
        if self._mode == "nonthinking" and example.spans.get("label"):
            return Encoded.of_pieces(output, pieces), re.match(self._pattern, "".join(pieces)), []
        text = "".join(pieces)
        answer = find_answer(text, prefix, self._pattern)
        trace = text[: answer.start()] if answer else text
        items = [] if self._mode == "nonthinking" else self._finder.items(trace, self._question_of(example).records)
        return Encoded.of_pieces(output, pieces), answer, items

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        """Items that name no needle get no span."""
        start = example.prompt_length
        encoded, answer, items = self._read(example, output)
        spans = {name: list(example.spans[name]) for name in PROMPT_SPANS}
        spans["answer"] = [encoded.covering(range(*answer.span("answer")), start)] if answer else []
        spans["answer_query"] = _before(spans["answer"])
        if self._mode != "nonthinking":
            needles = dict(zip(self.names(example, "needle"), spans["needle"], strict=True))
            text = "".join(self.spell(output))
            numbered = {item for index, item in enumerate(items, start=1) if item.gives_away(index, text)}
            items = [item for item in items if item.name in needles]
            end = encoded.covering(range(*answer.span()), start).start if answer else start + len(output)
            spans["trace"] = [range(start, end)] if end > start else []
            spans["item"] = [encoded.covering(item.whole, start) for item in items]
            spans["item_content"] = [encoded.covering(item.mention, start) for item in items]
            spans["item_query"] = _before(spans["item_content"])
            spans["item_source"] = [needles[item.name] for item in items]
            spans["numbered_item"] = [span for span, item in zip(spans["item"], items, strict=True) if item in numbered]
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """An output that is cut off has no answer, whatever it has said so far."""
        _, match, items = self._read(example, output)
        truncated = not output or output[-1] not in self._codec.stop
        answer = None if truncated else self._value(example, match)
        correct = answer == example.labels["count"]
        errors = {
            "wrong": answer is not None and not correct,
            "unparsable": answer is None and not truncated,
            "truncated": truncated,
        }
        if self._mode == "nonthinking" or not self.lists_every_needle:
            return Score(correct, answer, None, errors)
        scores = {record.name: record.score for record in self._question_of(example).records}
        # With another score, it is a record that the passage does not have.
        due, listed = list(scores), [item.name if item.score in (None, scores.get(item.name)) else "" for item in items]
        return Score(correct, answer, listed == due, errors | trace_errors(due, listed))

    def _value(self, example: Example, match: re.Match[str] | None) -> int | None:
        """A count; or the place of the record named, which is 0 if no record has that name and score."""
        if match is None or self._task.question != "kth":
            return int(match["answer"]) if match else None
        records = [(record.name, record.score) for record in self._question_of(example).records]
        named = (match["name"], int(match["score"]))
        return records.index(named) + 1 if named in records else 0

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self._codec.pieces(tokens)

    def names(self, example: Example, span: Literal["needle", "item"]) -> list[str]:
        needles = [record.name for record in self._question_of(example).records]
        if span == "needle":
            return needles
        sources = example.spans["item_source"][: len(example.spans["item"])]
        return [needles[example.spans["needle"].index(source)] for source in sources]

    def following_items(self, prefix: Example, generated: Sequence[int]) -> list[str]:
        return self._finder.mentions("".join(self.spell(generated)))

    def following_answer(self, prefix: Example, generated: Sequence[int]) -> int | None:
        return self._value(prefix, re.match(self._pattern, "".join(self.spell(generated))))

    def answer_tokens(self, count: int) -> tuple[int, ...]:
        return continuation(self._codec, self._wording.answer_prefix, str(count)) + self._codec.end_of_turn

    def shifted(self, example: Example, by: int) -> Example:
        """Drop the last background tokens, or say them twice."""
        if not by:
            return example
        if len(last := background(example)[-abs(by) :]) < abs(by):
            raise NotMeasurable("The passage has too little background to align two items.")
        kept = [position for position in range(len(example.tokens)) if by > 0 or position not in last]
        return example.rearranged(kept if by < 0 else [*kept[: last[-1] + 1], *last, *kept[last[-1] + 1 :]])


def _before(spans: Sequence[range]) -> list[range]:
    return [range(span.start - 1, span.start) for span in spans]
