"""A task of one's own in its own tokens. Registering a `CustomTask` makes a subclass of this for it."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import takewhile
from typing import Any

from toylab.errors import UserError, did_you_mean
from toylab.settings import plain, settings
from toylab.tasks.custom import TAGS, CustomTask, Growth, Problem, parts_of
from toylab.tasks.custom.as_text import TextTask
from toylab.tasks.custom.checks import is_reserved_label
from toylab.tasks.custom.problem_task import BLOCK, CustomExample, ProblemTask, distinct
from toylab.tasks.custom.problems import Problems
from toylab.tasks.data import Record, TrainingData
from toylab.tasks.example import AnyExample, Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Audience, Decoding, Mode, Posed, Score
from toylab.tasks.vocabulary import BOS, EOS, LETTERS, Vocabulary, VocabularyTokenizer, tagged_spans

SPARE_TOKENS = 14
"""An output may be so much longer than the longest gold one before it is cut off."""
PASSED_ON = ("usual", "followed", "studies", "paper", "presets")
"""The attributes of `Task` that a `CustomTask` may set too."""


class TokenTask(ProblemTask):
    trainable = True
    opening: int

    @classmethod
    def training_data(cls, settings: CustomTask, mode: Mode, corpus: str = "") -> TrainingData:
        from toylab.tasks.custom.data import CustomData  # It imports torch.

        return CustomData(Problems(settings), mode)

    @classmethod
    def test_data(
        cls, settings: CustomTask, changes: Mapping[str, Any], mode: Mode, record: Record, corpus: str = ""
    ) -> TrainingData:
        from toylab.tasks.custom.data import CustomData

        problems = Problems(cls.changed(settings, changes), trained=Problems(settings))
        data = CustomData(problems, mode)
        data.use_tokens_of(record)
        return data

    @classmethod
    def from_record(cls, record: Record, settings: CustomTask, mode: Mode) -> "TokenTask":
        return cls(record, settings, mode)

    @classmethod
    def for_pretrained(cls, settings: CustomTask, mode: Mode, audience: Audience) -> Posed:
        return Posed.of(TextTask(settings, mode, audience), "problems", settings.name)

    def __init__(self, record: Record, settings: CustomTask, mode: Mode) -> None:
        self.vocabulary = Vocabulary(record["vocabulary"])
        self.tokenizer = VocabularyTokenizer(self.vocabulary)
        self.separator = " "
        self.opening = self.vocabulary.ids["<Think>" if mode == "thinking" else "<Ans>"]
        selection = [Problem(**row) for row in record["selection"]]
        evaluation = [Problem(**row) for row in record["evaluation"]]
        # The patterns of an answer and of a step, in the letters of `tagged_spans`. Where every gold one is a single
        # token, whatever follows that token is no part of it.
        problems = selection + evaluation
        self._answer = "n" if all(isinstance(problem.answer, str) for problem in problems) else "n+"
        self._content = "n" if all(isinstance(step, str) for p in problems for step in p.trace) else "n+"
        super().__init__(settings, mode, selection, evaluation)
        self.decoding = Decoding(self._longest_output + SPARE_TOKENS, frozenset({EOS}))

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self.vocabulary.spell(tokens)

    def with_output(self, example: AnyExample, output: Sequence[int]) -> AnyExample:
        tokens = example.tokens[: example.prompt_length] + tuple(output)
        start = example.prompt_length - 1
        item = f"s(?:{self._content}|[^s])" if self.mode == "thinking" else None
        found = tagged_spans(self._letters(tokens[start:]), start, item, self._answer)
        return replace(example, tokens=tokens, spans={**example.spans, **found})

    def score(self, example: Example, output: Sequence[int]) -> Score:
        assert isinstance(example, CustomExample)
        whole = self.with_output(example, output)
        answer = next(iter(self._words(whole, Span.ANSWER)), [])
        correct = bool(answer) and bool(self._problems.maker_of(example.problem).judge(example.problem, answer))
        exact = self._words(whole, Span.ITEM_CONTENT) == example.problem.steps if self.mode == "thinking" else None
        letters = self._letters(whole.tokens[example.prompt_length - 1 :])
        malformed = not re.fullmatch(rf"(\[(s{self._content})*])?a{self._answer}e", letters)
        return Score(correct, " ".join(answer) or None, exact, {"malformed": malformed})

    def recognise(self, tokens: Sequence[int]) -> Example | None:
        """The answer is known only if the prompt is one of the held-out problems."""
        passage = list(takewhile(lambda token: token >= len(TAGS), tokens[1:]))
        prompt = (BOS, *passage, self.opening)
        if tuple(tokens[: len(prompt)]) not in (prompt, prompt[:-1]):
            return None
        if prompt in self._by_prompt:
            return self._by_prompt[prompt]
        spans: dict[str, list[range]] = {Span.PASSAGE: [range(1, len(prompt) - 1)]}
        return self.with_output(Example(prompt, len(prompt), spans, {}, 0), ())

    def _words(self, example: Example, name: str) -> list[list[str]]:
        return [self.vocabulary.spell(example.tokens[span.start : span.stop]) for span in example.spans[name]]

    def _letters(self, tokens: Sequence[int]) -> str:
        """A letter for each tag, and n for each of the task's own tokens."""
        return "".join(LETTERS.get(word, "?") if word in TAGS else "n" for word in self.vocabulary.spell(tokens))

    def _example(self, problem: Problem, index: int) -> CustomExample:
        prompt, trace, answer = map(self.vocabulary.encode, parts_of(problem, self.mode))
        needles = distinct(problem.needles)
        places = {**problem.spans, Span.NEEDLE: needles, Span.ITEM_SOURCE: problem.needles}
        # <BOS> moves every place on by one.
        spans = {name: [range(place + 1, place + 2) for place in each] for name, each in places.items()}
        spans[Span.PASSAGE] = [range(1, len(prompt) - 1)]
        labels = {"count": len(needles), **problem.labels, "solution": answer[0], "input": index}
        example = CustomExample(
            tuple(prompt), len(prompt), spans, labels, index // BLOCK, problem=problem, spell=self.tokenizer.pieces
        )
        return self.with_output(example, trace + answer)


