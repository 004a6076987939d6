"""The levels of `trainmark accept`, apart from its records so that `--help` starts quickly."""

QUICK, STANDARD, SOAK = LEVELS = ("quick", "standard", "soak")
