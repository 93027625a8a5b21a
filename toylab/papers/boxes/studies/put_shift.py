"""How does a PUT move its object among the next tokens? The experiment of `rank_shift.py`, with a PUT."""

from toylab.papers.boxes.studies.rank_shift import OperationShift


class PutShift(OperationShift):
    name = "put_shift"
    title = "Rank shifts after PUT"
    operation = "PUT"
    design = "put_pairs"
    role = "put"
    largest_shift = 1000
    figures = "Figures 25 to 27"
