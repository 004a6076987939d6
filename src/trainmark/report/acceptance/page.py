"""The page of a verdict, for a manager and a vendor."""

import shlex

from trainmark.report.acceptance import figures, heat_map, inventory, network
from trainmark.report.acceptance.findings import (
    Finding,
    figure_text,
    findings,
    grouped,
    headline,
    host_list,
    row_title,
    shared_causes,
    time_text,
    untested,
)
from trainmark.report.labels import describe_tags
from trainmark.report.pages.blocks import (
    Block,
    Column,
    Command,
    Facts,
    Form,
    Heading,
    Note,
    Page,
    Section,
    Table,
    listed,
)
from trainmark.report.pages.words import Words
from trainmark.results.acceptance import Acceptance
from trainmark.spec.acceptance import CRITERIA
from trainmark.spec.levels import QUICK, SOAK, STANDARD
from trainmark.util.messages import Message, msg

NEVER_TESTED = {
    msg("Facility"): msg(
        "Power supplies, cooling and their redundancy, and faults that take longer than this test to show."
    ),
    msg("Fabric"): msg(
        "Switches and cables that this traffic did not cross, and congestion from other jobs."
    ),
    msg("Disks"): msg("Writing to storage, such as checkpoints, and the health of disks."),
    msg("Memory cells"): msg("A pattern test of all of the hosts' and the devices' memory."),
    msg("Operations"): msg("The scheduler's configuration, management controllers and security."),
    msg("Accuracy"): msg("Whether a model trains to its accuracy."),
}
_LEVELS = {QUICK: msg("quick"), STANDARD: msg("standard"), SOAK: msg("soak")}
_MOST_FINDINGS = 8  # of one test
_MOST_DRAINED = 32  # with their reasons. Each has its command
_MOST_WARNINGS = 5  # of one code


def page_of(verdict: Acceptance, title: str | None, say: Words, has_charts: bool = False) -> Page:
    """What is signed comes before the signatures, and the long lists after them."""
    title = title or say("Acceptance report")
    sections = [
        Section(say("Hosts by checks"), heat_map.blocks(verdict, say), "heat-map"),
        Section(say("Hosts to drain"), _drain(verdict, say), "drain"),
        Section(say("Failures"), _failures(verdict, say), "failures"),
        Section(say("Failures in earlier rounds"), _earlier(verdict, say), "earlier"),
        Section(
            say("What was tested"), [Facts(_facts(verdict, say)), Command(shlex.join(verdict.command))], "run"
        ),
        Section(say("Criteria"), _criteria(verdict, say), "criteria"),
        Section(say("Figures and their limits"), figures.summary(verdict, say), "figures"),
        Section(say("Exact tests"), figures.exact_tests(verdict, say), "exact"),
        Section(say("Communication"), _communication(verdict, has_charts, say), "communication"),
        Section(say("Warnings"), _warnings(verdict, say), "warnings"),
        Section(say("What was not tested"), _not_tested(verdict, say), "not-tested"),
        Section(say("Notes and signatures"), _signatures(verdict, title, say), "signatures"),
        Section(say("Appendix: inventory"), inventory.blocks(verdict.inventories, say), "inventory"),
        Section(say("Appendix: every figure"), figures.every_figure(verdict, say), "every-figure"),
    ]
    return Page(title, subtitle(verdict, say), headline(verdict, say), sections)


def subtitle(verdict: Acceptance, say: Words) -> str:
    level = say("level {}", _LEVELS.get(verdict.level, verdict.level))
    parts = [time_text(verdict.ended), say("{:,} host(s)", len(verdict.hosts)), level]
    return " · ".join(filter(None, [*parts, describe_tags(verdict.tags)]))


def _facts(verdict: Acceptance, say: Words) -> dict[str, str]:
    versions = {"trainmark": verdict.version} | verdict.versions
    facts = {
        say("start time"): time_text(verdict.started),
        say("end time"): time_text(verdict.ended),
        say("level"): say.text(_LEVELS.get(verdict.level, verdict.level)),
        say("soak cycles"): f"{verdict.soak_cycles:,}" if verdict.soak_cycles else "",
        say("hosts tested"): host_list(verdict.hosts, say, len(verdict.hosts)),
        say("tested again"): host_list(verdict.retested, say, len(verdict.retested)),
        say("launcher"): verdict.launcher,
        say("versions"): ", ".join(f"{name} {version}" for name, version in versions.items()),
        say("tags"): describe_tags(verdict.tags),
    }
    return {name: value for name, value in facts.items() if value}


