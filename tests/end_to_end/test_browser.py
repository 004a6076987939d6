"""The HTML page, in Chromium."""

import io
import shutil
from pathlib import Path

import pytest
import verdicts
from commands import trainmark
from nights import night, planned
from records import environment
from studies import case, diagnosed, stored, study

from trainmark.analysis.cost import Pricing
from trainmark.report.acceptance import outputs
from trainmark.report.pages import formats
from trainmark.report.pages.formats import PageOptions
from trainmark.runners.accept.checks import CHECKS

MARKUP = (
    "</svg></title><img src=x onerror=\"document.title='run'\"><script>alert(1)</script>&amp; $x^$ {{7*7}}"
)
TRAINED = Path(__file__).parents[1] / "fixtures/format-1/trained"
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
WHITE = "rgb(255, 255, 255)"
# What a reader would not see whole, or could not read.
FAULTS = """smallest => {
    document.querySelectorAll("details").forEach(each => each.open = true);
    const all = selector => [...document.querySelectorAll(selector)].filter(each => each.checkVisibility());
    const leaves = (inner, outer) => {
        const [a, b] = [inner.getBoundingClientRect(), outer.getBoundingClientRect()];
        return a.left < b.left - 2 || a.right > b.right + 2;
    };
    const size = text => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a;
    return [
        ...all("td, th, svg, pre, dd, li").filter(each => leaves(each, document.querySelector("main"))),
        ...all("td, th, pre").filter(each => each.scrollWidth > each.clientWidth + 2),
        ...all("svg text").filter(each => leaves(each, each.ownerSVGElement) || size(each) < smallest),
    ].map(each => `${each.closest("section").id} ${each.tagName}: ${each.textContent.slice(0, 60)}`);
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a file offline. The test fails if the page asks for anything else, or complains."""
    context, strays = browser.new_context(offline=True), []

    def open_page(path):
        page, address = context.new_page(), path.absolute().as_uri()
        page.on("request", lambda request: request.url == address or strays.append(request.url))
        for event in ("console", "pageerror", "dialog"):  # a request that the page's policy blocks is logged
            page.on(event, lambda happening: strays.append(happening))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert strays == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    host = environment(gpus=4, name=MARKUP)
    stored(folder / "out", [0.1, 0.11, 0.12], host, devices=[1, 4], precision=["fp32", "bf16"], min_rate=1e6)
    flags = ("--out", folder / "page.html", "--price", "2", "--title", MARKUP, "--currency", MARKUP)
    trainmark("report", folder / "out", TRAINED, *flags)
    return folder / "page.html"


@pytest.fixture(scope="module")
def pages(report):
    """One of each kind."""
    folder = report.parent
    diagnosed(folder / "diagnosed", [(0.0, 0.1), (0.0, 0.2)], 0.25, link=1e9)
    trainmark("report", folder / "diagnosed", "--out", folder / "diagnosis.html")
    sweep = planned()
    nights = [night(day, 1 - 0.1 * (day > 6) + day % 2 / 500, sweep, folder / f"n{day}") for day in range(10)]
    trainmark("history", *nights, "--out", folder / "history.html")
    titles = verdicts.TITLES | {each.name: each.title for each in CHECKS}  # no fewer columns than a real run
    names = [f"gpu-{number}.rack-7.datacentre.example.org" for number in range(12)]
    made = {
        "en": verdicts.verdict(titles=titles),
        "zh": verdicts.verdict(12, names=names, devices=2, gemm=400),
    }
    for language, verdict in made.items():
        (folder / f"accept-{language}.html").write_text(
            outputs.text(verdict, folder, "html", language), "utf-8"
        )
    return {each.stem: each for each in folder.glob("*.html")}


def style(page, selector, name):
    return page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")


def test_the_verdict_and_warnings_come_first_and_every_chart_shows(show, report):
    page = show(report)
    assert page.locator("section").evaluate_all("all => all.map(each => each.id)") == [
        *("verdict", "acceptance", "warnings", "throughput", "side-by-side", "step-time", "training"),
        *("cost", "environment", "reproduce"),
    ]
    assert "Acceptance failed" in page.inner_text("#verdict") and "3,636" in page.inner_text("#throughput")
    heights = [chart.bounding_box()["height"] for chart in page.locator("figure svg:visible").all()]
    assert len(heights) == 5 and min(heights) > 150
    assert page.locator("#throughput use").first.bounding_box() is not None
    assert "projected" in page.inner_text("#cost") and "target 20%" in page.text_content("#training svg.wide")


