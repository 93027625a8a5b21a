"""The run folder. No other code knows its file names, and nothing read from it is ever executed."""

import errno
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch
import yaml
from torch import Tensor

from toylab.errors import UserError
from toylab.files import drafted, write_atomically
from toylab.settings import flatten

FORMAT_VERSION = 1
REFERENCE_RUNS = Path(__file__).with_name("reference")
FILES = ("config.yaml", "run.json", "task.json", "metrics.jsonl", "summary.json")


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, Tensor]
    notes: dict[str, Any]

    def write(self, path: Path) -> None:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        # One metadata key, because safetensors orders several at random, and equal runs should be equal files.
        metadata = {"toylab": json.dumps(self.notes | {"crc32": _checksum(tensors)})}
        with drafted(path) as draft:
            draft.touch()
            usual_mode = draft.stat().st_mode
            try:  # Unlike making the bytes, this lets the training loop's thread go on.
                safetensors.torch.save_file(tensors, draft, metadata)
            except safetensors.SafetensorError as error:
                code = re.search(r"(?:os error|code:) (\d+)", str(error))
                raise OSError(int(code[1]) if code else errno.EIO, str(error), str(path)) from None
            with suppress(OSError):  # safetensors makes it private, and not every disk has modes.
                draft.chmod(usual_mode)

    @classmethod
    def read(cls, path: Path) -> "TensorFile":
        try:
            with safetensors.safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                notes = json.loads((file.metadata() or {}).get("toylab", "{}"))
        except FileNotFoundError:
            raise UserError(f"There is no checkpoint {path}. Check the path.") from None
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise UserError(f"The checkpoint {path} is damaged ({error}). Use another one.") from None
        if "crc32" in notes and notes.pop("crc32") != _checksum(tensors):
            raise UserError(f"The checkpoint {path} is damaged (its checksum is wrong). Use another one.")
        if not all(map(_is_finite, tensors.values())):
            raise UserError(f"The checkpoint {path} is damaged (it has values that are not finite). Use another one.")
        return cls(tensors, notes)


