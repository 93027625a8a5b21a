"""The boxes task: what does a box hold, after objects have been put in, removed and moved?"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from random import Random
from typing import Any

from toylab.papers.boxes.task.contrasts import KINDS
from toylab.papers.boxes.task.designs import draw_trial
from toylab.papers.boxes.task.example import BoxExample, BoxSpan, Trials
from toylab.papers.boxes.task.files import MOST_NOUNS, Rows, read_file, split_stories
from toylab.papers.boxes.task.generator import Worlds
from toylab.papers.boxes.task.prompts import frame
from toylab.papers.boxes.task.reading import Told, read
from toylab.papers.boxes.task.replies import Reply, Statement, answer_text, prose_trace, read_reply, trace_text
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.variables import box_variables
from toylab.papers.boxes.task.wording import NOUNS, tell
from toylab.papers.boxes.task.words import Words, WordTokenizer, story_in
from toylab.papers.boxes.task.world import Story
from toylab.tasks import (
    BOS,
    COMMON_TAGS,
    EOS,
    SPLITS,
    TYPED,
    AnyExample,
    Audience,
    Contrast,
    Decoding,
    Encoded,
    Example,
    Mode,
    NotMeasurable,
    Posed,
    Record,
    Score,
    Span,
    Split,
    Task,
    Tokenizer,
    TrainingData,
    UserError,
    Variable,
    continuation,
    presets_in,
)

BLOCKS = 100
"""A split's worlds are dealt into this many blocks."""


@dataclass(frozen=True)
class Reader:
    """How one model takes text: what opens any input, and which tokens end any output."""

    tokenizer: Tokenizer
    opening: str = ""
    stop: frozenset[int] = frozenset()
    prose: bool = False
    """Whether it reads English, with its articles, and not the bare words of a model that is trained here."""

    def tokens_of(self, word: str) -> tuple[int, ...]:
        return continuation(self.tokenizer, "Box 0 contains the", word)


def drawn_rows(task: BoxesSettings, nouns: Sequence[str]) -> Callable[[Split], Rows]:
    """The held-out stories that these settings give."""

    def rows(split: Split) -> Rows:
        worlds = Worlds(task, nouns, Random(f"{task.seed} {split}"))
        return [(world, tell(story)) for world, story in worlds.held_out(split)]

    return rows


