"""The core of `study=ablation`, cheap enough for one core: zero the top heads by T_h, and ask for the last needle.

It takes the folder that `make real` wrote, and prints a table.
"""

import sys
from pathlib import Path

import pandas as pd

import toylab
from pretrained_bridge import load_pretrained
from toylab.methods.controls import control_heads
from toylab.methods.readout import last_tokens
from toylab.studies import outcomes
from toylab.studies.study import Context

SIZES, CONTROLS = (8, 32, 64), 2

selection = pd.read_csv(Path(sys.argv[1], "heads_selection.csv")).query("run == 'bullet'")
ranking = toylab.rank_heads(selection, "T_h")
lm = load_pretrained("HuggingFaceTB/SmolLM2-1.7B-Instruct", chat=True, mode="bullet", dtype="bfloat16")
task = lm.task("needles", lengths=[160], counts=[4], seeds=36, selection_seeds=6, max_tokens=6)
asked = [example.through(example.ends("item_query")[-1]) for example in task.examples("evaluation")]

banks = [(0, "clean", [])]
for k in SIZES:
    controls = control_heads(ranking[:k], lm.subject.heads, most=CONTROLS)
    banks += [(k, "selected", ranking[:k]), *((k, "control", heads) for heads in controls)]
conditions = [toylab.zero_heads(heads, toylab.Onward(last_tokens(asked))) if heads else [] for _, _, heads in banks]
frames = outcomes.next_needles(Context(lm.subject, task), asked, conditions)
trials = pd.concat(
    frame.assign(k=k, role=role, shared=len(set(heads) & set(ranking[:k])))
    for frame, (k, role, heads) in zip(frames, banks, strict=True)
).reset_index(drop=True)

clean = trials.query("role == 'clean'")
rows = list(outcomes.rates(clean, k=0, role="clean"))
for k in SIZES:
    selected, control = (trials[(trials["k"] == k) & (trials["role"] == role)] for role in ("selected", "control"))
    rows += outcomes.rates(selected, k=k, role="selected")
    rows += outcomes.rates(control, k=k, role="control", shared_heads=control["shared"].max())
    rows += outcomes.damage(selected, control, outcomes.beats_chance(clean), k=k)
pd.DataFrame(rows).to_csv(sys.stdout, index=False)
