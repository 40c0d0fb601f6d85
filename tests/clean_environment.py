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
# pip reads its "no" options from the environment inverted: 0 turns build isolation off.
_OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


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
        return self._run([self.scripts / program, *arguments], self.folder, status)

    def shell(self, line, *, cwd=None, status=0):
        """Runs a command line as if the environment were activated; gives its output and errors together."""
        return self._run(["sh", "-c", f"exec 2>&1; {line}"], cwd or self.folder, status)

    def _run(self, command, cwd, status):
        variables = {name: value for name, value in os.environ.items() if not re.match("PYTHON|KERNEL_CORE_", name)}
        variables |= _OFFLINE | {"PATH": f"{self.scripts}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout

    def python(self, code):
        return self.run("python", "-c", textwrap.dedent(code))

    def install(self, *projects):
        """Builds from copies, since setuptools leaves files in the folder that it builds."""
        copies = [self._copy(project) for project in projects]
        self._pip("install", *copies)

    def uninstall(self, *distributions):
        self._pip("uninstall", "--yes", *distributions)

    def _pip(self, *arguments):
        self.run("python", "-m", "pip", *arguments)

    def _copy(self, project):
        copy = Path(tempfile.mkdtemp(dir=self.folder)) / "project"
        ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so")
        if project != ROOT:
            return shutil.copytree(project, copy, ignore=ignore)
        shutil.copytree(ROOT / "kernel_core", copy / "kernel_core", ignore=ignore)
        for file in ROOT.iterdir():
            if file.is_file() and not file.name.startswith("."):
                shutil.copy(file, copy)
        return copy


@pytest.fixture
def clean_environment(tmp_path_factory):
    return CleanEnvironment(tmp_path_factory.mktemp("clean"))
