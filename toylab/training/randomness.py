"""Makes a run follow from its seed: what a user's block draws, and the order in which a GPU adds up."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Torch's, numpy's and Python's global generators follow from the key alone, and are put back afterwards.

    With the step in the key, a resumed run draws what an unbroken one would, and no state need be stored.
    """
    gpus = [device] if device.type == "cuda" else []
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            random.seed(repr(key))
            np.random.seed(random.getrandbits(32))
            torch.default_generator.manual_seed(random.getrandbits(63))
            if gpus:
                torch.cuda.manual_seed(random.getrandbits(63))
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def repeatable() -> Iterator[None]:
    """Otherwise a GPU sums attention's gradients as they come, and a run's last bits depend on what else it runs."""
    options: Any = torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    filled = options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    options.fill_uninitialized_memory = False  # That would be one more kernel for each tensor.
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory = filled
