"""How does the model do its task? A circuit for each kind of aligned pair, found with no hypothesis, and tested.

1. Search for a circuit on the pairs of the selection split, with `find_circuit`.
2. Test it on those of the evaluation split, beside random nodes and its own wiring with shuffled heads.
3. Try the final circuit in earlier checkpoints, to see when each of its nodes starts to matter.
4. Over seeds, count the roles that recur.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from toylab.circuits import Circuit, find_circuit, trials
from toylab.circuits.circuit import agreement_of, curve_of
from toylab.circuits.diagram import draw
from toylab.circuits.graph import HEAD
from toylab.circuits.roles import PROMOTES
from toylab.methods.intervals import NO_DATA, Estimate, proportion, without_interval
from toylab.study import (
    Block,
    Chart,
    Context,
    Measure,
    Note,
    NotMeasurable,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    matching,
    measured,
    stack,
    wording,
)
from toylab.study.study import Part
from toylab.tasks import Contrast, contrasts_of

TRIALS = "discovery.csv"
NODES = "discovery_nodes.csv"
EDGES = "discovery_edges.csv"
CHECKPOINTS = "discovery_checkpoints.csv"
ROLES = "discovery_roles.csv"
CONTRASTS = "discovery_contrasts.jsonl"
EXAMPLES = "discovery_examples.jsonl"
SUMMARY = "discovery_summary.csv"

MOST_CONTROLS = 5
FEW_PAIRS = 10
FEWEST_CHECKPOINTS, MOST_CHECKPOINTS = 3, 12
CHECKPOINT_PAIRS = 20
ONSET = 0.5
"""A node has started to matter once it has, and keeps, this share of its final effect."""
LEAST_FOLLOWED = 0.03
"""A node that ends with a smaller share of the model's difference has no onset: it would be noise."""
LEAST_EFFECT = 0.05
"""A run has a role if the effects of its heads with that role add up to this much."""
MOST_FOLLOWED = 10
FAITHFUL = 0.8
MOST_NAMED = 3
MOST_OPENING_DIAGRAMS = 4
PLACES = {"last": "the last token", "changed": "the changed token", "rest": "other tokens"}
SCORES = ("B_h", "T_h", "previous_token", "duplicate_token", "induction", "direct", "copies")


