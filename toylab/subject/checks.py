"""Where a request enters: makes plain lists of its parts, and refuses what does not fit the model, before any work."""

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toylab.errors import did_you_mean
from toylab.subject.arguments import example_list, is_many, listed, token_ids, whole_number
from toylab.subject.backend import Backend
from toylab.subject.errors import BadRequest, Unreachable
from toylab.subject.interventions import EVERYWHERE, Condition, Edit, Onward, Read
from toylab.subject.places import Places
from toylab.subject.sites import PATTERN_SITES, Site
from toylab.subject.values import Values
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding


class Fitted(tuple[Edit, ...]):
    """Edits that have been checked, and whose values are in the order of their places. They are not fitted again."""


def checked_examples(examples: Any, backend: Backend, name: str = "examples") -> list[Example]:
    found = example_list(examples, name)
    for example in found:
        length = len(example.tokens)
        if not 0 < length <= backend.max_positions:
            raise BadRequest(f"An example has {length} tokens, and the model takes 1 to {backend.max_positions}.")
        token_ids([min(example.tokens), max(example.tokens)], "An example", backend.vocabulary_size)
        if any(isinstance(runs, range) or (runs and isinstance(runs[0], int)) for runs in example.spans.values()):
            raise BadRequest("An example's spans take a list of ranges for each name, as in {'name': [range(3, 5)]}.")
    return found


def checked_reads(reads: Any, backend: Backend) -> Mapping[str, Read]:
    if not isinstance(reads, Mapping) or not all(isinstance(read, Read) for read in reads.values()):
        raise BadRequest("reads takes a name for each Read, as in {'states': Read('resid_post', 'needle', 1)}.")
    for read in reads.values():
        _checked_site(read, backend)
        if isinstance(read.where, Onward):
            raise BadRequest("A read needs a span's name or positions, not a rule.")
        onto_a_span = isinstance(read.onto, str) and read.onto != EVERYWHERE
        if read.onto is not None and not (read.site == "attention" and onto_a_span):
            raise BadRequest("Only attention can be summed, and only onto the spans of a name.")
    return reads


def checked_conditions(
    conditions: Any, examples: Sequence[Example], backend: Backend, *, growing: bool = False, awaiting: bool = False
) -> list[Condition]:
    """Each condition as `Fitted` edits.

    With `growing`, tokens will follow the examples. With `awaiting`, a task will also find spans among those.
    """
    conditions = listed(conditions, "conditions")
    if not conditions or any(isinstance(condition, Edit) for condition in conditions):
        raise BadRequest("conditions takes a list of edits for each run, as in [[], [edit]]. [] is the clean run.")
    lists = [edit_list(condition) for condition in conditions]
    starts = [getattr(edit.where, "start", edit.where) for edits in lists for edit in edits]
    awaited = {start for start in starts if isinstance(start, str)} if awaiting else ()
    values = Values(Places(examples, awaited, growing))

    def fitted(edit: Edit) -> Edit:
        site = _checked_edit(edit, backend)
        has_own_shapes = type(edit).apply is not Edit.apply
        return edit.changed(value=edit.value if has_own_shapes else values.fitted(edit, site))

    # An edit that several conditions have stays one edit, so that a plan can tell.
    distinct = {id(edit): edit for edits in lists if not isinstance(edits, Fitted) for edit in edits}
    checked = {name: fitted(edit) for name, edit in distinct.items()}
    return [edits if isinstance(edits, Fitted) else Fitted(checked[id(edit)] for edit in edits) for edits in lists]


def edits_for_prompts(edits: Any, examples: Sequence[Example], backend: Backend) -> Condition:
    """For generating from the prompts of these examples. A value may have been read from either."""
    edits, prompts = edit_list(edits), [example.prompt() for example in examples]
    if not all(example.output for example in examples):
        return checked_conditions([edits], prompts, backend, growing=True, awaiting=True)[0]

    def fitted(edit: Edit) -> Edit:
        try:
            return checked_conditions([[edit]], examples, backend)[0][0]
        except BadRequest as misfit:
            with suppress(BadRequest):
                return checked_conditions([[edit]], prompts, backend)[0][0]
            raise misfit

    return Fitted(map(fitted, edits))


