"""Circuit discovery: the whole study on the reference models, and GPT-2 with 40 pairs. Each is a process of its own."""

import sys
import tempfile

from benchmarks.harness import command, machine

RUNS = (
    "reference/counting/thinking",
    "reference/counting/nonthinking",
    "reference/boxes/thinking",
    "reference/boxes/nonthinking",
)
GPT2 = """
import pretrained_bridge, toylab
from examples.gpt2_circuits import indirect_objects
lm = pretrained_bridge.load_pretrained("openai-community/gpt2")
assert toylab.find_circuit(lm.subject, *indirect_objects(lm, 40))
"""

if __name__ == "__main__":
    print(machine())
    for run in sys.argv[1:] or (*RUNS, "gpt2"):
        with tempfile.TemporaryDirectory() as out:
            arguments = ("-c", GPT2) if run == "gpt2" else ("analyze.py", f"run={run}", "study=discovery", f"out={out}")
            print(f"{run}: {command(*arguments)}", flush=True)
