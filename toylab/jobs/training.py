"""One training job: builds the data and the model, opens the run folder, and reports as training goes."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import joblib
import torch

from toylab.config import RunConfig
from toylab.devices import choose_device, cpu_threads, keep_freed_memory
from toylab.errors import UserError
from toylab.jobs.code import LOADED
from toylab.jobs.progress import Bar
from toylab.jobs.provenance import git_commit, versions
from toylab.jobs.request import check_same_run
from toylab.jobs.sweep import StopRequest, Sweep
from toylab.jobs.wandb_mirror import Tracker
from toylab.model.decoder import Decoder
from toylab.runs import RunFolder, runs_below
from toylab.settings import plain
from toylab.studies.common.dynamics import live_metrics
from toylab.studies.registry import suite_of
from toylab.studies.study import Context, StudySettings
from toylab.subject import Subject
from toylab.subject.toy import ToyBackend
from toylab.tasks.counting.corpus import SHAKESPEARE_SHA256, load_corpus, text_hash
from toylab.training.checkpoints import check_disk_space, load_weights
from toylab.training.hardware import choose_hardware
from toylab.training.loop import Metrics, Trainer
from toylab.training.step import Stepper


class Job:
    """Also the training loop's `Callbacks`. All that can be refused is refused before the folder is touched."""

    def __init__(
        self, config: RunConfig, folder: RunFolder, sweep: Sweep | None, threads: int | None, stop: StopRequest
    ) -> None:
        self.config, self.folder, self.sweep, self.stop = config, folder, sweep, stop
        self.studies = suite_of(config.task.name).dynamics.select(["behavior", *config.train.track])
        if folder.exists():
            check_same_run(config, folder)
        # Gradients differ in their last bits between thread counts, so a resumed run keeps its own.
        earlier = min(folder.info()["threads"], joblib.cpu_count()) if folder.exists() else None
        self.threads = config.train.threads or threads or earlier or torch.get_num_threads()

        text = load_corpus(config.corpus) if config.corpus else ""
        self.corpus_hash = text_hash(text) if config.corpus else None
        self.data = config.kind.data(text, config.task, config.mode, choose_device(config.train.device))
        self.hardware = choose_hardware(config.train, self.data.fixed_shapes)
        self._check_fit()
        for surprise in self._surprises():
            print(f"Note: {surprise}", file=sys.stderr)
        self.record = folder.task() if folder.exists() else self.data.record()
        for name, value in self.data.fixtures().items():
            if self.record.get(name) != value:
                raise UserError(f"This code makes another {name} than {folder.path} began with. See its run.json.")
        self.task = config.kind.task(self.record, config.task, config.mode)

        vocabulary = self.data.vocabulary
        self.model = config.untrained(vocabulary).to(self.hardware.device)
        if config.init_from and not folder.steps():
            load_weights(self.model, vocabulary.tokens, Path(config.init_from))
        check_disk_space(self.model, self._checkpoints_to_come(), folder.path)
        self.tracker = Tracker(config, folder)
        self.bar = Bar(folder.path.resolve().name, shared=threads is not None)
        self._latest: Metrics = {}

    def _check_fit(self) -> None:
        config, needed = self.config, self.data.longest_sequence
        if needed > config.model.max_positions:
            raise UserError(
                f"A sequence can have {needed} tokens, and the model has {config.model.max_positions} positions. "
                "Raise model.max_positions or shorten the task's inputs."
            )
        if set(config.train.loss_weights) != set(self.data.components):
            raise UserError(f"train.loss_weights needs exactly the keys {', '.join(self.data.components)}. Give those.")
        if self.folder.exists() and self.folder.info()["corpus_sha256"] != self.corpus_hash:
            raise UserError(f"The corpus is not the text that {self.folder.path} began on. Give that as corpus.path.")

    def _surprises(self) -> Iterator[str]:
        corpus, train = self.config.corpus, self.config.train
        if corpus and corpus.name == "shakespeare" and self.corpus_hash != SHAKESPEARE_SHA256:
            yield f"{corpus.path} is not Tiny Shakespeare, so this run is on another text."
        if train.lm_steps >= train.steps:
            yield f"train.lm_steps={train.lm_steps} covers the whole run, so the task's own loss is never trained."
        if self.config.optim.warmup_steps >= train.steps:
            yield f"optim.warmup_steps={self.config.optim.warmup_steps} covers the whole run."
        device = self.hardware.device.type
        if self.folder.exists() and (began := self.folder.info()["device"]) != device:
            yield f"this run began on {began}, and draws other batches on {device}."
        if self.config.experiment == "paper" and device == "cpu":
            yield "experiment=paper is meant for a GPU. At its full size, it takes days on a CPU."
        if train.device == "auto" and os.environ.get("CUDA_VISIBLE_DEVICES") == "" and torch.version.cuda:
            yield "any GPU is hidden from this job. With submitit, add hydra.launcher.gpus_per_node=1."

    def _checkpoints_to_come(self) -> int:
        """This run's, and if it has any, those of its sweep's runs that have not begun."""
        steps, done = self.config.train.checkpoint_steps(), max(self.folder.steps(), default=-1)
        waiting = self.sweep.jobs - len({*runs_below(self.sweep.folder), self.folder}) if self.sweep else 0
        own = sum(step > done for step in steps)
        return own and own + max(waiting, 0) * len(steps)

    def run(self) -> bool:
        """Train to the end and return True, or save and return False once asked to stop."""
        config = self.config
        keep_freed_memory()
        stepper = Stepper(self.model, self.data.components, config.train, config.optim, self.hardware)
        trainer = Trainer(stepper, self.data, config.seed, self.folder, self)
        with cpu_threads(self.threads), self.stop.listening():
            if not self.hardware.leads:
                return trainer.run()
            with self.folder.held():
                self._open_folder()
                done = self.folder.info()["status"] == "finished" and config.train.steps in self.folder.steps()
                summary = self.folder.summary() if done else self._train(trainer)
        if summary is None:
            print(f"Stopped and saved at step {self.folder.steps()[-1]}. Go on with resume={self.folder.path}")
            return False
        data = f"corpus {config.corpus.name}" if config.corpus else f"task {config.task.name}"
        print(
            f"{config.mode}, seed {config.seed}, {data}: {summary['accuracy']:.1%} free-running "
            f"accuracy after {config.train.steps:,} steps in {summary['train_seconds']:.0f} s. "
            f"The run is in {self.folder.path}"
        )
        return True

    def _open_folder(self) -> None:
        if self.folder.exists():  # Again, now that nobody else can write here.
            check_same_run(self.config, self.folder)
            self.folder.write_config(plain(self.config))
            return
        if self.folder.has_results():
            raise UserError(f"{self.folder.path} has checkpoints or metrics but no configuration. Choose another out.")
        info = {
            "status": "running",
            "id": secrets.token_hex(6),
            "sweep": self.sweep.group() if self.sweep else None,
            "corpus_sha256": self.corpus_hash,
        }
        self.folder.create(plain(self.config), info | self._provenance(), self.record)

    def _provenance(self) -> dict[str, object]:
        code = {"versions": versions(), "git_commit": git_commit(), "code_sha256": sorted(LOADED)}
        return {**code, **self.hardware.describe()}

    def _train(self, trainer: Trainer) -> dict[str, float | None] | None:
        summary = None
        try:
            now = self._provenance()
            changed = {} if now.items() <= self.folder.info().items() else {"resumed_with": now}
            self.folder.update_info(status="running", **changed)
            with self.bar.shown():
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

        def context(blocks: int) -> Context:
            return Context(Subject(ToyBackend(model)), self.task, StudySettings(blocks=blocks))

        behavior, *tracked = self.studies
        few = self.config.train.eval_blocks
        accuracy = live_metrics([behavior], context(sys.maxsize if final else few))
        return accuracy | live_metrics(tracked, context(few))

    def begin(self, step: int) -> None:
        self.bar.start_at(step, self.config.train.steps)
        if self.hardware.leads:
            self.tracker.start()

    def advance(self, step: int, row: Metrics | None) -> None:
        if row:
            self.tracker.log(row)
            self._latest |= row
        if step:
            self.bar.advance(
                ", ".join(f"{key} {self._latest[key]:.3f}" for key in ("loss", "accuracy") if key in self._latest)
            )

    def should_stop(self) -> bool:
        return bool(self.stop)
