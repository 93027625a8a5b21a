"""The kit that a study is written with.

A `Study` runs a model under labelled conditions with `sweep`, turns the rows into numbers with `estimates` and the
`intervals`, draws them with `facets`, and states what they should show as `Claim`s.
"""

from toylab.errors import NotMeasurable
from toylab.methods import intervals
from toylab.report import Block, Chart, Note, Table, charts
from toylab.study import outcomes, wording
from toylab.study.claims import Claim, Quantity, Rule
from toylab.study.figures import facets
from toylab.study.measures import Measure
from toylab.study.results import Results, as_estimate
from toylab.study.study import Context, StatesKept, Study
from toylab.study.sweeps import Conditions, sweep
from toylab.study.tables import Row, Tables, estimates, identify, matching, measured, stack

__all__ = [
    "Block",
    "Chart",
    "Claim",
    "Conditions",
    "Context",
    "Measure",
    "NotMeasurable",
    "Note",
    "Quantity",
    "Results",
    "Row",
    "Rule",
    "StatesKept",
    "Study",
    "Table",
    "Tables",
    "as_estimate",
    "charts",
    "estimates",
    "facets",
    "identify",
    "intervals",
    "matching",
    "measured",
    "outcomes",
    "stack",
    "sweep",
    "wording",
]
