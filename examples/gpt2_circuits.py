"""Two circuits of GPT-2 that the literature knows, found with no hint: induction, and indirect objects.

python examples/gpt2_circuits.py

It downloads GPT-2, prints both circuits, and draws them in induction.pdf and indirect_objects.pdf. toylab counts
layers and heads from 1, so the literature's head 9.9 is L10H10.
"""

import re
from random import Random

import pretrained_bridge
import toylab

NAMES = ("Mary", "John", "Tom", "James", "Dan", "Martin", "Amy", "Paul", "Sarah", "Kate", "Mark", "Laura", "Anna")
PLACES = ("store", "park", "school", "office", "garden", "station")
THINGS = ("drink", "book", "ring", "ball", "bone", "computer")


def induction(lm: pretrained_bridge.Pretrained, count: int, seed: int = 0) -> tuple:
    """Twenty random words, and then three of them again. The corrupted input repeats three others of them."""
    rng, pairs = Random(seed), []
    words = [piece for token in range(1000, 6000) for piece in lm.spell([token]) if re.fullmatch(" [a-z]{4,}", piece)]
    for _ in range(count):
        drawn = rng.sample(words, 20)
        start, other = rng.sample([2, 7, 12], 2)
        clean, corrupted = (lm.example("".join(drawn + drawn[at : at + 3])) for at in (start, other))
        pairs.append((clean, corrupted, lm.token(drawn[start + 3]), lm.token(drawn[other + 3])))
    return tuple(zip(*pairs, strict=True))


def indirect_objects(lm: pretrained_bridge.Pretrained, count: int, seed: int = 0, other_names: bool = False) -> tuple:
    """The name that is not repeated is due. The corrupted sentence repeats that one, or has three `other_names`."""
    rng, pairs = Random(seed), []
    for index in range(count):
        receiver, giver, *others = rng.sample(NAMES, 5)
        text = f"When {{}} and {{}} went to the {rng.choice(PLACES)}, {{}} gave a {rng.choice(THINGS)} to"
        both = (receiver, giver) if index % 2 else (giver, receiver)
        spans: dict[str, str | re.Pattern[str]] = {
            "object": receiver,
            "subject_again": re.compile(f"({giver}) gave"),
            "subject": re.compile(f"({giver}) [aw]"),
        }
        clean = lm.example(text.format(*both, giver), spans)
        corrupted = lm.example(text.format(*others) if other_names else text.format(*both, receiver))
        pairs.append((clean, corrupted, lm.token(f" {receiver}"), lm.token(f" {giver}")))
    return tuple(zip(*pairs, strict=True))


if __name__ == "__main__":
    gpt2 = pretrained_bridge.load_pretrained("openai-community/gpt2")
    for make in (induction, indirect_objects):
        circuit = toylab.find_circuit(gpt2.subject, *make(gpt2, 40))
        print(circuit, end="\n\n")
        toylab.plot_circuit(circuit).savefig(f"{make.__name__}.pdf")
