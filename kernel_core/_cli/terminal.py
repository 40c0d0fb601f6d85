"""What the commands print: text, tables, progress and JSON.

Results go to stdout and everything else to stderr. Strings are never read as markup, since shapes such as `[512, 4096]`
look like it; pass a `Text` for colour. In a pipe nothing is coloured, wrapped or cut.
"""

import json
import locale
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TextIO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from .._tables import ENDLESS, Cell, table

_HIDDEN_SPACE = "\ue000"  # for private use
_EIGHTHS = " ▏▎▍▌▋▊▉"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which means a failed check here

    @property
    def encoding(self) -> str:
        # Python writes UTF-8 in the C locale too, where the terminal may not show it.
        plain_locale = sys.platform != "win32" and locale.getencoding().lower() != "utf-8"
        return "ascii" if plain_locale else super().encoding


def _console(stream: TextIO) -> Console:
    return _Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)


def width() -> int | None:
    """The terminal's columns; None if stdout is a pipe or a file."""
    return _console(sys.stdout).width if sys.stdout.isatty() else None


def print_text(text: Cell = "", style: str | None = None) -> None:
    """Lines as they are given, so that code and commands can be copied."""
    _console(sys.stdout).print(text, style=style)


def print_prose(text: Cell, indent: int = 0) -> None:
    """One paragraph, wrapped between words in a terminal."""
    _print_wrapped(Padding.indent(_with_whole_shapes(text), indent))


def print_problem(kind: str, message: str) -> None:
    """`kernel-core: KIND: MESSAGE` on stderr. `kind` is "error" or "warning"."""
    style = "bold red" if kind == "error" else "yellow"
    _console(sys.stderr).print(Text.assemble("kernel-core: ", (f"{kind}:", style), f" {message}"))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], *, right: Collection[int] = ()) -> None:
    _print_wrapped(table(header, [[*map(_with_whole_shapes, row)] for row in rows], right))


def _with_whole_shapes(cell: Cell) -> Text:
    """Rich breaks a line at any kind of space, so those in a shape such as [512, 4096] are hidden from it."""
    text = Text.assemble(cell)
    text.plain = re.sub(r"\[[0-9, ]*\]", lambda shape: shape[0].replace(" ", _HIDDEN_SPACE), text.plain)
    return text


def _print_wrapped(content: RenderableType) -> None:
    console = _console(sys.stdout)
    for line in console.render_lines(content, console.options.update(width=width() or ENDLESS), pad=False):
        text = Text.assemble(*[(part.text.replace(_HIDDEN_SPACE, " "), part.style or "") for part in line])
        text.rstrip()
        print_text(text)


def bar(fraction: float, columns: int) -> str:
    """A bar that fills `fraction` of `columns`, and is never empty."""
    if _console(sys.stdout).options.ascii_only:
        return "#" * max(1, round(fraction * columns))
    whole, eighths = divmod(max(1, round(fraction * columns * 8)), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()


def print_json(value: object) -> None:
    """Strict JSON, which has no NaN or infinity: those become the strings "nan", "inf" and "-inf"."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: str(float(name))), indent=2))


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on stderr, if that is a terminal, which vanishes at the end. Print results after it, not inside it.

    Yields `show(description, done, total)`. It is drawn only then, so that no thread disturbs a timing.
    """
    console = _console(sys.stderr)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield lambda description, done, total: None
        return
    label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="crop"))
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), label)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as shown:
        task, drawn = shown.add_task("", visible=False), [0.0]

        def show(description: str, done: int, total: int) -> None:
            if monotonic() > drawn[0] + 0.1:  # each drawing takes a millisecond from the kernels
                shown.update(task, description=description, completed=done, total=total, visible=True, refresh=True)
                drawn[0] = monotonic()

        yield show
