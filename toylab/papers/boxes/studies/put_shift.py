"""How a PUT moves its object among the next tokens."""

from typing import ClassVar

from toylab.papers.boxes.studies.rank_shift import OperationShift


class PutShift(OperationShift):
    name = "put_shift"
    title = "Rank shifts after PUT"
    draws: ClassVar = {"put_pairs": 5}
    operation, design, role = "PUT", "put_pairs", "put"
    largest_shift, figures = 1000, "Figures 25 to 27"