def _is_finite(tensor: Tensor) -> bool:
    """The sum is finite only if every value is, and takes a twentieth of the time."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def exists(self) -> bool:
        return (self.path / "config.yaml").is_file()

    @property
    def is_reference(self) -> bool:
        """Whether it ships in the package, where nothing may be written."""
        return self.path.resolve().is_relative_to(REFERENCE_RUNS.resolve())

    def check_free(self) -> None:
        """Refuse a folder in which a new run would replace a file. One whose creation was cut short is free."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose a folder as out.")
        if self.steps() or self._metrics.exists() or self._summary.exists():
            raise UserError(f"{self.path} has checkpoints or metrics but no configuration. Choose another out.")
        present = [name for name in FILES if (self.path / name).exists()]
        if present and not self._marked():
            raise UserError(f"{self.path} has a {present[0]} that toylab did not write. Choose another out.")

    def _marked(self) -> bool:
        try:
            return {"format_version", "id", "corpus_sha256"} <= set(self.info())
        except UserError:
            return False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other processes from training here. The system drops the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. Stop it, or choose another out.") from None
        try:
            yield
        finally:
            lock.release()

    def create(self, config: Mapping[str, Any], info: Mapping[str, Any], task: Mapping[str, Any]) -> None:
        """`run.json` comes first, and marks the folder as ours. One that has a configuration is complete."""
        self._write_json("run.json", {"format_version": FORMAT_VERSION, **info})
        write_atomically(self.path / "task.json", json.dumps(task))
        self.write_config(config)

    def config(self) -> dict[str, Any]:
        if not self.exists():
            raise UserError(f"There is no run in {self.path}. Give a folder that training wrote.")
        if not (self.path / "run.json").exists() and not self.steps():
            raise UserError(f"{self.path} has a config.yaml that toylab did not write. Choose another folder.")
        info = self.info()
        if (version := info.get("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this toylab reads {FORMAT_VERSION}. Upgrade toylab."
            )
        config = self._read("config.yaml", yaml.safe_load)
        stated = flatten(config)
        for key, value in info.get("trained_with", {}).items():
            if stated.get(key) != value:
                raise UserError(
                    f"{self.path / 'config.yaml'} has {key}={stated.get(key)!r}, but the run and its stored inputs "
                    f"were made with {value!r}. Put that back; test_on analyses a run under other task settings."
                )
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_atomically(self.path / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False))

    def info(self) -> dict[str, Any]:
        return self._read("run.json", json.loads)

    def code_hashes(self) -> list[str]:
        """Of the `code=` files with which the run was begun or resumed."""
        info = self.info()
        return [*info.get("code_sha256", []), *info.get("resumed_with", {}).get("code_sha256", [])]

    def update_info(self, **changes: Any) -> None:
        self._write_json("run.json", self.info() | changes)

    def task(self) -> dict[str, Any]:
        return self._read("task.json", json.loads)

    def summary(self) -> dict[str, Any]:
        return self._read("summary.json", json.loads)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_json("summary.json", summary)

    def change_steps(self, config: Mapping[str, Any]) -> None:
        """Give a run another `train.steps`, in an order that leaves it readable after a crash at any point."""
        fixed = {key: value for key, value in self.info().get("trained_with", {}).items() if key != "train.steps"}
        self.update_info(status="stopped", trained_with=fixed)
        self._summary.unlink(missing_ok=True)
        self.write_config(config)
        self.update_info(trained_with=fixed | {"train.steps": config["train"]["steps"]})

    def has_summary(self) -> bool:
        """Whether it has one that can be read."""
        try:
            return bool(self.summary())
        except UserError:
            return False

    @property
    def _summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def metrics(self) -> list[dict[str, Any]]:
        """Every whole row. A last line with no line end is still being written, or was cut by a crash."""
        lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError:
            raise UserError(f"{self._metrics} has a line that is not JSON. Remove that line.") from None

    def lost_steps(self, log_every: int) -> str:
        """The steps, up to the last checkpoint, whose rows are missing from the metrics, as in `0, 40 to 75`."""
        done, present = max(self.steps(), default=-1), {row["step"] for row in self.metrics()}
        due = set(range(0, done + 1, log_every))
        if self.info().get("status") == "finished" and done > max(present, default=-1):
            due.add(done)  # The last step has a row, wherever it falls.
        lost = [list(stretch) for is_there, stretch in groupby(sorted(due), present.__contains__) if not is_there]
        return ", ".join(f"{first} to {rest[-1]}" if rest else str(first) for first, *rest in lost)

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def drop_metrics_after(self, step: int) -> None:
        write_atomically(
            self._metrics, "".join(json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step)
        )

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}.safetensors"

    def optimizer_state(self, step: int) -> Path:
        return self.path / "checkpoints" / f"optimizer_{step:06d}.safetensors"

    def steps(self) -> list[int]:
        numbers = (path.stem.removeprefix("step_") for path in self.path.glob("checkpoints/step_*.safetensors"))
        return sorted(int(number) for number in numbers if number.isdigit())

    def save(self, step: int, weights: TensorFile, optimizer: TensorFile) -> None:
        """The weights commit the step: its metrics and its optimizer state are on disk before they are."""
        with self._metrics.open("a") as file:
            os.fsync(file.fileno())
        optimizer.write(self.optimizer_state(step))
        weights.write(self.checkpoint(step))
        # safetensors has drafts of its own, which a kill leaves behind.
        for path in [*self.path.glob("checkpoints/optimizer_*.safetensors"), *self.path.glob("checkpoints/.tmp*")]:
            if path != self.optimizer_state(step):
                path.unlink()

    def _read(self, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
        try:
            contents = parse((self.path / name).read_bytes())
        except yaml.MarkedYAMLError as error:
            line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UserError(f"{self.path / name} is damaged{line}: {error.problem}. Correct it.") from None
        except json.JSONDecodeError as error:
            raise UserError(
                f"{self.path / name} is damaged, at line {error.lineno}. Restore it from a copy of the run."
            ) from None
        except (OSError, ValueError, yaml.YAMLError):
            contents = None
        if not isinstance(contents, dict):
            raise UserError(f"{self.path / name} is missing or damaged. Restore it from a copy of the run.")
        return contents

    def _write_json(self, name: str, contents: Mapping[str, Any]) -> None:
        write_atomically(self.path / name, json.dumps(contents, indent=2) + "\n")


def locate(path: str | Path) -> Path:
    """A run's folder as a user names it. `reference/...` is in the package, unless there is such a folder here."""
    path = Path(path).expanduser()
    if path.parts[:1] == ("reference",) and not path.exists():
        return REFERENCE_RUNS.joinpath(*path.parts[1:])
    return path


def runs_below(path: Path) -> list[RunFolder]:
    found = []
    for directory, subdirectories, files in os.walk(path, followlinks=True):
        if "config.yaml" in files and ("run.json" in files or "checkpoints" in subdirectories):
            found.append(RunFolder(Path(directory)))
            subdirectories.clear()
        # A run in .Trash is no seed of the sweep.
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
    return found


def find_runs(path: Path) -> list[RunFolder]:
    """The run at `path`, or all runs below it: at least one."""
    if not (found := runs_below(path)):
        raise UserError(f"There is no run in {path}. Give a folder that training wrote, or one that holds several.")
    return found


def analysis_folder(path: Path) -> Path:
    """Where the tables and the report of a run, or of a folder of runs, go by default."""
    return path / "analysis"
