"""The `kernel-core` command. Each subcommand is a module with `HELP`, `add_arguments(parser)` and `run(options)`."""

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TextIO

from .._errors import FallbackWarning, KernelCoreError, PluginWarning, did_you_mean
from .._version import __version__
from . import backends, bench, check, explain, new_plugin, ops, terminal

COMMANDS: dict[str, ModuleType] = {
    "backends": backends,
    "ops": ops,
    "explain": explain,
    "bench": bench,
    "check": check,
    "new-plugin": new_plugin,
}

MISTAKE, SYSTEM_ERROR = 2, 74  # the second is EX_IOERR
INTERRUPTED, PIPE_CLOSED = 130, 141  # as shells report them: 128 plus the number of SIGINT or SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and give its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A plugin's message may not fit the locale. Argparse ignores a write that fails, so ours waits for the flush.
        sys.stdout.reconfigure(errors="backslashreplace", write_through=False)
    try:
        if sys.stdout is None:
            raise OSError(errno.EBADF, "stdout is closed")
        with _warnings_as_lines():
            code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _abandon(sys.stdout)
        return PIPE_CLOSED
    except OSError as error:
        _abandon(sys.stdout)
        with suppress(OSError):
            place = f"{error.filename}: " if error.filename else ""
            terminal.print_problem("error", f"{place}{error.strerror or error}")
        _abandon(sys.stderr)
        return SYSTEM_ERROR
    return code


def _abandon(stream: TextIO | None) -> None:
    """Python flushes a stream once more on exit, and would report that failure."""
    if stream is None:
        return
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(argv: list[str]) -> int:
    try:
        command, options = _parse(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or the mistake
        return int(stop.code or 0)
    try:
        return int(command.run(options))
    except KernelCoreError as error:
        terminal.print_problem("error", "\n".join([str(error), *getattr(error, "__notes__", ())]))
        return MISTAKE


def _parse(argv: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="kernel-core", description="Inspect, time and test kernel backends.")
    parser.add_argument("--version", action="version", version=f"kernel-core {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(MISTAKE)
    if argv[0] in COMMANDS:
        # Through the main parser, an option could not stand between two positional arguments.
        return COMMANDS[argv[0]], commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    if not argv[0].startswith("-"):
        hint = did_you_mean(argv[0], COMMANDS)
        parser.error(f"no command is named {argv[0]!r}.{hint} The commands: {', '.join(COMMANDS)}.")
    options = parser.parse_args(argv)
    return COMMANDS[options.command], options


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """A warning's file and source line would only point into this package."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        terminal.print_problem("warning", " ".join(str(message).split()))

    with warnings.catch_warnings():
        warnings.simplefilter("default", PluginWarning)
        warnings.simplefilter("default", FallbackWarning)
        warnings.showwarning = show
        yield
