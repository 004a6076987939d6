"""A result as plain text."""

from collections import Counter
from collections.abc import Callable, Iterator

from trainmark.analysis import throughput
from trainmark.analysis.cost import Pricing
from trainmark.report import labels, tables
from trainmark.report.naming import cases_having, rows_of
from trainmark.report.pages import diagnosis, headline, plain
from trainmark.report.pages import tables as page_tables
from trainmark.report.pages.blocks import Note, Section, Table, listed
from trainmark.report.pages.words import Words
from trainmark.results.model import CaseResult, Result
from trainmark.results.record import training_folder
from trainmark.results.units import Unit, comparable
from trainmark.spec.cluster import name_some
from trainmark.spec.job import Case
from trainmark.spec.machine import Environment
from trainmark.spec.outcome import OK
from trainmark.util.messages import Diagnostic
from trainmark.util.units import counted, format_bytes, format_duration

_SOAK_S = 60
_LISTED_FILES = 30
_ENGLISH = Words()


def render(result: Result) -> str:
    """One result folder of ours has a heading with its settings. Anything else lists its sources."""
    cases, record = result.cases, result.record
    unread = [Note(each.source, each.reason) for each in result.unread]
    if more := unread[_LISTED_FILES:]:
        unread[_LISTED_FILES:] = [Note(f"and {len(more):,} more", "--json lists them")]
    failures = [
        Note(f"Case {number}, {run.source}", run.message or run.status, run.code)
        for number, case in enumerate(cases, 1)
        for run in case.runs
        if not run.succeeded and not (record and case.status == OK)
    ]
    warnings = headline.warning_notes([case.warnings for case in cases], _ENGLISH)
    gaps = cases_having(list(map(_small_gaps, cases)), _ENGLISH)
    acceptance = "PASSED" if all(verdict.passed for verdict in result.acceptance) else "FAILED"
    gap_notes = (Note(where, gap.cause, gap.code) for gap, where in gaps.items())
    units = comparable(case.unit for case in cases)
    in_tenths = f"Throughput over the window, in tenths ({labels.distinct(unit.label for unit in units)})"
    sections = [
        Section(in_tenths, listed(_timelines(cases, units))),
        # What a folder has not read is the frameworks that did not load.
        Section("Not measured", listed(unread + failures if record else failures)),
        Section("Warnings", listed(warnings)),
        Section("Why a log's own figure differs slightly", listed(gap_notes)),
        Section("Not read", [] if record else listed(unread)),
        Section(f"Acceptance: {acceptance}", headline.acceptance(result, _ENGLISH)),
        Section("Sources", [] if record else listed(_sources(cases))),
    ]
    parts = [
        *map(plain.table_lines, _tables(result)),
        tables.mfu_note(cases, _ENGLISH),
        plain.render(sections).splitlines(),
    ]
    if record:
        environment = record.invocations[0].environment if record.invocations else None
        trained = [run for case in cases for run in case.successful_records if run.job.case.training]
        weights = [f"Weights: {training_folder(record.folder, run.job)}" for run in trained]
        facts = heading(record.cases, environment, result.environments) + _network(cases)
        facts += _facts({"Date": labels.describe_dates(cases), "Tags": labels.describe_tags(record.tags)})
        parts = [facts, *parts, [f"Results: {record.folder}", *weights]]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def render_report(result: Result, pricing: Pricing) -> str:
    """With the diagnosis, the published results and the cost, where there are any."""
    rows = rows_of(result.cases, _ENGLISH)
    costs = page_tables.cost_table(rows, pricing, _ENGLISH) if pricing.applies_to(result.cases) else []
    published = Section("Published results", page_tables.published(rows, _ENGLISH))
    sections = [*diagnosis.sections(result, _ENGLISH), published, Section("Cost and projection", costs)]
    return "\n\n".join(filter(None, [render(result), plain.render(sections)]))


def _tables(result: Result) -> Iterator[Table]:
    rows = rows_of(result.cases, _ENGLISH)
    if rows and not result.record:
        yield tables.case_table(rows, ["tool", "framework"], tables.MIXED, _ENGLISH, with_hosts=True)
        return
    software = ["framework"] if len({row.case.framework for row in rows}) > 1 else []
    if benchmarks := [row for row in rows if row.case.target is None]:
        yield tables.case_table(benchmarks, software, tables.OUR_THROUGHPUT, _ENGLISH)
    if trainings := [row for row in rows if row.case.target is not None]:
        yield tables.case_table(trainings, software, tables.OUR_TRAINING, _ENGLISH)


