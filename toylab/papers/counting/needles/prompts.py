"""The user's message, and a correct reply to it."""

from collections.abc import Sequence
from dataclasses import dataclass

from toylab.papers.counting.needles.records import Record
from toylab.papers.counting.needles.settings import Domain, NeedlesSettings
from toylab.tasks import PretrainedMode

HOW_TO_COUNT = "Only a sentence that gives a score is a record. Each record counts as one: do not add up the scores."


@dataclass(frozen=True)
class Question:
    """A passage's records and what is asked of them. `answer` is a count, or for `kth` the record's place."""

    records: Sequence[Record]
    domain: Domain
    answer: int


@dataclass(frozen=True)
class Wording:
    task: NeedlesSettings
    mode: PretrainedMode

    @property
    def answer_prefix(self) -> str:
        if self.task.question == "kth":
            return "Needle:"
        return "Total:" if self.task.wording == "usual" else "Number of records:"

    def around_passage(self, question: Question, compact: bool) -> tuple[str, str]:
        """The message before and after the passage. `compact` asks for no space before the answer."""
        kind, mixed = question.domain, self.task.question == "category"
        if self.task.question == "kth":
            aim = f"Find one {kind}-score audit record in the passage below."
            ask = (
                f"Counting from the start of the passage, which is {kind}-score audit record number {question.answer}?"
            )
            line = f"Needle:<{kind}>|<integer>"
        else:
            aim = f"Count every {kind}-score audit record in the passage below."
            ask = f"How many {kind}-score audit records are in the passage?"
            if self.task.wording == "explicit":
                ask += f" {HOW_TO_COUNT}"
            line = f"{self.answer_prefix}{'' if compact else ' '}<integer>"
        kinds = (self.task.domain, "flower") if mixed else (kind,)
        meanings = " ".join(f"A {k}-score audit record is a sentence that gives one {k} a score." for k in kinds)
        cue = f"{aim}\n{meanings}\n\n".replace("A animal", "An animal") if self.task.cue else ""
        return f"{cue}<passage>\n", f"\n</passage>\n\n{ask}\n{self._instruction(kinds)}\n{line}"

    def _instruction(self, kinds: Sequence[str]) -> str:
        if self.mode == "nonthinking":
            return "Do not explain, and do not list the records. Reply with exactly this one line:"
        if self.mode == "thinking":
            return "Reason briefly, and do not start over. End your reply with exactly this line:"
        item = f"{self._marker} <{' or '.join(kinds)}>: <score>"
        return (
            f"Write one line for each record, in the order of the passage and with no numbering, as:\n{item}\n"
            "Write nothing else, and end with exactly this line:"
        )

    @property
    def _marker(self) -> str:
        return "FOUND:" if self.task.found else "-"

    def answer(self, question: Question) -> str:
        if self.task.question != "kth":
            return str(question.answer)
        record = question.records[question.answer - 1]
        return f"{record.name}|{record.score}"

    def reply(self, question: Question, reasoning: tuple[str, str]) -> str:
        """A whole right output. `reasoning` is what the model writes before its reasoning, and after it."""
        space = "" if self.task.question == "kth" else " "
        line = f"{self.answer_prefix}{space}{self.answer(question)}"
        items = "\n".join(f"{self._marker} {record.name}: {record.score}" for record in question.records)
        opening, closing = reasoning if self.mode == "thinking" else ("", "\n")
        return line if self.mode == "nonthinking" else f"{opening}{items}{closing}{line}"