def task_class_of(custom: Any) -> type[TokenTask]:
    """The `Task` for a subclass of `CustomTask`, which becomes its settings."""
    name = vars(custom).get("name") or custom.__name__.lower()
    for methods in (["tokens"], ["sample", "fixed_splits"]):
        if all(getattr(custom, method) is getattr(CustomTask, method) for method in methods):
            raise UserError(f"The task {name} has no method {' or '.join(methods)}. Write one.")
    about = inspect.cleandoc(vars(custom).get("__doc__") or "")  # Before a dataclass makes one up.
    custom.name, custom.__annotations__["name"] = name, str
    if custom.grows:
        _add_growth_settings(custom)
    as_settings = settings(custom)

    attributes = {"__module__": custom.__module__, "name": name, "about": about, "Settings": as_settings}
    if custom.grows:
        _check_grows(as_settings)
        attributes["shared_presets"] = "growing"
    if custom.causal_variables is not CustomTask.causal_variables:
        attributes["usual"] = (*TokenTask.usual, "variables")
    own_settings = {field.name for field in fields(as_settings)}
    for key in PASSED_ON:
        if hasattr(custom, key) and key not in own_settings and not callable(getattr(custom, key)):
            attributes[key] = getattr(custom, key)
    return type(custom.__name__, (TokenTask,), attributes)


def _add_growth_settings(custom: Any) -> None:
    for name, kind in inspect.get_annotations(Growth).items():
        custom.__annotations__.setdefault(name, kind)
        setattr(custom, name, getattr(custom, name, getattr(Growth, name)))


def _check_grows(custom: Any) -> None:
    own = {key: value for key, value in plain(custom()).items() if not hasattr(CustomTask, key)}
    if type(own.get(custom.grows)) is not int:
        raise UserError(
            f"grows={custom.grows!r} of {custom.name} must name one of its settings that is a whole number, "
            f"as in `length: int = 24`.{did_you_mean(str(custom.grows), own)}"
        )
    if is_reserved_label(custom.grows):
        raise UserError(f"The tables keep the column '{custom.grows}' for their own use. Rename that setting.")
