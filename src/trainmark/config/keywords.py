"""Reading Python keywords. Each becomes the text of its flag, so that the same readers check both."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from trainmark.config import values
from trainmark.config.settings import SETTINGS, Axes, Setting, settings_of
from trainmark.config.suitefile import as_texts
from trainmark.util.errors import UsageError, nearest
from trainmark.util.files import expand_home

# Beyond every limit on a sweep or a list, so that an endless iterable is refused like a long one.
_MAX_ITEMS = 10_001


def read_keywords(
    command: str, keywords: Mapping[str, object], others: Iterable[str]
) -> tuple[Axes, list[str]]:
    """The values to sweep, and the flags that ask for the same. `others` are further keywords."""
    refuse_unknown(command, keywords, [*(each.name for each in settings_of(command)), *others])
    axes, flags = {}, []
    for name, value in keywords.items():
        if value is not None:
            setting, texts = SETTINGS[name], as_texts(name, _plain(name, value))
            axes[name] = setting.parse(texts, name)
            for text in texts if setting.is_repeated else [(" " if setting.is_text else ",").join(texts)]:
                flags += [f"{setting.flag}={text}"] if text.startswith("-") else [setting.flag, text]
    return axes, flags


def refuse_unknown(function: str, keywords: Iterable[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            remedy = f"Its keywords are the names of the flags: see help(trainmark.{function})."
            if function in ("bench", "train") and name in SETTINGS:
                remedy = f"It is for trainmark.{'train' if function == 'bench' else 'bench'}()."
            elif match := nearest(name, known):
                remedy = f"Did you mean {match}?"
            raise UsageError(f"trainmark.{function}() has no keyword {name!r}. {remedy}")


def read_path(name: str, value: object) -> Path:
    text = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise UsageError(f"{name} cannot be {value!r:.60}. Give a path.")
    return expand_home(text)


def read_switch(name: str, value: object) -> bool:
    switch = Setting(name, values.on_or_off, "True or False", "", is_axis=False)
    return value is not None and switch.parse([str(value)], name) == [True]


def _plain(name: str, value: object) -> object:
    if name == "tag" and isinstance(value, Mapping):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike | Mapping):
        return [_text(name, item) for item in itertools.islice(value, _MAX_ITEMS)]
    return _text(name, value)


def _text(name: str, value: object) -> str:
    if value is None or isinstance(value, Mapping | list | tuple):
        raise UsageError(f"{name} cannot hold {value!r:.60}. Give a value, or a list of values.")
    if isinstance(value, bytes | os.PathLike):
        text = os.fsdecode(value)
        is_bare = "/" not in text and not text.startswith("~")
        return f"./{text}" if is_bare else text  # so that Path("sample") is a folder, and no keyword
    return values.as_text(value.total_seconds() if isinstance(value, timedelta) else value)
