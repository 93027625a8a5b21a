"""Chromium starts once: a script added to the page works the controls and records what a reader would see."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from report.browser import rendered_dom

from toylab.report import Attention, AttentionExample, Chart, Note, Section, Table, write_report

HOSTILE = "\"'></script></title><img src=x onerror=document.body.remove()><Think>&amp;{{7*7}}<!--"
HEADS = ["L1H1", "L1H2", HOSTILE]

random = np.random.default_rng(0)
FIRST = AttentionExample(
    HOSTILE, ["a", " ", "\n", HOSTILE, "<Think>", "é"], [3, 4, 5], random.dirichlet([1] * 6, (3, 3)), [0, 2]
)
SECOND = AttentionExample("second", list("wxyz"), [1, 3], random.dirichlet([1] * 4, (2, 3)), [1])
FAINT = AttentionExample("faint", "a" * 1001, [1000], np.array([[[5e-6] * 1000 + [0.995]]]), range(1000))
DIVERGED = AttentionExample("diverged", "ab", [1], np.full((1, 1, 2), np.nan), [0])

READER = """
window.addEventListener("load", () => {
  const [viewer, other] = document.querySelectorAll(".attention");
  const token = (position) => viewer.querySelector(".tokens").children[position];
  const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
  const choose = (root, name, index) => {
    const select = root.querySelector(`select[name=${name}]`);
    select.selectedIndex = index;
    select.dispatchEvent(new Event("change"));
  };
  const press = (key) => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key }));
  const look = (root) => ({
    ...Object.fromEntries([...root.querySelectorAll("output")].map((output) => [output.name, output.value])),
    tokens: [...root.querySelector(".tokens").children].map((cell) => ({
      text: cell.textContent,
      title: cell.title,
      background: getComputedStyle(cell).backgroundColor,
      outlined: getComputedStyle(cell).borderTopColor !== "rgba(0, 0, 0, 0)",
      chosen: cell.ariaPressed === "true",
    })),
  });

  const seen = { opened: look(viewer), otherOpened: look(other) };
  seen.title = document.title;
  seen.texts = texts("h1, h2, h3, nav a, summary, .note, th, td.prose, option, .table .caption");
  seen.images = [...document.images].map((image) => ({ alt: image.alt, width: image.naturalWidth }));
  seen.overflows = [document.documentElement, document.querySelector(".scroll")].map(
    (node) => node.scrollWidth > node.clientWidth,
  );
  choose(viewer, "head", 2);
  seen.afterHead = look(viewer);
  token(3).click();
  seen.afterClick = look(viewer);
  token(3).focus();
  press("ArrowLeft"); // already at the first query
  press("ArrowRight");
  seen.afterKeys = look(viewer);
  token(0).dispatchEvent(new MouseEvent("mouseenter"));
  seen.afterHover = look(viewer);
  choose(viewer, "example", 1);
  seen.afterExample = look(viewer);
  seen.otherAfterAll = look(other);
  choose(other, "example", 1);
  seen.diverged = look(other);

  const record = document.createElement("pre");
  record.textContent = JSON.stringify(seen);
  document.documentElement.append(record);
});
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    blocks = [
        Note(HOSTILE),
        Chart("chart", HOSTILE, HOSTILE, "chart.csv", Figure(figsize=(2, 1))),
        Table("wide", pd.DataFrame([["0.50 [0.40, 0.60]"] * 40])),
        Table(HOSTILE, pd.DataFrame({HOSTILE: [HOSTILE]}), caption=HOSTILE, folded=True),
        Attention(HOSTILE, HEADS, [FIRST, SECOND], first_head="L1H2"),
        Attention("other", ["L1H1"], [FAINT, DIVERGED]),
    ]
    path = write_report(tmp_path_factory.mktemp("report"), HOSTILE, [Section(HOSTILE, HOSTILE, blocks)])
    path.write_text(path.read_text("utf-8").replace("</body>", f"<script>{READER}</script></body>"), "utf-8")
    (record,) = re.findall(r"<pre>(.*)</pre>", rendered_dom(path))
    return json.loads(html.unescape(record))


def last_number(text):
    return float(text.split()[-1])


def opacity(colour):
    channels = re.findall(r"[\d.]+", colour)
    return float(channels[3]) if len(channels) == 4 else 1.0


@pytest.mark.parametrize(
    ("moment", "example", "query", "head"),
    [
        ("opened", FIRST, 2, 1),
        ("afterHead", FIRST, 2, 2),
        ("afterClick", FIRST, 0, 2),
        ("afterKeys", FIRST, 1, 2),
        ("afterExample", SECOND, 1, 2),
    ],
)
def test_the_viewer_shows_the_chosen_row_of_weights(seen, moment, example, query, head):
    view, row = seen[moment], example.weights[query, head]
    tokens = view["tokens"]
    assert [last_number(token["title"]) for token in tokens] == pytest.approx(row, abs=7e-5)
    assert [opacity(token["background"]) for token in tokens] == pytest.approx(row / row.max(), abs=0.005)
    assert [i for i, token in enumerate(tokens) if token["chosen"]] == [example.queries[query]]
    assert [i for i, token in enumerate(tokens) if token["outlined"]] == example.marked
    assert last_number(view["query"]) == example.queries[query]
    assert last_number(view["marked"]) == pytest.approx(row[example.marked].sum(), abs=1e-4)
    assert last_number(view["largest"]) == pytest.approx(row.max(), abs=7e-5)


def test_hovering_shows_the_weight(seen):
    assert seen["afterHover"]["hovered"] == f"a at position 0: {FIRST.weights[1, 2, 0]:.4f}"


def test_tokens_show_literally_and_whitespace_is_visible(seen):
    texts = [token["text"] for token in seen["opened"]["tokens"]]
    assert texts == ["a", "␣", "↵", HOSTILE.replace(" ", "␣"), "<Think>", "é"]


def test_hostile_text_stays_text(seen):
    assert seen["title"] == HOSTILE
    # The page, contents and section titles; note; chart; the table's four texts; the viewer's three.
    assert [text.strip() for text in seen["texts"]].count(HOSTILE) == 3 + 1 + 1 + 4 + 3
    assert [image["alt"] for image in seen["images"]] == [f"{HOSTILE}. {HOSTILE}"]


def test_the_chart_loads(seen):
    assert seen["images"][0]["width"] == 2 * 96


def test_a_wide_table_scrolls_and_the_page_does_not(seen):
    assert seen["overflows"] == [False, True]


def test_viewers_are_independent(seen):
    assert seen["otherAfterAll"] == seen["otherOpened"]


def test_tiny_weights_are_not_rounded_away(seen):
    assert seen["otherOpened"]["tokens"][0]["title"].endswith("< 0.0001")
    assert seen["otherOpened"]["marked"].endswith("0.0050")


def test_nan_weights_read_no_data(seen):
    view = seen["diverged"]
    assert view["marked"].endswith("no data")
    assert [token["title"].split(": ")[1] for token in view["tokens"]] == ["no data"] * 2
    assert [opacity(token["background"]) for token in view["tokens"]] == [0, 0]
