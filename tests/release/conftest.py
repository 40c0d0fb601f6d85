import shutil
import subprocess
import sys

import pytest

from tests.clean_environment import ROOT


def _run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the checkout's files as they are now, with nothing that a build left behind."""
    folder = tmp_path_factory.mktemp("repository")
    for name in _run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        _run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def dist(repository, tmp_path_factory):
    """The folder of every distribution's source archive, and of the wheel built from that archive."""
    clone, folder = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("dist")
    _run("git", "clone", repository, ".", cwd=clone)
    for project in (clone, *clone.glob("plugins/*")):
        _run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project, cwd=folder)
    return folder
