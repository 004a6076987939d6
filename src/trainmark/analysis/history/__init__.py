"""Following each case through many results. docs/history.md explains the method."""
