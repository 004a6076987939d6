"""Whether a fast path's step matches the reference path's.

Both are measured against an fp32 step of the reference path. In half precision a correct gradient is a third
away from that one, so there the reference path's own error sets the limit.
"""

import statistics
from collections import defaultdict

import numpy as np

from trainmark.spec import parity
from trainmark.util.errors import RunFailure
from trainmark.util.messages import msg
from trainmark.worker.backend import LOSS, Weights

# Times the reference path's error. In ResNet-50, correct steps reach 1.5 at worst and 1.06 in the median.
_WORST_FACTOR, _MEDIAN_FACTOR = 2.0, 1.25
# With more error in the reference path, a gradient of zero would pass.
_LARGEST_USEFUL_ERROR = 1 / _MEDIAN_FACTOR
# The error of fewer numbers is a matter of luck, so smaller tensors are judged together.
_MIN_ELEMENTS = 64
# A tensor this far below the median one is zero but for rounding, as is the gradient of a bias before a norm.
_VANISHING = 1e-3


class Reference:
    """A step is given as its loss and the change of every tensor."""

    def __init__(self, exact: Weights, rounded: Weights, tolerance: float = parity.UPDATE.tolerance) -> None:
        self._exact, self._tolerance = _pooled(exact), tolerance
        self._running = [name for name in self._exact if "running" in name]
        self._parameters = [name for name in self._exact if name not in (*self._running, LOSS)]
        self._norms = self._scales()
        self._errors = self._errors_of(rounded)
        if not _median(self._errors, self._parameters) < _LARGEST_USEFUL_ERROR:
            raise RunFailure("wrong_result", msg("The reference path's own step is far from its fp32 step"))

    def require_agreement(self, step: Weights) -> None:
        errors = self._errors_of(step)
        # The loss is one number, so it takes its limit from the forward pass's statistics.
        for names, baseline, tolerance in (
            (self._running, self._running, parity.STATISTICS.tolerance),
            ([LOSS] * (LOSS in errors), self._running or self._parameters, parity.LOSS.tolerance),
            (self._parameters, self._parameters, self._tolerance),
        ):
            typical = _median(self._errors, baseline) if names else 0.0
            for name in names:
                _require(name, errors[name], max(tolerance, _WORST_FACTOR * max(self._errors[name], typical)))
        limit = max(self._tolerance, _MEDIAN_FACTOR * _median(self._errors, self._parameters))
        _require("the median parameter", _median(errors, self._parameters), limit)

    def _scales(self) -> dict[str, float]:
        """What each tensor's distance is divided by."""
        return {name: float(np.linalg.norm(values)) for name, values in self._exact.items()}

    def _errors_of(self, step: Weights) -> dict[str, float]:
        with np.errstate(all="ignore"):  # a NaN then fails every limit
            return {
                name: float(np.linalg.norm(values - self._exact[name]) / self._norms[name])
                for name, values in _pooled(step).items()
            }


class GradientReference(Reference):
    """For a model of any design, some of whose tensors may rightly be zero."""

    def _scales(self) -> dict[str, float]:
        scales = super()._scales()
        for names in (self._running, self._parameters):
            roots = {name: self._exact[name].size ** 0.5 for name in names}
            usual = statistics.median([scales[name] / roots[name] for name in names if scales[name]] or [1.0])
            typical = {name: usual * root for name, root in roots.items()}
            scales |= {name: scale for name, scale in typical.items() if scales[name] < _VANISHING * scale}
        return scales


def _pooled(step: Weights) -> Weights:
    pools = defaultdict(list)
    for name, values in sorted(step.items()):
        pool = "the small running statistics" if "running" in name else "the small parameters"
        pools[name if values.size >= _MIN_ELEMENTS or name == LOSS else pool].append(values.ravel())
    return {name: np.concatenate(parts) for name, parts in pools.items()}


def _median(errors: dict[str, float], names: list[str]) -> float:
    return statistics.median(errors[name] for name in names)


def _require(name: str, error: float, limit: float) -> None:
    if not error <= limit:
        what = msg(name) if name.startswith("the ") else name  # any other is a tensor's
        cause = msg(
            "One step has a relative error of {:.2g} in {}, and the limit is {:.2g}", error, what, limit
        )
        raise RunFailure("wrong_result", cause)
