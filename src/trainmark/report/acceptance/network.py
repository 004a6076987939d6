"""The pair matrix as a table, where the hosts are few, and the slow pairs."""

from trainmark.report.acceptance.findings import MARKS, figure_text, grouped, row_title
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Heading, Table, Tone
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import FAIL, Link
from trainmark.util.messages import join

MOST_IN_A_TABLE = 8  # hosts. More are drawn as a picture
_MOST_SLOW = 20


def matrices(verdict: Acceptance) -> dict[str, list[Link]]:
    return grouped(verdict.links, lambda link: link.name)


def hosts_of(verdict: Acceptance, links: list[Link]) -> list[str]:
    return list(dict.fromkeys([*verdict.hosts, *(end for link in links for end in (link.host, link.peer))]))


def _is_directed(links: list[Link]) -> bool:
    pairs = {(each.host, each.peer) for each in links}
    return any((peer, host) in pairs for host, peer in pairs)


def cells_of(links: list[Link]) -> dict[tuple[str, str], Link]:
    """A pair that has no direction fills both of its cells."""
    mirrored = {} if _is_directed(links) else {(each.peer, each.host): each for each in links}
    return mirrored | {(each.host, each.peer): each for each in links}


def with_direction(caption: str, links: list[Link], say: Words) -> str:
    return say.text(join(" ", [caption, say("The host on the left sends.") if _is_directed(links) else None]))


def title_of(verdict: Acceptance, links: list[Link], say: Words) -> str:
    return f"{row_title(verdict, links[0].name, say)} ({links[0].unit})"


def blocks(verdict: Acceptance, links: list[Link], say: Words) -> list[Block]:
    if len(hosts := hosts_of(verdict, links)) > MOST_IN_A_TABLE:
        return _slow_pairs(links, say)
    cells, columns = cells_of(links), [Column(say("host"), hosts, is_text=True)]
    for peer in hosts:
        own = [cells.get((host, peer)) for host in hosts]
        tones: list[Tone | None] = [None if not each else "bad" if each.is_slow else "good" for each in own]
        texts = [
            _cell(each) if each else "" if host == peer else UNKNOWN
            for host, each in zip(hosts, own, strict=True)
        ]
        columns.append(Column(peer, texts, tones=tones))
    key = say("✗ marks a slow pair, and a dash one that was not measured.")
    return [
        Heading(title_of(verdict, links, say)),
        Table(columns, is_grid=True),
        with_direction(key, links, say),
    ]


def _cell(link: Link) -> str:
    return f"{MARKS[FAIL]} " * link.is_slow + figure_text(link.value, link.unit, with_unit=False)


def _slow_pairs(links: list[Link], say: Words) -> list[Block]:
    if not (slow := sorted((each for each in links if each.is_slow), key=lambda each: each.value)):
        return []
    columns = [
        Column(say("slow pair"), [f"{each.host} ↔ {each.peer}" for each in slow[:_MOST_SLOW]], is_text=True),
        Column(say("measured"), [figure_text(each.value, each.unit) for each in slow[:_MOST_SLOW]]),
    ]
    more = say(
        "These are the {} worst of {:,} lines. The CSV and JSON files have all.", _MOST_SLOW, len(slow)
    )
    return [Table(columns), *[more] * bool(slow[_MOST_SLOW:])]
