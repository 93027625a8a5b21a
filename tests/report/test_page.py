import base64
import io
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from toylab.report import Attention, AttentionExample, Chart, Note, Section, Table, write_report
from toylab.report.fonts import small_fonts


def chart(name="accuracy", table="accuracy.csv"):
    figure = Figure(figsize=(3, 2), layout="constrained")
    figure.subplots().plot([0, 1], [0, 1])
    return Chart(name, "Accuracy", "Higher is better.", table, figure)


def page(folder, *blocks):
    return write_report(folder, "Report", [Section("results", "Results", blocks)]).read_text("utf-8")


def cells(html):
    return re.findall(r"<td[^>]*>(.*?)</td>", html)


def test_contents_link_to_the_sections_in_order(tmp_path):
    path = write_report(tmp_path / "new", "Report", [Section("b", "Größe", []), Section("a", "Heads", [])])
    html = path.read_text("utf-8")
    assert path == tmp_path / "new" / "report.html"
    assert re.findall(r'<a href="#(\w+)">(\w+)', html) == [("b", "Größe"), ("a", "Heads")]
    assert re.findall(r'<section id="(\w+)"', html) == ["b", "a"]


def test_only_a_warning_is_called_one(tmp_path):
    html = page(tmp_path, Note("Plain."), Note("Few examples.", warning=True))
    assert re.findall(r"Warning:</strong> (.*)</p>", html) == ["Few examples."]
    assert ">Plain.</p>" in html


def test_a_chart_is_embedded_and_links_only_to_files_beside_the_page(tmp_path):
    html = page(tmp_path, chart("top #1.5", table="a:b.csv"))
    (source,) = re.findall(r'src="(.*?)"', html)
    assert b"<svg" in base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
    assert 'alt="Accuracy. Higher is better."' in html
    assert re.findall(r'href="(.*?)"', html) == ["#results", "a%3Ab.csv", "figures/top%20%231.5.pdf"]
    assert (tmp_path / "figures" / "top #1.5.pdf").exists()
    assert not re.search(r"https?:|url\(|@import", html)


def test_the_pdf_has_truetype_fonts_and_no_date(tmp_path):
    page(tmp_path, chart())
    pdf = (tmp_path / "figures" / "accuracy.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert b"/CreationDate" not in pdf


def test_a_small_font_draws_what_the_whole_one_does_and_rare_letters_keep_the_whole():
    figure = Figure()
    texts = [figure.text(0, 0.2 * row, text) for row, text in enumerate(["Traffic AV 1,5 é", "Счёт", "$x^2$", "a"])]
    texts[-1].set_fontweight("bold")

    def pixels():
        image = io.BytesIO()
        figure.savefig(image, format="rgba")
        return image.getvalue()

    before = pixels()
    with small_fonts(figure):
        assert [text.get_fontproperties().get_file() is not None for text in texts] == [True, False, False, True]
        assert pixels() == before
    assert not any(text.get_fontproperties().get_file() for text in texts)


def test_the_same_blocks_give_the_same_page(tmp_path):
    assert page(tmp_path, chart()) == page(tmp_path, chart())


def test_a_chart_is_laid_out_once_and_settings_are_left_as_they_were(tmp_path):
    settings = {"pdf.fonttype": 3, "savefig.bbox": "tight", "figure.autolayout": True}
    block, draws = chart(), []
    layout = block.figure.get_layout_engine()
    block.figure.canvas.mpl_connect("draw_event", draws.append)
    with matplotlib.rc_context(settings):
        page(tmp_path, block)
        assert {key: matplotlib.rcParams[key] for key in settings} == settings
    assert len(draws) == 2  # the PDF and the SVG
    assert block.figure.get_layout_engine() is layout


def test_repeated_names_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"chart.*accuracy"):
        write_report(tmp_path, "Report", [Section("a", "A", [chart()]), Section("b", "B", [chart()])])
    with pytest.raises(ValueError, match=r"section.*heads"):
        write_report(tmp_path, "Report", [Section("heads", "A", [chart()]), Section("heads", "B", [])])
    assert not list(tmp_path.iterdir())


def test_missing_cells_read_no_data(tmp_path):
    rows = pd.DataFrame({"value": ["0.50", None, np.nan, pd.NA, "", "nan"]}, dtype=object)
    assert cells(page(tmp_path, Table("T", rows))) == ["0.50", "no data", "no data", "no data", "", "nan"]
    assert ">no data<" in page(tmp_path, Table("T", rows.iloc[:0]))


def test_a_named_index_is_shown(tmp_path):
    rows = pd.DataFrame({"head": ["L1H2"], "score": ["0.9"]}).set_index("head")
    assert cells(page(tmp_path, Table("T", rows))) == ["L1H2", "0.9"]


def test_only_whole_verdicts_get_badges_each_of_its_own_style(tmp_path):
    verdicts = ["holds", "does not hold", "undecided", "confounded"]
    html = page(tmp_path, Table("Claims", pd.DataFrame({"verdict": [*verdicts, "holds often"]})))
    badges = dict(re.findall(r'class="badge (\w+)">(.*?)<', html))
    assert list(badges.values()) == verdicts
    assert all(f".{style}::before" in html for style in badges)


def test_only_a_folded_table_sits_in_details(tmp_path):
    shown = Table("Shown", pd.DataFrame({"a": ["1"]}))
    folded = Table("Folded", pd.DataFrame({"a": ["2"]}), "all.csv", "Every head.", folded=True)
    (details,) = re.findall(r"<details.*?</details>", page(tmp_path, shown, folded), re.DOTALL)
    assert cells(details) == ["2"]
    assert "Every head." in details
    assert 'href="all.csv"' in details


def test_a_full_size_viewer_stays_under_two_megabytes(tmp_path):
    weights = np.random.default_rng(0).dirichlet(np.ones(290), size=(25, 32))
    example = AttentionExample("example", "a" * 290, np.arange(265, 290), weights, np.arange(10))
    assert len(page(tmp_path, Attention("viewer", [str(h) for h in range(32)], [example] * 3))) < 2_000_000


def test_workers_draw_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setattr("toylab.report.page.FIGURES_OF_A_WORKER", 1)
    written = []
    for workers in (1, 2):
        charts = [Chart(str(width), "", "", "a.csv", Figure(figsize=(width, 1))) for width in range(1, 5)]
        write_report(tmp_path, "Report", [Section("a", "A", charts)], written.append, workers)
    assert written[0] == written[1] and len(set(written[0].values())) == 5
