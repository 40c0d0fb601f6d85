import json
from types import SimpleNamespace

import pytest

from kernel_core._cli import main


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process, as if in a pipe; gives `code`, `out`, `err` and, after --json, `json`."""
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)

    def run(line):
        code = main(line.split() if isinstance(line, str) else line)
        out, err = capsys.readouterr()
        parsed = json.loads(out, parse_constant=refuse) if "--json" in line and out else None
        return SimpleNamespace(code=code, out=out, err=err, json=parsed)

    return run