def test_markup_in_a_host_name_stays_text(show, report):
    page = show(report)
    assert MARKUP in page.inner_text("#environment") and page.title() == page.inner_text("h1") == MARKUP
    assert page.locator("img, script").count() == 0


def test_markup_in_a_chart_stays_text(show):
    names = ["<script>alert(1)</script> $x^$", "_\x00\udcff</text><img src=x>"]
    made = study(*(case(100, devices=count, device_name=name) for name in names for count in (1, 2)))
    Path("page.html").write_text(
        formats.text(made, "html", PageOptions("zh", None, Pricing(), names)), "utf-8"
    )
    page = show(Path("page.html"))
    legend = page.text_content("#throughput svg.wide")
    assert names[0] in legend and "</text><img src=x>" in legend and "加速比" in legend
    assert page.locator("img, script").count() == 0 and page.get_attribute("html", "lang") == "zh-Hans"


def test_dark_reaches_the_charts_and_print_is_light_and_whole(show, report):
    page = show(report)
    light_text = style(page, "svg text", "fill")
    assert (
        style(page, "body", "backgroundColor") == WHITE and not page.locator("details td").first.is_visible()
    )
    page.emulate_media(color_scheme="dark")
    assert style(page, "body", "backgroundColor") != WHITE and style(page, "svg text", "fill") != light_text
    page.emulate_media(media="print")
    assert style(page, "body", "backgroundColor") == WHITE and style(page, "svg text", "fill") == light_text
    assert page.locator("details td").first.evaluate("cell => cell.checkVisibility()")


@pytest.mark.parametrize("name", ["page", "diagnosis", "history", "accept-en", "accept-zh"])
def test_nothing_is_cut_or_tiny_on_a_phone_or_a_sheet_of_a4(show, pages, name):
    page = show(pages[name])
    for media, width, smallest in (("screen", 390, 10), ("print", 688, 8)):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate(FAULTS, smallest) == [], media
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg:visible").count() == page.locator("figure").count() > 0


@pytest.mark.parametrize("width", [390, 800])
def test_the_throughput_is_in_view_however_wide_its_table(show, report, width):
    page = show(report)
    page.set_viewport_size({"width": width, "height": 800})
    cell = page.locator("#throughput td.main").nth(1)
    box = cell.bounding_box()
    assert cell.inner_text() == "3,636" and 0 < box["x"] < box["x"] + box["width"] < width


def test_a_diagnosis_is_drawn_with_its_projection_marked(show, pages):
    page = show(pages["diagnosis"])
    names = ("ladder", "time", "projection")
    assert [page.locator(f"#{name} svg:visible").count() for name in names] == [1, 1, 1]
    assert "not measured" in page.inner_text("#projection h2")
    assert "Rank 1 computes 2.00 times as long" in page.inner_text("#advice li")


def test_bars_are_to_scale_on_a_phone_and_none_is_cut(show, pages):
    page = show(pages["diagnosis"])
    page.set_viewport_size({"width": 390, "height": 800})
    bars = page.locator("#ladder svg:visible path[style*='fill: var(--series']")
    widths = bars.evaluate_all("all => all.map(each => each.getBoundingClientRect().width)")
    drawn = [10_000 * each / max(widths) for each in widths]
    assert drawn == pytest.approx([4115, 909.1, 10_000, 0, 909.1, 400], 0.01)
    assert page.text_content("#ladder svg:visible").count("far beyond the scale") == 1


@pytest.mark.parametrize(
    ("name", "paper", "first", "signed"),
    [
        (
            "accept-en",
            "A4",
            ["Acceptancefailed", "NodeName=node04State=DRAIN"],
            ["Notesandsignatures", "Dateofsigning"],
        ),
        ("accept-zh", "Letter", ["12/12", "2026-03-02"], ["2026-03-02"]),
    ],
)
def test_a_verdict_prints_whole_with_its_signatures_on_one_sheet(show, pages, name, paper, first, signed):
    page = show(pages[name])
    read = pytest.importorskip("pypdf").PdfReader(io.BytesIO(page.pdf(format=paper))).pages
    sheets = ["".join(each.extract_text().split()) for each in read]
    assert all(words in sheets[0] for words in first)
    assert any(all(words in sheet for words in signed) for sheet in sheets[1:])
    serials = page.locator("#inventory details").first.locator("td:nth-child(4)").all_text_contents()
    assert len(serials) >= 24 and all(serial in "".join(sheets) for serial in serials)  # folded on a screen
    page.emulate_media(media="print")
    assert style(page, ".grid td.bad", "printColorAdjust") == "exact"
    assert style(page, ".grid td.bad", "backgroundColor") == "rgb(207, 34, 46)"
