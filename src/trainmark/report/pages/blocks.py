"""What a page is made of. All text is plain, and each format escapes it in its own way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self, TypeVar

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

UNKNOWN = "-"

T = TypeVar("T")
Tone = Literal["good", "warning", "bad"]


def or_unknown(value: T | None, form: Callable[[T], str] = str) -> str:
    return UNKNOWN if value is None else form(value)


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    is_text: bool = False  # set left, where figures are set right
    links: list[str] = field(default_factory=list)
    tones: list[Tone | None] = field(default_factory=list)  # of its cells, whose text must say the same
    is_main: bool = False  # its figures stand out
    details: list[str] = field(default_factory=list)  # in small print under its cells

    @classmethod
    def of(cls, title: str, figures: Iterable[T | None], form: Callable[[T], str] = str) -> Self:
        return cls(title, [or_unknown(figure, form) for figure in figures])


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    folded_title: str | None = None  # a page shows only this, until it is asked for the table
    is_grid: bool = False  # a heat map: names, and then short cells. It stays a table on a phone

    @staticmethod
    def of_known(columns: list[Column], folded_title: str | None = None) -> "Table":
        return Table([each for each in columns if set(each.cells) != {UNKNOWN}], folded_title)


@dataclass(frozen=True)
class Facts:
    values: dict[str, str]


@dataclass(frozen=True)
class Note:
    subject: str
    text: str
    code: str | None = None


@dataclass(frozen=True)
class Notes:
    notes: list[Note]
    folded_title: str | None = None  # as a table's


@dataclass(frozen=True)
class Command:
    text: str


@dataclass(frozen=True)
class Heading:
    """Within a section."""

    text: str


@dataclass(frozen=True)
class Form:
    """To fill in by hand: room for notes, and then each party's blank lines."""

    notes_title: str
    parties: list[str]
    blanks: list[str]


@dataclass(frozen=True)
class Chart:
    name: str  # of its file
    title: str
    caption: str
    height_in: float
    draw: Callable[["FigureBase"], None]


Block = str | Table | Facts | Notes | Command | Heading | Form | Chart  # a string is a paragraph


def listed(notes: Iterable[Note]) -> list[Block]:
    return [Notes(each)] if (each := list(notes)) else []


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]  # without any, it is not shown
    name: str = ""  # its id in HTML


@dataclass(frozen=True)
class Highlight:
    value: str
    unit: str
    detail: str


@dataclass(frozen=True)
class Headline:
    tone: Tone
    verdict: str
    reason: str
    highlights: list[Highlight] = field(default_factory=list)


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    headline: Headline
    sections: list[Section]