class BoxesTask(Task):
    """`nouns` are the objects that its examples may name. `own` are the stories of a user's file, if there is one."""

    name = "boxes"
    about = (
        "A story says what is in each box, and then puts, removes and moves objects. The model must say what one box "
        "holds at the end. Non-thinking answers at once. Thinking first writes a trace of that box's contents."
    )
    Settings = BoxesSettings
    usual = (
        "behavior",
        "state_probes",
        "tag_probes",
        "circuit",
        "subspace",
        "variables",
        "rank_shift",
        "erase",
        "failures",
    )
    followed = ("behavior",)
    studies = "toylab.papers.boxes.studies"
    paper = "“Do Language Models Track Entities Across State Changes?”"
    trainable = True
    presets = presets_in(Path(__file__).parents[1] / "presets")
    plain_text = True
    shorter = "Use shorter stories or a shorter task.prompt"

    @classmethod
    def training_data(cls, settings: BoxesSettings, mode: Mode, corpus: str = "") -> TrainingData:
        from toylab.papers.boxes.task.data import BoxesData  # It imports torch.

        return BoxesData(settings, mode)

    @classmethod
    def from_record(cls, record: Record, settings: BoxesSettings, mode: Mode) -> "BoxesTask":
        words = Words(record["vocabulary"])
        reader = Reader(WordTokenizer(words), f"{COMMON_TAGS[BOS]} ", frozenset({EOS}))
        rows = {split: record[split] for split in SPLITS}
        task = cls(settings, mode, reader, words.nouns, rows.__getitem__)
        task.vocabulary = words
        return task

    @classmethod
    def changed(cls, settings: BoxesSettings, changes: Mapping[str, Any]) -> BoxesSettings:
        if idle := [key for key in changes if key.removeprefix("task.") in ("scenarios", "curriculum")]:
            raise UserError(f"{idle[0]} says what training shows, and changes no story to test on. Leave it out.")
        return super().changed(settings, changes)

    @classmethod
    def for_pretrained(cls, settings: BoxesSettings, mode: Mode, audience: Audience) -> Posed:
        tokenizer = audience.tokenizer
        opening, _ = tokenizer.frame("")
        task = text_task(settings, Reader(tokenizer, opening, tokenizer.stop), mode)
        return Posed.of(task, "stories", task.source, prompt=settings.prompt)

    def __init__(
        self,
        task: BoxesSettings,
        mode: Mode,
        reader: Reader,
        nouns: Sequence[str],
        rows: Callable[[Split], Rows],
        own: Sequence[Told] = (),
    ) -> None:
        self.settings, self.mode, self.nouns = task, mode, nouns
        named_boxes = [box for told in own for box in (told.story.query, *told.story.states[-1])]
        self.boxes = max(named_boxes) + 1 if own else task.boxes
        self.tokenizer = reader.tokenizer
        self.generated = self
        """The same task without a user's file."""
        self.source = "generated"
        self._reader, self._rows, self._known = reader, rows, frozenset(nouns)
        self._examples: dict[Split, list[BoxExample]] = {}
        self._before, self._between = frame(task.prompt, Worlds(task, nouns, Random(task.seed)), mode == "thinking")
        self._cue = continuation(reader.tokenizer, "Box 0 contains", " the")
        self.decoding = self._decoding([told.story for told in own])

        tokens = {name: reader.tokens_of(f" {name}") for name in nouns}
        self.first_token = {name: spelling[0] for name, spelling in tokens.items()}
        # A model would answer "GPU" with another token than that of "gpu".
        written = {told.context[name.start : name.stop] for told in own for name in told.objects}
        capitalised = {name.lower() for name in written} - written
        self._short_nouns = [name for name in nouns if len(tokens[name]) == 1 and name not in capitalised]

    def _decoding(self, own: Sequence[Story]) -> Decoding:
        """Room for the longest right output, up to the end of a sentence."""
        thinking, prose = self.mode == "thinking", self._reader.prose
        operations = max((len(story.local_operations) for story in own), default=self.settings.operations)
        objects = max((len(held) for story in own for held in story.history()), default=self.settings.max_objects)
        if not prose:
            statement = objects + 1
        elif not thinking:
            statement = 6 * objects  # In English an object has "and", "the" and a few pieces.
        else:
            statement = 12 * objects + 24  # A step also quotes its operation.
        endings = (".", "\n") if thinking and prose else (".", "\n", " Box")
        ends = [spelling[-1] for ending in endings if (spelling := self._reader.tokens_of(ending))]
        budget = statement * (operations + 2 if thinking else 1)
        return Decoding(max(32, budget), self._reader.stop | frozenset(ends))

    def examples(self, split: Split) -> Sequence[BoxExample]:
        if split not in self._examples:
            # Odd and even numbers keep the splits' inputs and blocks apart.
            odd = 1 if split == "evaluation" else 0
            made = [
                self._example(read(text), 2 * index + odd, 2 * (world % BLOCKS) + odd)
                for index, (world, text) in enumerate(self._rows(split))
            ]
            self._examples[split] = sorted(made, key=lambda example: example.group)
        return self._examples[split]

    def trials(self, design: str, split: Split, count: int) -> Trials:
        """Designed stories, of objects that are single tokens: they line up whichever objects they name."""
        task = self.settings
        names = [name for name in self.nouns[: task.objects] if name in self._short_nouns]
        if len(names) < max(task.boxes * task.max_objects + 1, 2 * task.boxes + 4):
            raise NotMeasurable(f"Only {len(names)} objects are single tokens: too few to design stories.")
        worlds = Worlds(task, names, Random(f"{task.seed} {design} {split}"))
        drawn = [draw_trial(design, worlds, split) for _ in range(count)]
        examples = {
            role: [self._example(read(tell(trial.stories[role])), i, i) for i, trial in enumerate(drawn)]
            for role in drawn[0].stories
        }
        return Trials(examples, {role: [trial.objects[role] for trial in drawn] for role in drawn[0].objects})

    def contrasts(self, split: Split, count: int) -> list[Contrast]:
        """Pairs of generated stories. They differ in a removal only if this task's stories can have one."""
        task = self.generated
        removes = self.settings.operations > 0 and "remove" in self.settings.kinds
        kinds = [kind for kind in KINDS if removes or kind.name != "removal"]
        return [kind.contrast(task.trials(kind.design, split, count), self.mode, task.first_token) for kind in kinds]

    def causal_variables(self) -> list[Variable]:
        return box_variables(self.tokenizer, self.mode, self._reader.prose)

    def recognise(self, tokens: Sequence[int]) -> BoxExample | None:
        """A story that a user has typed for a model that was trained here, in English or in its own words."""
        if (story := story_in([word.strip() for word in self.spell(tokens)])) is None:
            return None
        example = self._example(read(tell(story)), TYPED, 0)
        return example if example.prompt().tokens == tuple(tokens[: example.prompt_length]) else None

    def has_first_token(self, example: BoxExample) -> bool:
        """Whether the next token could give the answer away: it has objects, and each is a single token."""
        return bool(example.story.answer) and all(name in self._short_nouns for name in example.story.answer)

    def cued(self, example: BoxExample) -> BoxExample:
        """The prompt and the word "the", if the model has one."""
        prompt = example.prompt()
        return replace(prompt, tokens=prompt.tokens + self._cue, cut_off=prompt.cut_off[len(self._cue) :])

    def with_output(self, example: AnyExample, output: Sequence[int]) -> AnyExample:
        start, pieces = example.prompt_length, self.spell(output)
        encoded, reply = Encoded.of_pieces(output, pieces), self._read(pieces)

        def queries(statements: Sequence[Statement]) -> list[range]:
            """The token from which each statement's first object is predicted."""
            firsts = [start + bisect_right(encoded.stops, s.due) for s in statements if s.due is not None]
            return [range(first - 1, first) for first in firsts]

        def contents(statements: Sequence[Statement]) -> list[range]:
            return [encoded.covering(s.characters, start) for s in statements if s.characters]

        # The last step may be still to come.
        steps = [step for step in reply.trace[:-1] if step.characters] + reply.trace[-1:]
        spans: dict[str, Sequence[range]] = {
            Span.ANSWER_QUERY: queries([reply.answer]),
            Span.ANSWER: contents([reply.answer]),
            BoxSpan.STEP_QUERY: queries(steps),
        }
        if self.mode == "thinking":
            items = [range(q.start, c.stop) for q, c in zip(queries(steps), contents(steps), strict=False)]
            spans |= {
                Span.TRACE: [range(start, items[-1].stop)] if items else [],
                Span.ITEM: items,
                Span.ITEM_QUERY: queries(steps),
                Span.ITEM_CONTENT: contents(steps),
                Span.ITEM_SOURCE: example.spans[Span.NEEDLE][: len(items)],
            }
        spans = {**example.spans, **{str(name): runs for name, runs in spans.items()}}
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def reply(self, output: Sequence[int]) -> Reply:
        return self._read(self.spell(output))

    def _read(self, pieces: Sequence[str]) -> Reply:
        return read_reply("".join(pieces), self._known, self.mode, self._reader.prose)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        assert isinstance(example, BoxExample)
        reply = self.reply(output)
        given, due = reply.answer.objects, set(example.story.answer)
        history = list(map(set, example.story.history()))
        exact = [step.objects for step in reply.trace] == history if self.mode == "thinking" else None
        errors = {
            "missed": given is not None and bool(due - given),
            "extra": bool(given and given - due),
            "malformed": given is None,
            "not_a_list": given is None and bool(reply.answer.nouns),
        }
        return Score(given == due, _spelt(given), exact, errors)

    def item(self, example: Example, index: int) -> str | None:
        """A step of the trace may list its objects in any order."""
        trace = self.reply(example.output).trace
        return _spelt(trace[index].objects) if index < len(trace) else None

    def _example(self, told: Told, index: int, block: int) -> BoxExample:
        story, before = told.story, self._reader.opening + self._before
        prompt = before + told.context + self._between + told.query
        in_prose = self._reader.prose and self.mode == "thinking"
        trace = prose_trace(told) if in_prose else trace_text(story.history(), self.mode)
        encoded = self.tokenizer.encode(prompt + trace + answer_text(story.answer))
        spans = _prompt_spans(told, encoded, len(before), len(prompt) - len(told.query))
        length = encoded.covering(range(len(prompt))).stop
        labels = {"input": index} | _labels(story)
        example = BoxExample(encoded.tokens, length, spans, labels, block, spell=self.spell, story=story)
        return self.with_output(example, example.output)


