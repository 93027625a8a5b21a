"""The model interface: read and edit activations at named sites, on any back end."""

from toylab.subject.backend import Backend, Generator
from toylab.subject.errors import BadRequest, Unreachable
from toylab.subject.interventions import (
    EVERYWHERE,
    Add,
    Condition,
    Edit,
    Head,
    Onward,
    Positions,
    Read,
    Remove,
    Replace,
    Swap,
    knock_out,
    zero_heads,
)
from toylab.subject.subject import Subject

__all__ = [
    "EVERYWHERE",
    "Add",
    "Backend",
    "BadRequest",
    "Condition",
    "Edit",
    "Generator",
    "Head",
    "Onward",
    "Positions",
    "Read",
    "Remove",
    "Replace",
    "Subject",
    "Swap",
    "Unreachable",
    "knock_out",
    "zero_heads",
]
