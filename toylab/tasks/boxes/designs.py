"""Stories made for one experiment each. The stories of a trial differ only in what the experiment varies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from toylab.tasks.boxes.generator import Worlds, initial_state
from toylab.tasks.boxes.world import Phrase, Story
from toylab.tasks.splits import Use, draw_for


@dataclass(frozen=True)
class Trial:
    """Stories, and the objects whose fate is followed, by their roles."""

    stories: dict[str, Story]
    objects: dict[str, str]


def _two_boxes(worlds: Worlds) -> list[int]:
    return worlds.rng.sample(range(worlds.task.boxes), 2)


def _one_in_each(worlds: Worlds) -> tuple[Phrase, ...]:
    return worlds.description(dict.fromkeys(range(worlds.task.boxes), 1))


def _held(phrases: Sequence[Phrase], box: int) -> tuple[str, ...]:
    return next(phrase.objects for phrase in phrases if phrase.target == box)


def _with_contents(phrases: Sequence[Phrase], contents: dict[int, tuple[str, ...]]) -> tuple[Phrase, ...]:
    return tuple(phrase._replace(objects=contents.get(phrase.boxes[0], phrase.objects)) for phrase in phrases)


def _renamed(worlds: Worlds, phrases: Sequence[Phrase]) -> tuple[Phrase, ...]:
    """Each object becomes one that the phrases do not name."""
    old = Story(tuple(phrases), 0).mentioned
    new = dict(zip(old, worlds.rng.sample(worlds.unused(phrases), len(old)), strict=True))
    return tuple(phrase._replace(objects=tuple(new[name] for name in phrase.objects)) for phrase in phrases)


def no_operation(worlds: Worlds) -> Trial:
    return Trial({"original": Story(_one_in_each(worlds), _two_boxes(worlds)[0])}, {})


def renamed_put(worlds: Worlds) -> Trial:
    """Appendix G.2: one PUT into the queried box, and the same story with other objects."""
    phrases, (query, _) = _one_in_each(worlds), _two_boxes(worlds)
    put = worlds.rng.choice(worlds.unused(phrases))
    phrases += (Phrase("put", (put,), target=query),)
    stories = {"original": Story(phrases, query), "counterfactual": Story(_renamed(worlds, phrases), query)}
    return Trial(stories, {"description": _held(phrases, query)[0], "put": put})


def reordered_puts(worlds: Worlds) -> Trial:
    """Figure 4a: the counterfactual has other objects, and both phrases of the queried box in other places.

    Its answers are the `content` labels. What the original has in their places are the `order` labels.
    """
    described, (query, other) = _one_in_each(worlds), _two_boxes(worlds)
    names = worlds.rng.sample(worlds.unused(described), 2)
    boxes = worlds.rng.sample([query, other], 2)
    puts = tuple(Phrase("put", (name,), target=box) for name, box in zip(names, boxes, strict=True))
    order = list(described)
    while [p.target for p in order].index(query) == [p.target for p in described].index(query):
        worlds.rng.shuffle(order)
    original = (*described, *puts)
    counterfactual = _renamed(worlds, (*order, *puts[::-1]))
    places = [index for index, phrase in enumerate(counterfactual) if phrase.target == query]
    objects = {
        f"{label} {source}": phrases[place].objects[0]
        for label, phrases in (("order", original), ("content", counterfactual))
        for source, place in zip(("description", "put"), places, strict=True)
    }
    return Trial({"original": Story(original, query), "counterfactual": Story(counterfactual, query)}, objects)


def removal_pairs(worlds: Worlds) -> Trial:
    """Appendix H.2: the first of two objects is removed, from the queried box or, with contents swapped, another."""
    query, other = _two_boxes(worlds)
    here = worlds.description({query: 2})
    there = _with_contents(here, {query: _held(here, other), other: _held(here, query)})
    removed, stories = _held(here, query)[0], {}
    for scope, phrases, box in (("queried", here, query), ("irrelevant", there, other)):
        stories[f"{scope} before"] = Story(phrases, query)
        stories[f"{scope} after"] = Story((*phrases, Phrase("remove", (removed,), source=box)), query)
    return Trial(stories, {"removed": removed})


def single_operation(operation: str, worlds: Worlds) -> Trial:
    """Section 4.2.3: one object enters or leaves the queried box, and at least one other stays in it."""
    (query, other), most = _two_boxes(worlds), worlds.task.max_objects
    if operation == "put":
        phrases = _one_in_each(worlds)
        last = Phrase("put", (worlds.rng.choice(worlds.unused(phrases)),), target=query)
    elif operation == "move_in":
        phrases = worlds.description({query: worlds.size(most - 1)})
        last = Phrase("move", (worlds.rng.choice(_held(phrases, other)),), other, query)
    else:
        phrases = worlds.description({query: max(2, worlds.size(most)), other: worlds.size(most - 1)})
        taken = (worlds.rng.choice(_held(phrases, query)),)
        last = Phrase("remove", taken, source=query) if operation == "remove" else Phrase("move", taken, query, other)
    return Trial({"original": Story((*phrases, last), query)}, {"target": last.objects[0]})


def scenario(name: str, worlds: Worlds) -> Trial:
    """Section 4.4: an object is removed from another box, and belongs in the queried one all the same."""
    query, other = _two_boxes(worlds)
    phrases = worlds.description({} if name == "no_op" else {query: worlds.size(worlds.task.max_objects - 1)})
    target = worlds.rng.choice(_held(phrases, query if name == "no_op" else other))
    if name == "shared_label":
        shared = [*_held(phrases, query), target]
        phrases = _with_contents(phrases, {query: tuple(worlds.rng.sample(shared, len(shared)))})
    remove = Phrase("remove", (target,), source=other)
    later = (Phrase("put", (target,), target=query),) if name == "reintroduction" else ()
    stories = {"original": Story((*phrases, remove, *later), query), "without": Story((*phrases, *later), query)}
    return Trial(stories, {"target": target})


OPERATIONS = ("put", "move_in", "remove", "move_out")
SCENARIOS = ("no_op", "shared_label", "reintroduction")
DESIGNS: dict[str, Callable[[Worlds], Trial]] = {
    **{design.__name__: design for design in (no_operation, renamed_put, reordered_puts, removal_pairs)},
    **{operation: partial(single_operation, operation) for operation in OPERATIONS},
    **{name: partial(scenario, name) for name in SCENARIOS},
}


def draw_trial(design: str, worlds: Worlds, use: Use) -> Trial:
    """Its first story is of a world for this use."""
    return draw_for(
        use, partial(DESIGNS[design], worlds), lambda trial: initial_state(next(iter(trial.stories.values())).phrases)
    )
