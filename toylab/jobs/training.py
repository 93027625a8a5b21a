"""One training job: builds the data and the model, opens the run folder, and reports as training goes."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import torch

from toylab.config import CIRCUMSTANCES
from toylab.devices import cpu_threads, keep_freed_memory
from toylab.errors import UserError, as_argument
from toylab.jobs.compiling import compiling_ahead
from toylab.jobs.ending import announce
from toylab.jobs.progress import Bar
from toylab.jobs.provenance import git_commit, versions
from toylab.jobs.request import Request, stored_config
from toylab.jobs.sweep import StopRequest, Sweep, Turn
from toylab.jobs.wandb_mirror import Tracker, new_run_id
from toylab.model.decoder import Decoder
from toylab.runs import runs_below
from toylab.settings import flatten, plain
from toylab.studies.dynamics import live_metrics
from toylab.study.study import LARGEST_SIZE, Context, StudySettings
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.suite import suite_of
from toylab.tasks.batch import Batch
from toylab.tasks.corpus import SHAKESPEARE_SHA256, load_corpus, text_hash
from toylab.tasks.data import TrainingData
from toylab.training.checkpoints import check_disk_space, load_weights
from toylab.training.curriculum import Gate
from toylab.training.hardware import choose_hardware
from toylab.training.loop import Metrics, Trainer
from toylab.training.modes import in_modes
from toylab.training.step import Stepper
from toylab.user_code import absent, file_hashes

Summary = dict[str, Any]
SHOWN = ("window", "level", "mastery", "loss", "accuracy")


class Job:
    """Also the training loop's `Callbacks`. All that can be refused is refused before the folder is touched."""

    def __init__(self, request: Request, sweep: Sweep | None, turn: Turn | None, stop: StopRequest) -> None:
        config, folder = request.config, request.folder
        self.request, self.config, self.folder, self.sweep, self.stop = request, config, folder, sweep, stop
        self.studies = suite_of(config.task.name).dynamics.select(["behavior", *config.train.track])
        request.check_against_folder()
        self._check_code()
        number, threads = turn or (0, None)
        # Gradients differ in their last bits between thread counts, so a resumed run keeps its own.
        earlier = min(folder.info()["threads"], joblib.cpu_count()) if folder.exists() else None
        self.threads = config.train.threads or threads or earlier or torch.get_num_threads()

        text = load_corpus(config.corpus) if config.corpus else ""
        self.corpus_hash = text_hash(text) if config.corpus else None
        self.data = in_modes(config.modes, partial(config.kind.training_data, config.task, corpus=text))
        recordable = config.model.is_standard and config.model.mixer == "attention"
        self.hardware = choose_hardware(config.train, self.data.fixed_shapes, recordable, number)
        self._check_fit()
        for surprise in self._surprises():
            print(f"Note: {surprise}", file=sys.stderr)
        self.record = folder.task() if folder.exists() else self.data.record()
        for name, value in self.data.fixtures().items():
            if self.record.get(name) != value:
                raise UserError(f"This code makes another {name} than {folder.path} began with. See its run.json.")
        self.tasks = {mode: config.kind.from_record(self.record, config.task, mode) for mode in config.modes}
        self.monitored = self.data.monitored() | dict(self._test_sets(text))

        vocabulary = self.data.vocabulary
        self.model = config.untrained(vocabulary).to(self.hardware.device)
        if config.init_from and not folder.steps():
            load_weights(self.model, vocabulary.tokens, Path(config.init_from))
        check_disk_space(self.model, self._checkpoints_to_come(), folder.path)
        self.tracker = Tracker(config, folder)
        self.bar = Bar(folder.path.resolve().name, shared=turn is not None)
        self._latest: Metrics = {}

    def _check_code(self) -> None:
        """Weights that were learnt under one forward pass or task mean nothing under another."""
        folder = self.folder
        if not folder.steps() or not absent(folder.code_hashes()):
            return
        if not self._is_finished() or stored_config(folder).train.steps != self.config.train.steps:
            raise UserError(
                f"{folder.path} was trained with code that is not given here, or that has changed since. Pass it, as "
                f"it was, as code=FILE.py; or start a new run with the new code and "
                f"{as_argument('init_from', folder.checkpoint(folder.steps()[-1]))}"
            )

    def _check_fit(self) -> None:
        self._check_positions(self.data, "A sequence")
        if set(self.config.train.loss_weights) != set(self.data.components):
            raise UserError(f"train.loss_weights needs exactly the keys {', '.join(self.data.components)}. Give those.")
        if self.folder.exists() and self.folder.info()["corpus_sha256"] != self.corpus_hash:
            raise UserError(f"The corpus is not the text that {self.folder.path} began on. Give that as corpus.path.")

    def _check_positions(self, data: TrainingData, what: str) -> None:
        if data.longest_sequence > (positions := self.config.model.max_positions):
            raise UserError(
                f"{what} can have {data.longest_sequence} tokens, and the model has {positions} positions. "
                "Raise model.max_positions or shorten the task's inputs."
            )

    def _test_sets(self, text: str) -> Iterator[tuple[str, Batch]]:
        config = self.config
        for name, changes in (config.train.tests or {}).items():
            varied = partial(config.kind.test_data, config.task, changes, record=self.record, corpus=text)
            data = in_modes(config.modes, varied)
            self._check_positions(data, f"A sequence of the test set {name}")
            for key, batch in data.monitored().items():
                if key.endswith("validation"):
                    yield key.removesuffix("validation") + name, batch

    def _surprises(self) -> Iterator[str]:
        corpus, train = self.config.corpus, self.config.train
        if corpus and corpus.name == "shakespeare" and self.corpus_hash != SHAKESPEARE_SHA256:
            yield f"{corpus.path} is not Tiny Shakespeare, so this run is on another text."
        if train.lm_steps >= train.steps:
            yield f"train.lm_steps={train.lm_steps} covers the whole run, so the task's own loss is never trained."
        if self.config.optim.warmup_steps >= train.steps:
            yield f"optim.warmup_steps={self.config.optim.warmup_steps} covers the whole run."
        device = self.hardware.device.type
        if self.folder.steps() and absent(self.folder.code_hashes()):
            yield "this finished run was trained with other code than is here now. To train that, choose another out."
        if self.config.experiment == "paper" and device == "cpu":
            yield "experiment=paper is meant for a GPU. At its full size, it takes days on a CPU."
        if train.device == "auto" and os.environ.get("CUDA_VISIBLE_DEVICES") == "" and torch.version.cuda:
            yield "any GPU is hidden from this job. With submitit, add hydra.launcher.gpus_per_node=1."

    def _checkpoints_to_come(self) -> int:
        """This run's, and if it has any, those of its sweep's runs that have not begun."""
        steps, done = self.config.train.checkpoint_steps(), max(self.folder.steps(), default=-1)
        own = sum(step > done for step in steps)
        if not own or not self.sweep:
            return own
        begun = {*runs_below(self.sweep.folder), self.folder}
        return own + max(self.sweep.jobs - len(begun), 0) * len(steps)

    def run(self) -> Summary | None:
        """Train to the end and return the summary, or save and return None once asked to stop."""
        keep_freed_memory()
        with cpu_threads(self.threads), self.stop.listening():
            trainer = self._trainer()
            if not self.hardware.leads:
                return {} if trainer.run() else None
            with self.folder.held():
                self._open_folder()
                summary = self.folder.summary() if self._is_finished() else self._train(trainer)
        if summary is None:
            resume = as_argument("resume", self.folder.path)
            print(f"Stopped and saved at step {self.folder.steps()[-1]}. Go on with {resume}")
        else:
            announce(self.request, summary)
        return summary

    def _trainer(self) -> Trainer:
        config, gate = self.config, None
        if config.gated:
            if self.data.levels is None:
                raise UserError(f"The task {config.task.name} has no levels, so task.curriculum cannot be mastery.")
            gate = Gate(self.data, config.seed, config.train, self.hardware, len(config.modes))
        stepper = Stepper(self.model, self.data.components, config.train, config.optim, self.hardware)
        return Trainer(stepper, self.data, gate, self.monitored, config.seed, self.folder, self)

    def _is_finished(self) -> bool:
        if self.folder.info()["status"] != "finished" or not self.folder.has_summary():
            return False
        return self.folder.summary().get("steps", self.config.train.steps) in self.folder.steps()

    def _open_folder(self) -> None:
        self.request.check_against_folder()  # Again, now that nobody else can write here.
        values = plain(self.config)
        if not self.folder.exists():
            info = {
                "status": "running",
                "id": new_run_id(in_sweep=self.sweep is not None),
                "sweep": self.sweep.group() if self.sweep else None,
                "corpus_sha256": self.corpus_hash,
                "trained_with": {key: value for key, value in flatten(values).items() if key not in CIRCUMSTANCES},
            }
            self.folder.create(values, info | self._provenance(), self.record)
        elif stored_config(self.folder).train.steps != self.config.train.steps:
            self.folder.change_steps(values)
        else:
            self.folder.write_config(values)
        if lost := self.folder.lost_steps(self.config.train.log_every):
            print(f"Warning: metrics.jsonl has lost the rows of steps {lost}. They stay missing.", file=sys.stderr)

    def _provenance(self) -> dict[str, object]:
        used = self.config.task.name, self.config.model.block, self.config.model.decoder
        code = {"versions": versions(), "git_commit": git_commit(), "code_sha256": file_hashes(used)}
        return {**code, **self.hardware.describe()}

    def _train(self, trainer: Trainer) -> Summary | None:
        summary = None
        try:
            now = self._provenance()
            changed = now  # Until something is saved, no earlier attempt has had a part in the run.
            if self.folder.steps():
                changed = {} if now.items() <= self.folder.info().items() else {"resumed_with": now}
            self.folder.update_info(status="running", **changed)
            step = max(self.folder.steps(), default=0)
            with self.bar.shown(), compiling_ahead(trainer.stepper, self.config, self.data, step):
                if trainer.run():
                    summary = trainer.summary()
                    self.folder.write_summary(summary)
            self.folder.update_info(status="finished" if summary else "stopped")
        except Exception:
            with suppress(OSError):  # The failure may be a full disk.
                self.folder.update_info(status="failed")
            raise
        finally:
            self.tracker.finish(summary)
        return summary

    def evaluate(self, model: Decoder, final: bool) -> Metrics:
        """The studies of `analyze.py`, on a few blocks; the final accuracy is on all of them."""
        behavior, *tracked = self.studies
        few = StudySettings(blocks=self.config.train.eval_blocks)
        every = StudySettings(blocks=LARGEST_SIZE)
        subject = Subject(ToyBackend(model))
        metrics: Metrics = {}
        for mode, task in self.tasks.items():
            own = live_metrics([behavior], Context(subject, task, every if final else few))
            own |= live_metrics(tracked, Context(subject, task, few))
            prefix = f"{mode}/" if len(self.tasks) > 1 else ""
            metrics |= {prefix + key: value for key, value in own.items()}
            if final:
                self.tracker.show(Context(subject, task, few), prefix)
        return metrics

    def begin(self, step: int) -> None:
        self.bar.start_at(step, self.config.train.steps)
        if self.hardware.leads:
            self.tracker.start()

    def expect(self, last_step: int, qualifier: str | None) -> None:
        self.bar.expect(last_step, qualifier)

    def advance(self, step: int, row: Metrics | None) -> None:
        if row:
            self.tracker.log(row)
            self._latest |= row
        if step:
            self.bar.advance(", ".join(f"{key} {self._latest[key]:.3g}" for key in SHOWN if key in self._latest))

    def should_stop(self) -> bool:
        return bool(self.stop)
