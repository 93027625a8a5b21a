"""The models, with inputs that no run has stored and that nothing was tuned on."""

import importlib
import sys
from functools import cache
from pathlib import Path
from typing import Any

import toylab
from benchmarks.features.meter import PASSES
from toylab.study.study import Context, StudySettings
from toylab.tasks.corpus import CorpusSettings, load_corpus

ROOT = Path(toylab.__file__).parents[1]
SIZES = (1, 10)
SEED = 777


def task_settings(task: str, size: int) -> dict[str, Any]:
    of_tasks: dict[str, dict[str, Any]] = {
        "counting": {"seed": SEED, "selection_blocks": 2 * size, "evaluation_blocks": 2 * size},
        "boxes": {"seed": SEED, "worlds": 60 * size, "examples": 50 * size, "trials": 6 * size},
        "swaps": {"seed": SEED, "examples": 40 * size, "length": 4},
        "needles": {"lengths": [200, 220, 240], "counts": [1, 2, 3], "seeds": 3 * size, "max_tokens": 8},
    }
    return of_tasks[task]


@cache
def run_of(task: str, mode: Any, size: int) -> toylab.Run:
    """As with `test_on`, but any passages are of generated letters, so that nothing is downloaded."""
    run = toylab.load_run(f"reference/{task}/{mode}", device="cpu")
    run.task = run.config.kind.for_test(run.config.task, task_settings(task, size), mode, run.folder.task(), _letters())
    return run


@cache
def _letters() -> str:
    return load_corpus(CorpusSettings("letters"))


@cache
def context_of(task: str, mode: Any, size: int) -> Context:
    settings = StudySettings(blocks=20 * size, dynamics_blocks=20 * size, pairs=6 * size)
    if task != "needles":
        return run_of(task, mode, size).context(settings)
    model = _guesser()
    return Context(model.subject, model.task(task, **task_settings(task, size)), settings)


@cache
def _guesser() -> Any:
    """A tiny random model that always answers "Total: 1", for the studies that take only a pretrained one."""
    from pretrained_bridge import load_pretrained
    from pretrained_bridge.backend import TransformersBackend

    PASSES.extend([(TransformersBackend, "forward"), (TransformersBackend, "unembed")])
    sys.path.append(str(ROOT / "tests"))
    families = importlib.import_module("families")
    model, tokenizer = families.tiny_model("qwen3").requires_grad_(False), families.tiny_tokenizer()
    answer = [*tokenizer.encode("Total: 1", add_special_tokens=False), tokenizer.eos_token_id]
    # Coordinate k of a token's embedding says that the answer's k-th token is next.
    embedding, unembedding = model.model.embed_tokens.weight, model.lm_head.weight
    model.model.norm.weight[:] = 1
    embedding[:, 0] = 100
    for step, token in enumerate(answer):
        embedding[token, 0] = 0
        embedding[token, step + 1] = unembedding[token, step] = 100
    model.save_pretrained("guesser")
    tokenizer.save_pretrained("guesser")
    return load_pretrained("guesser", device="cpu")
