"""Atomic file writes, and typed records as JSON."""

import contextlib
import dataclasses
import functools
import json
import operator
import os
import secrets
import types
import typing
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from trainmark.util.errors import DamagedFile, UsageError
from trainmark.util.messages import Message, msg, with_messages, with_templates

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_JSON_BYTES = 64 * 2**20

_KEY = "stored_key"


def expand_home(path: str, remedy: str = "Set HOME, or give the whole path.") -> Path:
    """A container may run as a user who has no home folder."""
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise UsageError(f"There is no home folder for {path}. {remedy}") from None


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """After a crash or on a full disk, `path` is either complete or absent."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # containers share their PIDs
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


def write_record(path: Path, record: Any) -> None:
    document = with_templates({"format_version": FORMAT_VERSION, **to_json(record)})
    write_whole(path, (json.dumps(document, indent=2) + "\n").encode())


def read_record(path: Path, kind: type[T], max_bytes: int = MAX_JSON_BYTES) -> T:
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"it is over the limit of {max_bytes >> 20} MiB")
        document = with_messages(json.loads(path.read_bytes()))
        version = from_json(int, from_json(dict[str, Any], document).get("format_version"), "format_version")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format version {version}, and this trainmark reads up to {FORMAT_VERSION}. "
                "Upgrade trainmark."
            )
        return typing.cast(T, from_json(kind, document))
    except OSError as error:
        cause = msg("Cannot read {}: {}", path, error.strerror)
        raise DamagedFile(cause, "Check that the folder is whole.") from error
    except (ValueError, RecursionError) as error:
        cause = msg("{} is damaged: {}", path, error)
        raise DamagedFile(cause, "Restore it from a copy, or measure again.") from error


def stored_as(key: str) -> dict[str, str]:
    """Gives a field a JSON key other than its name: `stats: Stats = field(metadata=stored_as("effort"))`."""
    return {_KEY: key}


@functools.cache
def stored_keys(kind: type) -> dict[str, str]:
    """A dataclass's field names, by their JSON keys."""
    return {each.metadata.get(_KEY, each.name): each.name for each in dataclasses.fields(kind)}


def to_json(value: Any) -> Any:
    """`value` with every dataclass in it turned into a dict by stored key. The inverse of `from_json`."""
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    kind: type = type(value)
    if dataclasses.is_dataclass(kind):
        return {key: to_json(getattr(value, name)) for key, name in stored_keys(kind).items()}
    return value


def select_keys(record: Any, keys: str) -> dict[str, Any]:
    """The named stored keys of a record, in that order. A digest of them outlasts new and renamed fields."""
    document = to_json(record)
    return {key: document[key] for key in keys.split()}


def hashable(value: Any) -> Hashable:
    """A dict key for a record that holds lists and dicts. Keys are equal where the records are."""
    if dataclasses.is_dataclass(value):
        compared = (each.name for each in dataclasses.fields(value) if each.compare)
        return tuple(hashable(getattr(value, name)) for name in compared)
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def from_json(kind: Any, value: Any, name: str = "the document") -> Any:
    """`value` as the annotated type `kind`, or a ValueError. Unknown keys are ignored."""
    return decoder(kind)(value, name)


@functools.cache
def decoder(kind: Any) -> Callable[[Any, str], Any]:
    """`from_json` for one type. The type is inspected once, since a result may hold millions of records."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value, name: value
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        inner = decoder(arguments[0])
        return lambda value, name: None if value is None else inner(value, name)
    if origin is list:
        inner = decoder(arguments[0])
        return lambda value, name: [inner(item, name) for item in _checked(list, value, name)]
    if origin is dict:
        inner = decoder(arguments[1])
        return lambda value, name: {
            key: inner(item, key) for key, item in _checked(dict, value, name).items()
        }
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    return functools.partial(_checked, kind)


def _checked(kind: Any, value: Any, name: str) -> Any:
    if type(value) is kind or (kind, type(value)) in ((float, int), (str, Message)):
        return value
    raise ValueError(f"{name} has the unexpected value {value!r:.40}")


def _record_decoder(kind: type) -> Callable[[Any, str], Any]:
    hints, keys = typing.get_type_hints(kind), stored_keys(kind)
    members = [(key, field, decoder(hints[field])) for key, field in keys.items()]

    def decode(value: Any, name: str) -> Any:
        document = _checked(dict, value, name)
        known = {field: inner(document[key], key) for key, field, inner in members if key in document}
        try:
            return kind(**known)
        except TypeError as error:
            raise ValueError(f"{name} lacks one of {', '.join(sorted(keys - document.keys()))}") from error

    plain_types = [hints[field] for field in keys.values()]
    is_positional = len(getattr(kind, "__match_args__", ())) == len(keys) > 1
    if not (is_positional and {*plain_types} <= {bool, int, float, str}):
        return decode
    pick = operator.itemgetter(*keys)

    def decode_plain(value: Any, name: str) -> Any:
        """Checks all fields at once. Most of a result is steps, so their speed matters."""
        try:
            values = pick(value)
        except (KeyError, TypeError):
            return decode(value, name)
        return kind(*values) if [*map(type, values)] == plain_types else decode(value, name)

    return decode_plain
