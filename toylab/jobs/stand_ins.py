"""Draws a report without the code that made it: a user's task, studies and claims are known from what was stored."""

from collections.abc import Sequence
from typing import NoReturn

import pandas as pd

from toylab.study import Measure, Study
from toylab.study.description import Description, OwnStudy
from toylab.study.function_study import FunctionStudy
from toylab.study.measures import keys_of
from toylab.study.store import Store
from toylab.study.verdicts import Verdicts
from toylab.suite import OWN_CLAIMS, Suite
from toylab.tasks.registry import known_tasks
from toylab.tasks.task import Task

WORDS_OF_A_VERDICT = ("variant", "paper", "rule", "remark", "quantity")


def own_studies(studies: Sequence[Study]) -> dict[str, OwnStudy]:
    """What an analysis stores of those that are the user's."""
    found = {}
    for study in filter(_is_the_users, studies):
        measures = {name: (str(each), [*keys_of(each)]) for name, each in study.measures.items()}
        found[study.name] = OwnStudy(study.title, measures, study.reading if isinstance(study, FunctionStudy) else None)
    return found


def own_claims(studies: Sequence[Study]) -> list[str]:
    """The texts of the claims that only the user's code can judge."""
    return [
        claim.text for study in studies for claim in study.claims if _is_the_users(study) or claim.key in OWN_CLAIMS
    ]


def studies_of(descriptions: Sequence[Description]) -> list[Study]:
    """The studies of the analyses' task, with a stand-in for each of the user's whose code is not here."""
    name = descriptions[0].task
    task = known_tasks().get(name) or type(name, (Task,), {"name": name})
    studies = Suite(task).studies
    stored = {name: own for description in descriptions for name, own in description.own_studies.items()}
    absent = [name for name in stored if name not in studies or not _is_the_users(studies[name])]
    studies |= {name: _stand_in(name, stored[name]) for name in absent}
    if not absent and name in known_tasks():
        return list(studies.values())
    in_order = [name for description in descriptions for name in description.records if name in studies]
    return [studies[name] for name in dict.fromkeys([*in_order, *studies])]


def unjudged_claims(description: Description, studies: Sequence[Study]) -> list[str]:
    """The user's claims, if none of their code is here. Otherwise that code says which claims there are now."""
    return [] if own_claims(studies) else description.own_claims


def stored_verdicts(store: Store, claims: Sequence[str]) -> Verdicts:
    """The verdicts that a folder's report gave on these claims. They stand, as its tables have not changed."""

    def rows(file: str) -> pd.DataFrame:
        table = store.read(file)
        table = table[table["claim"].isin(claims)] if len(table) else table
        words = table.filter(WORDS_OF_A_VERDICT).astype(object).fillna("")  # An empty cell is read as NaN.
        return table.assign(**words)

    return Verdicts(rows("claims.csv"), rows("claims_by_seed.csv"))


def _is_the_users(study: Study) -> bool:
    return isinstance(study, FunctionStudy) or not type(study).__module__.startswith("toylab.")


def _stand_in(name: str, stored: OwnStudy) -> Study:
    """A function's study is drawn just as it was. A class's own figures are lost, and it gets the default ones."""

    def cannot_measure(*arguments: object) -> NoReturn:
        raise NotImplementedError(f"The code of {name} is not here.")

    if stored.reading is not None:
        cannot_measure.__name__, cannot_measure.__doc__ = name, stored.reading
        return FunctionStudy(cannot_measure)
    measures = {measure: Measure(text, keys) for measure, (text, keys) in stored.measures.items()}
    members = {"name": name, "title": stored.title, "measures": measures, "declares_all_measures": False}
    return type(name, (Study,), members | {"measure": cannot_measure, "estimate": cannot_measure})()
