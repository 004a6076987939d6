"""With this folder on its PYTHONPATH, another interpreter imports this trainmark and none of its neighbours.

So a framework's environment needs no copy of trainmark, and can never run a stale one.
"""

import importlib.util
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 (this is the one file that an older Python reads)
    sys.exit("it is Python " + sys.version.split()[0] + ", and trainmark needs 3.11 or later")

_spec = importlib.util.spec_from_file_location(__name__, Path(__file__).parents[2] / "__init__.py")
assert _spec and _spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
