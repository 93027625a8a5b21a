"""Stories made for one experiment each. The stories of a trial differ only in what the experiment varies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from toylab.papers.boxes.task.generator import Worlds, initial_state
from toylab.papers.boxes.task.world import Phrase, Story
from toylab.tasks import ATTEMPTS, NotMeasurable, Use, draw_for

FEW_OPERATIONS = 3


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
    return _with_names(phrases, dict(zip(old, worlds.rng.sample(worlds.unused(phrases), len(old)), strict=True)))


def _with_names(phrases: Sequence[Phrase], new: Mapping[str, str]) -> tuple[Phrase, ...]:
    return tuple(phrase._replace(objects=tuple(new.get(name, name) for name in phrase.objects)) for phrase in phrases)


def _ordinary_stories(worlds: Worlds, operations: Sequence[int]) -> Iterator[Story]:
    """Stories with one of these numbers of operations, for a design that takes the first that suits it."""
    for _ in range(ATTEMPTS):
        phrases = worlds.continued(worlds.description(), worlds.rng.choice(operations))
        yield Story(phrases, worlds.rng.randrange(worlds.task.boxes))
    raise NotMeasurable("These settings of the task give no story of the kind that it needs.")


def _short_stories(worlds: Worlds) -> Iterator[Story]:
    return _ordinary_stories(worlds, range(min(worlds.task.operations, FEW_OPERATIONS) + 1))


def no_operation(worlds: Worlds) -> Trial:
    """A description alone, with one object in each box."""
    return Trial({"original": Story(_one_in_each(worlds), _two_boxes(worlds)[0])}, {})


def renamed_put(worlds: Worlds) -> Trial:
    """Appendix G.2: one PUT into the queried box, and the same story with other objects."""
    phrases = _one_in_each(worlds)
    query, _ = _two_boxes(worlds)
    put = worlds.rng.choice(worlds.unused(phrases))
    phrases += (Phrase("put", (put,), target=query),)
    stories = {"original": Story(phrases, query), "counterfactual": Story(_renamed(worlds, phrases), query)}
    return Trial(stories, {"description": _held(phrases, query)[0], "put": put})


def reordered_puts(worlds: Worlds) -> Trial:
    """Figure 4a: the counterfactual has other objects, and both phrases of the queried box in other places.

    Its answers are the `content` labels. What the original has in their places are the `order` labels. The control,
    `same order`, has the counterfactual's objects and the original's boxes.
    """
    described = _one_in_each(worlds)
    query, other = _two_boxes(worlds)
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
    control = tuple(own._replace(objects=other.objects) for own, other in zip(original, counterfactual, strict=True))
    stories = {"original": original, "counterfactual": counterfactual, "same order": control}
    return Trial({role: Story(phrases, query) for role, phrases in stories.items()}, objects)


def removal_pairs(worlds: Worlds) -> Trial:
    """Appendix H.2: the first of two objects is removed, from the queried box or, with contents swapped, another.

    The control, `mentioned`, names the object again and changes nothing: it is put where it already is.
    """
    query, other = _two_boxes(worlds)
    here = worlds.description({query: 2})
    there = _with_contents(here, {query: _held(here, other), other: _held(here, query)})
    removed = _held(here, query)[0]
    stories = {}
    for scope, phrases, box in (("queried", here, query), ("irrelevant", there, other)):
        stories[f"{scope} before"] = Story(phrases, query)
        stories[f"{scope} after"] = Story((*phrases, Phrase("remove", (removed,), source=box)), query)
        stories[f"{scope} mentioned"] = Story((*phrases, Phrase("put", (removed,), target=box)), query)
    return Trial(stories, {"removed": removed})


def put_pairs(worlds: Worlds) -> Trial:
    """Appendix H.5: a new object is put into the queried box, or into another."""
    phrases = _one_in_each(worlds)
    query, other = _two_boxes(worlds)
    put = worlds.rng.choice(worlds.unused(phrases))
    stories = {}
    for scope, box in (("queried", query), ("irrelevant", other)):
        stories[f"{scope} before"] = Story(phrases, query)
        stories[f"{scope} after"] = Story((*phrases, Phrase("put", (put,), target=box)), query)
    return Trial(stories, {"put": put})


def other_removal(worlds: Worlds) -> Trial:
    """One of the queried box's two objects is removed, and in the counterfactual the other.

    Appendix H.14's `reordered` story removes the same object, and describes the two in the other order.
    """
    query, _ = _two_boxes(worlds)
    phrases = worlds.description({query: 2})
    removed, kept = worlds.rng.sample(_held(phrases, query), 2)
    reordered = _with_contents(phrases, {query: _held(phrases, query)[::-1]})
    roles = {"original": (phrases, removed), "counterfactual": (phrases, kept), "reordered": (reordered, removed)}
    stories = {
        role: Story((*described, Phrase("remove", (name,), source=query)), query)
        for role, (described, name) in roles.items()
    }
    return Trial(stories, {"removed": removed})


def exchanged_objects(worlds: Worlds) -> Trial:
    """The answer's objects trade names with others, so knowing which objects the story names is of no help."""
    story = next(story for story in _short_stories(worlds) if 0 < 2 * len(story.answer) <= len(story.mentioned))
    due = story.answer
    others = tuple(worlds.rng.sample([name for name in story.mentioned if name not in due], len(due)))
    exchanged = _with_names(story.phrases, dict(zip(due + others, others + due, strict=True)))
    return Trial({"original": story, "counterfactual": Story(exchanged, story.query)}, {})


