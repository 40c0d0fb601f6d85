"""The `kernel-core` command."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from .._calling.queries import backends


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kernel-core")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("backends", help="list the installed backends").add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if options.json:
        print(json.dumps({"backends": [asdict(each) for each in backends()]}, indent=2))
        return 0
    for each in backends():
        state = ", ".join(each.ops) if each.available else f"unavailable: {each.reason}"
        print(f"{each.name:10} {each.version or '':8} {each.device_type or '':5} {state}")
    return 0
