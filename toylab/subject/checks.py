"""Refuses a read or an edit that does not fit the model, before any work is done."""

import torch

from toylab.errors import did_you_mean
from toylab.subject.backend import Backend
from toylab.subject.errors import BadRequest, Unreachable
from toylab.subject.interventions import EVERYWHERE, HEAD_SITES, PATTERN_SITES, SITES, Edit, Onward, Read

WITH_HEADS = (*HEAD_SITES, *PATTERN_SITES)


def check_read(read: Read, backend: Backend) -> None:
    _check_site(read, (*SITES, *PATTERN_SITES, "logits"), backend)
    if isinstance(read.where, Onward):
        raise BadRequest("A read needs a span's name or positions, not a rule.")
    if read.onto is not None and (read.site != "attention" or read.onto == EVERYWHERE):
        raise BadRequest("Only attention can be summed, and only onto the spans of a name.")


def check_edit(edit: Edit, backend: Backend) -> None:
    _check_site(edit, (*SITES, *PATTERN_SITES), backend)
    if edit.heads is not None:
        if edit.site not in WITH_HEADS:
            raise BadRequest(f"The site '{edit.site}' has no heads. Choose from: {', '.join(WITH_HEADS)}.")
        if not all(1 <= head <= backend.heads for head in edit.heads):
            raise BadRequest(f"Heads count from 1 to {backend.heads}, so {list(edit.heads)} cannot be edited.")
    if edit.neurons is not None and edit.site != "neurons":
        raise BadRequest(f"The site '{edit.site}' has no neurons. Use the site 'neurons'.")
    if edit.keys is not None and edit.site not in PATTERN_SITES:
        raise BadRequest(f"The site '{edit.site}' has no keys. Choose from: {', '.join(PATTERN_SITES)}.")


def check_neurons(edit: Edit, count: int) -> None:
    """This waits for the pass, as only the activation shows how many neurons a layer has."""
    if edit.neurons is not None and not all(1 <= neuron <= count for neuron in edit.neurons):
        raise BadRequest(f"Neurons count from 1 to {count}, so {list(edit.neurons)} cannot be edited.")


def check_values(edit: Edit, examples: int, positions: int) -> None:
    """A value for each example and position must have them all. An edit with its own `apply` has its own shapes."""
    value = torch.as_tensor(edit.value)
    for_each = type(edit).apply is Edit.apply and value.ndim == (4 if edit.site in WITH_HEADS else 3)
    if for_each and (len(value) != examples or value.shape[1] < positions):
        raise BadRequest(
            f"The edit of '{edit.site}' has values for {len(value)} examples and {value.shape[1]} positions, and "
            f"its place has {examples} and {positions}. Read the values from as many, or give one activation."
        )


def _check_site(request: Read | Edit, sites: tuple[str, ...], backend: Backend) -> None:
    site, layer = request.site, request.layer
    if site not in sites:
        raise BadRequest(
            f"There is no site '{site}' for this.{did_you_mean(site, sites)} Choose from: {', '.join(sites)}."
        )
    layers = range(1) if site in ("embed", "logits") else range(1, backend.layers + 1)
    if layer not in layers:
        raise BadRequest(f"The site '{site}' has the layers {layers[0]} to {layers[-1]}, not {layer}.")
    if site != "logits" and (reason := backend.why_not(site, layer)):
        raise Unreachable(f"This model has no site '{site}' in layer {layer}: {reason}.")
