"""Mirrors a run to wandb. The run's folder is the record, so no failure here may cost anything."""

import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from toylab.config import RunConfig
from toylab.errors import NotMeasurable, UserError
from toylab.runs import RunFolder
from toylab.settings import parse_settings, plain
from toylab.studies.behavior import evaluate
from toylab.studies.heads import Heads, head_scores, plot_heads
from toylab.study.study import Context

AGENT = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")
"""How `wandb agent` tells a process which run it is. wandb then ignores any other id."""
SAMPLES = 10
MAPPED_EXAMPLES = 50


def new_run_id(in_sweep: bool) -> str:
    """A single job under `wandb agent` takes the agent's id. Each job of a Hydra sweep needs one of its own."""
    agents = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
    return agents if agents and not in_sweep else secrets.token_hex(6)


class Tracker:
    FAILURE = "Training goes on, and metrics.jsonl has everything."

    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._directory = folder.wandb
        self._media: dict[str, Any] = {}
        self._failed = False

    def start(self) -> None:
        """Open the job's one wandb run, and bring it up to the folder's metrics."""
        if self._config.wandb.mode == "disabled":
            return
        with self._harmless():
            if self._config.wandb.mode == "offline":
                # An offline run cannot be resumed, so an earlier attempt's copy makes way for a whole one.
                ending = f"-{self._folder.info()['id']}"
                for earlier in self._directory.glob("offline-run-*"):
                    if earlier.name.endswith(ending):  # Someone else's id must not become part of a path.
                        shutil.rmtree(earlier)
            self._open()

    def _open(self) -> None:
        import wandb

        settings, info = self._config.wandb, self._folder.info()
        is_agents = os.environ.get("WANDB_RUN_ID") == info["id"]
        with _environment({} if is_agents else dict.fromkeys(AGENT)):
            if settings.mode == "online" and not wandb.login(timeout=30):
                raise ConnectionError("not logged in")
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                mode=settings.mode,
                dir=self._directory.parent,
                id=info["id"],
                resume="allow" if settings.mode == "online" else None,
                name=self._folder.path.resolve().name,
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
            for row in self._folder.metrics():
                self.log(row)

    def show(self, context: Context, prefix: str = "") -> None:
        """Sample outputs and head maps of this model, which go with the next row that is logged."""
        if self._run is not None and not self._failed:
            with self._harmless():
                self._media |= {prefix + name: media for name, media in _media(context)}

    def log(self, row: Mapping[str, float]) -> None:
        if self._run is not None and not self._failed:
            media, self._media = self._media, {}
            # wandb stages a table in the home folder, unless it is told of another place.
            staging = os.environ.get("WANDB_DATA_DIR", str(self._directory.resolve()))
            with self._harmless(), _environment({"WANDB_DATA_DIR": staging} if media else {}):
                self._run.log({**row, **media})

    def finish(self, summary: Mapping[str, Any] | None) -> None:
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
                print(f"Warning: wandb failed ({cause}). {self.FAILURE}", file=sys.stderr)
            self._failed = True


class _AnalysisTracker(Tracker):
    """Works in the analysis folder, and leaves the run's own as it is."""

    FAILURE = "The tables and the report have everything."

    def __init__(self, config: RunConfig, folder: RunFolder, out: Path) -> None:
        super().__init__(config, folder)
        self._directory = out / folder.wandb.name

    def start(self) -> None:
        with self._harmless():
            self._open()


def add_analysis(
    folder: RunFolder,
    settings: Mapping[str, Any],
    out: Path,
    summary: Mapping[str, Any],
    contexts: Mapping[str, Context],
) -> None:
    """Add an analysis to a run's wandb run. Offline, that makes a whole copy of the run in `out`, to be synced.

    `settings` replace the run's own `wandb.*`, and `contexts` has the model under each prefix of names.
    """
    if folder.info().get("status") != "finished":
        print(f"Warning: {folder.path} has not finished, so its wandb run is left to training.", file=sys.stderr)
        return
    config = parse_settings(RunConfig, folder.config())
    tracker = _AnalysisTracker(replace(config, wandb=replace(config.wandb, **settings)), folder, out)
    tracker.start()
    for prefix, context in contexts.items():
        tracker.show(context, prefix)
    tracker.log({})
    with suppress(UserError):
        summary = {**folder.summary(), **summary}
    tracker.finish(summary)


def _media(context: Context) -> Iterator[tuple[str, Any]]:
    import wandb
    from PIL import Image

    examples = context.task.examples("evaluation")
    rows = evaluate(context.subject, context.task, examples[:SAMPLES])
    yield "samples", wandb.Table(dataframe=rows[["prompt", "gold", "output", "correct"]])
    try:
        Heads().check(context)
    except NotMeasurable:
        return
    scores = head_scores(context.subject, examples[:MAPPED_EXAMPLES])
    for score in scores["score"].unique():
        picture = io.BytesIO()
        plot_heads(scores, score).savefig(picture, format="png", dpi=120)
        yield f"head_maps/{score}", wandb.Image(Image.open(picture))


@contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)
