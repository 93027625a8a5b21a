"""A row for each run in a folder, with what a preset is judged by: `python scripts/judge_runs.py RUNS table.csv`.

The table is written afresh, so that it never keeps the row of a run that has since been lengthened or replaced.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

import toylab
from pretrained_bridge.stock_model import checked_stock_model
from toylab.papers.boxes.task.task import BoxesTask
from toylab.runs import find_runs
from toylab.settings import plain

LENGTHS = 7
"""Evenly spaced, from half the trained window to all of it."""
_tasks: dict[str, toylab.Task] = {}


def judge(run: toylab.Run) -> dict[str, Any]:
    summary = run.folder.summary()
    rows = toylab.evaluate(run.subject, run.task, run.task.examples("evaluation"))
    checked_stock_model(run.model)
    row = {"mode": run.mode, "seed": run.config.seed, "steps": run.step, "mastered_at": summary.get("mastered_at")}
    row |= {"teraflops": summary["flops"] / 1e12, "inputs": len(rows), "accuracy": rows["correct"].mean()}
    if run.mode == "thinking":
        row["exact_trace"] = rows["exact_trace"].mean()
    if run.config.task.name == "counting":
        row |= shorter_windows(run) | (retrieval_head(run) if run.mode == "thinking" else {})
    if isinstance(run.task, BoxesTask):
        # Few held-out stories take one of a box's two objects away, so a model can pass without this.
        stories = run.task.trials("other_removal", "evaluation", 200).examples["original"]
        row["partial_removal"] = toylab.evaluate(run.subject, run.task, stories)["correct"].mean()
    return row


def shorter_windows(run: toylab.Run) -> dict[str, float]:
    half, accuracies = run.config.task.window // 2, {}
    corpus = run.folder.info()["corpus_sha256"]
    for window in (half + half * index // (LENGTHS - 1) for index in range(LENGTHS - 1)):
        if (key := repr((corpus, window, run.mode, plain(run.config.task)))) not in _tasks:
            try:
                _tasks[key] = run.task_with(window=window, selection_blocks=1)
            except toylab.UserError as error:
                print(f"The window {window} is left out. {error}", file=sys.stderr)
                continue
        rows = toylab.evaluate(run.subject, _tasks[key], _tasks[key].examples("evaluation"))
        accuracies[f"accuracy_at_{window}"] = rows["correct"].mean()
    return accuracies


def retrieval_head(run: toylab.Run) -> dict[str, Any]:
    """Chosen on the selection inputs, and scored on the evaluation inputs with the most needles."""
    head = toylab.rank_heads(toylab.head_scores(run.subject, run.task.examples("selection")), "T_h")[0]
    most = [each for each in run.task.examples("evaluation") if each.labels["count"] == run.config.task.max_count]
    scores = toylab.head_scores(run.subject, most).set_index(["score", "layer", "head"]).sort_index()
    own = scores.loc[("T_h", *head)]
    return {"head": str(head), "T_h": own["value"].mean(), "picks": own["picks"].mean()}


def main(runs: Path, table: Path) -> None:
    rows = []
    for folder in find_runs(runs):
        if not folder.has_summary():
            print(f"{folder.path} is left out, as it has not finished.", file=sys.stderr)
            continue
        first = toylab.load_run(folder.path)
        others = [toylab.load_run(folder.path, mode=mode) for mode in first.modes[1:]]
        rows += [{"run": folder.path.name, **judge(run)} for run in (first, *others)]
    if not rows:
        sys.exit(f"No run in {runs} has finished, so {table} is left as it is.")
    pd.DataFrame(rows).sort_values(["mode", "seed"]).to_csv(table, index=False, float_format="%.4g")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
