"""A virtual environment with no kernel-core package in it. Import `clean_environment` to use the fixture."""

import os
import re
import shutil
import site
import subprocess
import sysconfig
import tempfile
import textwrap
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_NOT_BORROWED = re.compile(r"kernel[_-]core|__editable__|\.pth$|\.egg-link$|^__pycache__$")


class CleanEnvironment:
    """Links to the running interpreter's other packages, so that pip finds torch and downloads nothing."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        paths = sysconfig.get_paths("venv", vars={"base": folder / "venv", "platbase": folder / "venv"})
        self.scripts = Path(paths["scripts"])
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for packages in filter(Path.is_dir, map(Path, site.getsitepackages())):
            for entry in packages.iterdir():
                if not _NOT_BORROWED.search(entry.name) and not (borrowed / entry.name).exists():
                    (borrowed / entry.name).symlink_to(entry)
        (Path(paths["purelib"]) / "borrowed.pth").write_text(f"{borrowed}\n")

    def run(self, program, *arguments, status=0):
        """Runs one of the environment's programs, outside the repository; gives its output."""
        variables = {name: value for name, value in os.environ.items() if not re.match("PYTHON|KERNEL_CORE_", name)}
        command = [self.scripts / program, *arguments]
        result = subprocess.run(command, env=variables, cwd=self.folder, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def python(self, code):
        return self.run("python", "-c", textwrap.dedent(code))

    def install(self, *projects):
        """Builds from copies, since setuptools leaves files in the folder that it builds."""
        copies = [self._copy(project) for project in projects]
        self._pip("install", "--no-index", "--no-build-isolation", "--no-compile", *copies)

    def uninstall(self, *distributions):
        self._pip("uninstall", "--yes", *distributions)

    def _pip(self, *arguments):
        self.run("python", "-m", "pip", "--disable-pip-version-check", *arguments)

    def _copy(self, project):
        copy = Path(tempfile.mkdtemp(dir=self.folder)) / "project"
        ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
        if project != ROOT:
            return shutil.copytree(project, copy, ignore=ignore)
        shutil.copytree(ROOT / "kernel_core", copy / "kernel_core", ignore=ignore)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, copy)
        return copy


@pytest.fixture
def clean_environment(tmp_path_factory):
    return CleanEnvironment(tmp_path_factory.mktemp("clean"))
