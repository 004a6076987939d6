"""Judging what `trainmark accept` measured."""
