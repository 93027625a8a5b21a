"""The runs in the package do what the manual says of them, and are the presets' own."""

import re

import pytest
from support import ROOT

import toylab
from benchmarks.harness import preset


@pytest.mark.parametrize("mode", ["thinking", "nonthinking"])
@pytest.mark.parametrize("task", ["counting", "boxes"])
def test_a_reference_run_has_learnt_its_task_under_the_standard_preset(task, mode):
    run = toylab.load_run(f"reference/{task}/{mode}")
    examples = run.task.examples("evaluation")[:200]
    assert toylab.evaluate(run.subject, run.task, examples)["correct"].mean() >= 0.95
    assert toylab.evaluate(run.untrained, run.task, examples[:20])["correct"].mean() < 0.3
    standard = preset(f"task={task}", f"mode={mode}", "experiment=standard")
    assert (run.config.task, run.config.model, run.config.optim) == (standard.task, standard.model, standard.optim)
    assert run.config.model.lookback_heads == 0


def test_a_reference_run_is_never_trained_further():
    with pytest.raises(toylab.UserError, match="part of the package"):
        toylab.train(["resume=reference/counting/thinking"])


def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippet, names)
    assert "<Sep>S<Sep>c<Sep>D</Think><Ans><3>" in capsys.readouterr().out
    assert names["clean"]["correct"].mean() == pytest.approx(names["run"].folder.summary()["accuracy"], abs=0.003)
    assert names["ablated"]["exact_trace"].mean() < 0.3
    assert (tmp_path / "heads.pdf").read_bytes().startswith(b"%PDF")
