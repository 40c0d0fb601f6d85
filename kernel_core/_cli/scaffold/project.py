"""Writing a new plugin's files: all of them, or none."""

import os
import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from ..._errors import ArgumentError, KernelCoreError
from ..._plugins.records import PLUGIN_API_VERSION
from .names import check_name, package_of

# Each file of the project, and its template.
_FILES = {
    "pyproject.toml": "pyproject.toml.tmpl",
    "README.md": "README.md.tmpl",
    ".gitignore": "gitignore.tmpl",
    "$package/__init__.py": "hooks.py.tmpl",
    "$package/rms_norm.py": "rms_norm.py.tmpl",
    "$package/linear.py": "linear.py.tmpl",
    "$package/fused.py": "fused.py.tmpl",
    "tests/test_backend.py": "tests.py.tmpl",
}


@dataclass(frozen=True)
class Project:
    backend: str
    distribution: str
    package: str
    folder: Path
    files: tuple[str, ...]


def create(name: str, parent: Path) -> Project:
    """Write the project of the backend `name` into the new folder `parent / name`."""
    check_name(name)
    folder, package = parent / name, package_of(name)
    if not os.path.isdir(parent):
        raise ArgumentError(f"cannot create {folder}: {parent} is not a folder")
    if os.path.lexists(folder):
        raise ArgumentError(f"{folder} already exists. Choose another name, or another place with --into")

    distribution = package.replace("_", "-")
    values = dict(backend=name, distribution=distribution, package=package, api_version=PLUGIN_API_VERSION)
    templates = resources.files(__package__) / "templates"
    files = {
        Template(path).substitute(values): Template((templates / template).read_text("utf-8")).substitute(values)
        for path, template in _FILES.items()
    }
    try:
        _write(folder, files)
    except OSError as error:
        raise KernelCoreError(f"cannot create {folder}: {error.strerror or error}. Nothing was written") from error
    return Project(name, distribution, package, folder, tuple(files))


def _write(folder: Path, files: dict[str, str]) -> None:
    """The folder appears by one rename, which fails rather than replace a file or a folder that holds anything."""
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        staged = Path(scratch) / folder.name  # the scratch folder itself is private, whatever the umask
        for path, text in files.items():
            (staged / path).parent.mkdir(parents=True, exist_ok=True)
            (staged / path).write_text(text, "utf-8")
        staged.rename(folder)
