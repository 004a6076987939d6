"""A training run in other tools' log formats."""
