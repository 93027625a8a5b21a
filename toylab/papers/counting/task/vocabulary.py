"""Token ids: the paper's eight tags, the corpus's characters, the counts, and a filler if a trace needs it."""

from collections.abc import Iterable, Sequence

from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks import COMMON_TAGS, Vocabulary

TAGS = (*COMMON_TAGS, "<CountChar>", "<Sep>", "<Think>", "</Think>", "<Ans>")
COUNT_CHAR, SEP, THINK, END_THINK, ANS = range(len(COMMON_TAGS), len(TAGS))
FILLER = "<Fill>"


class CountingVocabulary(Vocabulary):
    spaced = False

    def __init__(self, tokens: Sequence[str]) -> None:
        super().__init__(tokens)
        self.characters = range(len(TAGS), self.ids["<1>"])
        self.counts = self.untied = range(self.characters.stop, self.ids.get(FILLER, len(tokens)))

    @classmethod
    def build(cls, characters: Iterable[str], task: CountingSettings) -> "CountingVocabulary":
        counts = [f"<{count}>" for count in range(1, max(task.max_count, task.count_tokens or 0) + 1)]
        filler = [FILLER] if task.trace in ("filler", "jittered") else []
        return cls([*TAGS, *sorted(set(characters)), *counts, *filler])

    @property
    def filler(self) -> int:
        """The filler's id; in a vocabulary without one, an id that no token has."""
        return self.counts.stop
