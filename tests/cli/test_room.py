"""A job that the host or a disk cannot hold is refused before any weights are loaded, and one that fits is not."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from families import tiny_tokenizer
from support import analyze, refusal_of

from pretrained_bridge.checkpoint import Checkpoint
from pretrained_bridge.source import Source
from toylab.errors import UserError

LAYERS, WIDTH, VOCABULARY = 2, 4096, 600
NEEDLES = ["task.lengths=[220]", "task.counts=[1,2]", "task.seeds=3"]
BOXES = ["task=boxes", "task.worlds=30", "task.examples=20", "task.operations=1", "task.boxes=2", "task.objects=8"]


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Says why a job stops, with so many bytes of memory beside the weights and in each folder. By default, plenty."""
    shape = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": 8, "vocab_size": VOCABULARY}
    config = transformers.Qwen3Config(**shape, num_attention_heads=1, num_key_value_heads=1, dtype="bfloat16")
    config.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def load(_):
        raise UserError("It started.")

    def stops(*arguments, host=1e12, **disks):
        monkeypatch.setattr(Checkpoint, "host_bytes", lambda _: 0)  # As on a GPU.
        monkeypatch.setattr("toylab.jobs.room.free_bytes", lambda _: host)
        monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=disks.get(Path(path).name, 1e12)))
        return refusal_of(analyze, f"hf.name={tmp_path / 'model'}", f"out={tmp_path / 'out'}", *arguments)

    monkeypatch.setattr(Checkpoint, "load", load)
    return stops


def test_the_states_that_a_study_keeps_must_fit_the_host(job, tmp_path):
    tokens = 3 * (2 + 3)  # Each needle and the answer query, for each seed and count.
    needed = 2 * LAYERS * tokens * WIDTH * 4  # Of the model and of its untrained copy, in float32.
    assert "geometry needs at least" in job(*NEEDLES, "study=geometry", host=0.9 * needed)
    assert not (tmp_path / "out").exists()
    assert "Holding the inputs" in job(*NEEDLES, "study=heads", host=10_000)
    assert "It started" in job(*NEEDLES, "study=geometry", host=1.2 * needed)


def test_one_layer_of_the_boxes_states_must_fit_the_temporary_folder(job):
    least, most = (2 * 20 * tokens * WIDTH * 4 for tokens in (2, 15))  # A story has at least two objects.
    assert "Set TMPDIR" in job(*BOXES, "study=tag_probes", temporary=least)
    assert "It started" in job(*BOXES, "study=[state_probes,tag_probes]", temporary=most)


def test_the_prompts_that_behavior_stores_must_fit_its_folder(job, tmp_path):
    assert "out on a larger disk" in job(*NEEDLES, "study=behavior", **{tmp_path.name: 2000})


def test_weights_must_fit_the_hubs_cache_unless_they_are_there(job, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "is_folder", property(lambda _: False))
    monkeypatch.setattr(Source, "__post_init__", lambda _: None)
    weights = 2 * WIDTH * (2 * VOCABULARY + LAYERS * (4 * 128 + 3 * 8))
    assert "still to download" in job(*NEEDLES, "study=behavior", model=0.9 * weights)
    with (tmp_path / "model/model.safetensors").open("wb") as file:
        file.truncate(weights)
    assert "It started" in job(*NEEDLES, "study=behavior", model=0.1 * weights)
