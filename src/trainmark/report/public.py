"""What the Python interface returns: the model's classes, with their conversions."""

import json
from typing import TYPE_CHECKING, Any, Self

from trainmark.analysis import comparison
from trainmark.analysis.cost import Pricing
from trainmark.analysis.history import verdict
from trainmark.report.comparison import comparison_document
from trainmark.report.document import report_document
from trainmark.report.history import history_document, history_rows
from trainmark.report.pages.spreadsheet import case_rows
from trainmark.results import model

if TYPE_CHECKING:
    import pandas


class Result(model.Result):
    """The cases of one or more result folders and logs.

    Attributes:
        cases: Each `CaseResult`, in the order of the table.
        succeeded: Whether something was measured, nothing is missing, and every minimum was met.
        folder: Its path, if it is one result folder of ours.
        acceptance: A verdict for each minimum, with `case_number`, `minimum`, `measured` and `passed`.
        unread: What could not be used, each with a `source` and a `reason`.
    """

    @classmethod
    def of(cls, result: model.Result) -> Self:
        return cls(**vars(result))

    def to_dict(self) -> dict[str, Any]:
        """The document that `trainmark report --json` prints."""
        return _as_json(report_document(self, Pricing()))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each case, with the columns of `trainmark report --format csv`."""
        return _data_frame(case_rows(self, Pricing()))


class Comparison(comparison.Comparison):
    """New results against base results.

    Attributes:
        passed: Whether `trainmark compare` would exit with 0.
        outcome: "regression", "no_regression", "inconclusive", "incomplete" or "not_comparable".
        pairs: Each case's `Pair`, with its `base` and `new` cases, its `verdict` and its `ratio`.
        regressions: The pairs that became slower, or that fail only in the new results.
    """

    def to_dict(self) -> dict[str, Any]:
        """The document that `trainmark compare --json` prints."""
        return _as_json(comparison_document(self))


class History(verdict.History):
    """Each case, followed through many results.

    Attributes:
        passed: Whether `trainmark history --fail-on-regression` would exit with 0.
        outcome: "regression", "incomplete", "inconclusive" or "no_regression".
        series: Each with its `status`, its `points`, its `changes` and its `failed` results.
    """

    def to_dict(self) -> dict[str, Any]:
        """The document that `trainmark history --json` prints."""
        return _as_json(history_document(self))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each result of each series, with the columns of `trainmark history --format csv`."""
        return _data_frame(history_rows(self))


def _data_frame(rows: list[dict[str, object]]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas() needs pandas. Run: pip install pandas") from error
    return pandas.DataFrame(rows)


def _as_json(document: dict[str, Any]) -> dict[str, Any]:
    """Of plain types only, and sharing nothing with the result."""
    copy: dict[str, Any] = json.loads(json.dumps(document))
    return copy
