"""`code=FILE.py`: runs a user's files before the command, so that all that they register can be named."""

from collections.abc import Sequence
from pathlib import Path

from toylab.errors import UserError
from toylab.jobs.overrides import overrides, text_of
from toylab.user_code import run_file


def load_code(arguments: Sequence[str]) -> None:
    for override in overrides(arguments):
        if override.key_or_group == "code" and override.value() is not None:
            if override.is_sweep_override():
                raise UserError("code cannot be swept over. For several files, write code=[FIRST.py,SECOND.py].")
            value = override.value()
            for name in value if isinstance(value, list) else [text_of(override)]:
                run_file(Path(getattr(name, "text", str(name))).expanduser())