def edit_list(edits: Any) -> Condition:
    if isinstance(edits, Fitted):
        return edits
    found = [] if edits is None else listed(edits, "edits")
    if others := [edit for edit in found if not isinstance(edit, Edit)]:
        remedy = " Join lists of edits with +, or run each by itself." if is_many(others[0]) else ""
        raise BadRequest(f"edits takes one list of edits, and this one holds {reprlib.repr(others[0])}.{remedy}")
    return found


def checked_continuations(continuations: Any, examples: Sequence[Example], backend: Backend) -> list[list[list[int]]]:
    rows = listed(continuations, "continuations")
    if len(rows) != len(examples):
        raise BadRequest(f"There are {len(examples)} examples, and continuations for {len(rows)}.")
    found = []
    for example, row in zip(examples, rows, strict=True):
        options = listed(row, "continuations")
        if not all(map(is_many, options)):
            raise BadRequest("continuations takes lists of token ids for each example, as in [[[5], [6, 7]], ...].")
        found.append([token_ids(option, "A continuation", backend.vocabulary_size) for option in options])
        # The last token is only predicted, so it needs no position.
        room = backend.max_positions + 1 - len(example.tokens)
        if (longest := max(map(len, found[-1]), default=0)) > room:
            raise BadRequest(f"A continuation has {longest} tokens, and the model's context has room for {room}.")
    if not any(found):
        raise BadRequest("No example has a continuation to score.")
    return found


def checked_decoding(decoding: Any) -> Decoding:
    if not isinstance(decoding, Decoding):
        raise BadRequest(f"decoding takes task.decoding or a Decoding(max_tokens), and not {reprlib.repr(decoding)}.")
    max_tokens, sampling = whole_number(decoding.max_tokens, "max_tokens"), decoding.sampling
    if max_tokens < 1:
        raise BadRequest(f"max_tokens={max_tokens} leaves no room for a token. Give at least 1.")
    too_few = sampling.top_k is not None and sampling.top_k < 1
    if too_few or not (sampling.temperature >= 0 and 0 < sampling.top_p <= 1):
        raise BadRequest(f"{sampling} needs temperature >= 0, top_k >= 1 and 0 < top_p <= 1.")
    stop = frozenset(whole_number(token, "stop") for token in listed(decoding.stop, "stop"))
    return replace(decoding, max_tokens=max_tokens, stop=stop)


def _checked_edit(edit: Edit, backend: Backend) -> Site:
    if edit.site == "logits":
        raise BadRequest("There is no site 'logits' for an edit: it can only be read. Edit the last resid_post.")
    site = _checked_site(edit, backend)
    if edit.heads is not None:
        if not site.has_heads:
            with_heads = [name for name, other in backend.sites.items() if other.has_heads]
            raise BadRequest(f"The site '{edit.site}' has no heads. Choose from: {', '.join(with_heads)}.")
        if not all(1 <= head <= backend.heads for head in edit.heads):
            raise BadRequest(f"Heads count from 1 to {backend.heads}, so {list(edit.heads)} cannot be edited.")
    if edit.neurons is not None and edit.site != "neurons":
        raise BadRequest(f"The site '{edit.site}' has no neurons. Use the site 'neurons'.")
    if edit.keys is not None and edit.site not in PATTERN_SITES:
        raise BadRequest(f"The site '{edit.site}' has no keys. Choose from: {', '.join(PATTERN_SITES)}.")
    if isinstance(edit.keys, Onward) and edit.keys.after is not None:
        raise BadRequest("keys takes an Onward without `after`. Name the keys by a span, or by their positions.")
    return site


def _checked_site(request: Read | Edit, backend: Backend) -> Site:
    name, layer, known = request.site, request.layer, backend.sites
    if not isinstance(name, str) or name not in known:
        raise BadRequest(f"There is no site '{name}'.{did_you_mean(str(name), known)} Choose from: {', '.join(known)}.")
    layers = range(1, backend.layers + 1) if known[name].in_blocks else range(1)
    if layer not in layers:
        raise BadRequest(f"The site '{name}' has the layers {layers[0]} to {layers[-1]}, not {layer}.")
    if name != "logits" and (reason := backend.why_not(name, layer)):
        raise Unreachable(f"This model has no site '{name}' in layer {layer}: {reason}.")
    return known[name]
