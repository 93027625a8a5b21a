"""From the names in a task's spec to its studies. A study is imported only when asked for, as `--help` lists them."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from toylab.errors import unknown_name
from toylab.tasks.registry import TASKS, TaskSpec, task_spec

if TYPE_CHECKING:
    from toylab.studies.dynamics import Dynamics
    from toylab.study.study import Study

COMMON = {
    "behavior": "toylab.studies.behavior:Behavior",
    "heads": "toylab.studies.heads:Heads",
    "ablation": "toylab.studies.ablation:Ablation",
    "sources": "toylab.studies.sources:Sources",
    "discovery": "toylab.studies.discovery:Discovery",
    "probes": "toylab.studies.probes:Probes",
    "patching": "toylab.studies.patching:Patching",
}
"""The studies that run on any task which has their spans."""
OF_TRAINING = ("learning", "dynamics")
"""The studies that need a run's log or its checkpoints."""
OWN_STUDIES: dict[str, "Study"] = {}
"""What users have registered. These run on every task."""


@dataclass(frozen=True)
class Suite:
    """The studies of one task."""

    spec: TaskSpec

    @property
    def paper(self) -> str | None:
        return self.spec.paper

    @property
    def studies(self) -> dict[str, "Study"]:
        """All that can be named, in the order of the report."""
        from toylab.studies.learning import Learning

        return {"learning": Learning(), **self._of_one_model(), "dynamics": self.dynamics}

    @property
    def dynamics(self) -> "Dynamics":
        return resolve_name(self.spec.dynamics)(self._of_one_model(), [*self.spec.followed, *OWN_STUDIES])

    def named(self, name: str, of_a_run: bool) -> list["Study"]:
        studies = self.studies
        if name == "all":
            usual = [*self.spec.usual, *OWN_STUDIES]
            return [studies[each] for each in (["learning", *usual, "dynamics"] if of_a_run else usual)]
        if name not in studies:
            raise unknown_name("study for this task", name, ["all", *studies])
        return [studies[name]]

    def _of_one_model(self) -> dict[str, "Study"]:
        own = {study.name: study for place in self.spec.own_studies for study in resolve_name(place)}
        names = dict.fromkeys([*self.spec.usual, *self.spec.when_named, *COMMON])
        return {name: own.get(name) or resolve_name(COMMON[name])() for name in names} | OWN_STUDIES


def suite_of(task: str) -> Suite:
    return Suite(task_spec(task))


def built_in_names() -> list[str]:
    """The name of every study that comes with toylab."""
    of_tasks = (name for spec in TASKS.values() for name in (*spec.usual, *spec.when_named))
    return list(dict.fromkeys([*OF_TRAINING, *COMMON, *of_tasks]))
