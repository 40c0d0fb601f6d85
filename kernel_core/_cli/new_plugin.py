"""`kernel-core new-plugin`: start a plugin's project."""

import argparse
import json
import shlex
from pathlib import Path

from .scaffold.project import create

HELP = "create a plugin project with example kernels, their tests and a README"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the name of the backend and of its new folder, such as acme")
    parser.add_argument("--into", type=Path, default=Path(), metavar="DIR", help="where to make it (default: here)")


def run(options: argparse.Namespace) -> int:
    project = create(options.name, options.into)
    if options.json:
        print(json.dumps(vars(project), indent=2, default=str))
        return 0
    print(f"Created the backend '{project.backend}' in {project.folder}:", *project.files, sep="\n  ")
    steps = [
        f"cd {shlex.quote(str(project.folder))}",
        "python -m pip install -e .",
        f"kernel-core check {project.backend}",
    ]
    print("\nNext:", *steps, sep="\n  ")
    return 0
