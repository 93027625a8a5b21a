"""Random worlds, as in Appendix A of the paper."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.world import Phrase, State, Story, after
from toylab.tasks import ATTEMPTS, Split, Use, draw_for

SHARES = {"selection": 0.55, "evaluation": 0.45}
"""Of the worlds. Probes divide the selection split again, into the paper's 45% to fit and 10% to validate."""


def initial_state(phrases: Sequence[Phrase]) -> str:
    """What tells one world from another, however its description is ordered."""
    return repr(sorted((phrase.target, sorted(phrase.objects)) for phrase in phrases if phrase.kind == "description"))


@dataclass(frozen=True)
class Worlds:
    """Draws descriptions of boxes, and legal operations on them, from one random stream."""

    task: BoxesSettings
    nouns: Sequence[str]
    rng: Random

    def description(self, sizes: Mapping[int, int] | None = None) -> tuple[Phrase, ...]:
        """Boxes hold a clipped Poisson number of objects, but for those in `sizes`."""
        boxes = list(range(self.task.boxes))
        counts = [(sizes or {}).get(box) or self.size(self.task.max_objects) for box in boxes]
        names = iter(self.rng.sample(self.nouns, sum(counts)))
        if self.rng.random() < self.task.shuffled:
            self.rng.shuffle(boxes)
        return tuple(Phrase("description", tuple(next(names) for _ in range(counts[b])), target=b) for b in boxes)

    def size(self, most: int) -> int:
        """A Poisson number of objects, clipped to between 1 and `most`."""
        mean, left = self.task.mean_objects, self.rng.random()
        for size in range(most):
            left -= math.exp(-mean) * mean**size / math.factorial(size)
            if left < 0:
                return max(size, 1)
        return most

    def unused(self, phrases: Sequence[Phrase]) -> list[str]:
        """The nouns that these phrases do not name."""
        mentioned = {name for phrase in phrases for name in phrase.objects}
        return [name for name in self.nouns if name not in mentioned]

    def world(self, use: Use, operations: int) -> tuple[Phrase, ...]:
        return self.continued(draw_for(use, self.description, initial_state), operations)

    def continued(self, phrases: tuple[Phrase, ...], operations: int) -> tuple[Phrase, ...]:
        """A description and operations on it: fewer only if no more are legal."""
        state: State = {phrase.boxes[0]: phrase.objects for phrase in phrases}
        for _ in range(operations):
            drawn = (self._operation(phrases, state) for _ in range(ATTEMPTS))
            if (operation := next(filter(None, drawn), None)) is None:
                break
            phrases, state = (*phrases, operation), after(state, operation)
        return phrases

    def _operation(self, phrases: Sequence[Phrase], state: State) -> Phrase | None:
        """None if the draw is illegal. A PUT brings one object that the story has not named."""
        rng, most = self.rng, self.task.max_objects
        kind = rng.choice(self.task.kinds)
        box, other = rng.sample(range(self.task.boxes), 2)
        held = state[box]
        if kind == "put":
            new = self.unused(phrases)
            return Phrase(kind, (rng.choice(new),), target=box) if new and len(held) < most else None
        if not held:
            return None
        subset = rng.randrange(1, 2 ** len(held))  # A bit for each object, and not all of them 0.
        taken = tuple(name for index, name in enumerate(held) if subset >> index & 1)
        if kind == "remove":
            return Phrase(kind, taken, source=box)
        return Phrase(kind, taken, box, other) if len(state[other]) + len(taken) <= most else None

    def held_out(self, split: Split) -> list[tuple[int, Story]]:
        """Every prefix of each world with every box, or a uniform sample of those; each with its world's number."""
        task = self.task
        drawn = (self.world(split, task.operations) for _ in range(round(task.worlds * SHARES[split])))
        worlds = list({initial_state(world): world for world in drawn}.values())
        cuts = [
            (number, length, box)
            for number, world in enumerate(worlds)
            for length in range(task.boxes, len(world) + 1)
            for box in range(task.boxes)
        ]
        kept = sorted(self.rng.sample(cuts, min(task.examples or len(cuts), len(cuts))))
        return [(number, Story(worlds[number][:length], box)) for number, length, box in kept]
