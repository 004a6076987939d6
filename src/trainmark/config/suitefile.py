"""Reading and writing a TOML suite file. Its keys are the flags' names."""

import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainmark.config.settings import (
    DATA_KEYWORDS,
    NAMED_RECIPES,
    PATH_SETTINGS,
    SETTINGS,
    Axes,
    Settings,
    is_path,
    model_path,
)
from trainmark.util.errors import UsageError, suggest
from trainmark.util.text import decode_text
from trainmark.workloads.external import HF, Origin

SUITE_FORMAT_VERSION = 1
MAX_SUITE_BYTES = 2**20
# tomllib's memory grows with the square of a key's parts.
MAX_KEY_PARTS = 32
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_KEY_PARTS}}}", re.M)
_EXAMPLES = {"criteria": 'min_host_throughput = 20000 and min_efficiency = "90%"'}


def read_suite(path: Path, kind: str = "suite") -> list[Axes]:
    """One set of axes for each `[[case]]`, or a single one for a file that has none."""
    table = read_table(path, kind)
    version = table.pop("format_version", SUITE_FORMAT_VERSION)
    if str(version).removesuffix(".0") not in map(str, range(1, SUITE_FORMAT_VERSION + 1)):
        raise UsageError(
            f"{path} has format_version {version!r:.20}, and this trainmark reads up to "
            f"{SUITE_FORMAT_VERSION}. Correct it, or upgrade trainmark."
        )
    cases = table.pop("case", None) or [{}]
    cases = [cases] if isinstance(cases, dict) else cases
    if not isinstance(cases, list) or not all(isinstance(case, dict) for case in cases):
        raise UsageError(f"In {path}, case is no table. Start each case with a line [[case]].")
    shared = _axes(table, path)
    own = [_axes(_normalised(case, path), path) for case in cases]
    if any("tag" in axes for axes in own):
        raise UsageError(f"In {path}, a tag is of the whole result. Move it above the first [[case]].")
    return [shared | axes for axes in own]


def read_table(path: Path, kind: str) -> dict[str, Any]:
    """A TOML file, with its keys in lower case and with underscores."""
    return _normalised(_load(path, kind), path)


def suite_text(settings: Settings) -> str:
    """Its paths are absolute, so that the file may lie anywhere."""
    import tomli_w  # only here, since a vendor's image that runs trainmark in place may lack it

    table = settings.given()
    for name in table.keys() & set(PATH_SETTINGS):
        if table[name] not in DATA_KEYWORDS and not table[name].startswith("~"):
            table[name] = str(Path(table[name]).absolute())
    if settings.model:
        table["model"] = _model_from(Path.cwd(), settings.model)
    return tomli_w.dumps({"format_version": SUITE_FORMAT_VERSION} | table)


def read_text_file(path: Path, kind: str) -> str:
    """In whatever encoding and with whatever line ends it was saved."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SUITE_BYTES + 1)
    except IsADirectoryError:
        remedy = "Name the file" if kind in ("host", "criteria") else f"For images, write --data {path}"
        raise UsageError(f"{path} is a folder, not a {kind} file. {remedy}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read the {kind} file {path}: {error.strerror}. Check its path.") from None
    if len(content) > MAX_SUITE_BYTES:
        raise UsageError(
            f"{path} is over the limit of 1 MiB for a {kind} file. Check that it is the right file."
        )
    return decode_text(content)


def _load(path: Path, kind: str) -> dict[str, Any]:
    text, example = read_text_file(path, kind), _EXAMPLES.get(kind, 'devices = [1, 2] and precision = "fp32"')
    if _DEEP_KEY.search(text):
        raise UsageError(
            f"{path} has a key of over {MAX_KEY_PARTS} dotted parts. Write lines such as {example}."
        )
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Write lines such as {example}.") from None


def _normalised(table: dict[str, Any], path: Path) -> dict[str, Any]:
    normalised = {}
    for key, value in table.items():
        name = key.strip().lower().lstrip("-").replace("-", "_")
        if name in normalised:
            raise UsageError(f"{path} sets {name} twice. Remove one, or list both values in one.")
        normalised[name] = value
    return normalised


def _axes(table: dict[str, Any], path: Path) -> Axes:
    axes = {}
    for name, value in table.items():
        if name not in SETTINGS:
            raise UsageError(
                f"{path} has the unknown setting {name[:60]!r}. {suggest(name, [*SETTINGS, 'case'])}"
            )
        texts = as_texts(name, value)
        if name in PATH_SETTINGS and texts:
            axes[name] = [entry for text in texts for entry in _path_entries(name, text, path)]
        elif name == "model":
            axes[name] = [
                _model_from(path.parent, each) for each in SETTINGS[name].parse(texts, f"In {path}, model")
            ]
        else:
            axes[name] = SETTINGS[name].parse(texts, f"In {path}, {name}")
    return axes


def as_texts(name: str, value: object) -> list[str]:
    """A setting's value or list of values, for `Setting.parse`. A list of a command's words is one text."""
    if name == "tag" and isinstance(value, Mapping):
        return [f"{key}={each}" for key, each in _flat(value)]
    if not isinstance(value, list):
        return [str(value)]
    texts = list(map(str, value))
    return [shlex.join(texts)] if name in ("container", "launcher_options") else texts


def _flat(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads a key with dots as tables within tables."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", "" if value is None else value


def _model_from(folder: Path, model: str) -> str:
    """With its file or folder taken from `folder`. Any other name after hf: is the Hub's."""
    own, origin = model_path(model), Origin.of(model)
    if not own or own.startswith("~") or folder == Path():
        return model
    if origin.is_file:
        return f"{folder / own}:{origin.name}"
    return f"{HF}:{folder / own}" if own.startswith(".") or is_path(str(folder / own)) else model


def _path_entries(name: str, text: str, path: Path) -> list[str]:
    """A relative path starts from the suite file, so that the file works from any directory."""
    beside = str(path.parent / text)
    keywords: tuple[str, ...] = NAMED_RECIPES if name == "recipe" else DATA_KEYWORDS
    if text.strip() and text.lower() not in keywords and is_path(beside):
        return [beside]
    entries = SETTINGS[name].parse([text], f"In {path}, {name}")
    if name == "python":  # a bare name is a command
        keywords = tuple(
            entry.lower() for entry in entries if "/" not in entry and not is_path(str(path.parent / entry))
        )
    return [
        entry if entry.startswith(("~", "hf:")) or entry.lower() in keywords else str(path.parent / entry)
        for entry in entries
    ]
