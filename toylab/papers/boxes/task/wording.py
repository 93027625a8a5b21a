"""The nouns that name objects, and the paper's wording of a story."""

from collections.abc import Sequence

from toylab.papers.boxes.task.world import Contents, Phrase, Story

_LIST = """
pen cup map ball book coin drum egg fork hat key lamp mask nail pot ring shoe tent watch apple bag bell belt bone
boot bottle bowl brick brush cake camera candle cap card chain chair cheese clock coat comb cookie crown desk dish
doll dress fan feather flag flower glass glove guitar hammer hook jacket jar knife ladder leaf lemon letter lock
magnet medal mirror needle net onion paper pearl pencil phone piano pillow pipe plate potato radio rope rose ruler
saddle shell shirt soap sock spoon stamp stick stone sword ticket tomato towel toy tube wallet wheel wire
"""
NOUNS = tuple(_LIST.split())


def listing(contents: Contents) -> str:
    return " and ".join(f"the {name}" for name in contents) or "nothing"


def context_of(phrases: Sequence[Phrase]) -> str:
    described, operations = [], []
    for phrase in phrases:
        what = listing(phrase.objects)
        if phrase.kind == "description":
            described.append(f"{what} {'are' if len(phrase.objects) > 1 else 'is'} in Box {phrase.target}")
        elif phrase.kind == "put":
            operations.append(f"Put {what} into Box {phrase.target}.")
        elif phrase.kind == "remove":
            operations.append(f"Remove {what} from Box {phrase.source}.")
        else:
            operations.append(f"Move {what} in Box {phrase.source} to Box {phrase.target}.")
    description = ", ".join(described)
    return " ".join([f"{description[0].upper()}{description[1:]}.", *operations])


def query_of(box: int) -> str:
    return f"Box {box} contains"


def tell(story: Story) -> str:
    return f"{context_of(story.phrases)} {query_of(story.query)}"