class Discovery(Study):
    name = "discovery"
    title = "The circuit, found and tested"
    teacher_forced = True
    explains = "which heads and MLPs suffice, and how they connect"
    measures: ClassVar = {
        **Measure.each(
            ["contrast"],
            faithfulness="faithfulness of the circuit: 0 is the corrupted run, 1 the whole model",
            ceiling="faithfulness with every node and edge kept",
            random_nodes="faithfulness of as many random nodes, with all edges between them",
            other_heads="faithfulness of the same wiring with each layer's heads shuffled",
            knock_out="share of the metric that the whole model loses without the circuit's nodes",
            random_knock_out="share of the metric that it loses without as many random nodes",
            circuit_right="share of pairs in which the circuit prefers the right answer to the wrong one",
            model_right="share of pairs in which the model prefers the due answer on both inputs",
            nodes="heads and MLPs at spans in the circuit",
            node_share="their share of the nodes that lie between a changed token and the logits",
            share_of_all_nodes="their share of all heads and MLPs at all spans",
            edges="edges in the circuit",
            agreement="Pearson's correlation of the edges' estimates with their real effects",
            rank_agreement="Spearman's correlation of the edges' estimates with their real effects",
        ),
        "by_size": Measure("faithfulness at a number of nodes", by=["contrast", "trial", "size"]),
        "onset": Measure("first checkpoint from which a node keeps half of its final effect", by=["contrast", "head"]),
    }
    sometimes_derived = (ROLES,)

    def check(self, context: Context) -> None:
        context.subject  # noqa: B018  A model that only generates says so, before any pair is made.
        contrasts_of(context.task, "selection", min(context.settings.pairs, FEW_PAIRS))

    def measure(self, context: Context) -> Tables:
        count = context.settings.pairs
        parts = defaultdict(list)
        held_out = {contrast.name: contrast for contrast in contrasts_of(context.task, "evaluation", count)}
        for searched in contrasts_of(context.task, "selection", count):
            with context.attempt(f"The circuit for '{searched.name}'"):
                if searched.name not in held_out:
                    raise NotMeasurable("The evaluation split has no such pairs.")
                for name, table in _discover(context, searched, held_out[searched.name]).items():
                    if len(table):
                        parts[name].append(table.assign(contrast=searched.name)[["contrast", *table]])
        return {name: stack(tables) for name, tables in parts.items()}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for about in tables.get(CONTRASTS, pd.DataFrame()).itertuples():
            if about.reason:
                yield measured("faithfulness", NO_DATA, contrast=about.contrast, detail="no circuit")
                continue
            own = {name: matching(table, {"contrast": about.contrast}) for name, table in tables.items()}
            yield from _estimates(own, about.contrast, about.possible_nodes, about.all_nodes)

    def derive(self, results: Results) -> Tables:
        return {ROLES: table} if len(table := _roles(results)) else {}

    def show(self, results: Results) -> Iterator[Block]:
        return _blocks(results)

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        seeds = sum(run.group == group for run in results.runs)
        circuits = results.select("faithfulness", group=group).dropna(subset="value")
        for index, found in enumerate(circuits.itertuples()):
            nodes = results.select("nodes", group=group, contrast=found.contrast)["value"].item()
            circuit = f"a circuit of {nodes:.0f} heads and MLPs"
            if seeds > 1:
                circuit = f"in {found.runs} of {seeds} seeds, a circuit of on average {nodes:.0f} heads and MLPs"
            parts = (_recurring_roles if seeds > 1 else _strongest_heads)(results, group, found.contrast)
            of_what = "" if index else " of the model's response to a changed input"
            yield f"For “{charts.words(found.contrast)}”, {circuit} gives {found.value:z.0%}{of_what}{parts}."

    def doubts(self, results: Results, group: str) -> Iterator[str]:
        rows = results.per_run("faithfulness", group=group)
        for contrast, own in rows.groupby("contrast", sort=False) if len(rows) else ():
            random = results.per_run("random_nodes", group=group, contrast=contrast)
            faults = {
                "No circuit was found": own["value"].isna().sum(),
                f"The circuit was not shown to give {FAITHFUL:.0%} of the response": (
                    own["value"].notna() & ~(own["low"] > FAITHFUL)
                ).sum(),
                "Random heads and MLPs may do as well as the circuit": (
                    random["high"] >= random["run"].map(own.set_index("run")["low"])
                ).sum(),
            }
            for fault, count in faults.items():
                if count:
                    seeds = f", in {count} of {len(own)} seeds" if len(own) > 1 else ""
                    yield f"{fault} for “{charts.words(contrast)}”{seeds}."
        if wording.has_value(rows):
            yield "A circuit has only the parts that respond to one change in the input."

    def highlights(self, results: Results) -> Iterator[Block]:
        for keys, group in _in_the_opening(results):
            yield _diagram(results, keys, group)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        for contrast in results.select("faithfulness", group=group)["contrast"]:
            of = partial(results.select, group=group, contrast=contrast)
            if not wording.has_value(of("faithfulness")):
                yield f"There is no circuit for '{contrast}'."
                continue
            share = of("node_share")["value"].item()
            finding = (
                f"For '{contrast}', a circuit of {of('nodes')['value'].item():.3g} nodes, "
                f"{share:.0%} of those that could matter, has faithfulness "
                f"{wording.number(of('faithfulness'))} on held-out pairs"
            )
            if wording.has_value(of("random_nodes")):
                finding += (
                    f"; as many random nodes have {wording.number(of('random_nodes'))}, "
                    f"and its wiring with shuffled heads {wording.number(of('other_heads'))}"
                )
            yield f"{finding}."


def _discover(context: Context, searched: Contrast, held_out: Contrast) -> Tables:
    both = Contrast(searched.name, searched.description, searched.spans, [*searched.pairs, *held_out.pairs])
    # A task may name a span that none of these few pairs has.
    spans = [span for span in both.spans if any(pair.clean.spans.get(span) for pair in both.pairs)]
    circuit = find_circuit(
        context.subject,
        *both.columns,
        spans=spans,
        held_out=range(len(searched.pairs), len(both.pairs)),
        controls=0 if context.brief else min(context.settings.controls, MOST_CONTROLS),
    )
    sizes = {"possible_nodes": circuit.possible_nodes, "all_nodes": circuit.all_nodes}
    about = {"description": both.description, **sizes, "reason": circuit.reason}
    if not circuit:
        context.notes.append(f"No circuit for '{both.name}'. {circuit.reason}")
    tables = {TRIALS: circuit.trials, NODES: circuit.nodes, EDGES: circuit.edges, EXAMPLES: circuit.example}
    if circuit and not context.brief and len(context.checkpoints) >= FEWEST_CHECKPOINTS:
        tables[CHECKPOINTS] = _over_checkpoints(context, circuit, held_out)
    return {CONTRASTS: pd.DataFrame([about]), **tables}


