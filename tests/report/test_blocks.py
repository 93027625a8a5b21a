import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from toylab.report import Attention, AttentionExample, Chart, Table


def example(**changes):
    fields = {"tokens": "abc", "queries": [2], "weights": np.full((1, 2, 3), 1 / 3), "marked": [0]}
    return AttentionExample("example", **fields | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"queries": []}, "at least one query"),
        ({"queries": [3]}, "no position 3"),
        ({"marked": [-1]}, "no position -1"),
        ({"weights": np.zeros((2, 1, 3))}, r"shape \(1, heads, 3\), not \(2, 1, 3\)"),
        ({"weights": np.zeros((1, 3))}, "shape"),
        ({"weights": np.full((1, 2, 3), -0.1)}, "between 0 and 1"),
        ({"weights": np.full((1, 2, 3), 2.0)}, "between 0 and 1"),
    ],
)
def test_an_example_that_the_viewer_would_misrepresent_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        example(**changes)


@pytest.mark.parametrize(
    ("heads", "examples", "first_head", "message"),
    [
        (["L1H1"], [example()], None, "names 1 heads"),
        (["L1H1", "L1H2"], [example()], "L2H1", "no head 'L2H1'"),
        (["L1H1", "L1H2"], [], None, "one example"),
    ],
)
def test_a_viewer_must_match_its_examples(heads, examples, first_head, message):
    with pytest.raises(ValueError, match=message):
        Attention("viewer", heads, examples, first_head)


@pytest.mark.parametrize("name", ["", "../up", "down\\here"])
def test_file_names_have_no_folder(name):
    with pytest.raises(ValueError, match="without a folder"):
        Chart(name, "title", "reading", "table.csv", Figure())
    with pytest.raises(ValueError, match="without a folder"):
        Chart("chart", "title", "reading", name, Figure())
    with pytest.raises(ValueError, match="without a folder"):
        Table("title", pd.DataFrame(), file=name)
