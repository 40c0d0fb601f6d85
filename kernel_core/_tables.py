"""Tables for people to read. Import this late: rich takes as long to load as the rest of the package."""

import io
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

Cell = str | Text
ENDLESS = 1 << 20  # a width at which nothing wraps


def table(header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], right: Collection[int] = ()) -> Table:
    """Columns numbered in `right` align to the right. Only the last wraps, so put prose there. No text is markup."""
    cells = [[Text.assemble(cell) for cell in row] for row in rows]
    count = max(map(len, [header or (), *cells]))
    made = Table(box=None, pad_edge=False, show_header=bool(header))
    for index in range(count):
        name = Text(header[index] if header else "")
        made.add_column(name, justify="right" if index in right else "left", no_wrap=index < count - 1, overflow="fold")
    for row in cells:
        made.add_row(*row)
    return made


def as_text(header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], right: Collection[int] = ()) -> str:
    console = Console(file=io.StringIO(), width=ENDLESS)
    lines = console.render_lines(table(header, rows, right), pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