def _over_checkpoints(context: Context, circuit: Circuit, held_out: Contrast) -> pd.DataFrame:
    """The final circuit in earlier checkpoints: what the model, the circuit and each node add to the metric."""
    columns = [column[:CHECKPOINT_PAIRS] for column in held_out.columns]
    steps = sorted(context.checkpoints)

    def measure(step: int) -> Part:
        rows = circuit.test(context.checkpoints[step](), *columns)  # type: ignore[arg-type]
        found = rows[rows["trial"] == trials.FOUND][["clean", "corrupted", "metric"]].mean()
        without = rows.groupby("node", sort=False)["metric"].mean()
        parts = {"model": found["clean"] - found["corrupted"], "circuit": found["metric"] - found["corrupted"]}
        logits = parts | (found["metric"] - without).to_dict()
        return {"part": list(logits), "logits": [float(value) for value in logits.values()]}

    frames = []
    evenly_spaced = np.unique(np.linspace(0, len(steps) - 1, MOST_CHECKPOINTS).round().astype(int))
    for step in (steps[index] for index in evenly_spaced):
        with context.attempt(f"The circuit at step {step}"):
            part = context.keep(f"{held_out.name} {step}", partial(measure, step))
            frames.append(pd.DataFrame({"step": step, **part}))
    return stack(frames)


def _estimates(tables: Tables, contrast: str, possible_nodes: int, all_nodes: int) -> Iterator[Row]:
    """Those of one circuit."""
    row = partial(measured, contrast=contrast)
    rows = tables[TRIALS]
    edges = tables[EDGES]
    found = matching(rows, {"trial": trials.FOUND})
    size = int(found["nodes"].iloc[0])

    yield row("faithfulness", trials.share(found))
    # Each is a share of the whole model's difference: that from the column `low` up to the column `high`.
    for measure, keys, high, low in (
        ("ceiling", {"trial": trials.EVERYTHING}, "metric", "corrupted"),
        ("random_nodes", {"trial": trials.RANDOM, "nodes": size}, "metric", "corrupted"),
        ("other_heads", {"trial": trials.OTHER_HEADS}, "metric", "corrupted"),
        ("knock_out", {"trial": trials.KNOCKED_OUT}, "clean", "metric"),
        ("random_knock_out", {"trial": trials.RANDOM_KNOCKED_OUT}, "clean", "metric"),
    ):
        if len(of_trial := matching(rows.dropna(subset="nodes"), keys)):
            yield row(measure, trials.share(of_trial, high, low))
    yield row("circuit_right", proportion(found["metric"] > 0, found["block"]))
    yield row("model_right", proportion((found["clean"] > 0) & (found["corrupted"] < 0), found["block"]))

    yield row("nodes", without_interval(size, possible_nodes))
    yield row("node_share", without_interval(size / possible_nodes, possible_nodes))
    yield row("share_of_all_nodes", without_interval(size / all_nodes, all_nodes))
    yield row("edges", without_interval(edges["kept"].sum(), len(edges)))
    yield row("agreement", without_interval(agreement_of(edges), len(edges)))
    yield row("rank_agreement", without_interval(agreement_of(edges, "spearman"), len(edges)))

    for point in curve_of(rows[rows["trial"].isin([trials.STRONGEST, trials.RANDOM])]).itertuples():
        yield row("by_size", Estimate(point.value, point.low, point.high, point.n), trial=point.trial, size=point.nodes)
    if len(history := tables.get(CHECKPOINTS, pd.DataFrame())):
        final = history.groupby("part")["logits"].last().abs()
        for part, curve in history.groupby("part", sort=False):
            if final[part] >= LEAST_FOLLOWED * final["model"]:
                onset = _onset(curve["step"].tolist(), curve["logits"].tolist())
                # A node's name means nothing across seeds, and `head` is the key that is never pooled.
                yield row("onset", without_interval(onset, len(curve)), head=part)


