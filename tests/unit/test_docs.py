import re
from pathlib import Path

import pytest
from source_messages import SOURCE, codes_in

from trainmark.analysis.diagnosis import advice
from trainmark.config.criteria import read_criteria
from trainmark.config.matrix import expand
from trainmark.config.settings import TRAINING_SETTINGS, settings_of
from trainmark.config.suitefile import read_suite
from trainmark.runners.accept.checks import CHECKS as ACCEPT_CHECKS
from trainmark.runners.accept.checks import METRICS
from trainmark.spec.frameworks import FRAMEWORKS
from trainmark.spec.outcome import REMEDIES
from trainmark.spec.parity import CHECKS

PROJECT = Path(__file__).parents[2]
WARNING_CODES = sorted({code for file in SOURCE.rglob("*.py") for code in codes_in(file)})


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        (
            "bench.md frameworks.md clusters.md kubernetes.md",
            [each.flag for each in settings_of(None) if each.name not in TRAINING_SETTINGS],
        ),
        ("frameworks.md", [*FRAMEWORKS, *(check.name for check in CHECKS)]),
        ("training.md", [each.flag for each in settings_of(None) if each.name in TRAINING_SETTINGS]),
        ("reference.md", list(REMEDIES)),
        ("reference.md", WARNING_CODES),
        (
            "reference.md",
            [code for name, code in vars(advice).items() if name.isupper() and type(code) is str],
        ),
    ],
)
def test_every_flag_and_code_is_documented(pages, names):
    text = "".join((PROJECT / "docs" / page).read_text() for page in pages.split())
    assert names and [name for name in names if f"`{name}`" not in text] == []


def test_the_codes_of_every_package_are_found():
    one_of_each = (
        "drift only_warmup implausible_speedup no_rdma no_login slow_link stall bad_images fast_path_failed"
    )
    assert set(one_of_each.split()) <= set(WARNING_CODES)


def test_the_example_suite_reads():
    [example] = re.findall(r"```toml\n(.*?)```", (PROJECT / "docs/bench.md").read_text(), re.S)
    Path("example.toml").write_text(example)
    assert len(expand(read_suite(Path("example.toml")), {})) == 8


def test_the_example_criteria_read():
    [example] = re.findall(r"```toml\n(.*?)```", (PROJECT / "docs/accept.md").read_text(), re.S)
    Path("contract.toml").write_text(example)
    minimums = read_criteria(Path("contract.toml"), METRICS).minimums
    assert [limit.minimum for limit in minimums.values()] == [600, 20000, 300, 0.9]


def test_every_check_and_metric_of_accept_is_documented():
    text = "".join(page.read_text() for page in PROJECT.glob("docs/accept*.md"))
    names = [*METRICS, *(check.name for check in ACCEPT_CHECKS)]
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "page", [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_links_lead_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
