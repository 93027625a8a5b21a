"""From stories to English, in the paper's wording."""

from collections.abc import Sequence

from toylab.papers.boxes.task.world import Contents, Phrase, Story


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