def _onset(steps: Sequence[int], effects: Sequence[float]) -> float:
    """The first step from which the effect keeps `ONSET` of its final size, and its final sign."""
    final = effects[-1]
    short = [index for index, effect in enumerate(effects) if effect * final < ONSET * final**2]
    return steps[max(short, default=-1) + 1]


def _roles(results: Results) -> pd.DataFrame:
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


# The report.


def _place(span: str) -> str:
    return PLACES.get(span, f"the {charts.words(span)}")


def _strongest_heads(results: Results, group: str, contrast: str) -> str:
    """Of a group's only run, from the first layer to the last."""
    run = next(run.name for run in results.runs if run.group == group)
    heads = matching(results.table(NODES), {"run": run, "contrast": contrast, "kind": HEAD})
    heads = heads[(heads["effect"] >= LEAST_EFFECT) & (heads["low"] > 0)].nlargest(MOST_NAMED, "effect")
    named = [
        f"{head.node.partition('@')[0]} at {_place(head.span)} ({charts.words(head.role.removesuffix(PROMOTES))})"
        for head in heads.sort_values("layer", kind="stable").itertuples()
    ]
    are = "heads, in order of layer, are" if len(named) > 1 else "head is"
    return f"; its strongest {are} {wording.listed(named)}" if named else ""


def _recurring_roles(results: Results, group: str, contrast: str) -> str:
    """Those that help in most of a group's seeds."""
    seeds = sum(run.group == group for run in results.runs)
    roles = matching(_roles(results), {"group": group, "contrast": contrast})
    if len(roles):
        roles = roles[(2 * roles["runs"] > seeds) & (roles["effect"] > 0)].head(MOST_NAMED)
    named = [
        f"“{charts.words(role.role)}” at {_place(role.span)} ({wording.counted(role.runs, 'seed')})"
        for role in roles.itertuples()
    ]
    return f"; most seeds have heads with the roles {wording.listed(named)}" if named else ""


def _in_the_opening(results: Results) -> list[tuple[dict[str, str], str]]:
    """A circuit of each group's first run: that of a step of the trace, where its work is done, or else the first."""
    shown = []
    for run in results.first_runs()[:MOST_OPENING_DIAGRAMS]:
        if len(nodes := matching(results.table(NODES), {"run": run.name})):
            contrast = "next_needle" if "next_needle" in set(nodes["contrast"]) else nodes["contrast"].iloc[0]
            shown.append(({"run": run.name, "contrast": contrast}, run.group))
    return shown


def _blocks(results: Results) -> Iterator[Block]:
    figures = results.pooled[~results.pooled["measure"].isin(["by_size", "onset"])]
    yield Note(
        "A node is a head or an MLP at one span of tokens. A circuit's edges carry their senders' outputs, and every "
        "other edge carries its value on the corrupted input. The search saw only the selection split, and these "
        "figures are from the evaluation split. Only what differs within a pair can show in its circuit."
    )
    for contrast, about in results.table(CONTRASTS).groupby("contrast", sort=False):
        if (rows := matching(figures, {"contrast": contrast}).dropna(subset="value")).empty:
            continue
        descriptions = " ".join(about["description"].unique())
        yield Table(f"The circuit for '{contrast}'", charts.readable(rows, ["group"]), SUMMARY, descriptions)
        for run in results.first_runs():
            yield from _one_circuit(results, {"run": run.name, "contrast": contrast}, run.group)
    if len(recurring := _roles(results)) and len(results.runs) > len(results.groups):
        counts = [f"{row.runs} of {row.runs_with_a_circuit}" for row in recurring.itertuples()]
        shown = recurring.assign(runs=counts, effect=recurring["effect"].map("{:z.2f}".format))
        caption = "A run counts if the effects of its heads with that role at that span add up to 0.05 or more."
        yield Table("Roles that recur across seeds", shown.drop(columns="runs_with_a_circuit"), ROLES, caption)


def _figure_name(keys: dict[str, str], group: str) -> str:
    return re.sub(r"\W+", "_", f"{keys['contrast']}_{group}")


