"""Where does GPT-2 keep the position of the indirect object? After Makelov et al., "Is This the Subspace You Are
Looking For?".

python examples/gpt2_variable.py

It downloads GPT-2, and looks for one direction in the stream after L9, their layer 8, and in that layer's neurons. With
the position from the same sentence with its names the other way round, the model should name the subject. As in their
test, each direction is then tried on new names in a sentence of a new form. They report 0.74 and 0.04 there.
"""

from collections.abc import Sequence
from random import Random

import pretrained_bridge
import toylab

NAMES = ("Mary", "John", "Tom", "James", "Dan", "Martin", "Amy", "Paul", "Sarah", "Kate", "Mark", "Laura", "Anna")
NEW_NAMES = ("Alice", "Peter", "Emma", "David", "Lucy", "Henry", "Rachel", "George", "Julia", "Kevin", "Helen", "Sam")
PLACES = ("store", "park", "school", "office", "garden", "station")
THINGS = ("drink", "book", "ring", "ball", "bone", "computer")
FORMS = (
    "Then, {first} and {second} had a long argument at the {place}. Afterwards, {giver} said to",
    "Then, {first} and {second} had fun at the {place}. Afterwards, {giver} gave a {thing} to",
)
NEW_FORM = "Then, {first} and {second} were working at the {place}. {giver} decided to give a {thing} to"
LAYER = 9


def other_position(
    lm: pretrained_bridge.Pretrained,
    count: int,
    seed: int = 0,
    forms: Sequence[str] = FORMS,
    names: Sequence[str] = NAMES,
) -> tuple:
    """Bases, sources, expected tokens, and both sentences' positions. Neither names the subject by itself."""
    rng, pairs = Random(seed), []
    for _ in range(count // 2):
        receiver, giver = rng.sample(names, 2)
        form = "<|endoftext|>" + rng.choice(forms)
        words = {"giver": giver, "place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        early = lm.example(form.format(first=receiver, second=giver, **words))
        late = lm.example(form.format(first=giver, second=receiver, **words))
        subject = lm.token(f" {giver}")
        pairs += [(early, late, subject, ("first", "second")), (late, early, subject, ("second", "first"))]
    return tuple(zip(*pairs, strict=True))


if __name__ == "__main__":
    gpt2 = pretrained_bridge.load_pretrained("openai-community/gpt2")
    base, source, expected, values = other_position(gpt2, 300)
    new_base, new_source, new_expected, _ = other_position(gpt2, 200, forms=[NEW_FORM], names=NEW_NAMES)
    sites = ("resid_post", "neurons")
    states = gpt2.subject.run(new_source, {site: toylab.Read(site, "answer_query", LAYER) for site in sites})
    controls = {"values": values, "untrained": gpt2.untrained()}
    swaps = []
    for site in sites:
        found = toylab.find_variable(
            gpt2.subject, base, source, expected, site=site, layers=LAYER, ranks=1, steps=20, **controls
        )
        print(found, end="\n\n")
        swaps.append([toylab.Swap(site, "answer_query", LAYER, states[site], found.basis)])

    written = gpt2.subject.generate_each(new_base, toylab.Decoding(1), swaps)
    for site, outputs in zip(sites, written, strict=True):
        right = sum(output == (token,) for output, token in zip(outputs, new_expected, strict=True))
        print(f"With new names in a new form, the direction in {site} works in {right} of {len(outputs)} pairs.")
