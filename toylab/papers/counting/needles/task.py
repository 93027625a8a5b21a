"""The needles task: how many records does a long passage hide? It is for pretrained models."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from toylab.papers.counting.counts import PATHWAY, Budgets, HaystackTask, trace_errors
from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.pairs import needles_contrasts
from toylab.papers.counting.needles.parsing import COUNT, RECORD, Item, ItemFinder, find_answer
from toylab.papers.counting.needles.passage import CHECKED_TOKENS, LABELS, Passage, PassageBuilder
from toylab.papers.counting.needles.prompts import Question, Wording
from toylab.papers.counting.needles.records import NAMES, draw_records
from toylab.papers.counting.needles.settings import FIRST_SEED, Domain, NeedlesSettings
from toylab.tasks import (
    Audience,
    ChatTokenizer,
    Contrast,
    Decoding,
    Encoded,
    Example,
    NotMeasurable,
    Posed,
    PretrainedMode,
    Sampling,
    Score,
    Span,
    Split,
    Task,
    UserError,
    Workload,
    background,
    continuation,
    tokens_before,
)

LABEL = "label"
PROMPT_SPANS: tuple[str, ...] = (Span.PASSAGE, Span.NEEDLE, LABEL)
TOKENIZERS_DIFFER = 2
"""By at most about this factor in how many tokens they make of a text."""


class NeedlesTask(HaystackTask):
    """Behaviour is measured on a grid of counts and lengths, and mechanisms at one length.

    The grid's passages hold bare records. Those of `examples`, for the mechanism studies, have labelled slots,
    and without a trace their prompts end with the start of the answer line.
    """

    name = "needles"
    about = (
        "A long passage hides a few records, the needles, and the model is asked about them: usually how many there "
        "are. It answers at once, or after a list or reasoning of its own."
    )
    Settings = NeedlesSettings
    usual = ("behavior", "laws", "heads", "geometry", "ablation", "sources", "transplant", *PATHWAY, "transfer")
    studies = "toylab.papers.counting.studies"
    modes = ("nonthinking", "thinking", "bullet")
    chooses_trace = True
    shorter = "Lower task.lengths"
    tokenizer: ChatTokenizer

    @classmethod
    def for_pretrained(cls, settings: NeedlesSettings, mode: PretrainedMode, audience: Audience) -> Posed:
        """Refuses at once any passage that cannot be built, or cannot fit."""
        audience.check_room(max(settings.lengths) // TOKENIZERS_DIFFER)
        haystack = Haystack(settings.haystack, settings.split_seeds)
        builder = PassageBuilder(haystack, audience.reference(), LABELS[settings.wording])
        task = cls(settings, mode, audience.tokenizer, builder, audience.sampling, audience.on_progress)
        temperature = audience.sampling.temperature
        facts = {
            "haystack": haystack.describe(),
            "lengths": ", ".join(map(str, settings.lengths)),
            "in tokens of": audience.reference_name,
            "mechanisms at": str(settings.studied_length),
            "question": f"{settings.question}, {settings.domain}{'' if settings.cue else ', no cue'}",
            "decoding": f"temperature {temperature:g}" if temperature else "greedy",
        }
        if settings.wording != "usual":
            facts["wording"] = settings.wording
        if settings.first_seed != FIRST_SEED:
            facts["first seed"] = str(settings.first_seed)
        longest = 0
        for example in task.extremes(audience.mechanisms):
            if len(example.tokens) > longest:
                audience.check_room(longest := len(example.tokens))
        shared = builder.sharing(settings.all_seeds, max(settings.lengths))
        grid = _workload(task, settings, settings.lengths)
        studied = _workload(task, settings, (settings.studied_length,))
        return Posed(task, facts, longest, grid, studied, [shared] if shared else [])

    def __init__(
        self,
        task: NeedlesSettings,
        mode: PretrainedMode,
        tokenizer: ChatTokenizer,
        builder: PassageBuilder,
        sampling: Sampling | None = None,
        on_progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        if task.found and mode != "bullet":
            raise UserError(f"task.found changes the lines of mode=bullet, so it cannot apply to mode={mode}.")
        self.settings, self.mode, self.tokenizer, self._builder = task, mode, tokenizer, builder
        self._on_progress = on_progress
        self._wording = Wording(task, mode)
        self._kinds: tuple[Domain, ...] = (task.domain, "flower") if task.question == "category" else (task.domain,)
        self._finder = ItemFinder([name for kind in self._kinds for name in NAMES[kind]])
        self._pattern = RECORD if task.question == "kth" else COUNT
        self._examples: dict[Split, list[Example]] = {}
        most = task.max_tokens or (64 if mode == "nonthinking" else 4096)
        self.decoding = Decoding(most, tokenizer.stop)
        self.grid_decoding = replace(self.decoding, sampling=sampling or Sampling())
        answer = 16 if task.question == "kth" else 4
        self.budgets = Budgets(answer=min(most, answer), next_item=min(most, 32), continuation=min(most, 96))
        self.ending_budget = min(most, 512)
        self.counts_needles = self.lists_every_needle = task.question == "count"

    def examples(self, split: Split) -> Sequence[Example]:
        selection, evaluation = self.settings.split_seeds
        if not selection:
            raise NotMeasurable("It needs one seed to select on and another to evaluate on. Raise task.seeds.")
        if split not in self._examples:
            self._examples[split] = [
                example
                for seed in (selection if split == "selection" else evaluation)
                for count in sorted(self.settings.counts)
                for example in self.made(seed, count, self.settings.studied_length, mechanism=True)
            ]
        return self._examples[split]

    def cells(self) -> Iterator[list[Example]]:
        task, done = self.settings, 0
        for length in sorted(task.lengths):
            for count in sorted(task.counts):
                self._on_progress(done / task.grid_tokens)
                yield [example for seed in task.all_seeds for example in self.made(seed, count, length)]
                done += task.seeds * length
        self._on_progress(1)

    def contrasts(self, split: Split, count: int) -> Sequence[Contrast]:
        return needles_contrasts(self, self.examples(split), count)

    def variants(self) -> Mapping[str, Task]:
        others = {
            str(kind): replace(self.settings, domain=kind) for kind in get_args(Domain) if kind != self.settings.domain
        }
        others["no cue" if self.settings.cue else "cue"] = replace(self.settings, cue=not self.settings.cue)
        return {name: NeedlesTask(task, self.mode, self.tokenizer, self._builder) for name, task in others.items()}

    def extremes(self, mechanisms: bool) -> Iterator[Example]:
        """The fullest passages, longest first, so that any that cannot be built or cannot fit is refused at once."""
        task = self.settings
        kinds = [(length, False) for length in sorted({min(task.lengths), max(task.lengths)}, reverse=True)]
        if mechanisms:
            kinds.append((task.studied_length, True))
        first = task.all_seeds[: max(1, CHECKED_TOKENS // max(task.lengths))]
        for seed in sorted({*first, task.all_seeds[-1]}):  # The last may draw on another part of the haystack.
            for length, mechanism in kinds:
                yield from self.made(seed, max(task.counts), length, mechanism)

    def made(self, seed: int, count: int, length: int, mechanism: bool = False) -> Iterator[Example]:
        """An example for each kind of record that can be asked about."""
        task, wording, tokenizer = self.settings, self._wording, self.tokenizer
        prefilled = mechanism and self.mode == "nonthinking"
        for kind in range(len(self._kinds)):
            question = self._question(seed, count, kind)
            fixed_slots = mechanism and self.counts_needles
            slots = draw_records(seed, task.domain, task.slots) if fixed_slots else question.records
            passage = self._builder.build(seed, length, slots, len(question.records), labelled=mechanism)
            head, tail = wording.around_passage(question, compact=prefilled)
            before, after = tokenizer.frame(head + passage.text + tail)
            text = before + head + passage.text + tail + after + (wording.answer_prefix if prefilled else "")
            encoded = tokenizer.encode(text)
            spans = _passage_spans(passage, encoded, len(before + head))
            labels = {"count": count, "input": self._number(seed, count, length, kind), "length": length}
            prompt = Example(encoded.tokens, len(encoded.tokens), spans, labels, seed, spell=tokenizer.pieces)
            reply = wording.answer(question) if prefilled else wording.reply(question, tokenizer.reasoning)
            yield self.with_output(prompt, continuation(tokenizer, text[-20:], reply) + tokenizer.end_of_turn)

    def _number(self, seed: int, count: int, length: int, kind: int) -> int:
        """The label `input`: the place of an example in the grid."""
        task = self.settings
        place = (seed - task.first_seed, task.lengths.index(length), task.counts.index(count), kind)
        return int(np.ravel_multi_index(place, (task.seeds, len(task.lengths), len(task.counts), len(self._kinds))))

    def _question(self, seed: int, count: int, kind: int) -> Question:
        task = self.settings
        records = draw_records(seed, task.domain, count if self.counts_needles else task.slots)
        if task.question == "category":
            flowers = draw_records(seed, "flower", task.slots)
            order = np.random.RandomState([seed, 5]).permutation(task.slots)
            # `count` records are of the kind that is asked about: the task's domain if `kind` is 0, or else flowers.
            not_flowers = count if kind == 0 else task.slots - count
            for slot in order[not_flowers:]:
                records[slot] = flowers[slot]
        return Question(records, self._kinds[kind], count)

    def question_of(self, example: Example) -> Question:
        return self._question(example.group, example.labels["count"], example.labels["input"] % len(self._kinds))

    def _read(self, example: Example, output: Sequence[int]) -> tuple[Encoded, re.Match[str] | None, list[Item]]:
        """An output's tokens with their characters, its answer and its items. A supplied prefix counts as said."""
        prefix = self._wording.answer_prefix
        pieces = self.tokenizer.pieces(output)
        if self.mode == "nonthinking" and example.spans.get(LABEL):
            return Encoded.of_pieces(output, pieces), re.match(self._pattern, "".join(pieces)), []
        text = "".join(pieces)
        answer = find_answer(text, prefix, self._pattern)
        trace = text[: answer.start()] if answer else text
        items = [] if self.mode == "nonthinking" else self._finder.items(trace, self.question_of(example).records)
        return Encoded.of_pieces(output, pieces), answer, items

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        """Items that name no needle get no span."""
        start = example.prompt_length
        if not example.spans.keys() >= set(PROMPT_SPANS):  # Typed text has no needles for an output to name.
            return replace(example, tokens=example.tokens[:start] + tuple(output))
        encoded, answer, items = self._read(example, output)
        spans = {name: list(example.spans[name]) for name in PROMPT_SPANS}
        spans[Span.ANSWER] = [encoded.covering(range(*answer.span("answer")), start)] if answer else []
        spans[Span.ANSWER_QUERY] = tokens_before(spans[Span.ANSWER])
        if self.mode != "nonthinking":
            needles = dict(zip(self.names(example, "needle"), spans[Span.NEEDLE], strict=True))
            text = "".join(self.spell(output))[: answer.start() if answer else None]
            numbered = {item for index, item in enumerate(items, start=1) if item.gives_away(index, text)}
            items = [item for item in items if item.name in needles]
            end = encoded.covering(range(*answer.span()), start).start if answer else start + len(output)
            spans[Span.TRACE] = [range(start, end)] if end > start else []
            spans[Span.ITEM] = [encoded.covering(item.whole, start) for item in items]
            spans[Span.ITEM_CONTENT] = [encoded.covering(item.mention, start) for item in items]
            spans[Span.ITEM_QUERY] = tokens_before(spans[Span.ITEM_CONTENT])
            spans[Span.ITEM_SOURCE] = [needles[item.name] for item in items]
            spans["numbered_item"] = [
                span for span, item in zip(spans[Span.ITEM], items, strict=True) if item in numbered
            ]
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        """An output that is cut off has no answer, whatever it has said so far."""
        _, match, items = self._read(example, output)
        truncated = not output or output[-1] not in self.tokenizer.stop
        answer = None if truncated else self._value(example, match)
        correct = answer == example.labels["count"]
        errors = {
            "wrong": answer is not None and not correct,
            "unparsable": answer is None and not truncated,
            "truncated": truncated,
        }
        if self.mode == "nonthinking" or not self.lists_every_needle:
            return Score(correct, answer, None, errors)
        scores = {record.name: record.score for record in self.question_of(example).records}
        # With another score, it is a record that the passage does not have.
        listed = [item.name if item.score in (None, scores.get(item.name)) else "" for item in items]
        due = list(scores)
        finished = match is not None or not truncated
        return Score(correct, answer, finished and listed == due, errors | trace_errors(due, listed))

    def _value(self, example: Example, match: re.Match[str] | None) -> int | None:
        """A count; or the place of the record named, which is 0 if no record has that name and score."""
        if match is None or self.settings.question != "kth":
            return int(match["answer"]) if match else None
        records = [(record.name, record.score) for record in self.question_of(example).records]
        named = (match["name"], int(match["score"]))
        return records.index(named) + 1 if named in records else 0

    def names(self, example: Example, span: Literal["needle", "item"]) -> list[str]:
        needles = [record.name for record in self.question_of(example).records]
        if span == "needle":
            return needles
        sources = example.spans[Span.ITEM_SOURCE][: len(example.spans[Span.ITEM])]
        return [needles[example.spans[Span.NEEDLE].index(source)] for source in sources]

    def following_items(self, prefix: Example, generated: Sequence[int]) -> list[str]:
        return self._finder.mentions("".join(self.spell(generated)))

    def following_answer(self, prefix: Example, generated: Sequence[int]) -> int | None:
        return self._value(prefix, re.match(self._pattern, "".join(self.spell(generated))))

    def answer_tokens(self, count: int) -> tuple[int, ...]:
        return continuation(self.tokenizer, self._wording.answer_prefix, str(count)) + self.tokenizer.end_of_turn

    def shifted(self, example: Example, by: int) -> Example:
        """Drop the last background tokens, or say them twice."""
        if not by:
            return example
        last = background(example)[-abs(by) :]
        if len(last) < abs(by):
            raise NotMeasurable("The passage has too little background to align two items.")
        positions = range(len(example.tokens))
        if by < 0:
            return example.rearranged([position for position in positions if position not in last])
        end = last[-1] + 1
        return example.rearranged([*positions[:end], *last, *positions[end:]])


def _passage_spans(passage: Passage, encoded: Encoded, start: int) -> dict[str, list[range]]:
    """In the tokens of a prompt in which the passage begins at the character `start`."""
    characters = ([range(len(passage.text))], passage.needles, passage.labels)
    return {
        name: [encoded.covering(range(start + run.start, start + run.stop)) for run in runs]
        for name, runs in zip(PROMPT_SPANS, characters, strict=True)
    }


def _workload(task: NeedlesTask, settings: NeedlesSettings, lengths: tuple[int, ...]) -> Workload:
    """From the first seed's shortest passages, which stand for all."""
    shortest = min(settings.lengths)
    first = Workload.of([e for count in settings.counts for e in task.made(settings.all_seeds[0], count, shortest)])
    repeats = settings.seeds * len(lengths)
    longer = settings.seeds * first.inputs * sum(length - shortest for length in lengths)
    return Workload(repeats * first.inputs, repeats * first.read + longer, repeats * first.written)