def heading(
    cases: list[Case], environment: Environment | None, environments: dict[str, Environment] | None = None
) -> list[str]:
    frameworks = Counter(name for name, _ in {(case.framework, case.python) for case in cases})

    def each(describe: Callable[[Case], str]) -> str:
        return labels.distinct(map(describe, cases), "; ")

    def profile(case: Case) -> str:
        switches = ", ".join(name for name, on in case.switches.items() if on) or "no switches"
        return f"{case.framework + ' ' if len(frameworks) > 1 else ''}{case.profile} ({switches})"

    def software(case: Case) -> str:
        if environment is None:
            return ""
        place = f" in {case.python or 'our own Python'}" if frameworks[case.framework] > 1 else ""
        own = (environments or {}).get(case.runtime, environment)
        return labels.describe_framework(case.framework, own) + place

    return _facts(
        {
            "Workload": each(labels.describe_workload),
            "Step": each(labels.describe_step),
            "Machine": _machine(environment) if environment else "",
            "Software": each(software),
            "Driver": (environment and environment.host.gpu_driver) or "",
            "Device": each(_device),
            "Profile": each(profile),
            "Check": each(labels.describe_choice),
            "Data": each(labels.describe_input),
            "Loader": each(_loader),
            "Recipe": each(labels.describe_recipe),
            "Scored on": each(
                lambda case: labels.describe_data(case.training.validation) if case.training else ""
            ),
            "Window": each(labels.describe_window),
        }
    )


def _facts(facts: dict[str, str]) -> list[str]:
    return [f"{name:<9} {text}" for name, text in facts.items() if text]


def _network(cases: list[CaseResult]) -> list[str]:
    runs = [run for case in cases for run in case.successful_records if run.job.hosts]
    hosts = name_some(list(dict.fromkeys(host.name for run in runs for host in run.job.hosts)))
    network = labels.describe_network([run for run in runs if run.job.case.nodes > 1])
    return _facts({"Hosts": hosts, "Network": network})


def _machine(environment: Environment) -> str:
    host, framework = environment.host, environment.framework
    gpus = [f"{count} x {name}" for name, count in Counter(gpu.name for gpu in framework.gpus).items()]
    return ", ".join([*gpus, host.cpu, counted(len(host.cores), "core"), format_bytes(host.memory_bytes)])


def _device(case: Case) -> str:
    kind, cores = case.device_kind, counted(case.cores_per_device, "core")
    return f"{kind.with_article} with {cores}" if kind.is_accelerator else f"{cores} of the CPU"


def _loader(case: Case) -> str:
    workers = counted(case.workers, "worker")
    return f"{labels.loader_name(case)} ({case.decoder}), {workers} per device" if case.loader else ""


def _timelines(cases: list[CaseResult], units: list[Unit]) -> Iterator[Note]:
    for number, (case, unit) in enumerate(zip(cases, units, strict=True), 1):
        for run in case.successful_records if case.spec and case.spec.min_seconds >= _SOAK_S else []:
            tenths = "  ".join(map(unit.format, throughput.timeline(run)))
            yield Note(f"Case {number}, {format_duration(throughput.window_s(run))}", tenths)


def _small_gaps(case: CaseResult) -> list[Diagnostic]:
    """A larger one is a warning."""
    if any(warning.code == "own_figure_differs" for warning in case.warnings):
        return []
    return list(dict.fromkeys(gap for run in case.runs if run.own_figure for gap in run.own_figure.gaps))


def _sources(cases: list[CaseResult]) -> Iterator[Note]:
    for number, case in enumerate(cases, 1):
        first, *others = [case.origin] if case.spec else dict.fromkeys(run.source for run in case.runs)
        source, origin = (
            f"{first} and {len(others)} more" if others else first,
            labels.describe_origin([case]),
        )
        yield Note(f"Case {number}", f"{source} ({origin})" if origin else source)
