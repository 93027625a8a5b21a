"""What a finding must clear: a model that tracks better than a guess, and an effect of some size.

What a model that cannot track does, or does not represent, says nothing about tracking.
"""

import pandas as pd

from toylab.methods.intervals import NO_DATA, Estimate, difference, exactly, proportion
from toylab.study import Context, Row, Rule, measured

LEAST_EFFECT = 0.05
"""On a share of trials. Where a control never fails, enough trials would otherwise let a few slips prove a claim."""
OVER_GUESSING = {"over_guessing": "first-token accuracy minus that of a guess among the story's objects"}
COMPETENT = Rule("The first token beats a guess among the story's objects", "over_guessing", above=0)


def over_guessing(competence: pd.DataFrame | None) -> Row:
    """The measure of that name, from a table that `answers.competence` gives."""
    if competence is None or competence.empty:
        return measured("over_guessing", NO_DATA)
    accuracy = proportion(competence["first_token"], competence["block"])
    return measured("over_guessing", difference(accuracy, exactly(competence["guess"].mean())))


def weakness(competence: pd.DataFrame) -> str:
    """A sentence that says that the model is too weak, or none if it is not."""
    if over_guessing(competence)["low"] > 0:
        return ""
    right, guessed = competence["first_token"].sum(), competence["guess"].sum()
    return (
        f"The model is too weak: its first token is right in {right:g} of {len(competence)} stories, "
        f"which does not clearly beat a guess among their objects ({guessed:.0f})."
    )


def note_weakness(context: Context, competence: pd.DataFrame) -> None:
    """For a study that measures a weak model all the same."""
    if reason := weakness(competence):
        context.notes.append(reason)


def rescaled(estimate: Estimate, zero: float, one: float) -> Estimate:
    """An estimate on the scale that is 0 at a baseline and 1 at a ceiling."""
    if not one > zero:
        return NO_DATA
    value, low, high = ((end - zero) / (one - zero) for end in (estimate.value, estimate.low, estimate.high))
    return Estimate(value, low, high, estimate.n)
