"""A history as JSON and as rows. docs/history.md lists the keys."""

from dataclasses import replace

from trainmark.analysis.history.series import Point
from trainmark.analysis.history.verdict import History, LevelChange, Series
from trainmark.report.document import Document, attributes, origin_document, warning_documents
from trainmark.report.labels import describe_tags
from trainmark.report.naming import rows_of
from trainmark.report.pages.blocks import UNKNOWN
from trainmark.report.pages.words import Words
from trainmark.spec.outcome import OK
from trainmark.util.files import FORMAT_VERSION, to_json
from trainmark.util.messages import msg

_OF_A_CASE = "tool framework model sequence_length data device_name nodes devices batch_size precision"
_FIGURES = "images_per_second samples_per_second tokens_per_second"


def series_names(history: History, say: Words) -> list[str]:
    cases = [replace(each.case, runs=[], origin="", invoked_at=None) for each in history.series]
    names = []
    for series, row in zip(history.series, rows_of(cases, say), strict=True):
        last = series.results[-1]
        facts = (name for name in series.names if name not in last.settings)  # the label has the others
        names.append(", ".join([row.test_name, *(f"{say.name(n)} {last.fact(n) or UNKNOWN}" for n in facts)]))
    lasts = [series.results[-1] for series in history.series]

    def own_settings(name: str, last: Point) -> list[str]:
        """Those that tell it from others of its name, such as a data set that grew in its folder."""
        others = [each for other, each in zip(names, lasts, strict=True) if other == name]
        return [
            f"{say.name(key)} {value}"
            for key, value in last.settings.items()
            if any(each.settings.get(key) != value for each in others)
        ]

    return [", ".join([name, *own_settings(name, last)]) for name, last in zip(names, lasts, strict=True)]


def failure_of(point: Point) -> tuple[str, str]:
    """The code and the cause of a failed result."""
    case = point.case
    if damage := next((each for each in case.warnings if each.code == "damaged_result"), None):
        return damage.code, damage.message
    if run := next((run for run in reversed(case.runs) if not run.succeeded), None):
        return run.code or run.status, run.message or run.status
    if case.status == OK:
        return "incomplete", msg("It has no throughput.")
    return "incomplete", msg("It has only {:,} run(s), and did not finish.", len(case.runs))


def history_document(history: History) -> Document:
    open_gaps = set(history.open_gaps)
    return {
        "format_version": FORMAT_VERSION,
        **attributes(history, "passed outcome"),
        **attributes(history.rules, "threshold recent"),
        "series": list(map(_series_document, history.series, series_names(history, Words()))),
        "unread": [
            attributes(gap.unread, "source reason") | {"may_be_latest": gap in open_gaps}
            for gap in history.gaps
        ],
    }


def _place(point: Point) -> Document:
    return {"folder": point.folder, "started": point.started.isoformat()}


def _series_document(series: Series, name: str) -> Document:
    trend, points = series.trend, series.points
    drift = trend and trend.drift
    return {
        "name": name,
        "status": series.status,
        **attributes(series.case, _OF_A_CASE),
        "unit": series.case.unit.label,
        "noise": trend.noise if trend and points[1:] else None,
        "detectable_drop": trend.detectable if trend and points[1:] else None,
        "points": _point_documents(series),
        "changes": list(map(_change_document, series.changes)),
        "drift": drift
        and {
            "first": _place(points[drift.first]),
            "last": _place(points[drift.last]),
            **attributes(drift, "ratio interval"),
            "is_regression": series.is_drifting_down,
        },
        "failed": [
            _place(point) | dict(zip(("code", "message"), failure_of(point), strict=True))
            for point in series.failed
        ],
        "warnings": warning_documents(series.results[-1].case.warnings),
    }


def _point_document(point: Point) -> Document:
    case = point.case
    return {
        **_place(point),
        **attributes(case, _FIGURES),
        "status": "failed" if case.status == OK and point.has_failed else case.status,
        "runs": len(case.successful_runs),
        **origin_document(case),
    }


def _point_documents(series: Series) -> list[Document]:
    levels, outliers = (series.trend.levels, set(series.trend.outliers)) if series.trend else ([], set())
    return [
        _point_document(point) | {"level": level, "is_outlier": index in outliers}
        for index, (point, level) in enumerate(zip(series.points, levels, strict=True))
    ]


def _change_document(change: LevelChange) -> Document:
    return {
        **_place(change.point),
        **attributes(change.step, "ratio interval"),
        "is_regression": change.is_regression,
        "between": [_place(change.last_before), _place(change.first_after)],
        "changed_environment": to_json(change.environment),
        "changed_settings": to_json(change.settings),
    }


def history_rows(history: History) -> list[dict[str, object]]:
    """One for each result of each series, with the failed ones."""
    rows: list[dict[str, object]] = []
    for number, (series, name) in enumerate(
        zip(history.series, series_names(history, Words()), strict=True), 1
    ):
        fitted = dict(zip(series.points, _point_documents(series), strict=True))
        changes = {change.point: change for change in series.changes}
        for point in series.results:
            change = changes.get(point)
            low, high = change.step.interval if change else (None, None)
            changed = change.environment + change.settings if change else []
            rows.append(
                {
                    "series": number,
                    "name": name,
                    **(fitted.get(point) or _point_document(point) | {"level": None, "is_outlier": None}),
                    "tags": describe_tags(point.case.tags),
                    "change_ratio": change.step.ratio if change else None,
                    "change_low": low,
                    "change_high": high,
                    "changed": "; ".join(f"{each.name}: {each.base} -> {each.new}" for each in changed),
                    "series_status": series.status,
                }
            )
    return rows
