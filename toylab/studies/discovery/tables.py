"""The study's files, and the one that needs all runs together."""

import pandas as pd

from toylab.circuits.graph import HEAD
from toylab.circuits.roles import PROMOTES
from toylab.study import Results

TRIALS = "discovery.csv"
NODES = "discovery_nodes.csv"
EDGES = "discovery_edges.csv"
CHECKPOINTS = "discovery_checkpoints.csv"
ROLES = "discovery_roles.csv"
CONTRASTS = "discovery_contrasts.jsonl"
EXAMPLES = "discovery_examples.jsonl"
LEAST_EFFECT = 0.05
"""A run has a role if the effects of its heads with that role add up to this much."""


def roles(results: Results) -> pd.DataFrame:
    """Which roles recur. Heads' numbers differ between seeds, so a role is known by what it does and at which span."""
    nodes = results.table(NODES)
    if nodes.empty or not (nodes["kind"] == HEAD).any():
        return pd.DataFrame()
    runs = pd.DataFrame({"run": run.name, "group": run.group} for run in results.runs)
    nodes = runs.merge(nodes.drop(columns="group", errors="ignore"), on="run")
    # A little more direct effect does not make another role. Working against the answer does.
    nodes["role"] = nodes["role"].str.removesuffix(PROMOTES)
    circuits = nodes.groupby(["group", "contrast"])["run"].nunique().rename("runs_with_a_circuit")
    keys = ["group", "contrast", "span", "role"]
    by_run = (
        nodes[nodes["kind"] == HEAD]
        .groupby([*keys, "run"], sort=False)
        .agg(effect=("effect", "sum"), heads=("node", lambda names: " ".join(name.split("@")[0] for name in names)))
    )
    strong = by_run[by_run["effect"].abs() >= LEAST_EFFECT].groupby(keys, sort=False)
    table = strong.agg(runs=("effect", "size"), effect=("effect", "mean"), heads=("heads", "; ".join)).reset_index()
    table = table.join(circuits, on=["group", "contrast"])
    table = table.sort_values(["group", "contrast", "runs", "effect"], ascending=[True, True, False, False])
    return table[[*keys, "runs", "runs_with_a_circuit", "effect", "heads"]]
