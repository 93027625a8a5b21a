"""A run folder opened for analysis."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from toylab import user_code
from toylab.config import RunConfig
from toylab.devices import choose_device
from toylab.errors import NotMeasurable, UserError
from toylab.methods.intervals import trials_for
from toylab.model.decoder import Decoder
from toylab.runs import RunFolder, locate
from toylab.settings import parse_settings
from toylab.study.study import Context, StudySettings
from toylab.subject import Condition, Subject
from toylab.subject.arguments import token_ids
from toylab.subject.text_model import TextModel
from toylab.subject.toy import ToyBackend
from toylab.tasks.corpus import load_corpus, text_hash
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Mode, Task, opened
from toylab.tasks.text import Markers, Tokenizer
from toylab.tasks.vocabulary import BOS
from toylab.training.checkpoints import load_weights


class Run(TextModel):
    """A trained model at one checkpoint, with its task. `load_run` and `train` return one.

    Attributes:
        subject: The model, to read, edit and generate from.
        task: Its held-out examples, and the judge of its outputs.
        config: The settings that it was trained with.
        step: The checkpoint.
        mode: The format in which it is asked. `modes` are all that it has learnt.
        test_on: The task settings that `load_run` was asked to change, or None.
        model: The torch module.
        warnings: Reasons to doubt the results, such as a `code=` file that is missing.
        skipped: Why any later checkpoints were passed over.

    >>> run = toylab.load_run("reference/counting/thinking")
    >>> run.mode, run.config.task.name
    ('thinking', 'counting')
    """

    def __init__(
        self,
        folder: RunFolder,
        step: int | None,
        device: str,
        mode: Mode | None = None,
        test_on: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder, self._device = folder, choose_device(device)
        self.config = parse_settings(RunConfig, folder.config())
        self.modes, self.mode = self.config.modes, mode or self.config.modes[0]
        if self.mode not in self.modes:
            raise UserError(f"{folder.path} has not learnt mode={mode}. Use mode={' or '.join(self.modes)}.")
        self.test_on = dict(test_on) if test_on else None
        self.task = self.task_with(**test_on) if test_on else self._stored_task
        self._larger_tasks: dict[int, Task] = {}
        self._vocabulary = self._stored_task.vocabulary
        self.warnings = self._code_warnings()
        self.skipped: list[str] = []
        self._layout: object = None
        self.step, self.model = self._latest_readable(step)

    @property
    def subject(self) -> Subject:
        """It is made and checked again once the model has other modules or other hooks."""
        layout = [(module, *module._forward_hooks, *module._forward_pre_hooks) for module in self.model.modules()]
        if layout != self._layout:
            self._subject, self._layout = Subject(ToyBackend(self.model)), layout
        return self._subject

    @property
    def metrics(self) -> pd.DataFrame:
        """What training logged, by step. A measure is NaN at the steps at which it was not taken."""
        return pd.DataFrame(self.folder.metrics()).set_index("step")

    @property
    def untrained(self) -> Subject:
        """The same model before training, as a baseline."""
        return Subject(ToyBackend(self._untrained()))

    @property
    def text_tokenizer(self) -> Tokenizer:
        return self._stored_task.tokenizer

    @property
    def decoding(self) -> Decoding:
        return self.task.decoding

    def __repr__(self) -> str:
        model = self.config.model
        size = f"{model.layers} layers of {model.heads} heads, width {model.width}"
        return f"<Run {self.folder.path}: {self.config.task.name}, {self.mode}, step {self.step}, {size}>"

    def example(self, text: str, spans: Markers | None = None, output: str = "", *, solved: bool = False) -> Example:
        """Make an example from text.

        Args:
            text: Tokens as `task.spell` writes them. `<BOS>` is put in front if it is missing. If the text has the
                task's form, the example gets the task's spans and labels.
            spans: For each name, a substring, a compiled pattern, a range of the text's characters, or a list of
                these. Every occurrence is one span.
            output: Text that follows the prompt, as if the model had written it.
            solved: Follow the prompt with the right output, as the task's own examples are.

        Returns:
            The example, which `print` shows readably.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> example = run.example("<BOS><CountChar>abc<Sep>a cab", spans={"word": "cab"}, solved=True)
        >>> example.positions("word"), "".join(run.spell(example.output))
        ([8, 9, 10], '<Sep>a<Sep>c<Sep>a<Sep>b</Think><Ans><4><EOS>')
        """
        typed = super().example(text, spans, output)
        own = self.task.recognise(typed.tokens)  # With the task's spans and labels, and the right output if known.
        if solved and (own is None or not own.output):
            raise UserError(
                "The task knows no right output for this text: it is not in the task's form, or its answer is beyond "
                "the model's tokens. Write the output yourself, as output=."
            )
        if own is None:
            return typed
        if len(typed.tokens) < own.prompt_length and not solved:  # The tag that starts the output was not typed.
            own = replace(own.through(len(typed.tokens) - 1), prompt_length=len(typed.tokens))
        elif not solved:
            own = self.task.with_output(own, typed.tokens[own.prompt_length :])
        named = {name: typed.spans[name] for name in spans or {}}
        return replace(own, spans={**own.spans, **named}, spell=typed.spell)

    def generate(self, prompt: str | Example, max_tokens: int | None = None, edits: Condition = ()) -> str:
        """Continue a prompt, always with the likeliest token.

        Args:
            prompt: Text, or an example, of which only the prompt is used. If it has the task's form and lacks the tag
                that starts the output, that is added.
            max_tokens: The most tokens to write, if the model does not stop by itself.
            edits: Edits to make while it reads and writes.

        Returns:
            The text that follows the prompt, without the token that ends it.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> run.generate(run.task.examples("evaluation")[0])
        '<Sep>...</Think><Ans><...>'
        """
        example = prompt if isinstance(prompt, Example) else self.example(prompt)
        return super().generate(opened(self.task, example), max_tokens, edits)

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each of these tokens."""
        return self._stored_task.spell(token_ids(tokens, "tokens", len(self._vocabulary)))

    def _span_finder(self) -> Task:
        return self.task

    def frame(self, text: str) -> tuple[str, str]:
        tag = self._vocabulary.tokens[BOS]
        return "" if text.lstrip().startswith(tag) else tag, ""

    def task_with(self, **changes: Any) -> Task:
        """The run's task with other settings: fresh held-out inputs, in the model's own tokens.

        Args:
            **changes: Any of the task's settings, by their names without `task.`.

        Returns:
            The task, for `evaluate` and for `examples`.

        >>> run = toylab.load_run("reference/boxes/nonthinking")
        >>> at_rest = run.task_with(operations=0, worlds=10, examples=10)
        >>> {example.labels["operations"] for example in at_rest.examples("evaluation")}
        {0}
        """
        return self.config.kind.for_test(self.config.task, changes, self.mode, self.folder.task(), self._corpus())

    def context(self, settings: StudySettings) -> Context:
        """What the studies get. Checkpoints are loaded one at a time, when asked for."""
        checkpoints: dict[int, Callable[[], Subject]] = {
            step: partial(self._subject_at, step) for step in self.folder.steps() if step <= self.step
        }
        task, notes = self._usual_task if settings.precision is None else (self._task_for(settings.precision), [])
        return Context(
            self.subject,
            task,
            settings,
            untrained=lambda: self.untrained,
            checkpoints=checkpoints,
            history=lambda: [row for row in self.folder.metrics() if row["step"] <= self.step],
            notes=[*notes],
        )

    @cached_property
    def _usual_task(self) -> tuple[Task, list[str]]:
        """With as many inputs as its claims need, and else with a warning. The settings alone decide, and no result."""
        precision = self.config.kind.needed_precision(self.config.task, self.config.experiment)
        if precision is None or self.test_on:
            return self.task, []
        try:
            return self._task_for(precision), []
        except UserError as error:
            return self.task, [f"It has only the run's stored inputs, which may leave claims undecided. {error}"]

    def _task_for(self, precision: float) -> Task:
        """The task, with more evaluation inputs if it has too few for this precision."""
        inputs = trials_for(precision)
        if len(self.task.examples("evaluation")) >= inputs:
            return self.task
        if inputs not in self._larger_tasks:
            changes = self.test_on or {}
            more = self.config.kind.changes_for_inputs(self.config.kind.changed(self.config.task, changes), inputs)
            self._larger_tasks[inputs] = self.task_with(**changes | more)
        return self._larger_tasks[inputs]

    @cached_property
    def _stored_task(self) -> Task:
        record = self.folder.task()
        try:
            return self.config.kind.from_record(record, self.config.task, self.mode)
        except (LookupError, ValueError, TypeError):
            raise UserError(f"The task of {self.folder.path} is damaged. Restore it from a copy of the run.") from None

    def _corpus(self) -> str:
        if self.config.corpus is None:
            return ""
        text = load_corpus(self.config.corpus)
        if text_hash(text) != self.folder.info().get("corpus_sha256"):
            raise UserError(
                f"Fresh inputs need the text that {self.folder.path} was trained on, and its corpus is now another. "
                "Set corpus.path in its config.yaml to a copy of that text."
            )
        return text

    def _code_warnings(self) -> list[str]:
        if not user_code.absent(self.folder.code_hashes()):
            return []
        return [
            f"{self.folder.path} was trained with a code= file that is not given here, or that has changed since. "
            "If that file alters the model or the task, the results are wrong. Pass it, as it was, as code=FILE.py. "
            "Studies and claims can go in a second file, which is free to change."
        ]

    def _latest_readable(self, step: int | None) -> tuple[int, Decoder]:
        steps = self.folder.steps()
        if not steps:
            raise UserError(f"{self.folder.path} has no checkpoint yet. Train it first.")
        if step is not None and step not in steps:
            nearest = min(steps, key=lambda saved: abs(saved - step))
            raise UserError(f"{self.folder.path} has no checkpoint at step {step}. The nearest is step={nearest}.")
        for saved in reversed(steps) if step is None else [step]:
            try:
                return saved, self._load(saved)
            except UserError as error:
                self.skipped.append(str(error))
        raise UserError(self.skipped[0])

    def _untrained(self) -> Decoder:
        """Drawn again from the seed, because step 0 is not untrained after `init_from`."""
        return self.config.untrained(self._vocabulary).to(self._device).requires_grad_(False)

    def _load(self, step: int, one_of_many: bool = False) -> Decoder:
        # A copy is much quicker than drawing weights. A user's own parts may hold things that do not copy.
        model = deepcopy(self._blank) if one_of_many and self.config.model.is_standard else self._untrained()
        load_weights(model, self._vocabulary.tokens, self.folder.checkpoint(step))
        return model

    @cached_property
    def _blank(self) -> Decoder:
        return self._untrained()

    def _subject_at(self, step: int) -> Subject:
        try:
            return Subject(ToyBackend(self._load(step, one_of_many=True)))
        except UserError as error:
            raise NotMeasurable(str(error)) from None


