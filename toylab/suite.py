"""Finds a task's studies: those that fit any task, those of its paper, and those that a user has registered.

A package of studies has one file for each, with the study's name. So the names are known without importing a study,
and `--help` does not wait for torch.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toylab.errors import UserError, unknown_name
from toylab.tasks.registry import known_tasks, task_named
from toylab.tasks.task import Task

if TYPE_CHECKING:
    from toylab.studies.dynamics import Dynamics
    from toylab.study import Claim, Study

COMMON = "toylab.studies"
RESERVED = ("all", "claims", "runs", "across_models", "mastery", "attention_by_mode")
"""Names that `study=` or the report's own files have."""
OWN_STUDIES: dict[str, "Study"] = {}
"""The studies that users have registered, by name."""
OWN_CLAIMS: dict[str, "Claim"] = {}
"""The claims that users have registered, by id."""


@dataclass(frozen=True)
class Suite:
    """The studies of one task."""

    spec: type[Task]

    @property
    def paper(self) -> str | None:
        return self.spec.paper

    @property
    def studies(self) -> dict[str, "Study"]:
        """All that can be named, in the order of the report, each with the claims that users have made on it."""
        studies = self.as_declared()
        own_claims = [claim for claim in OWN_CLAIMS.values() if self._is_for(claim)]
        for claim in own_claims:
            home = claim.quantity.study or ""
            if home not in studies:
                raise unknown_name(f"study of the task {self.spec.name}, in the claim '{claim.text}':", home, studies)
            studies[home] = studies[home].judging(*studies[home].claims, claim)
        claims = [(study.name, claim) for study in studies.values() for claim in study.claims]
        measures = {name: study.known_measures for name, study in studies.items()}
        for home, claim in claims:
            claim.check_among([claim for _, claim in claims], home, measures)
        return studies

    @property
    def dynamics(self) -> "Dynamics":
        return self.as_declared()["dynamics"]  # type: ignore[return-value]

    def named(self, name: str, of_a_run: bool) -> list["Study"]:
        """The studies that `study=NAME` stands for. Only a run has a training to be studied."""
        studies = self.studies
        if name == "all":
            usual = {*self.spec.usual, *OWN_STUDIES}
            usual -= {study.name for study in studies.values() if study.usual_for_runs_only and not of_a_run}
            return [study for study in studies.values() if (of_a_run if study.of_training else study.name in usual)]
        if name not in studies:
            raise unknown_name("study for this task", name, ["all", *studies])
        return [studies[name]]

    def as_declared(self) -> dict[str, "Study"]:
        """The studies without users' claims. A paper's form of a study takes the place of the common one."""
        found = self._found_in(COMMON) | self._found_in(self.spec.studies)
        found |= {name: study for name, study in OWN_STUDIES.items() if self._is_for(study)}
        order = ["learning", *self.spec.usual, *own_names(self.spec), *found]
        studies = {name: found[name] for name in order if name in found}
        dynamics = studies.pop("dynamics")
        of_one_model = {name: study for name, study in studies.items() if not study.of_training}
        followed = [*self.spec.followed, *(name for name in OWN_STUDIES if name in of_one_model)]
        return studies | {"dynamics": dynamics.following(of_one_model, followed)}  # type: ignore[attr-defined]

    def _found_in(self, package: str | None) -> dict[str, "Study"]:
        """In each file, the last class that has the file's name as its `name`, and is for this task."""
        found = {}
        for name in _names_in(package):
            module = importlib.import_module(f"{package}.{name}")
            classes = [each for each in vars(module).values() if isinstance(each, type)]
            own = [each for each in classes if each.__module__ == module.__name__]
            named: list[Any] = [each for each in own if getattr(each, "name", None) == name]
            if not named:
                raise UserError(
                    f"{module.__name__} has no Study with name = '{name}'. Give its study that name, "
                    "or if it has none, begin the file's name with an underscore."
                )
            for study in filter(self._is_for, named):
                found[name] = study()
        return found

    def _is_for(self, definition: "Study | Claim") -> bool:
        return not definition.tasks or self.spec.name in definition.tasks


def suite_of(task: str) -> Suite:
    return Suite(task_named(task))


def common_names() -> list[str]:
    """The studies that can be named on any task."""
    return _names_in(COMMON)


def own_names(spec: type[Task]) -> list[str]:
    """The studies that a task's paper adds."""
    names = dict.fromkeys([*spec.usual, *_names_in(spec.studies)])
    return [name for name in names if name not in common_names()]


def built_in_names() -> list[str]:
    """The name of every study that comes with toylab."""
    of_papers = [name for spec in known_tasks().values() if spec.studies for name in own_names(spec)]
    return list(dict.fromkeys([*common_names(), *of_papers]))


def register_study(definition: Any) -> None:
    """Takes a subclass of `Study`, or a function that gives arrays by name."""
    from toylab.study.function_study import FunctionStudy

    study = _instance_of(definition) if isinstance(definition, type) else FunctionStudy(definition)
    # A study's files all begin with its name and an underscore.
    taken = any(f"{study.name}_".startswith(f"{name}_") for name in (*RESERVED, *built_in_names()))
    if taken or not study.name.isidentifier():
        raise UserError(f"A study cannot be called '{study.name}', as a built-in one begins so. Rename it.")
    OWN_STUDIES[study.name] = study


def register_claim(claim: "Claim") -> None:
    """A claim on a study that is known by now is checked at once. Any other is checked when an analysis starts."""
    home = claim.quantity.study
    if home is None:
        raise UserError(
            f"The claim '{claim.text}' must say whose measure it is about, as in measure='behavior/accuracy'."
        )
    suites = [Suite(spec) for spec in known_tasks().values()]
    forms = [studies[home] for suite in suites if suite._is_for(claim) and home in (studies := suite.as_declared())]
    if forms and all(form.declares_all_measures for form in forms):
        claim.check(home, {name: measure for form in forms for name, measure in form.measures.items()})
    OWN_CLAIMS[claim.key] = claim


def _instance_of(kind: Any) -> "Study":
    if missing := sorted(kind.__abstractmethods__):
        raise UserError(f"The study {kind.__name__} has no method {' or '.join(missing)}. Write one.")
    study = kind()
    study.name = vars(kind).get("name") or kind.__name__.lower()
    study.title = vars(kind).get("title") or study.name.replace("_", " ").capitalize()
    return study.judging(*study.claims)


def _names_in(package: str | None) -> list[str]:
    if package is None:
        return []
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [file.name for file in files if not file.name.startswith("_")]
