"""Small copies of fonts, for saving many PDFs.

Matplotlib embeds only the letters that a PDF uses, but it takes a whole font apart for that, each time. That costs more
than drawing the figure. A copy with only the usual letters gives the same PDF at once.
"""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import matplotlib
from filelock import FileLock
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.text import Text

from toylab.files import write_atomically

USUAL_LETTERS = (*range(0x20, 0x100), *range(0x2010, 0x2027), 0x2192, 0x21B5, 0x2212, 0x2423)
"""Latin-1 and punctuation; an arrow; the minus sign; and the marks that stand for white space."""


@contextmanager
def small_fonts(figure: Figure) -> Iterator[None]:
    """Within this, each text has the small copy of its font, if that serves it."""
    styles = {text: text.get_fontproperties() for text in figure.findobj(Text)}
    copies = {text: copy for text in styles if (copy := _copy_for(text))}
    try:
        for text, copy in copies.items():
            text.set_fontproperties(styles[text])  # It takes a copy, which is then ours to change.
            text.get_fontproperties().set_file(copy)
        yield
    finally:
        for text in copies:
            text.set_fontproperties(styles[text])


def _copy_for(text: Text) -> Path | None:
    """None for a text with rarer letters, or that may be mathematics."""
    letters = set(text.get_text()) - {"\n"}
    if not letters or "$" in letters or matplotlib.rcParams["pdf.use14corefonts"]:
        return None
    font = Path(findfont(text.get_fontproperties()))
    if font.suffix != ".ttf":
        return None
    copy, its_letters = _small_copy(font)
    return copy if letters <= its_letters else None


@cache
def _small_copy(font: Path) -> tuple[Path, set[str]]:
    """It is kept beside matplotlib's own list of fonts."""
    name = hashlib.sha256(font.read_bytes() + repr(USUAL_LETTERS).encode()).hexdigest()[:16]
    copy = Path(matplotlib.get_cachedir()) / f"toylab-{name}.ttf"
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            write_atomically(copy, _subset(font))
    return copy, set(map(chr, get_font(copy).get_charmap()))


def _subset(font: Path) -> bytes:
    from fontTools import subset

    options = subset.Options(
        glyph_names=True, recommended_glyphs=True, notdef_outline=True, layout_scripts=["DFLT", "latn.dflt"]
    )
    options.drop_tables += ["FFTM", "MATH"]
    subsetter, contents = subset.Subsetter(options), io.BytesIO()
    subsetter.populate(unicodes=USUAL_LETTERS)
    with subset.load_font(font, options) as opened:
        subsetter.subset(opened)
        opened.save(contents)
    return contents.getvalue()