def _drain(verdict: Acceptance, say: Words) -> list[Block]:
    if not verdict.drain:
        return []
    shown, rest = verdict.drain[:_MOST_DRAINED], verdict.drain[_MOST_DRAINED:]
    notes = [Note(host, _by_lines(verdict.drain_reasons.get(host, ""), say)) for host in shown]
    if rest:
        more = say("Their commands name the tests, and the JSON file has the reasons.")
        notes.append(Note(say("{:,} more host(s)", len(rest)), more))
    advice = say("trainmark has changed nothing. To take them out of service, run:")
    commands = Command("\n".join(verdict.drain_commands))
    return [*_shared(verdict, say), *listed(notes), advice, commands]


def _by_lines(reasons: str, say: Words) -> str:
    parts = reasons.values if isinstance(reasons, Message) and reasons.template == " " else [reasons]
    return "\n".join(("• " if parts[1:] else "") + say.text(each) for each in parts)


def _shared(verdict: Acceptance, say: Words) -> list[Block]:
    return listed(Note(say("Shared cause"), each) for each in shared_causes(verdict, say))


def _table(found: list[Finding], last_title: str, say: Words) -> list[Block]:
    titles = say("test"), say("where"), say("basis"), last_title
    columns = [Column(title, [each[index] for each in found], True) for index, title in enumerate(titles)]
    return [Table([each for each in columns if any(each.cells)])] if found else []


def _failures(verdict: Acceptance, say: Words) -> list[Block]:
    table = _table(findings(verdict, verdict.failures, _MOST_FINDINGS, say), say("finding"), say)
    return table if verdict.drain else [*_shared(verdict, say), *table]


def _earlier(verdict: Acceptance, say: Words) -> list[Block]:
    blocks: list[Block] = []
    for time, own in grouped(verdict.earlier_failures, lambda each: each.found).items():
        blocks.append(
            say("These failed in the round that ended {}. The verdict is of the last round.", time_text(time))
        )
        blocks += _table(
            findings(verdict, (each.row for each in own), _MOST_FINDINGS, say), say("finding"), say
        )
    return blocks


def _criteria(verdict: Acceptance, say: Words) -> list[Block]:
    minimums, blocks = verdict.criteria.minimums, list[Block]()
    judged = grouped((row for row in verdict.checks if row.basis == CRITERIA), lambda row: row.name)
    if minimums:
        amounts = [figure_text(limit.minimum, verdict.units.get(name)) for name, limit in minimums.items()]
        columns = [
            Column(say("figure"), [row_title(verdict, name, say) for name in minimums], is_text=True),
            Column(say("minimum"), amounts),
            figures.outcome(say("result"), [judged.get(name, []) for name in minimums], say),
            Column(say("source"), [say.text(limit.source) for limit in minimums.values()], is_text=True),
        ]
        blocks.append(Table(columns))
    else:
        blocks.append(
            say("No minimums were given. Figures are judged against references and against the fleet.")
        )
    if tolerance := verdict.criteria.tolerance:
        share = f"{100 * tolerance:g}%"
        blocks.append(say("A figure may be {} below the fleet's median, unless its row allows more.", share))
    return blocks


def _communication(verdict: Acceptance, has_charts: bool, say: Words) -> list[Block]:
    blocks: list[Block] = []
    if has_charts:
        from trainmark.report.acceptance import charts

        blocks += charts.curves(verdict, say)
    for links in network.matrices(verdict).values():
        blocks += charts.pair_matrix(verdict, links, say) if has_charts else []
        blocks += network.blocks(verdict, links, say)
    return blocks


def _warnings(verdict: Acceptance, say: Words) -> list[Block]:
    notes = []
    for code, own in grouped(verdict.warnings, lambda each: each.code).items():
        notes += [Note(say("Warning"), say.coded(code, each.message), code) for each in own[:_MOST_WARNINGS]]
        if more := len(own[_MOST_WARNINGS:]):
            notes.append(Note(say("Warning"), say("{:,} more, which the JSON file lists.", more), code))
    return listed(notes)


def _not_tested(verdict: Acceptance, say: Words) -> list[Block]:
    table = _table(untested(verdict, _MOST_FINDINGS, say), say("why"), say)
    never = Facts({say.text(name): say.text(text) for name, text in NEVER_TESTED.items()})
    return [*table, Heading(say("What this test never covers")), never]


def _signatures(verdict: Acceptance, title: str, say: Words) -> list[Block]:
    """It repeats what is signed, since it may be on a sheet of its own."""
    top = headline(verdict, say)
    parties = [say("For the customer"), say("For the vendor")]
    form = Form(say("Notes"), parties, [say("Name and role"), say("Signature"), say("Date of signing")])
    facts = {
        say("report"): f"{title} · {subtitle(verdict, say)}",
        say("hosts tested"): host_list(verdict.hosts, say),
        say("verdict"): say("{}: {}", top.verdict, top.reason),
        say("hosts to drain"): host_list(verdict.drain, say),
    }
    return [Facts({name: value for name, value in facts.items() if value}), form]