def _diagram(results: Results, keys: dict[str, str], group: str) -> Chart:
    nodes, edges, example, about = (matching(results.table(name), keys) for name in (NODES, EDGES, EXAMPLES, CONTRASTS))
    faithfulness = results.per_run("faithfulness", **keys)["value"].item()
    return Chart(
        f"discovery_{_figure_name(keys, group)}",
        f"The circuit for '{keys['contrast']}' in {keys['run']}",
        f"{about['description'].item()} "
        "Columns are spans, and layers rise from the tokens of one held-out pair, whose corrupted tokens are in red. "
        "A node shows its role and the faithfulness lost without it. An edge's width is its real effect, and its "
        "colour the input that it enters. Grey lanes carry outputs past the layers between. Heads differ "
        "between seeds, so each group's first run is drawn.",
        EDGES,
        draw(nodes, edges, example, faithfulness, about["possible_nodes"].item()),
    )


def _one_circuit(results: Results, keys: dict[str, str], group: str) -> Iterator[Block]:
    nodes, edges, rows, history = (matching(results.table(name), keys) for name in (NODES, EDGES, TRIALS, CHECKPOINTS))
    if nodes.empty:
        return
    name = _figure_name(keys, group)
    title = f"'{keys['contrast']}' in {keys['run']}"
    if (keys, group) in _in_the_opening(results):
        yield Note(f"The circuit for {title} is drawn in the report's opening.")
    else:
        yield _diagram(results, keys, group)
    pairs = int(results.per_run("faithfulness", **keys)["n"].item())
    yield Table(f"The nodes for {title}", _readable_nodes(nodes, pairs), NODES, folded=True)

    figure, (panels,) = charts.grid(1, 3 if len(history) else 2)
    _sizes(panels[0], rows)
    _agreement(panels[1], edges)
    reading = (
        "Left: the strongest nodes and random ones, each with all edges between them, beside the pruned "
        "circuit and the ceiling. Next: each edge that real patching tried by itself."
    )
    if len(history):
        _history(panels[2], history, nodes)
        reading += (
            " Right: the final circuit in earlier checkpoints, and what it loses there without each of its strongest "
            "nodes, as a share of the same at the last step."
        )
    yield Chart(f"discovery_tests_{name}", f"Tests of the circuit for {title}", reading, TRIALS, figure)


def _sizes(axes: Axes, rows: pd.DataFrame) -> None:
    curve = curve_of(rows).astype({"nodes": float})
    charts.lines(axes, curve[curve["trial"].isin([trials.STRONGEST, trials.RANDOM])], "nodes", "trial", share=False)
    for trial, name, marker in ((trials.FOUND, "the circuit", "*"), (trials.EVERYTHING, "ceiling", "s")):
        point = matching(curve, {"trial": trial})
        axes.plot(point["nodes"], point["value"], marker, color="black", ms=8 if marker == "*" else 4, label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    charts.legend(axes)
    charts.label(axes, "Faithfulness by size", "nodes", "faithfulness")


def _agreement(axes: Axes, edges: pd.DataFrame) -> None:
    for kept, name in ((False, "edge dropped"), (True, "edge kept")):
        rows = edges[edges["kept"].astype(bool) == kept]
        axes.plot(rows["estimate"], rows["effect"], ".", ms=4, color=charts.colour(axes, name), label=name)
    axes.axline((0, 0), slope=1, color=charts.colour(axes, "chance"), lw=0.6)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set_yscale("symlog", linthresh=0.01)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    charts.legend(axes)
    charts.label(axes, "Estimates and real effects", "estimated effect", "real effect")


def _history(axes: Axes, history: pd.DataFrame, nodes: pd.DataFrame) -> None:
    logits = history.pivot(index="part", columns="step", values="logits")
    logits = logits.loc[["model", "circuit", *nodes["node"].head(MOST_FOLLOWED)]]
    shares = logits.div(logits.iloc[:, -1], axis=0).rename_axis(index=None)
    charts.heatmap(axes, shares, top=1, quantity="share of the final effect")
    charts.label(axes, "When each part starts to matter", "step", "part")


def _readable_nodes(nodes: pd.DataFrame, pairs: int) -> pd.DataFrame:
    shown = nodes[["node", "role", "attends_to", "promotes"]].astype(object).fillna("").reset_index(drop=True)
    ends = nodes[["effect", "low", "high"]].to_numpy(float)
    shown.insert(1, "quantity", "faithfulness lost without it")
    shown.insert(2, "effect [95% interval]", [charts.interval_text(*row) for row in ends])
    shown.insert(3, "n", pairs)
    for score in ("importance", "attention", *SCORES):
        if nodes[score].notna().any():
            shown[score] = ["" if pd.isna(value) else f"{value:z.2f}" for value in nodes[score]]
    return shown.rename(columns=charts.words)
