"""Copy a finished run into the package: `python scripts/ship_reference.py RUN counting/thinking`.

It keeps the last checkpoint, and the initial one, against which claims about what develops are judged.
"""

import shutil
import sys
from pathlib import Path

from toylab.runs import FILES, REFERENCE_RUNS, RunFolder


def ship(source: RunFolder, target: RunFolder) -> None:
    shutil.rmtree(target.path, ignore_errors=True)
    target.checkpoint(0).parent.mkdir(parents=True)
    for name in FILES:
        shutil.copyfile(source.path / name, target.path / name)
    for step in (0, source.summary()["steps"]):
        shutil.copyfile(source.checkpoint(step), target.checkpoint(step))
    config = source.config()
    if config.get("corpus"):
        config["corpus"]["path"] = None  # The run knows its text by the hash.
    target.write_config(config)


if __name__ == "__main__":
    ship(RunFolder(Path(sys.argv[1])), RunFolder(REFERENCE_RUNS / sys.argv[2]))
