"""Our own formats of `trainmark report`. The command line imports this, so it stays light."""

PICTURES = ("svg", "png")
PAGES = ("markdown", "csv", "html", *PICTURES)
OWN = ("terminal", "json", "junit", "prometheus", *PAGES)
ALIASES = {"text": "terminal", "md": "markdown", "dlperf-json": "dlperf"}
BY_SUFFIX = {f".{name}": name for name in (*PAGES, "json")} | {
    ".md": "markdown",
    ".xml": "junit",
    ".htm": "html",
    ".prom": "prometheus",
    ".txt": "terminal",
}
