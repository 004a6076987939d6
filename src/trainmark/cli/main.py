"""The `trainmark` command. Commands import their work only when they run, so that `--help` is instant."""

import os
import signal
import sys
from pathlib import Path

import trainmark.cli.compat as compat
from trainmark import __version__
from trainmark.cli import (
    accept,
    bench,
    compare,
    data,
    diagnose,
    doctor,
    evaluate,
    history,
    parity,
    report,
    setup,
    train,
)
from trainmark.config.parser import Parser
from trainmark.util.errors import CheckFailure, UsageError, describe_full_disk, is_disk_full
from trainmark.util.output import EXIT_FAILED, EXIT_USAGE, print_error


def build_parser() -> Parser:
    parser = Parser(prog="trainmark", description="Measure a machine's training speed with ResNet-50 v1.5.")
    parser.add_argument("--version", action="version", version=f"trainmark {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in (
        bench,
        train,
        accept,
        evaluate,
        data,
        report,
        compare,
        history,
        diagnose,
        setup,
        doctor,
        parity,
        compat,
    ):
        command.add_to(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    as_json = "--json" in argv
    _reopen_closed_streams()
    _stop_cleanly_on_signals()
    try:
        options = build_parser().parse_command(argv)
        options.command_line = ["trainmark", *argv]
        status: int = options.run(options)
        sys.stdout.flush()
    except UsageError as error:
        print_error(str(error), as_json)
        return EXIT_USAGE
    except CheckFailure as error:
        print_error(str(error), as_json)
        return EXIT_FAILED
    except KeyboardInterrupt as interruption:
        print_error(f"Interrupted. {interruption}".strip(), as_json)
        return EXIT_FAILED
    except BrokenPipeError:  # as in `trainmark report DIR | head`
        return EXIT_FAILED
    except OSError as error:
        if is_disk_full(error):
            print_error(f"{describe_full_disk(error)}. Free some space, then repeat the command.", as_json)
        else:
            print_error(f"{error}. Check the path and its disk, then repeat the command.", as_json)
        return EXIT_FAILED
    finally:
        _drop_unwritable_output()
    return status


def _reopen_closed_streams() -> None:
    """Or the next file to be opened would take the place of one, here and in the ranks."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := Path(os.devnull).open(mode))  # noqa: SIM115 (it stays open)
            os.set_inheritable(stream.fileno(), True)


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _stop_cleanly_on_signals() -> None:
    """A scheduler's SIGTERM and a closed terminal end a sweep as Ctrl-C does, except under nohup."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
