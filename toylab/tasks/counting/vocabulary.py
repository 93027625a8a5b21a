"""Token ids: the paper's eight tags, the corpus's characters, the counts, and a filler if a trace needs it."""

from collections.abc import Iterable, Sequence

from toylab.tasks.counting.settings import CountingSettings

TAGS = ("<PAD>", "<BOS>", "<EOS>", "<CountChar>", "<Sep>", "<Think>", "</Think>", "<Ans>")
PAD, BOS, EOS, COUNT_CHAR, SEP, THINK, END_THINK, ANS = range(len(TAGS))
FILLER = "<Fill>"


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tuple(tokens)
        self._ids = {token: index for index, token in enumerate(tokens)}
        self.characters = range(len(TAGS), self._ids["<1>"])
        self.counts = range(self.characters.stop, self._ids.get(FILLER, len(tokens)))

    @classmethod
    def build(cls, characters: Iterable[str], task: CountingSettings) -> "Vocabulary":
        counts = [f"<{count}>" for count in range(1, task.max_count + 1)]
        filler = [FILLER] if task.trace in ("filler", "jittered") else []
        return cls([*TAGS, *sorted(set(characters)), *counts, *filler])

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def filler(self) -> int:
        """The filler's id; in a vocabulary without one, an id that no token has."""
        return self.counts.stop

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids[token] for token in tokens]

    def spell(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens[index] for index in ids]
