"""Lays our projects out in one folder as an installer would, with the standard library alone.

A machine with a card often has no network, and a setuptools that is too old for them.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.util import find_spec
from pathlib import Path

_NEEDED = ("torch", "triton", "numpy", "pluggy", "rich")
_STAND_IN = '''"""This Python lacks the backport, so the standard library's module answers to its name."""

import importlib.metadata
import sys

sys.modules[__name__] = importlib.metadata
'''


def _lay_out(project: Path, folder: Path) -> None:
    """Its package, and the metadata by which the core finds a plugin."""
    described = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    name = described["name"].replace("-", "_")
    shutil.copytree(project / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    version = described.get("version") or runpy.run_path(str(project / name / "_version.py"))["__version__"]
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {described['name']}\nVersion: {version}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in described.get("entry-points", {}).items():
            print(f"[{group}]", *(f"{key} = {value}" for key, value in entries.items()), sep="\n", file=file)


def _compile(source: Path) -> None:
    """With the compiler that Triton would take. The extensions are optional, so a failure is only told."""
    compiler = shlex.split(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "cc")
    flags = ["-shared", "-fPIC", "-O3", "-fwrapv", "-DNDEBUG", f"-I{sysconfig.get_path('include')}"]
    built = source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
    try:
        subprocess.run([*compiler, *flags, source, "-o", built], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"make gpu: {source.name} was not built, so calls will take more host time: {error}", file=sys.stderr)


def main(folder: Path, *projects: Path) -> None:
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        sys.exit(
            f"make gpu: {sys.executable} lacks {', '.join(missing)}. Install what is missing, or name a folder that "
            "holds it in PYTHONPATH, or choose another Python with PYTHON=."
        )
    for project in projects:
        _lay_out(project, folder)
    for source in folder.rglob("*.c"):
        _compile(source)
    if find_spec("importlib_metadata") is None:
        (folder / "importlib_metadata.py").write_text(_STAND_IN)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
