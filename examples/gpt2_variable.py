"""Where does GPT-2 keep the position of the indirect object? After Makelov et al., "Is This the Subspace You Are
Looking For?".

python examples/gpt2_variable.py

It downloads GPT-2, and looks for one direction in the stream after L9, their layer 8, and in that layer's neurons. With
the position from a sentence that has its names the other way round, the model should name the subject.
"""

from random import Random

import pretrained_bridge
import toylab

NAMES = ("Mary", "John", "Tom", "James", "Dan", "Martin", "Amy", "Paul", "Sarah", "Kate", "Mark", "Laura", "Anna")
PLACES = ("store", "park", "school", "office", "garden", "station")
THINGS = ("drink", "book", "ring", "ball", "bone", "computer")
LAYER = 9


def other_position(lm: pretrained_bridge.Pretrained, count: int, seed: int = 0) -> tuple:
    """Bases, sources and expected tokens. A source has names of its own, so that no name can be copied from it."""
    rng, pairs = Random(seed), []

    def sentence(receiver: str, giver: str, receiver_first: bool) -> toylab.Example:
        first, second = (receiver, giver) if receiver_first else (giver, receiver)
        place, thing = rng.choice(PLACES), rng.choice(THINGS)
        return lm.example(f"Then, {first} and {second} went to the {place}. {giver} gave a {thing} to")

    for index in range(count):
        receiver, giver, *others = rng.sample(NAMES, 4)
        base = sentence(receiver, giver, receiver_first=index % 2 == 0)
        source = sentence(*others, receiver_first=index % 2 == 1)
        pairs.append((base, source, lm.token(f" {giver}")))
    return tuple(zip(*pairs, strict=True))


if __name__ == "__main__":
    gpt2 = pretrained_bridge.load_pretrained("openai-community/gpt2")
    subject = gpt2.subject.remembering()  # The second search reads no sentence again.
    base, source, expected = other_position(gpt2, 400)
    last = [[len(example.tokens) - 1] for example in base]
    for site in ("resid_post", "neurons"):
        print(toylab.find_variable(subject, base, source, expected, last, site, layers=LAYER, ranks=1), end="\n\n")
