from types import SimpleNamespace

import pytest
import torch

from toylab import budget


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("0::/job/step", {"job/memory.max": "700", "job/memory.stat": "anon 200\nfile 400"}, 500),
        ("0::/", {"memory.max": "300", "memory.stat": "anon 100"}, 200),
        ("0::/job", {"job/memory.max": "max", "job/memory.stat": "anon 200"}, 1000),
        ("0::/job", {"job/memory.max": "5000", "job/memory.stat": "anon 200"}, 1000),
        ("3:cpu:/\n4:memory:/job", {"memory/memory.limit_in_bytes": "400", "memory/memory.stat": "total_rss 1"}, 399),
        (None, {}, 1000),
    ],
)
def test_free_memory_is_the_least_of_the_hosts_and_its_control_groups(own, files, free, tmp_path, monkeypatch):
    for name, text in (files | {"own": own} if own else files).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(budget, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(budget, "ALL_GROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert budget.free_bytes(torch.device("cpu")) == free
