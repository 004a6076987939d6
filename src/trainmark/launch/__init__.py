"""Turning a job into processes, and watching over them."""
