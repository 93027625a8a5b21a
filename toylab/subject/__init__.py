"""The model interface: read and edit activations at named sites, on any back end."""

from toylab.subject.backend import Backend, Generator
from toylab.subject.interventions import Add, Condition, Edit, Head, Onward, Read, Remove, Replace, zero_heads
from toylab.subject.subject import Subject

__all__ = [
    "Add",
    "Backend",
    "Condition",
    "Edit",
    "Generator",
    "Head",
    "Onward",
    "Read",
    "Remove",
    "Replace",
    "Subject",
    "zero_heads",
]
