"""argparse, with errors that suggest the nearest flag or command."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from trainmark.config.settings import SETTINGS, Axes, Setting, settings_of
from trainmark.util.errors import UsageError, nearest, suggest

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)
        self.set_defaults(parser=self, run=None)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_command(self, argv: list[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_args(argv)
        parser: Parser = options.parser
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            match = nearest(flags[0].replace("_", "-"), parser._option_string_actions)
            remedy = f"Did you mean {match}?" if match else f"See {parser.prog} --help."
            raise UsageError(f"There is no option {flags[0]}. {remedy}")
        if unknown:
            parser.error(f"unexpected argument {unknown[0]!r}")
        if options.run is None:
            parser.error("name a command")
        return options

    def add_json_flag(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON document on standard output")

    def add_sweep_arguments(self, out_help: str) -> None:
        self.add_argument(
            "suite", nargs="?", type=Path, metavar="SUITE.toml", help="settings; flags override them"
        )
        self.add_argument("--out", type=Path, metavar="DIR", help=out_help)
        self.add_argument(
            "--dry-run", action="store_true", help="print the cases and their commands, and stop"
        )
        self.add_json_flag()

    def add_settings(
        self, title: str, settings: Iterable[Setting], words: dict[str, str] | None = None
    ) -> None:
        """`words` describes the settings that mean something else in this command."""
        group = self.add_argument_group(title)
        for setting in settings:
            bare: dict[str, Any] = {"nargs": "?", "const": "on"} if setting.placeholder == "on|off" else {}
            bare |= {"action": "append"} if setting.is_repeated else {}
            description = (words or {}).get(setting.name, setting.description).replace("%", "%%")
            group.add_argument(setting.flag, metavar=setting.placeholder, help=description, **bare)

    def add_settings_of(
        self, command: str, words: dict[str, str] | None = None, first: tuple[str, ...] = ()
    ) -> None:
        """All that a command takes, under their headings. `first` names headings that lead."""
        settings = settings_of(command)
        for title in dict.fromkeys([*first, *(each.group for each in settings)]):
            self.add_settings(title, [each for each in settings if each.group == title], words)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise UsageError(f"There is no {value!r}. {suggest(value, action.choices)}")


def given_axes(options: argparse.Namespace, settings: Iterable[Setting] = SETTINGS.values()) -> Axes:
    return {
        setting.name: setting.parse(text if setting.is_repeated else [text], setting.flag)
        for setting in settings
        if (text := getattr(options, setting.name, None)) is not None
    }


def flag_type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """One of `config.values`' readers, for argparse."""

    def convert(text: str) -> Any:
        try:
            return read(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r:.40} will not do. {error}".rstrip(".")) from None

    return convert
