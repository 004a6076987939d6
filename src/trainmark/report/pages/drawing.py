"""Charts as pictures, by Matplotlib, in the page's colours."""

import contextlib
import functools
import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure

from trainmark.report.pages.blocks import Chart
from trainmark.util.units import printable

# On light paper, and on dark. The first series follow Okabe and Ito's palette for colour-blind readers.
_SERIES = [
    ("#0072b2", "#58aef0"),
    ("#d55e00", "#ff8f4d"),
    ("#009e73", "#3fcf9f"),
    ("#c0629a", "#ee9ccb"),
    ("#c99400", "#f0c24b"),
    ("#6a51c9", "#ab9bff"),
    ("#3fa9d6", "#9fe0f7"),
    ("#8a5a3c", "#c9a089"),
    ("#6b8e23", "#b3d465"),
    ("#5f6b7a", "#aab6c4"),
]
COLOURS = {
    "paper": ("#ffffff", "#11151b"),
    "panel": ("#f3f5f8", "#1b212a"),
    "rule": ("#dde2e8", "#2e3642"),
    "muted": ("#59636e", "#9aa5b1"),
    "ink": ("#1c2127", "#e6eaef"),
    "good": ("#1a7f37", "#4cc66a"),
    "warning": ("#9a6700", "#e3b341"),
    "bad": ("#cf222e", "#ff7b72"),
    **{f"series-{index}": shades for index, shades in enumerate(_SERIES)},
}
LIGHT = {name: light for name, (light, _) in COLOURS.items()}

_WIDTH_IN = 10.0
NARROW_IN = 4.0  # on a phone, its text is then 11 px high
_TITLE_IN = 0.35
_DPI = 160
_MAX_PIXELS = 30_000  # of a side
_CHINESE_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans SC", "Source Han Sans SC", "PingFang SC"),
    *("Hiragino Sans GB", "Microsoft YaHei", "SimHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei"),
)
_SVG = "http://www.w3.org/2000/svg"
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a dollar in a user's text is a dollar
    "svg.fonttype": "none",  # text stays text
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.facecolor": "none",
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
    "text.color": LIGHT["ink"],
    **dict.fromkeys(("axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), LIGHT["muted"]),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), LIGHT["rule"]),
}


def series_colour(index: int) -> str:
    return _SERIES[index % len(_SERIES)][0]


@functools.cache
def chinese_fonts() -> list[str]:
    def known() -> list[str]:
        installed = {font.name for font in font_manager.fontManager.ttflist}
        return [name for name in _CHINESE_FONTS if name in installed]

    # Matplotlib lists the fonts once, and so misses one that was installed to answer our message.
    for path in [] if known() else font_manager.findSystemFonts():
        if re.search("CJK|SourceHan|NotoSansSC|wqy", path):
            with contextlib.suppress(OSError, RuntimeError):
                font_manager.fontManager.addfont(path)
    return known()


@contextlib.contextmanager
def _figure(height_in: float, salt: str, width_in: float = _WIDTH_IN) -> Iterator[Figure]:
    """The user's own matplotlibrc has no say. `salt` keeps an SVG's ids apart, and the same in each run."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    own = {"font.family": ["DejaVu Sans", *chinese_fonts()[:1], "sans-serif"], "svg.hashsalt": salt}
    with matplotlib.style.context(["default", _STYLE | own]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # whoever shows an SVG has fonts of their own
        yield Figure((width_in, height_in), layout="constrained")


def picture(charts: list[Chart], form: str) -> bytes:
    """One under the other, each with its title."""
    heights, content = [chart.height_in + _TITLE_IN for chart in charts], io.BytesIO()
    with _figure(sum(heights), charts[0].name) as figure:
        parts = figure.subfigures(len(charts), squeeze=False, height_ratios=heights)
        for chart, part in zip(charts, parts.flat, strict=True):
            part.suptitle(chart.title, x=0.005, ha="left", fontweight="bold", fontsize=11)
            chart.draw(part)
        undated = {"Date": None} if form == "svg" else None
        figure.savefig(content, format=form, dpi=min(_DPI, _MAX_PIXELS / sum(heights)), metadata=undated)
    return content.getvalue()


def inline_svg(chart: Chart, is_narrow: bool = False) -> str:
    """An element that takes its colours and its font from the page. A phone shows the narrow one."""
    content, kind = io.BytesIO(), "narrow" if is_narrow else "wide"
    with _figure(chart.height_in, f"{chart.name} {kind}", NARROW_IN if is_narrow else _WIDTH_IN) as figure:
        chart.draw(figure)
        figure.savefig(content, format="svg", transparent=True)
    drawn = ElementTree.fromstring(content.getvalue())
    attributes = {"class": kind, "role": "img", "aria-label": printable(chart.title)}
    root = ElementTree.Element("svg", attributes, viewBox=drawn.attrib["viewBox"])
    # Its metadata has addresses, and its style sheet would apply to the whole page.
    root.extend(
        each for each in drawn if each.find(f"{{{_SVG}}}style") is None and "metadata" not in each.tag
    )
    variables = {light: f"var(--{name})" for name, light in LIGHT.items()}
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if element.tag == "g":
            element.attrib.pop("id", None)
        if style := element.get("style"):
            style = re.sub(r"font-family: [^;]*;?", "", style)
            style = re.sub("#[0-9a-f]{6}", lambda found: variables.get(found[0], found[0]), style)
            element.set("style", style)
    return ElementTree.tostring(root, encoding="unicode")
