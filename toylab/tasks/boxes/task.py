"""The boxes task as analysis sees it, for any model that a `Tokenizer` writes for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from toylab.errors import NotMeasurable
from toylab.tasks.boxes.designs import draw_trial
from toylab.tasks.boxes.generator import Worlds
from toylab.tasks.boxes.prompts import frame
from toylab.tasks.boxes.replies import Reply, Statement, answer_text, read_reply, trace_text
from toylab.tasks.boxes.settings import BoxesSettings
from toylab.tasks.boxes.wording import Told, read, tell
from toylab.tasks.boxes.world import Story
from toylab.tasks.example import AnyExample, Example
from toylab.tasks.task import Decoding, Mode, Score, Split
from toylab.tasks.text import Encoded, Tokenizer, continuation

BLOCKS = 100
"""A split's worlds are dealt into this many blocks."""
Rows = Sequence[tuple[int, str]]
"""Stories that end with their query, each with the number of its world."""


@dataclass(frozen=True)
class BoxExample(Example):
    """It has the spans `object` and `box_id` for each mention in the story, `query_box`, `earlier_box_id` for the
    queried box's mentions, and `answer_query`, after which the answer's first object is due. A trace adds a
    `step_query` before each of its statements.
    """

    story: Story = field(kw_only=True)


@dataclass(frozen=True)
class Trials:
    """A design's examples and objects by role, with an entry for each trial."""

    examples: dict[str, list[BoxExample]]
    objects: dict[str, list[str]]

    def only(self, kept: Sequence[int]) -> "Trials":
        return Trials(
            {role: [each[index] for index in kept] for role, each in self.examples.items()},
            {role: [each[index] for index in kept] for role, each in self.objects.items()},
        )


@dataclass(frozen=True)
class Reader:
    """How one model takes text: what opens any input, and which tokens end any output."""

    speller: Tokenizer
    opening: str = ""
    stop: frozenset[int] = frozenset()

    def tokens_of(self, word: str) -> tuple[int, ...]:
        return continuation(self.speller, "Box 0 contains the", word)


