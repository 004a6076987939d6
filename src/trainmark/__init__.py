"""Measure a machine's training speed with ResNet-50 v1.5."""

__version__ = "0.1.0"
