"""Runs the features, each in a forked process, and makes the table."""

import contextlib
import gc
import io
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd

from benchmarks.features import api, commands, studies
from benchmarks.features.inputs import ROOT
from benchmarks.features.meter import Row
from toylab.devices import cpu_threads, keep_freed_memory

TABLE = ROOT / "docs" / "results" / "speed.csv"
COLUMNS = ["feature", "remark", "size", "call", "seconds", "passes", "ratio", "plain", "tokens", "peak_mb"]
Rows = Callable[[], Iterator[Row]]


def features() -> dict[str, Callable[[], Rows]]:
    """What prepares each feature's inputs. It raises if a study or an export is left out.

    A fork starts with this process's memory, so the pretrained model comes last.
    """
    return {
        **{f"command/{name}": partial(commands.prepare, name) for name in commands.COMMANDS},
        **{f"api/{name}": partial(api.prepare, name) for name in api.chosen()},
        **{f"study/{task}/{name}": partial(studies.prepare, task, name) for task, name in studies.chosen()},
    }


def in_a_fork(rows: Rows) -> list[Row] | None:
    """None if it fails. A fork is safe here, as this process has one thread and takes no gradient."""
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)

    def send_rows() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            sender.send(list(rows()))

    gc.freeze()  # Or the fork's collector would copy all the memory that it shares.
    process = forking.Process(target=send_rows)
    process.start()
    process.join()
    return None if process.exitcode else receiver.recv()


def main(beginnings: tuple[str, ...]) -> None:
    every = features()
    if unknown := [beginning for beginning in beginnings if not any(name.startswith(beginning) for name in every)]:
        sys.exit(f"No feature begins with {unknown[0]}. Choose from: {', '.join(every)}.")
    keep_freed_memory()
    tables, failed = [], []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), cpu_threads(1):
        for name in (name for name in every if name.startswith(beginnings or "")):
            if (rows := in_a_fork(every[name]())) is None:
                failed.append(name)
                continue
            table = pd.DataFrame(rows).assign(feature=name).reindex(columns=COLUMNS)
            table["ratio"] = (table["seconds"] / table["passes"]).round(1)
            tables.append(table.round(3).astype({"tokens": "Int64"}))
            print(tables[-1].to_csv(index=False, header=len(tables) == 1), end="", flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")
    if not beginnings:
        pd.concat(tables).to_csv(TABLE, index=False)


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
