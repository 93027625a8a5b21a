"""Turns every failure that is not a bug into one line."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from toylab.errors import UserError

PRETRAINED_EXTRA = ("transformers", "accelerate", "httpx", "tenacity")


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(
            "Interrupted. What was finished is kept, and the same command goes on from there.",
            file=sys.stderr,
        )
        raise SystemExit(130) from None
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        raise SystemExit(f"Error: {message}") from None


def explain(error: Exception) -> str | None:
    """The cause and the remedy, or None for a bug."""
    if isinstance(error, UserError):
        return " ".join(str(error).split())
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error.strerror}). Free some space and repeat the command; checkpoints are kept."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Choose another path."
    if isinstance(error, ModuleNotFoundError) and (library := str(error.name).partition(".")[0]) in PRETRAINED_EXTRA:
        return f"This needs {library}, which is not installed. Run: pip install {' '.join(PRETRAINED_EXTRA)}"
    if type(error).__name__ == "OutOfMemoryError":
        return (
            "The GPU ran out of memory. Train in another folder with a higher train.accumulation. Analyse runs "
            "with OMP_NUM_THREADS=1, and a pretrained model with a lower hf.memory_mb or with hf.device_map=auto."
        )
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error)):
        return "There is too little memory for this. Choose a smaller model, batch or length."
    return None
