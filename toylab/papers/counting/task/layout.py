"""How an input and its right output are written as tokens.

prompt        <BOS> <CountChar> S c D <Sep> window
non-thinking  <Ans> <2> <EOS>
thinking      <Think> items </Think> <Ans> <2> <EOS>

paper         <Sep> c <Sep> S
numbered      <1> <Sep> c <2> <Sep> S
filler        <Sep> <Fill> <Sep> <Fill>
jittered      the paper's, with forced fillers before each <Sep>, before </Think>, and then before <Ans>
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks import COMMON_TAGS, EOS, Mode, Vocabulary

TAGS = (*COMMON_TAGS, "<CountChar>", "<Sep>", "<Think>", "</Think>", "<Ans>")
COUNT_CHAR, SEP, THINK, END_THINK, ANS = range(len(COMMON_TAGS), len(TAGS))
FILLER = "<Fill>"
LONGEST_GAP = 3
"""The most fillers in a row, in a jittered trace."""


class CountingVocabulary(Vocabulary):
    """The paper's eight tags, the corpus's characters, the counts, and a filler if a trace needs it."""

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


@dataclass(frozen=True)
class Layout:
    task: CountingSettings
    mode: Mode
    vocabulary: CountingVocabulary

    @property
    def window_start(self) -> int:
        return self.task.set_size + 3

    @property
    def longest_output(self) -> int:
        """The output's length at the largest count; a jittered output always has this length."""
        if self.mode == "nonthinking":
            return 3
        item = 3 if self.task.trace == "numbered" else 2
        fillers = LONGEST_GAP * (self.task.max_count + 1) if self.task.trace == "jittered" else 0
        return item * self.task.max_count + fillers + 5

    @property
    def longest_sequence(self) -> int:
        return self.window_start + self.task.window + self.longest_output

    def gold_output(self, needles: Sequence[int], gaps: Sequence[int]) -> list[int]:
        """The right output, from its opening tag on. `gaps` are a jittered trace's fillers around each item."""
        counts, filler, trace = self.vocabulary.counts, self.vocabulary.filler, self.task.trace
        answer = [ANS, counts[len(needles) - 1], EOS]
        if self.mode == "nonthinking":
            return answer
        output = [THINK]
        for index, needle in enumerate(needles):
            if trace == "jittered":
                output += [filler] * gaps[index]
            if trace == "numbered":
                output.append(counts[index])
            output += [SEP, filler if trace == "filler" else needle]
        if trace != "jittered":
            return [*output, END_THINK, *answer]
        output += [filler] * gaps[len(needles)] + [END_THINK]
        # A jittered <Ans> stands at one position for every count.
        return output + [filler] * (self.longest_output - len(output) - len(answer)) + answer
