"""From a translation to trainmark's own command line."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from trainmark.config.parser import Parser, given_axes
from trainmark.config.settings import SETTINGS
from trainmark.interop.commands.translation import Translation
from trainmark.util.errors import UsageError


@dataclass
class NativeCommand:
    command: str
    flags: dict[str, str]
    variables: dict[str, str]
    out: Path | None
    resumes: bool
    tags: list[str]

    @property
    def arguments(self) -> list[str]:
        flags = self.flags | ({"--out": str(self.out)} if self.out else {})
        tags = [word for tag in self.tags for word in ("--tag", tag)]
        return ["trainmark", self.command, *_words(flags), *tags, *(["--resume"] if self.resumes else [])]

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(self.arguments)])


def native_command(translation: Translation, overrides: list[str], parser: Parser) -> NativeCommand:
    """Checks the values, but not the machine or the data. `overrides` are the words after `--`."""
    flags, launch = translation.settings.flags(), translation.launch
    options = parser.parse_command([*_words(flags), *overrides])
    if getattr(options, "suite", None):
        raise UsageError(f"Unexpected argument {str(options.suite)[:60]!r} after --. Give only flags there.")
    keeps_scale = getattr(options, "loss_scale", None) == flags.get("--loss-scale")
    if keeps_scale and options.precision != flags["--precision"]:
        options.loss_scale = None  # it was for the precision that has been overridden
    axes = given_axes(options)
    [tags] = axes.pop("tag", [()])
    for name, values in axes.items():
        if values[1:] or (name, values) == ("batch_size", ["max"]) or (name == "repeats" and values != [1]):
            raise UsageError(
                f"A tool's log is of one run, so {SETTINGS[name].flag} cannot be {getattr(options, name)}. "
                f"Use trainmark {translation.command} for that."
            )
    settled = {SETTINGS[name].flag: getattr(options, name) for name in axes}
    flags = {flag: settled[flag] for flag in flags if flag in settled} | launch.flags | settled
    if launch.launcher_options and flags["--launcher"] == launch.cluster_flags["--launcher"]:
        own = shlex.join(launch.launcher_options)
        flags["--launcher-options"] = f"{own} {settled.get('--launcher-options', '')}".rstrip()
    given_axes(parser.parse_command(_words(flags)))  # with the launcher's values
    out = getattr(options, "out", None) or translation.resumed
    resumes = getattr(options, "resume", False) or bool(translation.resumed)
    return NativeCommand(translation.command, flags, launch.variables, out, resumes, list(tags))


def _words(flags: dict[str, str]) -> list[str]:
    pairs = ([f"{flag}={text}"] if text.startswith("-") else [flag, text] for flag, text in flags.items())
    return [word for pair in pairs for word in pair]
