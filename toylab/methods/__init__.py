"""Methods that know no task and no particular model: reads, edits, controls, probes and intervals.

The names below are public, and so are the modules `intervals`, `probes` and `path_patching`.
"""

from toylab.methods import intervals, path_patching, probes
from toylab.methods.attention import Broad, Paired, Total, score_heads
from toylab.methods.controls import (
    class_mean_directions,
    control_heads,
    control_positions,
    matched_runs,
    orthogonal_noise,
)
from toylab.methods.patching import block_tokens, mean_ablate, mean_activations, read_layers
from toylab.methods.probe_bank import ProbeBank, majority
from toylab.methods.readout import Readout, last_tokens, rate_candidates, read_out
from toylab.methods.significance import holm, mean_is_zero, same_distribution
from toylab.methods.states import StoredStates, bags_of_tokens

__all__ = [
    "Broad",
    "Paired",
    "ProbeBank",
    "Readout",
    "StoredStates",
    "Total",
    "bags_of_tokens",
    "block_tokens",
    "class_mean_directions",
    "control_heads",
    "control_positions",
    "holm",
    "intervals",
    "last_tokens",
    "majority",
    "matched_runs",
    "mean_ablate",
    "mean_activations",
    "mean_is_zero",
    "orthogonal_noise",
    "path_patching",
    "probes",
    "rate_candidates",
    "read_layers",
    "read_out",
    "same_distribution",
    "score_heads",
]