class BoxesTask:
    """`nouns` are the objects that its examples may name, and `boxes` is one more than their highest box."""

    def __init__(
        self,
        task: BoxesSettings,
        mode: Mode,
        reader: Reader,
        nouns: Sequence[str],
        rows: Callable[[Split], Rows],
        boxes: int | None = None,
    ) -> None:
        self.settings, self.mode, self.nouns, self.boxes = task, mode, nouns, boxes or task.boxes
        self._reader, self._rows, self._known = reader, rows, frozenset(nouns)
        self.generated, self.source = self, "generated"
        """The same task without a user's file; and where its stories come from."""
        self._examples: dict[Split, list[BoxExample]] = {}
        tokens = {name: reader.tokens_of(f" {name}") for name in nouns}
        self.first_token = {name: spelling[0] for name, spelling in tokens.items()}
        # Designed stories must line up token for token, whichever objects they name.
        self._short_nouns = [name for name, spelling in tokens.items() if len(spelling) == 1]
        self._before, self._between = frame(task.prompt, Worlds(task, nouns, Random(task.seed)))
        self._cue = continuation(reader.speller, "Box 0 contains", " the")
        ends = [spelling[-1] for end in (".", "\n", " Box") if (spelling := reader.tokens_of(end))]
        statements = task.operations + 2 if mode == "thinking" else 1
        self.decoding = Decoding(max(32, statements * (task.max_objects + 1)), reader.stop | frozenset(ends))

    def examples(self, split: Split) -> Sequence[BoxExample]:
        if split not in self._examples:
            # Odd and even numbers keep the splits' inputs and blocks apart.
            side = split == "evaluation"
            made = [
                self._example(read(text), 2 * index + side, 2 * (world % BLOCKS) + side)
                for index, (world, text) in enumerate(self._rows(split))
            ]
            self._examples[split] = sorted(made, key=lambda example: example.group)
        return self._examples[split]

    def trials(self, design: str, split: Split, count: int) -> Trials:
        task = self.settings
        if len(self._short_nouns) < max(task.boxes * task.max_objects + 1, 2 * task.boxes + 4):
            raise NotMeasurable(f"Only {len(self._short_nouns)} objects are single tokens: too few to design stories.")
        worlds = Worlds(task, self._short_nouns, Random(f"{task.seed} {design} {split}"))
        drawn = [draw_trial(design, worlds, split) for _ in range(count)]
        return Trials(
            {
                role: [self._example(read(tell(trial.stories[role])), i, i) for i, trial in enumerate(drawn)]
                for role in drawn[0].stories
            },
            {role: [trial.objects[role] for trial in drawn] for role in drawn[0].objects},
        )

    def has_first_token(self, example: BoxExample) -> bool:
        """Whether the next token could give the answer away: it has objects, and each is a single token."""
        return bool(example.story.answer) and all(name in self._short_nouns for name in example.story.answer)

    def cued(self, example: BoxExample) -> BoxExample:
        """The prompt and the word "the", if the model has one."""
        prompt = example.prompt()
        return replace(prompt, tokens=prompt.tokens + self._cue)

    def with_output(self, example: AnyExample, output: Sequence[int]) -> AnyExample:
        start, pieces = example.prompt_length, self.spell(output)
        encoded, reply = Encoded.of_pieces(output, pieces), read_reply("".join(pieces), self._known, self.mode)

        def before(statements: Sequence[Statement]) -> list[range]:
            firsts = [
                encoded.covering(range(s.start, s.start + 1), start)[0] for s in statements if s.start is not None
            ]
            return [range(first - 1, first) for first in firsts]

        spans = {**example.spans, "answer_query": before([reply.answer]), "step_query": before(reply.trace)}
        return replace(example, tokens=example.tokens[:start] + tuple(output), spans=spans)

    def reply(self, output: Sequence[int]) -> Reply:
        return read_reply("".join(self.spell(output)), self._known, self.mode)

    def score(self, example: Example, output: Sequence[int]) -> Score:
        assert isinstance(example, BoxExample)
        reply, due = self.reply(output), set(example.story.answer)
        said, history = reply.answer.objects, list(map(set, example.story.history()))
        exact = [step.objects for step in reply.trace] == history if self.mode == "thinking" else None
        errors = {
            "missed": said is not None and bool(due - said),
            "extra": bool(said and said - due),
            "malformed": said is None,
        }
        return Score(said == due, None if said is None else " ".join(sorted(said)) or "nothing", exact, errors)

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self._reader.speller.pieces(tokens)

    def _example(self, told: Told, index: int, block: int) -> BoxExample:
        story, before = told.story, self._reader.opening + self._before
        prompt = before + told.context + self._between + told.query
        encoded = self._reader.speller.encode(
            prompt + trace_text(story.history(), self.mode) + answer_text(story.answer)
        )

        def tokens_at(characters: Sequence[range], offset: int) -> list[range]:
            return [encoded.covering(range(offset + run.start, offset + run.stop)) for run in characters]

        boxes = tokens_at(told.boxes, len(before))
        spans = {
            "object": tokens_at(told.objects, len(before)),
            "box_id": boxes,
            "earlier_box_id": [
                span for span, (_, box) in zip(boxes, story.box_mentions(), strict=True) if box == story.query
            ],
            "query_box": tokens_at([told.query_box], len(prompt) - len(told.query)),
        }
        local = [phrase.kind for phrase in story.operations if story.query in phrase.boxes]
        labels = {"input": index, "operations": len(story.operations), "local_operations": len(local)}
        labels |= {f"local_{kind}s": local.count(kind) for kind in ("put", "remove", "move")}
        length = encoded.covering(range(len(prompt))).stop
        example = BoxExample(encoded.tokens, length, spans, labels | {"size": len(story.answer)}, block, story=story)
        return self.with_output(example, example.output)
