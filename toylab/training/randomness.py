"""Seeds whatever a user's block may draw, such as dropout's masks."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
