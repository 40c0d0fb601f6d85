import io
import sys

import pytest
from rich.text import Text

from kernel_core._cli import terminal

ROWS = [("a_kernel", "1.5", "several words " * 9 + "a_name_" * 12), ("b", "", Text("in colour", "red"))]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _a_narrow_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("TERM", "xterm")
    for variable in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)


def test_a_pipe_gets_one_plain_line_for_each_row(capsys):
    terminal.print_table(["name", "figure", "why"], ROWS, right=[1])
    assert capsys.readouterr().out.splitlines() == [
        "name      figure  why",
        f"a_kernel     1.5  {ROWS[0][2]}",
        "b                 in colour",
    ]


def test_a_terminal_wraps_between_words_and_cuts_nothing_off(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    terminal.print_table(None, ROWS[:1])
    assert 50 < max(map(len, sys.stdout.getvalue().splitlines())) <= 60
    *words, long_name = " ".join(ROWS[0]).split()
    printed = sys.stdout.getvalue().split()
    assert (printed[: len(words)], "".join(printed[len(words) :])) == (words, long_name)


def test_a_shape_stays_on_one_line(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    terminal.print_prose(f"{'a' * 40}  b x=float32[512, 4096], c\n\n d")
    assert sys.stdout.getvalue() == f"{'a' * 40}  b\nx=float32[512, 4096], c\n\n d\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_told_not_to(monkeypatch, no_color):
    if no_color:
        monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys, "stdout", Terminal())
    terminal.print_table(None, ROWS)
    assert ("\x1b[31m" in sys.stdout.getvalue()) == (not no_color)


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_shows_only_in_a_terminal(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream())
    with terminal.progress() as show:
        show("[working]", 1, 2)
    assert "[working]" in sys.stderr.getvalue() if stream is Terminal else not sys.stderr.getvalue()