def text_task(task: BoxesSettings, reader: Reader, mode: Mode = "nonthinking") -> BoxesTask:
    """The task in English, on generated stories or on those of `task.path`."""
    for key in ("scenarios", "curriculum"):
        if getattr(task, key):
            raise UserError(f"task.{key} says what training shows, and cannot apply here. Leave it out.")
    if mode == "thinking" and task.prompt != "two_shot":
        raise UserError("mode=thinking shows the model its trace in two worked examples. Add task.prompt=two_shot.")
    reader, nouns = replace(reader, prose=True), NOUNS[: task.objects]
    generated = BoxesTask(task, mode, reader, nouns, drawn_rows(task, nouns))
    if task.path is None:
        return generated

    path = Path(task.path).expanduser()
    stories = read_file(path)
    named = sorted({name for told in stories for name in told.story.mentioned})
    if len(named) > MOST_NOUNS:
        raise UserError(f"{task.path} names over {MOST_NOUNS:,} objects, which is the limit. Use a part of it.")
    rows = split_stories(stories, task)
    own = BoxesTask(task, mode, reader, list(dict.fromkeys([*named, *nouns])), rows.__getitem__, stories)
    own.generated = generated
    own.source = f"{sum(map(len, rows.values())):,} of {len(stories):,} rows of {path.name}"
    return own


