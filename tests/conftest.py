import gc
import os
from pathlib import Path

import hypothesis
import pytest

# Before torch and wandb are imported, here and in the commands that tests start.
os.environ.update(OMP_NUM_THREADS="1", WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_STATS="true")
# The tests hold the CPU to its promises, such as equal bits, on every machine. `make gpu-check` tests a real GPU.
if not os.environ.get("TOYLAB_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

# With torch and transformers loaded, each full collection walks millions of objects.
gc.set_threshold(100_000, 20, 20)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shakespeare():
    if "TOYLAB_SHAKESPEARE" not in os.environ:
        pytest.skip("TOYLAB_SHAKESPEARE does not name a copy of Tiny Shakespeare")
    return os.environ["TOYLAB_SHAKESPEARE"]


@pytest.fixture(scope="session")
def boxes_sample():
    if "TOYLAB_BOXES" not in os.environ:
        pytest.skip("TOYLAB_BOXES does not name a JSONL file from the entity-tracking paper's generator")
    return Path(os.environ["TOYLAB_BOXES"])


@pytest.fixture
def forget_registered():
    yield from _forgetting()


@pytest.fixture(scope="module", autouse=True)
def no_code_outlives_its_module():
    yield from _forgetting()


def _forgetting():
    from toylab import user_code
    from toylab.model.registry import PARTS
    from toylab.suite import OWN_CLAIMS, OWN_STUDIES
    from toylab.tasks.registry import TASKS, known_tasks

    built_in = known_tasks()
    yield
    user_code.forget()
    OWN_STUDIES.clear()
    OWN_CLAIMS.clear()
    for kind, parts in PARTS.items():
        PARTS[kind] = {"standard": parts["standard"]}
    TASKS.clear()
    TASKS.update(built_in)


@pytest.fixture
def undrawn(monkeypatch):
    """Reports get their text and their tables, but their figures are not rendered, which is most of the time."""
    monkeypatch.setattr("toylab.report.page._drawn", lambda figure: (b"", ""))
