"""JUnit XML, which CI systems show as a list of tests."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

# XML 1.0 cannot hold these even as references.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}

Problem = Literal["failure", "error", "skipped"] | None


@dataclass(frozen=True)
class JUnitCase:
    group: str  # CI systems show it as the test's class
    name: str
    problem: Problem = None
    message: str = ""


def render(name: str, cases: list[JUnitCase], properties: Mapping[str, str], started: str | None) -> str:
    """One test suite. `started` is in ISO 8601."""
    problems = Counter[str | None](case.problem for case in cases)
    counts = {"tests": str(len(cases))} | {key: str(problems[tag]) for key, tag in _COUNTED.items()}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": name, **counts})
    if started:
        suite.set("timestamp", started)
    listed = ElementTree.SubElement(suite, "properties")
    for key, value in properties.items():
        ElementTree.SubElement(listed, "property", name=key, value=value)
    seen = Counter[tuple[str, str]]()
    for case in cases:
        seen[case.group, case.name] += 1  # CI systems merge tests of one name, so a pass could hide a failure
        title = case.name + (f" #{count}" if (count := seen[case.group, case.name]) > 1 else "")
        element = ElementTree.SubElement(suite, "testcase", classname=case.group, name=title)
        if case.problem:
            ElementTree.SubElement(element, case.problem, message=case.message).text = case.message
        elif case.message:
            ElementTree.SubElement(element, "system-out").text = case.message
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_FORBIDDEN.sub(chr(0xFFFD), text)}\n'
