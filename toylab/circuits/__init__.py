"""Finding out how any model does any task: circuit discovery, and the everyday kit of patching and lenses."""

from toylab.circuits.circuit import Circuit
from toylab.circuits.diagram import plot_circuit
from toylab.circuits.discovery import find_circuit
from toylab.circuits.lenses import attribute_logits, head_tables, logit_lens
from toylab.circuits.patching_maps import patch_heads, patch_layers, patch_paths
from toylab.circuits.plots import plot_attribution, plot_head_tables, plot_logit_lens, plot_patching

__all__ = [
    "Circuit",
    "attribute_logits",
    "find_circuit",
    "head_tables",
    "logit_lens",
    "patch_heads",
    "patch_layers",
    "patch_paths",
    "plot_attribution",
    "plot_circuit",
    "plot_head_tables",
    "plot_logit_lens",
    "plot_patching",
]
