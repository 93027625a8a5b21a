"""Do the coarse grids of a deep model leave the verdicts as the full grids give them?

python scripts/coarse_verdicts.py

The reference counting runs have four layers, so the coarse grids are forced on them, and scaled down to two layers.
"""

import sys
import tempfile
from unittest import mock

import pandas as pd

import toylab
from toylab.devices import cpu_threads
from toylab.papers.counting.studies import restoration, serial, steering

STUDIES = ["behavior", "heads", "ablation", "sources", "restoration", "steering", "removal", "serial"]
"""Those that have a coarse grid, and those that their claims need."""


def claims(full_grids: bool) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as out:
        report = toylab.analyze("reference/counting", [f"study.full_grids={full_grids}"], study=STUDIES, out=out)
        return pd.read_csv(report.with_name("claims.csv")).set_index("claim")[["value", "verdict"]]


if __name__ == "__main__":
    with (
        cpu_threads(1),  # A worker would not have these patches.
        mock.patch("toylab.study.study.FEW_LAYERS", 0),
        mock.patch.multiple(restoration, COARSE_LAYERS=2, CONTROL_LAYERS=2, FINE_LAYERS=0),
        mock.patch.multiple(serial, COARSE_LAYERS=2),
        mock.patch.multiple(steering, CONTROL_LAYERS=2),
    ):
        both = claims(full_grids=True).join(claims(full_grids=False).add_suffix("_coarse"))
    print(both.to_string())
    sys.exit(not both["verdict"].equals(both["verdict_coarse"]))
