import html
import json
import re

import numpy as np
import pytest
from report.browser import rendered_dom
from support import random_model, small_data, task_of

from toylab.errors import UserError
from toylab.study.views import head_map, view_attention
from toylab.subject import Head, Read, Subject
from toylab.subject.toy import ToyBackend

READER = """<script>
window.addEventListener("load", () => {
  const seen = [...document.querySelectorAll("iframe")].map((frame) => ({
    query: frame.contentDocument.querySelector("[name=query]").value,
    head: frame.contentDocument.querySelector("[name=head]").value,
    fits: frame.clientHeight >= frame.contentDocument.body.offsetHeight && frame.style.height.endsWith("px"),
  }));
  document.querySelector("pre").textContent = JSON.stringify([seen, document.images[0].naturalWidth > 0]);
});
</script><pre></pre>"""


@pytest.fixture(scope="module")
def model():
    task = task_of(small_data())
    example = next(example for example in task.examples("evaluation") if example.labels["count"] == 5)
    return Subject(ToyBackend(random_model(task.vocabulary))), task, example


def test_the_viewer_holds_the_named_heads_rows(model):
    subject, _, example = model
    (view,) = view_attention(*model, heads=[Head(3, 2), (1, 4)], queries="item_query").examples
    rows = subject.run([example], {"rows": Read("attention", "item_query", 3)})["rows"]
    np.testing.assert_allclose(view.weights[:, 0], rows[0, :, 1].detach(), atol=1e-6)
    assert view.marked == example.positions("needle")


@pytest.mark.parametrize(("options", "message"), [({"heads": [(0, 1)]}, "no head L0H1"), ({"queries": "x"}, "no span")])
def test_a_view_of_nothing_is_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        view_attention(*model, **options)


def test_a_head_map_averages_examples_and_shows_a_sign():
    (image,) = head_map([[[1, -3]], [[np.nan, -1]]]).axes[0].images
    assert image.get_array().tolist() == [[1, -2]] and image.get_clim() == (-2, 2)


def test_several_views_work_on_one_page(model, tmp_path):
    example = model[2]
    views = [view_attention(*model, [Head(2, 3)]), view_attention(*model, queries="answer_query"), head_map([[1]])]
    (tmp_path / "cells.html").write_text("".join(view._repr_html_() for view in views) + READER, "utf-8")
    (record,) = re.findall(r"<pre>(.*)</pre>", rendered_dom(tmp_path / "cells.html"))
    (trace, answer), image_loads = json.loads(html.unescape(record))
    assert trace == {"query": f"Query: <Sep> at position {example.ends('item_query')[2]}", "head": "L2H3", "fits": True}
    assert answer["query"].endswith(f" {example.ends('answer_query')[0]}") and answer["head"] == "L1H1" and image_loads
