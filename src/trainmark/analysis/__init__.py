"""Figures and warnings, derived from records."""