def _spelt(objects: frozenset[str] | None) -> str | None:
    return None if objects is None else " ".join(sorted(objects)) or "nothing"


def _prompt_spans(told: Told, encoded: Encoded, story_start: int, query_start: int) -> dict[str, list[range]]:
    def tokens_at(characters: Sequence[range], offset: int = story_start) -> list[range]:
        return [encoded.covering(range(offset + run.start, offset + run.stop)) for run in characters]

    story, phrases, boxes = told.story, tokens_at(told.phrases), tokens_at(told.boxes)
    queried = [box == story.query for _, box in story.box_mentions()]
    local = [index for index, phrase in enumerate(story.phrases) if story.query in phrase.boxes]
    spans = {
        Span.PASSAGE: tokens_at([range(len(told.context))]),
        Span.NEEDLE: [phrases[index] for index in local],
        BoxSpan.PHRASE: phrases,
        BoxSpan.OBJECT: tokens_at(told.objects),
        BoxSpan.BOX_ID: boxes,
        BoxSpan.PUNCTUATION: tokens_at(told.punctuation),
        BoxSpan.EARLIER_BOX_ID: list(compress(boxes, queried)),
        BoxSpan.QUERY_BOX: tokens_at([told.query_box], query_start),
    }
    return {str(name): runs for name, runs in spans.items()}


def _labels(story: Story) -> dict[str, int]:
    local = [phrase.kind for phrase in story.local_operations]
    return {
        "operations": len(story.operations),
        "local_operations": len(local),
        **{f"local_{kind}s": local.count(kind) for kind in ("put", "remove", "move")},
        "size": len(story.answer),
        "query": story.query,
    }