def load_run(
    path: str | Path,
    step: int | None = None,
    device: str = "auto",
    *,
    mode: Mode | None = None,
    test_on: Mapping[str, Any] | None = None,
    code: str | Path | Sequence[str | Path] = (),
) -> Run:
    """Open a trained model.

    Args:
        path: A run's folder, or one of the runs that come with toylab, such as `reference/counting/thinking`.
        step: The checkpoint. By default, the last that can be read.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        mode: For a run with `mode=both`, the format to ask it in. By default, `thinking`.
        test_on: Task settings to change, so that `run.task` has fresh inputs of another kind.
        code: The file or files that it was trained with, unless you have imported them.

    Returns:
        The run. It warns if a later checkpoint is damaged, or if a `code=` file is missing or has changed.

    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> toylab.evaluate(run.subject, run.task, run.task.examples("evaluation")[:2])["gold"].tolist()
    ['<1><EOS>', '<2><EOS>']
    """
    for file in [code] if isinstance(code, str | Path) else code:
        user_code.run_file(Path(file).expanduser())
    run = Run(RunFolder(locate(path)), step, device, mode, test_on)
    for warning in (*run.warnings, *(f"Using step {run.step}. {reason}" for reason in run.skipped[:1])):
        warnings.warn(warning, stacklevel=2)
    return run
