"""Every common study runs on every kind of task; and patching finds a planted circuit."""

from dataclasses import replace

import pytest
from planted import Found, broad_counter
from support import ROOT

import toylab
from toylab import user_code
from toylab.report import Chart
from toylab.study.results import Results, RunLabel
from toylab.study.study import StudySettings
from toylab.suite import suite_of
from toylab.tasks.registry import TASKS

MAIN_MEASURES = {
    "behavior": "accuracy",
    "heads": "top_score",
    "ablation": "bank_accuracy",
    "sources": "accuracy",
    "probes": "gain",
    "patching": "restored",
    "dynamics": "accuracy",
}
SMALL = StudySettings(blocks=5, controls=1, heads=1, layers=(2,), pairs=4, over=("behavior",), dynamics_blocks=1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    settings = ["task=hops", "task.hops=2", "task.examples=50", "experiment=smoke", "train.steps=20"]
    settings += ["train.evaluations=1", "train.checkpoints=1", "wandb.mode=disabled"]
    hops = toylab.train([f"code={ROOT / 'examples' / 'hops.py'}", *settings], out=tmp_path_factory.mktemp("hops"))
    stored = {task: toylab.load_run(ROOT / "tests/stored_runs/format_1" / task) for task in ("counting", "boxes")}
    yield stored | {"hops": hops}
    del TASKS["hops"]
    user_code.forget()


@pytest.mark.parametrize("task", ["counting", "boxes", "hops"])
@pytest.mark.parametrize("name", MAIN_MEASURES)
def test_a_common_study_measures_and_draws(runs, task, name):
    study, context = suite_of(task).studies[name], runs[task].context(SMALL)
    if name == "ablation":  # These models have not learnt to write a trace.
        context = replace(context, trace="gold")
    tables, estimates = study.run(context)
    assert estimates.loc[estimates["measure"] == MAIN_MEASURES[name], "value"].notna().any(), context.notes

    def table(file):
        return tables.get(file, estimates.iloc[:0]).assign(run="run")

    results = Results([RunLabel("run", "thinking", 0)], estimates.assign(run="run"), table)
    assert any(isinstance(block, Chart) for block in study.show(results))


def test_patching_follows_the_count_from_the_changed_needle_to_the_last_token():
    """Layer 1 marks the needles, and a head of layer 2 gathers them at the last token."""
    rows = Found(broad_counter, "patching").rows("restored")
    restored = rows.pivot(index="place", columns="layer", values="value")
    assert restored.loc["changed"].tolist() == pytest.approx([1, 1, 0, 0], abs=0.02)
    assert restored.loc["last"].tolist() == pytest.approx([0, 0, 1, 1], abs=0.02)
    # Each twin is the clean one in turn, so the changed token is one of the needles in half of the pairs.
    assert restored.loc["needle"].tolist() == pytest.approx([0.5, 0.5, 0, 0], abs=0.05)
    assert restored.loc["rest"].abs().max() < 0.02
