"""Measure a machine's training speed with ResNet-50 v1.5.

The names in `__all__` are the public Python interface. All modules are internal.

    result = trainmark.bench(data="synthetic", batch_size=[128, 256], out="results/new")
    result.cases[0].images_per_second, result.to_dict(), result.to_pandas()
    trainmark.compare(trainmark.load("results/old"), result).passed
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "CaseResult",
    "CheckFailure",
    "Comparison",
    "History",
    "LaunchResult",
    "Result",
    "RunResult",
    "UsageError",
    "bench",
    "compare",
    "history",
    "load",
    "train",
]

if TYPE_CHECKING:
    from trainmark.api import bench, compare, history, load, train
    from trainmark.report.public import Comparison, History, Result
    from trainmark.results.model import CaseResult, RunResult
    from trainmark.runners.launch_result import LaunchResult
    from trainmark.util.errors import CheckFailure, UsageError
else:
    _HOMES = {
        **dict.fromkeys(("bench", "compare", "history", "load", "train"), "api"),
        **dict.fromkeys(("Comparison", "History", "Result"), "report.public"),
        **dict.fromkeys(("CaseResult", "RunResult"), "results.model"),
        **dict.fromkeys(("CheckFailure", "UsageError"), "util.errors"),
        "LaunchResult": "runners.launch_result",
    }

    def __getattr__(name):
        """On first use, since `--help`, the ranks and the hosts' agents import this package too."""
        if name not in _HOMES:
            raise AttributeError(f"module 'trainmark' has no attribute {name!r}")
        return getattr(importlib.import_module(f"trainmark.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
