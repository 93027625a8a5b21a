"""The benchmark of all features leaves nothing out, and its floor counts the work that a pass does."""

import pytest
import torch
from support import random_model, small_data

import toylab
from benchmarks.features import api, studies
from benchmarks.features.meter import measure
from toylab.subject.toy import ToyBackend
from toylab.suite import built_in_names


def test_every_export_is_timed(monkeypatch):
    assert "find_circuit" in api.chosen()
    monkeypatch.setattr(toylab, "__all__", [*toylab.__all__, "newcomer"])
    with pytest.raises(LookupError, match="newcomer"):
        api.chosen()


def test_every_study_is_timed(monkeypatch):
    assert {name for _, name in studies.chosen()} == set(built_in_names())
    monkeypatch.delitem(studies.MODES, "swaps")
    with pytest.raises(LookupError, match="mistakes"):
        studies.chosen()


@pytest.mark.parametrize("with_gradients", [False, True])
def test_the_floor_counts_a_pass_by_its_tokens(with_gradients):
    model = random_model(small_data().vocabulary)
    subject, tokens = toylab.Subject(ToyBackend(model)), torch.zeros(5, 7, dtype=torch.long)
    with torch.set_grad_enabled(with_gradients):
        row = measure(lambda: model.run(tokens, torch.arange(7)[None], toylab.Hook()), subject)
    assert row["tokens"] == (105 if with_gradients else 35)
    assert 0 < row["passes"] <= row["seconds"]
