import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

from toylab.report.palette import COLOURS, shared_palette
from toylab.study import charts, wording


def curves(*names, column="group"):
    rows = [{column: name, "layer": layer, "value": layer / 3} for name in names for layer in range(4)]
    return pd.DataFrame(rows).assign(measure="top_score", low=0.0, high=1.0)


def drawn(*names, column="group"):
    _, ((axes,),) = charts.grid(1, 1)
    charts.lines(axes, curves(*names, column=column), "layer", column)
    return {line.get_label(): (to_hex(line.get_color()), line.get_linestyle()) for line in axes.lines}


def test_one_legend_lies_inside_the_figure_and_outside_every_panel():
    figure, (panels,) = charts.grid(1, 2)
    names = [f"a rather long name of a condition, number {index}" for index in range(7)]
    charts.lines(panels[0], curves(*names), "layer")
    charts.bars(panels[1], curves(names[0], "other"), "layer")
    figure.draw_without_rendering()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert [text.get_text() for text in legend.texts] == [*names, "other"]
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    assert not any(axes.get_legend() or box.overlaps(axes.get_tightbbox()) for axes in panels)


def test_a_thing_keeps_its_colour_in_any_order_and_company():
    with shared_palette({"thinking, lr=1": "thinking", "nonthinking, lr=1": "nonthinking"}):
        first, second = drawn("heads", "controls"), drawn("new", "controls", "heads", "thinking, lr=1")
    assert first.items() <= second.items()
    assert len({colour for colour, _ in second.values()}) == 4
    assert second["thinking, lr=1"] == drawn("thinking")["thinking"]


def test_what_is_tested_never_looks_like_a_control():
    looks = drawn("control") | drawn("needles", "ordinary text") | drawn("count", "orthogonal") | drawn("selected")
    assert looks["needles"] == looks["count"] == looks["selected"] != looks["control"]
    assert looks["ordinary text"] == looks["orthogonal"] == looks["control"]


def test_more_things_than_colours_still_look_different():
    assert len(set(drawn(*map(str, range(2 * len(COLOURS) + 1))).values())) == 2 * len(COLOURS) + 1


def test_axes_and_layers_are_named_without_being_asked():
    figure, ((axes,),) = charts.grid(1, 1)
    charts.lines(axes, curves(96, 48, column="window"), "layer", "window")
    charts.label(axes, "title")
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("layer", "top score")
    assert [axes.xaxis.get_major_formatter()(layer) for layer in (0, 2)] == ["emb.", "L2"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["window 48", "window 96"]


def test_heat_maps_of_one_quantity_share_a_scale_that_starts_at_chance():
    figure, ((weak, strong, noise),) = charts.grid(1, 3)
    charts.heatmap(weak, pd.DataFrame([[0.1, 0.3]]), quantity="T_h", chance=0.1)
    charts.heatmap(strong, pd.DataFrame([[0.0, 0.9]]), quantity="T_h", chance=0.1)
    charts.heatmap(noise, pd.DataFrame([[0.19, 0.21]]), quantity="B_h", chance=0.2)
    assert weak.images[0].get_clim() == strong.images[0].get_clim() == pytest.approx((0.1, 0.9))
    assert noise.images[0].get_clim() == pytest.approx((0.2, 0.4))
    figure.add_colour_bars()
    assert [axes.get_ylabel() for axes in figure.axes[3:]] == ["T_h (white is chance)", "B_h (white is chance)"]


def test_a_table_gives_each_number_its_quantity_and_its_n():
    rows = pd.DataFrame({"layer": [2.0], "measure": "exact_trace", "value": 0.5, "low": 0.4, "high": 0.6, "n": 1000})
    assert charts.readable(rows, ["layer"]).to_numpy().tolist() == [
        ["L2", "exact trace", "0.500 [0.400, 0.600]", "1,000"]
    ]
    assert charts.readable(rows, [], {"exact_trace": "share"})["quantity"].item() == "share"


@pytest.mark.parametrize(
    ("estimate", "text"),
    [((0.97, 0.94, 1.14), "97% [94, 100]"), ((0.998, np.nan, np.nan), "99.8%"), ((0, 0, 0.004), "0% [0, 0.4]")],
)
def test_a_share_in_a_sentence_is_never_rounded_to_all_or_beyond(estimate, text):
    assert wording.percent(pd.DataFrame([estimate], columns=["value", "low", "high"])) == text


def test_heat_maps_with_another_chance_get_another_scale():
    _, (panels,) = charts.grid(1, 2)
    for axes, needles in zip(panels, (2, 4), strict=True):
        charts.heatmap(axes, pd.DataFrame([[1 / needles] * needles]), top=1, quantity="share", chance=1 / needles)
    assert [axes.images[0].get_clim() for axes in panels] == [(0.5, 1), (0.25, 1)]


def test_the_numbers_of_classes_that_coincide_can_all_be_read():
    states = pd.DataFrame({"label": [*range(10)] * 2, "pc1": [-5] * 10 + [5] * 10, "pc2": 0.0})
    _, ((axes,),) = charts.grid(1, 1)
    charts.classes(axes, states, "pc1", "pc2")
    places = [text.get_position() for text in axes.texts]
    assert len(places) == 10 and min(math.dist(*pair) for pair in combinations(places, 2)) > 0.8
