"""Mirrors a run's metrics to wandb. `metrics.jsonl` is the record, so no failure here may cost the run."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from toylab.config import RunConfig
from toylab.runs import RunFolder
from toylab.settings import plain


class Tracker:
    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._failed = False

    def start(self) -> None:
        """Open the job's one wandb run, and bring it up to the folder's metrics."""
        settings, folder = self._config.wandb, self._folder
        if settings.mode == "disabled":
            return
        with self._harmless():
            import wandb

            info = folder.info()
            if settings.mode == "offline":
                # An offline run cannot be resumed, so an earlier attempt's copy makes way for a whole one.
                for earlier in folder.wandb.glob("offline-run-*"):
                    if earlier.name.endswith(f"-{info['id']}"):  # Someone else's id must not become part of a path.
                        shutil.rmtree(earlier)
            elif not wandb.login(timeout=30):
                raise ConnectionError("not logged in")
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                mode=settings.mode,
                dir=folder.wandb.parent,
                id=info["id"],
                resume="allow" if settings.mode == "online" else None,
                name=folder.path.resolve().name,
                group=info["sweep"],
                config=plain(self._config),
                reinit="create_new",
                settings=wandb.Settings(
                    quiet=True,
                    console="off",
                    silent=settings.mode == "offline",
                    x_disable_stats=settings.mode == "offline",
                ),
            )
            # wandb drops a row whose own step is lower than the last, as it is after resuming.
            self._run.define_metric("*", step_metric="step")
            if not self._run.resumed:
                for row in folder.metrics():
                    self.log(row)

    def log(self, row: Mapping[str, float]) -> None:
        if self._run is not None and not self._failed:
            with self._harmless():
                self._run.log(dict(row))

    def finish(self, summary: Mapping[str, float | None] | None) -> None:
        """Without a summary the run did not reach its end, and wandb shows it as failed."""
        if self._run is not None:
            with self._harmless():
                self._run.summary.update(dict(summary or {}))
                self._run.finish(exit_code=0 if summary else 1)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                cause = " ".join(str(error).split())
                print(
                    f"Warning: wandb failed ({cause}). Training goes on, and metrics.jsonl has everything.",
                    file=sys.stderr,
                )
            self._failed = True