def other_query(worlds: Worlds) -> Trial:
    """One story with two queries, neither for an empty box."""
    pairs = ([Story(story.phrases, box) for box in _two_boxes(worlds)] for story in _short_stories(worlds))
    first, second = next(pair for pair in pairs if all(story.answer for story in pair))
    return Trial({"original": first, "counterfactual": second}, {})


def lone_operation(worlds: Worlds) -> Trial:
    """Appendix H.12: of a whole story's operations, one names the queried box. It has one object, and another stays."""

    def suits(story: Story) -> bool:
        local = story.local_operations
        return len(local) == 1 and len(local[0].objects) == 1 and bool(set(story.answer) - set(local[0].objects))

    story = next(filter(suits, _ordinary_stories(worlds, [worlds.task.operations])))
    return Trial({"original": story}, {"target": story.local_operations[0].objects[0]})


def single_operation(operation: str, worlds: Worlds) -> Trial:
    """Section 4.2.3: one object enters or leaves the queried box, and at least one other stays in it."""
    query, other = _two_boxes(worlds)
    most = worlds.task.max_objects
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
    """Section 4.4: an object is removed from another box, and belongs in the queried one all the same.

    The controls have no REMOVE, and a REMOVE of another object that is as legal or illegal as the original's.
    """
    query, other = _two_boxes(worlds)
    phrases = worlds.description({} if name == "no_op" else {query: worlds.size(worlds.task.max_objects - 1)})
    target = worlds.rng.choice(_held(phrases, query if name == "no_op" else other))
    if name == "shared_label":
        shared = [*_held(phrases, query), target]
        phrases = _with_contents(phrases, {query: tuple(worlds.rng.sample(shared, len(shared)))})
    remove = Phrase("remove", (target,), source=other)
    later = (Phrase("put", (target,), target=query),) if name == "reintroduction" else ()
    control = _other_remove(name, worlds, phrases, query, remove)
    removals = {"original": [remove], "without": [], "other object": [control]}
    stories = {role: Story((*phrases, *removal, *later), query) for role, removal in removals.items()}
    return Trial(stories, {"target": target})


def _other_remove(scenario: str, worlds: Worlds, phrases: Sequence[Phrase], query: int, remove: Phrase) -> Phrase:
    """It draws nothing, since training takes its scenarios from the same stream."""
    spared = {*remove.objects, *_held(phrases, query)}
    places = [(name, phrase.target) for phrase in phrases for name in phrase.objects if name not in spared]
    if scenario == "no_op":
        places = [(name, remove.source) for name, box in places if box != remove.source]
    name, box = places[0] if places else (worlds.unused(phrases)[0], remove.source)
    return Phrase("remove", (name,), source=box)


OPERATIONS = ("put", "move_in", "remove", "move_out")
SCENARIOS = ("no_op", "shared_label", "reintroduction")
DESIGNS: dict[str, Callable[[Worlds], Trial]] = {
    **{design.__name__: design for design in (no_operation, renamed_put, reordered_puts, removal_pairs, put_pairs)},
    **{design.__name__: design for design in (other_removal, exchanged_objects, other_query, lone_operation)},
    **{operation: partial(single_operation, operation) for operation in OPERATIONS},
    **{name: partial(scenario, name) for name in SCENARIOS},
}


def draw_trial(design: str, worlds: Worlds, use: Use) -> Trial:
    """Its first story is of a world for this use."""

    def world_of(trial: Trial) -> str:
        first_story, *_ = trial.stories.values()
        return initial_state(first_story.phrases)

    return draw_for(use, partial(DESIGNS[design], worlds), world_of)
